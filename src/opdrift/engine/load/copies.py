"""Copies of a module that share its tensors, so that later changes to the module do not reach them."""

from collections.abc import Callable
from typing import Any

import torch

_HOLDERS = ("_parameters", "_buffers", "_modules")


def copy_of(
    module: torch.nn.Module, parameter: Callable[[Any], Any] = lambda own: own, made: dict[int, Any] | None = None
) -> torch.nn.Module:
    """`parameter` gives what takes each parameter's place. Unlike `deepcopy`, this works whatever a module holds."""
    made = {} if made is None else made
    if id(module) in made or not all(isinstance(vars(module).get(name), dict) for name in _HOLDERS):
        return made.get(id(module), module)  # type: ignore[no-any-return]
    twin = made[id(module)] = object.__new__(type(module))
    vars(twin).update({name: v.copy() if type(v) in (dict, list) else v for name, v in vars(module).items()})
    twin._parameters = {name: own if own is None else parameter(own) for name, own in module._parameters.items()}
    twin._buffers = dict(module._buffers)
    twin._modules = {
        name: own if own is None else copy_of(own, parameter, made) for name, own in module._modules.items()
    }
    return twin


def in_eval(module: torch.nn.Module) -> torch.nn.Module:
    """The module itself if it is in eval mode, and else a copy that is."""
    if not any(child.training for child in module.modules()):
        return module
    twin = copy_of(module)
    for child in twin.modules():
        child.training = False  # `eval` raises on a module that was made of an exported program
    return twin


def plain_state(module: torch.nn.Module) -> dict[str, Any]:
    """What tells whether a module's own numbers, texts and tensors have been changed or replaced."""
    held = {**vars(module), **module._parameters, **module._buffers}
    return {
        name: (id(value), value._version) if isinstance(value, torch.Tensor) else value
        for name, value in held.items()
        if name != "training" and isinstance(value, torch.Tensor | int | float | str) and not _is_inference(value)
    }


def _is_inference(value: Any) -> bool:
    """Such a tensor counts no versions."""
    return isinstance(value, torch.Tensor) and value.is_inference()
