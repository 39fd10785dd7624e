"""Lowers a piece of a model with the calls that a script made for the whole: its quantizer, passes and partitioners."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from executorch.exir.program._program import _transform
from torch import fx
from torch.export import ExportedProgram

from opdrift.core.report import Stage
from opdrift.engine.graph.ir import Sample
from opdrift.engine.lower import lowering
from opdrift.engine.protocol import Backend
from opdrift.engine.record import pickling, sites
from opdrift.engine.record.data import Recording, ScriptCall
from opdrift.engine.record.interception import delegate_of, partitioners
from opdrift.engine.record.recorder import Recorder
from opdrift.engine.record.snapshot import exported_like

_ENDS = {"quantize": "lower", "backend": "emit"}


def replayed(
    calls: Sequence[ScriptCall],
    method: str,
    program: ExportedProgram,
    sample: Sample,
    backends: Mapping[str, Backend],
    until: Stage,
) -> Recording:
    """`backends` go by ExecuTorch's names for them. The piece is calibrated on the one sample."""
    watchers = [backend.watch for backend in backends.values()]
    with torch.no_grad(), lowering.one_operator_scan(), Recorder(watchers) as recorder:
        recorder.adopt(program)
        replay = _Replay(recorder, method, program, sample, backends)
        for call in calls:
            if call.kind == _ENDS.get(until):
                break
            replay.make(call)
        return next(reversed(recorder.recordings), None) or recorder.unlowered(method, replay.exported())


def for_method(arguments: dict[str, Any], method: str) -> dict[str, Any]:
    """The arguments less what they give for other methods."""
    return {
        name: {method: value[method]} if isinstance(value, dict) and method in value else value
        for name, value in arguments.items()
        if name not in ("constant_methods", "generate_etrecord")
    }


class _Replay:
    def __init__(
        self, recorder: Recorder, method: str, program: ExportedProgram, sample: Sample, backends: Mapping[str, Backend]
    ) -> None:
        self._recorder, self._method, self._sample, self._backends = recorder, method, sample, backends
        self._first = self._program = program
        self._module: fx.GraphModule | None = None
        """While the script works on a module, and not on a program."""
        self._manager: EdgeProgramManager | None = None

    def exported(self) -> ExportedProgram:
        if self._module is not None:
            self._program, self._module = exported_like(self._module, self._first), None
        return self._program

    def make(self, call: ScriptCall) -> None:
        if call.kind in ("export", "lower"):
            self.exported()
        if call.kind == "module":
            self._module = self.exported().module(check_guards=False)
        if call.kind in ("export", "module"):
            return
        function, arguments = pkgutil.resolve_name(call.function), self._arguments(call)
        match call.kind:
            case "decompose":
                self._program = self.exported().run_decompositions(**arguments)
            case "pass":
                self._apply(arguments["self"])
            case "prepare":
                module = self._module or self._program.module(check_guards=False)
                self._module = lowering.calibrated(module, self._first, arguments["quantizer"], [self._sample])
            case "convert":
                self._module = function(self._module, **arguments)
            case "lower":
                self._manager = function({self._method: self._program}, **arguments)
            case "emit":
                function(self._manager, **arguments)
            case _:
                self._manager = function(self._manager, **arguments)

    def _arguments(self, call: ScriptCall) -> dict[str, Any]:
        assert call.arguments is not None
        program = self._manager.exported_program(self._method) if self._manager else self._program
        own = {"program": program, "manager": self._manager, "module": self._module or program.graph_module}
        arguments = for_method(pickling.loads(call.arguments, own), self._method)
        for partitioner in partitioners(arguments):
            if backend := self._backends.get(delegate_of(partitioner) or ""):
                backend.for_experiment(partitioner, self._program)
        return arguments

    def _apply(self, rewriter: Any) -> None:
        if self._manager is not None:
            self._manager = self._manager.transform([rewriter])
        elif self._module is None:
            self._program = _transform(self._program, rewriter)
        else:
            if not sites.is_vendors(type(rewriter)):
                self._recorder.programs.before_users_pass(self._module)
            self._module = getattr(rewriter(self._module), "graph_module", self._module)
