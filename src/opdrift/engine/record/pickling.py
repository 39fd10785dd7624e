"""Pickles a user's quantizers, passes and partitioners for the worker, which has not run their script."""

import functools
import io
import marshal
import pickle
import pkgutil
import re
import sys
import types
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram

from opdrift.engine.graph import operators

# These belong to the whole model. An experiment puts its own in their place.
_REPLACED: dict[str, type] = {"program": ExportedProgram, "manager": EdgeProgramManager, "module": fx.GraphModule}
_OPERATORS = {"torch": "torch:ops", "exir": "executorch.exir.dialects._ops:ops"}
_NAMESPACES = re.compile(r"(torch|exir)\.ops((?:\.\w+)*)$")
_MOST_MEGABYTES = 256


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: list[types.ModuleType] = []
        self._weights: set[int] = set()
        self._sizes: dict[int, int] = {}

    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, Partitioner):  # NXP's holds the whole model's state, and gets that of each piece
            states = (each for each in vars(value).values() if isinstance(each, Mapping))
            self._weights |= {id(tensor) for state in states for tensor in state.values() if torch.is_tensor(tensor)}
        if isinstance(value, torch.Tensor):
            if id(value) in self._weights:
                return "weight"
            self._sizes[id(value)] = value.nbytes
            if sum(self._sizes.values()) > _MOST_MEGABYTES << 20:
                raise pickle.PicklingError(f"they hold more than {_MOST_MEGABYTES} MB of tensors")
        return next((name for name, kind in _REPLACED.items() if isinstance(value, kind)), None)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            module = sys.modules.get(value.__module__)
            if module and not is_importable(module.__name__) and module not in self.by_value:
                cloudpickle.register_pickle_by_value(module)
                self.by_value.append(module)
        elif isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle's own way drops the name of the file
        elif isinstance(value, fx.Tracer | fx.Interpreter | FakeTensorMode):
            return types.SimpleNamespace, ()  # a pass makes these anew for each graph
        elif isinstance(value, types.ModuleType) and (place := _NAMESPACES.match(value.__name__)):
            return pkgutil.resolve_name, (f"{_OPERATORS[place[1]]}{place[2]}",)
        elif operators.is_operator(value):
            if type(value).__module__.startswith("executorch."):
                return pkgutil.resolve_name, (f"{_OPERATORS['exir']}.edge.{value._op}",)
            return pkgutil.resolve_name, (f"{_OPERATORS['torch']}.{operators.name_of(value)}",)
        return super().reducer_override(value)


def is_importable(name: str) -> bool:
    """Whether another process with this search path would find this very module."""
    top, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
    if top == "__main__" or (spec := _found(top, tuple(sys.path))) is None:
        return False
    homes = spec.submodule_search_locations or [spec.origin or ""]
    return file is None or spec.origin == "frozen" or any(Path(file).is_relative_to(home) for home in homes)


@functools.cache
def _found(top: str, search_path: tuple[str, ...]) -> ModuleSpec | None:
    """As if it had not been imported yet."""
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)


def dumps(value: object) -> bytes:
    """Code that cannot be imported is carried along, and operators go by name."""
    pickler = _Pickler(buffer := io.BytesIO())
    try:
        pickler.dump(value)
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


def loads(content: bytes, replacements: Mapping[str, object] | None = None) -> Any:
    """`replacements` may give a `program`, a `manager` and a `module`. What it lacks becomes None."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            return (replacements or {}).get(name)

    return Unpickler(io.BytesIO(content)).load()
