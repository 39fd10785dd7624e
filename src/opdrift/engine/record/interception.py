"""The calls that make up a lowering, from `torch.export` to `to_executorch`, whoever makes them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from opdrift.core import targets
from opdrift.engine.hooks import hooked, hooked_everywhere, if_there, once_imported

Kind = Literal["export", "module", "decompose", "pass", "prepare", "convert", "lower", "transform", "partition", "emit"]
"""`lower` makes an edge program of an ATen one, and may partition it too. The three after it work on edge programs."""

EXPORT = "torch.export._trace:_export"
AS_MODULE = "torch.export:ExportedProgram.module"
DECOMPOSE = "torch.export:ExportedProgram.run_decompositions"
PASS = "torch.fx.passes.infra.pass_base:PassBase.__call__"
PREPARE = "torchao.quantization.pt2e.quantize_pt2e:prepare_pt2e"
CONVERT = "torchao.quantization.pt2e.quantize_pt2e:convert_pt2e"
TO_EDGE = "executorch.exir:to_edge"
TO_EDGE_AND_LOWER = "executorch.exir:to_edge_transform_and_lower"
TRANSFORM = "executorch.exir:EdgeProgramManager.transform"
TO_BACKEND = "executorch.exir:EdgeProgramManager.to_backend"
TO_EXECUTORCH = "executorch.exir:EdgeProgramManager.to_executorch"

_METHODS: dict[str, Kind] = {
    EXPORT: "export",
    AS_MODULE: "module",
    DECOMPOSE: "decompose",
    PASS: "pass",
    TRANSFORM: "transform",
    TO_BACKEND: "partition",
    TO_EXECUTORCH: "emit",
}
_FUNCTIONS: dict[str, Kind] = {PREPARE: "prepare", CONVERT: "convert", TO_EDGE: "lower", TO_EDGE_AND_LOWER: "lower"}
_NAMELESS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Call:
    kind: Kind
    function: str
    """As `module:name`."""
    subject: Any
    """The module, program or manager that it works on."""
    arguments: Mapping[str, Any]
    """The others that were given, by name. A pass is its own argument `self`."""
    original: Callable[..., Any]

    def run(self) -> Any:
        if self.kind == "pass":
            return self.original(self.arguments["self"], self.subject)
        return self.original(self.subject, **self.arguments)


@contextmanager
def intercepted(outermost: Callable[[Call], Any], inner: Callable[[Call], None] | None = None) -> Iterator[None]:
    """Have `outermost` run each call that is no part of another. `inner` is told of the lowerings inside those."""
    active: list[Call] = []

    def route(kind: Kind, path: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        watched = not active or (inner is not None and kind == "lower")
        if not watched or (call := _call(kind, path, original, args, kwargs)) is None:
            return original(*args, **kwargs)
        if active and inner:
            inner(call)
            return call.run()
        active.append(call)
        try:
            return outermost(call)
        finally:
            active.clear()

    with ExitStack() as hooks:
        for path, kind in _METHODS.items():
            hooks.enter_context(if_there(hooked(path, partial(route, kind, path))))
        for path, kind in _FUNCTIONS.items():
            hooks.enter_context(if_there(hooked_everywhere(path, partial(route, kind, path))))
        for path in {target.entry_point for target in targets.installed().values() if target.entry_point}:
            hook = partial(hooked_everywhere, path, partial(route, "lower", path))
            hooks.enter_context(once_imported(path.partition(":")[0], hook))
        yield


def _call(kind: Kind, path: str, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """None for arguments that have no names, or that the function does not take. It says so itself."""
    try:
        bound = _signature(original).bind(*args, **kwargs)
    except TypeError:
        return None
    given = dict(bound.arguments)
    if any(bound.signature.parameters[name].kind in _NAMELESS for name in given):
        return None
    subject = given.pop(list(given)[kind == "pass"])
    return Call(kind, path, subject, given, original)


def _signature(function: Any) -> inspect.Signature:
    """ExecuTorch's decorator for logging hides the function, which only its closure still has."""
    signature = inspect.signature(function)
    if signature.parameters and all(parameter.kind in _NAMELESS for parameter in signature.parameters.values()):
        cells = (cell.cell_contents for cell in inspect.unwrap(function).__closure__ or ())
        return next((_signature(each) for each in cells if inspect.isfunction(each)), signature)
    return signature


def partitioners(arguments: Mapping[str, Any]) -> list[Any]:
    """Those among a call's arguments, whether alone, in a list or by method."""
    given = arguments.get("partitioner") or []
    groups = given.values() if isinstance(given, dict) else [given]
    return [each for group in groups for each in (group if isinstance(group, list | tuple) else [group])]


def delegate_of(partitioner: Any) -> str | None:
    """ExecuTorch's name for the partitioner's backend, where it keeps that in the usual place."""
    return getattr(getattr(partitioner, "delegation_spec", None), "backend_id", None)
