"""Lowers a model, or a piece of it, with the calls that a script made: its quantizer, passes and partitioners."""

import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from executorch.exir.program._program import _transform
from torch import fx
from torch.export import ExportedProgram

from opdrift.core import targets
from opdrift.core.recipe import Recipe
from opdrift.core.report import Stage
from opdrift.engine.graph.ir import Sample
from opdrift.engine.load import model
from opdrift.engine.lower import lowering
from opdrift.engine.lower.recipe_applier import RecipeApplier
from opdrift.engine.protocol import Backend
from opdrift.engine.record import pickling, sites
from opdrift.engine.record.data import Recording, ScriptCall
from opdrift.engine.record.interception import delegate_of, intercepted, partitioners
from opdrift.engine.record.recorder import Recorder
from opdrift.engine.record.snapshot import exported_like

_ENDS = {"quantize": "lower", "backend": "emit"}


def for_method(arguments: dict[str, Any], method: str) -> dict[str, Any]:
    """The arguments less what they give for other methods."""
    return {
        name: {method: value[method]} if isinstance(value, dict) and method in value else value
        for name, value in arguments.items()
        if name not in ("constant_methods", "generate_etrecord")
    }


class ScriptSteps:
    def __init__(self, recorder: Recorder, backends: Mapping[str, Backend]) -> None:
        self._recorder, self.programs, self._backends = recorder, recorder.programs, backends
        self.applying = RecipeApplier(Recipe(targets.OTHER.name, ""))
        """It changes nothing until a method begins. Loading a program may unpack its weights, which is a call too."""
        self._earlier: dict[str, ExportedProgram] = {}
        """The methods before the present one, ready to be lowered."""
        self._method = ""
        self._sample: Sample | None = None
        """That of a piece."""
        self._module: fx.GraphModule | None = None
        """While the script works on a module, and not on a program."""
        self._manager: EdgeProgramManager | None = None

    @staticmethod
    @contextmanager
    def of(backends: Mapping[str, Backend], recipe: Recipe) -> Iterator["ScriptSteps"]:
        """`backends` go by ExecuTorch's names for them."""
        recorder = Recorder(backend.watch for backend in backends.values())
        recorder.programs.in_eval, replay = True, ScriptSteps(recorder, backends)
        changes = nullcontext() if recipe.is_default else intercepted(lambda call: replay.applying.run(call))
        with torch.no_grad(), lowering.one_operator_scan(), recorder, changes:
            yield replay

    def begin(self, method: str, program: ExportedProgram, applying: RecipeApplier) -> None:
        """Go on with the next method."""
        if self._method:
            self._earlier[self._method] = self._exported()
        self._method, self._first, self.applying = method, program, applying
        self._program: ExportedProgram = program

    def piece(self, calls: Sequence[ScriptCall], sample: Sample, until: Stage) -> Recording:
        """It is calibrated on the one sample."""
        self._sample = sample
        self.programs.add(self._first)
        for call in calls:
            if call.kind == _ENDS.get(until):
                break
            self.make(call)
        return self.recording(self._method)

    def recording(self, method: str) -> Recording:
        made = [each for each in self._recorder.recordings if each.method == method]
        return made[-1] if made else self._recorder.unlowered(method, self._earlier.get(method) or self._exported())

    def calibrate(self, samples: Iterable[Sample]) -> None:
        """As a script does: nothing resets the buffers."""
        for args, kwargs in (model.arguments(self._first, sample) for sample in samples):
            assert self._module is not None
            self._module(*args, **kwargs)

    def make(self, call: ScriptCall) -> None:
        if call.kind in ("export", "lower"):
            self._exported()
        if call.kind == "module":
            self._module = self._exported().module(check_guards=False)
        if call.kind in ("export", "module"):
            return
        function, arguments = pkgutil.resolve_name(call.function), self._arguments(call)
        match call.kind:
            case "decompose":
                self._program = self._exported().run_decompositions(**arguments)
            case "pass":
                self._apply(arguments["self"])
            case "prepare":
                module = self._module or self._program.module(check_guards=False)
                samples = [] if self._sample is None else [self._sample]
                self._module = lowering.calibrated(module, self._first, arguments["quantizer"], samples)
            case "convert":
                self._module = function(self._module, **arguments)
            case "lower":
                self._manager = function({**self._earlier, self._method: self._program}, **arguments)
            case _:
                result = function(self._manager, **arguments)
                self._manager = self._manager if call.kind == "emit" or call.result_unused else result

    def _exported(self) -> ExportedProgram:
        if self._module is not None:
            self._program, self._module = exported_like(self._module, self._first), None
        return self._program

    def _arguments(self, call: ScriptCall) -> dict[str, Any]:
        assert call.arguments is not None
        program = self._manager.exported_program(self._method) if self._manager else self._program
        own = {"program": program, "manager": self._manager, "module": self._module or program.graph_module}
        arguments: dict[str, Any] = pickling.loads(call.arguments, own)
        for partitioner in partitioners(arguments):
            if backend := self._backends.get(delegate_of(partitioner) or ""):
                backend.for_experiment(partitioner, self._program)
        return arguments if self._sample is None else for_method(arguments, self._method)

    def _apply(self, rewriter: Any) -> None:
        if self._manager is not None:
            self._manager = self._manager.transform([rewriter])
        elif self._module is None:
            self._program = _transform(self._program, rewriter)
        else:
            if not sites.is_vendors(type(rewriter)):
                self.programs.before_users_pass(self._module)
            self._module = getattr(rewriter(self._module), "graph_module", self._module)
