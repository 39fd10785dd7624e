"""Brings the custom operators of the user's process into the worker: by import where it can, else as code."""

import functools
import importlib
import inspect
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._library import custom_ops, simple_registry

from opdrift.core import targets
from opdrift.core.errors import BadInput, one_line
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Graph, OperatorName
from opdrift.engine.hooks import hooked, if_there
from opdrift.engine.record import pickling
from opdrift.engine.record.data import Recording

IMPLEMENT = "torch.library:Library.impl"

_BUILT_IN = {"aten", "prims", "higher_order"}
# A library takes its operators with it when it is collected.
_libraries: list[torch.library.Library] = []


@dataclass(frozen=True)
class _Definition:
    name: str
    """As `namespace::name.overload`."""
    schema: str
    functions: bytes
    """Its kernels by dispatch key, and the function that gives its shapes."""


@dataclass(frozen=True)
class _Handover:
    search_path: tuple[str, ...]
    modules: tuple[str, ...]
    libraries: tuple[str, ...]
    definitions: tuple[_Definition, ...]


def used_by(recordings: Iterable[Recording]) -> set[str]:
    """The operators that diagnosis may have to run."""
    graphs: list[Graph | None] = []
    for recording in recordings:
        graphs += [recording.exported, recording.prepared, recording.reference, recording.lowered]
        graphs += [p.graph for p in recording.partitions if targets.for_delegate(p.backend_id).runs_with]
    return {target for graph in filter(None, graphs) for target in in_graph(graph)}


def in_graph(graph: Graph) -> Iterator[str]:
    for node in graph.calls:
        given = (argument.target for argument in node.args if isinstance(argument, OperatorName))
        yield from (target for target in (node.target, *given) if "." in target and ":" not in target)


def defining_modules(used: Collection[str]) -> tuple[str, ...]:
    """The modules that hold a library or a definition in the namespace of one of these operators."""
    return _defining(frozenset(target.partition(".")[0] for target in used) - _BUILT_IN, len(sys.modules))


@functools.lru_cache(maxsize=1)
def _defining(namespaces: frozenset[str], modules_so_far: int) -> tuple[str, ...]:
    attributes: dict[type, str] = {torch.library.Library: "ns", custom_ops.CustomOpDef: "_namespace"}
    return tuple(
        name
        for name, module in (list(sys.modules.items()) if namespaces else ())
        if any(
            type(value) in attributes and getattr(value, attributes[type(value)]) in namespaces
            for value in list(getattr(module, "__dict__", {}).values())
        )
        and pickling.is_importable(name)
    )


class Kernels:
    """Notes the Python kernels that are registered, since torch does not give them back."""

    def __init__(self) -> None:
        self._noted: dict[str, dict[str, Callable[..., Any]]] = {}

    def watching(self) -> AbstractContextManager[None]:
        def implement(original: Any, library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **more: Any) -> Any:
            name = op_name.name() if isinstance(op_name, torch._ops.OpOverload) else str(op_name)
            kernels = self._noted.setdefault(name if "::" in name else f"{library.ns}::{name}", {})
            kernels[dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"] = fn
            return original(library, op_name, fn, dispatch_key, **more)

        return if_there(hooked(IMPLEMENT, implement))

    def write(self, used: Collection[str], file: Path) -> None:
        """What `load` needs. It has every overload of the operators, since lowering needs the one with `out` too."""
        packets = {target.rpartition(".")[0] for target in used if target.partition(".")[0] not in _BUILT_IN}
        found = []
        for packet in map(operators.function, sorted(packets)):
            for overload in (getattr(packet, name) for name in getattr(packet, "overloads", list)()):
                with suppress(pickle.PicklingError, TypeError):  # the worker says which one it lacks
                    found += self._definition(overload)
        libraries = tuple(sorted(torch.ops.loaded_libraries))
        file.write_bytes(pickle.dumps(_Handover(tuple(sys.path), defining_modules(used), libraries, tuple(found))))

    def _definition(self, overload: Any) -> list[_Definition]:
        name = overload.name()
        if (declared := custom_ops.OPDEFS.get(name)) is not None:
            on_cpu = declared._backend_fns.get("cpu")
            kernel = inspect.getclosurevars(inspect.unwrap(on_cpu)).nonlocals["fn"] if on_cpu else declared._init_fn
            kernels, fake = {"CompositeExplicitAutograd": kernel}, declared._abstract_fn
        else:
            registered = simple_registry.singleton.find(name).fake_impl.kernel
            fake = registered and inspect.unwrap(registered.func)
            # torch makes a Meta kernel of the fake function itself.
            kernels = {key: fn for key, fn in self._noted.get(name, {}).items() if not (fake and key == "Meta")}
        return [_Definition(name, str(overload._schema), pickling.dumps((kernels, fake)))] if kernels else []


def load(subject: object, file: Path) -> None:
    """It also takes on the search path of the user's process, so that their other objects can be unpickled."""
    handover: _Handover = pickle.loads(file.read_bytes())
    sys.path += handover.search_path
    for name in handover.modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise BadInput(
                f"{subject}: {name} defines operators, but cannot be imported again ({one_line(error)}). "
                "Move them into a module that imports on its own."
            ) from None
    for library in handover.libraries:
        torch.ops.load_library(library)
    for definition in handover.definitions:
        # Unpickling may import the module that defines it.
        kernels, fake = pickling.loads(definition.functions) if not _exists(definition.name) else ({}, None)
        if not _exists(definition.name):
            _libraries.append(defining := torch.library.Library(definition.name.partition("::")[0], "FRAGMENT"))
            name = defining.define(definition.schema)
            for key, kernel in kernels.items():
                defining.impl(name, kernel, key)
            if fake:
                torch.library.register_fake(definition.name, fake, lib=defining)


def _exists(name: str) -> bool:
    qualified, _, overload = name.partition(".")
    return any(schema.overload_name == overload for schema in torch._C._jit_get_schemas_for_operator(qualified))


def require(subject: object, used: Iterable[str]) -> None:
    for target in sorted(used):
        try:
            operators.function(target)
        except AttributeError:
            raise BadInput(
                f"{subject}: the code of the operator {target} could not be taken out of the script, so its graphs "
                "cannot be run again. Define it in a module that the script imports."
            ) from None
