"""Loads the user's model file and exports it."""

import copy
import functools
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from opdrift.core.backports import chdir
from opdrift.core.errors import BadInput, ModelFileFails, one_line
from opdrift.engine.graph.ir import Sample, copied
from opdrift.engine.hooks import if_there
from opdrift.engine.load.input_files import narrowed
from opdrift.engine.record import sites, snapshot
from opdrift.engine.record.labelling import with_plain_weights

_DEEPEST_BUFFER = 3
"""In objects between the module and the tensor."""


@dataclass(frozen=True)
class Eager:
    """A module with its example inputs."""

    name: str
    """What messages call it."""
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    others: Mapping[str, Any] = field(default_factory=dict)
    """The further methods that the model file names, with their example inputs."""
    sources: tuple[Path, ...] = ()
    """The model file, and the neighbours that it imported."""
    directory: Path = Path()
    """The working directory that the model file chose. It holds only while the model's own code runs."""

    def halved(self) -> "Eager":
        def half(tensor: torch.Tensor) -> torch.Tensor:
            return (
                narrowed(tensor, torch.float16, f"{self.name}: an example input")
                if tensor.is_floating_point()
                else tensor
            )

        args, kwargs = pytree.tree_map_only(torch.Tensor, half, (self.args, self.kwargs))
        module = copy.deepcopy(self.module).half()
        return replace(self, name=f"{self.name} after .half()", module=module, args=args, kwargs=kwargs)

    def of_method(self, method: str) -> "Eager":
        if method == "forward":
            return self
        with chdir(self.directory):
            twin = eager(f"{self.name} ({method})", _with_method(self.module, method), self.others[method])
        return replace(twin, others=self.others, sources=self.sources, directory=self.directory)

    def call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], what: str, state: dict[str, torch.Tensor] | None = None
    ) -> Any:
        """The module's result. Its buffers are left as they were.

        `state` has buffers to start from, by path. It gets those that the call has changed.
        """
        buffers, state = dict(self.module.named_buffers()), {} if state is None else state
        reset = state_keeper(buffers)
        try:
            with torch.no_grad(), chdir(self.directory):
                for name, value in state.items():
                    if name in buffers and (value.shape, value.dtype) == (buffers[name].shape, buffers[name].dtype):
                        buffers[name].copy_(value)
                unchanged = {name: buffer.clone() for name, buffer in buffers.items() if name not in state}
                result = self.module(*args, **kwargs)
                for name, buffer in self.module.named_buffers():
                    if name not in unchanged or not buffer.equal(unchanged[name]):
                        state[name] = buffer.clone()
                _register_dataclasses(result)
                return pytree.tree_map_only(torch.Tensor, torch.clone, result)
        except (Exception, SystemExit) as error:
            raise BadInput(
                f"{self.name}: the model raises on {what}: {_located(error)} Fix it in PyTorch first."
            ) from None
        finally:
            reset()
            for name, buffer in buffers.items():
                owner, _, attribute = name.rpartition(".")
                setattr(self.module.get_submodule(owner), attribute, buffer)

    def export(self) -> ExportedProgram:
        # With gradients on, ExecuTorch cannot emit a buffer that is updated from a parameter.
        with torch.no_grad(), if_there(sites.whole_stacks()), chdir(self.directory):
            export = functools.partial(
                torch.export.export, self.module, self.args, self.kwargs, dynamic_shapes=self.dynamic_shapes
            )
            program = None
            if _shares_buffers(self.module):  # it will most likely need the strict export, so that goes first
                with suppress(Exception):
                    program = export(strict=True)
            if program is None or not _writes_buffers(program):
                plain = export()
                program = (program or export(strict=True)) if _has_buffers_twice(plain) else plain
        return with_plain_weights(program)


def _shares_buffers(module: torch.nn.Module) -> bool:
    """Whether a plain object of the module holds one of its buffers too."""
    buffers = set(map(id, module.buffers()))
    found: list[Any] = [value for name, value in vars(module).items() if not name.startswith("_")]
    for _ in range(_DEEPEST_BUFFER):
        plain = (each for each in found if not callable(each) and not isinstance(each, torch.Tensor | types.ModuleType))
        found = pytree.tree_leaves([getattr(each, "__dict__", each) for each in pytree.tree_leaves(list(plain))])
        if not buffers.isdisjoint(map(id, found)):
            return True
    return False


def _writes_buffers(program: ExportedProgram) -> bool:
    return bool(snapshot.of_program(program).state)


def _has_buffers_twice(program: ExportedProgram) -> bool:
    """A buffer that is reached through another object, as Hugging Face's caches are, is only known to strict export."""
    stored = {**program.state_dict, **program.constants}
    places: dict[InputKind, set[int]] = {InputKind.BUFFER: set(), InputKind.CONSTANT_TENSOR: set()}
    for spec in program.graph_signature.input_specs:
        if spec.kind in places and spec.target and type(stored[spec.target]) is torch.Tensor:
            places[spec.kind].add(stored[spec.target].data_ptr())
    return bool(places[InputKind.BUFFER] & places[InputKind.CONSTANT_TENSOR] - {0})


def _register_dataclasses(value: Any) -> None:
    """torch.export takes a dataclass only once it has been told of it."""
    for leaf in pytree.tree_leaves(value):
        if is_dataclass(kind := type(leaf)) and kind not in pytree.SUPPORTED_NODES:
            torch.export.register_dataclass(kind)
            _register_dataclasses(leaf)


def _with_method(module: torch.nn.Module, method: str) -> torch.nn.Module:
    """The same layers and weights, with another method as `forward`."""
    function = getattr(type(module), method)

    @functools.wraps(function)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The method may call the real `forward`.
        kind, self.__class__ = type(self), type(module)
        try:
            return function(self, *args, **kwargs)
        finally:
            self.__class__ = kind

    twin = copy.copy(module)
    twin.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})
    return twin


def eager(name: str, module: object, inputs: object, kwargs: object = None, dynamic_shapes: object = None) -> Eager:
    """The module and inputs, once they are known to run."""
    if not isinstance(module, torch.nn.Module):
        raise BadInput(f"{name}: the model is {module!r:.60}, not a torch.nn.Module. Give an instance, like `Net()`.")
    if isinstance(inputs, Mapping) and kwargs is None:
        inputs, kwargs = (), inputs
    if not isinstance(kwargs := kwargs or {}, Mapping):
        raise BadInput(f"{name}: the keyword inputs are a {type(kwargs).__name__}. Give a dictionary.")
    args = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
    if not isinstance(args, tuple | list):
        raise BadInput(
            f"{name}: the example inputs are a {type(inputs).__name__}. Give a tuple of forward's arguments."
        )
    model = Eager(name, module, tuple(args), dict(kwargs), dynamic_shapes)
    _register_dataclasses((model.args, model.kwargs))
    args, keywords = pytree.tree_map_only(torch.Tensor, torch.clone, (model.args, model.kwargs))
    model.call(args, keywords, "its example inputs")
    return model


@contextmanager
def from_script(path: Path, example: object = None) -> Iterator[Eager]:
    """Run a model file. Afterwards its neighbours are forgotten, so that loading it again runs them again."""
    folder, known, search_path = path.resolve().parent, set(sys.modules), list(sys.path)
    script = types.ModuleType("opdrift_model")
    script.__file__ = str(path.resolve())
    sys.modules[script.__name__] = script
    sys.path.insert(0, str(folder))
    try:
        try:
            with chdir("."):
                exec(compile(path.read_bytes(), script.__file__, "exec"), vars(script))
                directory = Path.cwd()
        except (Exception, SystemExit) as error:
            raise ModelFileFails(
                f"{path}: cannot be run: {_located(error)} Check that `python {path}` works."
            ) from None
        if example is not None:
            vars(script)["ModelInputs"] = example
        for name in ("ModelUnderTest", "ModelInputs"):
            if not hasattr(script, name):
                raise BadInput(
                    f"{path}: defines no {name}. A model file sets `ModelUnderTest = Net().eval()` and "
                    "`ModelInputs = (example,)` at its top level."
                )
        files = (getattr(sys.modules[name], "__file__", None) for name in _neighbours(folder, known))
        with chdir(directory):
            model = _of_script(path, vars(script))
        yield replace(model, sources=(path, *map(Path, filter(None, files))), directory=directory)
    finally:
        sys.path[:] = search_path
        for name in _neighbours(folder, known):
            del sys.modules[name]
        sys.modules.pop(script.__name__, None)


def _neighbours(folder: Path, known: set[str]) -> list[str]:
    new = {name: name.partition(".")[0] for name in sorted(set(sys.modules) - known)}
    near = {top for top in set(new.values()) - known if (folder / top).is_dir() or (folder / f"{top}.py").exists()}
    return [name for name, top in new.items() if top in near]


def _of_script(path: Path, names: Mapping[str, Any]) -> Eager:
    module, others = names["ModelUnderTest"], names.get("ModelMethods", {})
    if not isinstance(others, Mapping) or not all(callable(getattr(type(module), str(n), None)) for n in others):
        raise BadInput(f"{path}: ModelMethods must map names of the model's methods to their example inputs.")
    model = eager(str(path), module, names["ModelInputs"], names.get("ModelKwargs"), names.get("ModelDynamicShapes"))
    return replace(model, others={name: inputs for name, inputs in others.items() if name != "forward"})


def _located(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if sites.is_users(frame.filename)]
    where = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{one_line(error).rstrip('.')}{where}."


def arguments(program: ExportedProgram, sample: Sample) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A copy of the sample, nested as the model takes it."""
    args, kwargs = pytree.tree_unflatten(copied(list(sample)), program.call_spec.in_spec)
    return args, kwargs


def state_keeper(buffers: dict[str, torch.Tensor]) -> Callable[[], None]:
    """A function that gives the buffers their present values back."""
    initial = {name: buffer.clone() for name, buffer in buffers.items()}

    def reset() -> None:
        with torch.no_grad():
            for name, buffer in buffers.items():
                if not torch.equal(buffer, initial[name]):
                    buffer.copy_(initial[name])

    return reset
