"""What a script does to its model before exporting it: torchao's `quantize_`, and the LLM exporter's transformations.

Each change keeps the modules that it replaced or altered, so the user's own model can be put together again.
"""

import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

from opdrift.engine.graph import spilling
from opdrift.engine.hooks import hooked, hooked_everywhere, once_imported
from opdrift.engine.load.copies import copy_of, plain_state

QUANTIZE = "torchao.quantization.quant_api:quantize_"
SOURCE_TRANSFORM = "executorch.extension.llm.export.builder:LLMEdgeManager.source_transform"

_SAMPLED = 256
_UNKNOWN_BITS = 4
"""A format that does not say is held to what the narrowest common one explains."""


@dataclass(frozen=True)
class Change:
    name: str
    function: Any
    kind: type
    """Of the module that it gave."""
    replaced: Mapping[str, nn.Module]
    """By path, the outermost modules that it changed, as they were."""
    left: Mapping[str, list[torch.Tensor]]
    """Samples of the tensors that it left at those paths."""
    kinds: Mapping[str, type]
    """Of the modules that it left there."""
    bits: int | None
    """Of the weights, if it quantizes."""
    result: "weakref.ref[nn.Module]"

    def undone(self, model: nn.Module) -> tuple[nn.Module, list[str]] | None:
        """A copy of the model without this change, and the paths that differ; None if it does not hold the change."""
        root = nn.ModuleDict({"model": copy_of(model)})
        modules = list(root.named_modules(remove_duplicate=False))[1:]
        places = dict(self._as_a_whole(modules)) or dict(self._layer_by_layer(modules) if self.bits else ())
        for place, path in places.items():
            owner, _, name = place.rpartition(".")
            root.get_submodule(owner)._modules[name] = copy_of(self.replaced[path])
        return (root["model"], [place.partition(".")[2] for place in places]) if places else None

    def shows_in(self, model: nn.Module) -> bool:
        """Whether the model holds a weight that this change quantized."""
        own = [each for module in model.modules() for weight in module.parameters(False) for each in _plain(weight)]
        now = [sample_of(each) for each in own if each.itemsize == 1]
        return any(
            one.itemsize == 1 and one.equal(other) for left in self.left.values() for one in left for other in now
        )

    def _as_a_whole(self, modules: Sequence[tuple[str, nn.Module]]) -> Iterator[tuple[str, str]]:
        for prefix, module in modules:
            if issubclass(type(module), self.kind) and self._is_in(module):
                yield from ((f"{prefix}.{path}".rstrip("."), path) for path in self.replaced)

    def _layer_by_layer(self, modules: Sequence[tuple[str, nn.Module]]) -> Iterator[tuple[str, str]]:
        """A script may export a part of the model that it quantized, or put the layers together anew."""
        for place, module in modules:
            if paths := [path for path, kind in self.kinds.items() if isinstance(module, kind) and self.left[path]]:
                now = _sampled(module)
                yield from [(place, path) for path in paths if _alike(self.left[path], now)][:1]

    def _is_in(self, module: nn.Module) -> bool:
        """By the tensors' values, which outlast a copy of the model and the unwrapping of torchao's subclasses."""
        children = dict(module.named_modules(remove_duplicate=False))
        return all(path in children and _alike(left, _sampled(children[path])) for path, left in self.left.items())


class Changes:
    def __init__(self, guarded: Callable[[str], AbstractContextManager[None]]) -> None:
        """`guarded` keeps a failure here from the user's code."""
        self.made: list[Change] = []
        self._guarded, self._configs = guarded, list[list[Any]]()
        self._frozen = WeakIdKeyDictionary()

    @contextmanager
    def watching(self) -> Iterator[None]:
        hooks: dict[str, Any] = {
            QUANTIZE: (hooked_everywhere, self._on_quantize),
            SOURCE_TRANSFORM: (hooked, self._on_transforms),
        }
        with ExitStack() as stack:
            for path, (hook, wrapper) in hooks.items():
                stack.enter_context(once_imported(path.partition(":")[0], partial(hook, path, wrapper)))
            yield

    def _on_quantize(self, original: Any, model: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        def quantize(module: nn.Module) -> Any:
            self._configs[-1].append(config)
            return original(module, config, *args, **kwargs)

        return quantize(model) if self._configs else self._noted("quantize_", original, quantize, model)

    def _on_transforms(self, original: Any, manager: Any, transforms: Sequence[Any]) -> Any:
        functions = (getattr(each, "func", each) for each in transforms)
        return original(
            manager,
            [
                partial(self._noted, getattr(function, "__name__", type(function).__name__), function, each)
                for function, each in zip(functions, transforms, strict=True)
            ],
        )

    def _noted(self, name: str, function: Any, change: Callable[[Any], Any], model: Any) -> Any:
        before, states = None, dict[str, Any]()
        with self._guarded(f"Keeping the model as it was before {name}"):
            states = {path: _state(child) for path, child in model.named_modules(remove_duplicate=False)}
            before = copy_of(model, self._frozen_copy)
        self._configs.append([])
        try:
            returned = change(model)
        finally:
            configs = self._configs.pop()
        with self._guarded(f"Noting what {name} changed"):
            after = returned if isinstance(returned, nn.Module) else model
            if before is not None and (paths := list(_changed(states, after))):
                replaced = {path: before.get_submodule(path) for path in paths}
                left = {path: _sampled(after.get_submodule(path)) for path in paths}
                kinds = {path: type(after.get_submodule(path)) for path in paths}
                coarser = _integers(map(after.get_submodule, paths)) > _integers(replaced.values())
                bits = min(map(_bits, configs), default=_UNKNOWN_BITS) if coarser else None
                self.made.append(Change(name, function, type(after), replaced, left, kinds, bits, weakref.ref(after)))
        return returned

    def _frozen_copy(self, parameter: Any) -> Any:
        """On disk if the model is large: the script counts on the memory of its float weights being freed."""
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return parameter
        state, known = _marks(parameter), self._frozen.get(parameter)
        if known is None or known[0] != state:
            own = spilling.store.kept(parameter.detach().clone())
            known = self._frozen[parameter] = state, nn.Parameter(own, requires_grad=False)
        return known[1]


def _marks(tensor: torch.Tensor) -> list[Any]:
    """A write through `.data` counts no version, so some of the values are looked at."""
    return [(each.data_ptr(), each.dtype, sample_of(each).float().nan_to_num().tolist()) for each in _plain(tensor)]


def _state(module: nn.Module) -> tuple[Any, ...]:
    weights = [_marks(each) for each in module.parameters(recurse=False)]
    return type(module), plain_state(module), list(module._modules), vars(module).get("forward"), weights


def _changed(states: Mapping[str, Any], module: nn.Module, path: str = "") -> Iterator[str]:
    if states.get(path) != _state(module):
        yield path
        return
    for name, child in module._modules.items():
        yield from _changed(states, child, f"{path}.{name}".lstrip(".")) if child is not None else ()


def _plain(tensor: Any) -> Iterator[torch.Tensor]:
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    elif not tensor.is_meta:
        yield tensor


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1)[:: max(1, tensor.numel() // _SAMPLED) | 1].clone()


def _sampled(module: nn.Module) -> list[torch.Tensor]:
    """Of its weights. A float buffer may be a cache, and so may the integers of a module without parameters."""
    weights = [*module.parameters(), *(each for name, each in module.named_buffers() if name.endswith("weight"))]
    return [sample_of(plain) for each in weights for plain in _plain(each)]


def _alike(then: Sequence[torch.Tensor], now: Sequence[torch.Tensor]) -> bool:
    """In any order, and after any cast."""
    pairs = ((one, [other for other in now if other.shape == one.shape]) for one in then)
    return len(then) == len(now) and all(any(one.to(o.dtype).equal(o) for o in others) for one, others in pairs)


def _integers(modules: Any) -> int:
    """How many numbers they hold in one byte or less."""
    tensors = (
        plain for module in modules for each in (*module.parameters(), *module.buffers()) for plain in _plain(each)
    )
    return sum(each.numel() for each in tensors if each.itemsize == 1 and each.dtype != torch.bool)


def _bits(config: Any) -> int:
    """torchao's configurations have a `weight_dtype`, or else their format in their name."""
    named = str(getattr(config, "weight_dtype", "")) + " " + type(config).__name__
    return int(found[1]) if (found := re.search(r"int(\d)(?: |weight)", named, re.IGNORECASE)) else _UNKNOWN_BITS
