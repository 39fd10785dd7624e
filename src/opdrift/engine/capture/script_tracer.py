"""Follows a script's lowering call by call: to repeat it, to look into its failure, and to apply a recipe to it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from executorch.exir import EdgeProgramManager
from torch import fx
from torch.export import ExportedProgram
from typing_extensions import Self

from opdrift.core import capture_folder
from opdrift.core.capture_folder import Unfinished
from opdrift.core.errors import BadInput, one_line
from opdrift.core.recipe import Recipe
from opdrift.core.report import Stage
from opdrift.engine.capture import untagging
from opdrift.engine.capture.calls import CalibrationWriter
from opdrift.engine.capture.history import CallHistory, graphs, ordinals
from opdrift.engine.capture.lowering_writer import LoweringInfo
from opdrift.engine.capture.recorder import ScriptRecorder
from opdrift.engine.load import archive
from opdrift.engine.load.subject import for_methods
from opdrift.engine.lower.recipe_applier import NotApplicable, RecipeApplier
from opdrift.engine.lower.snippet_runner import programs_of
from opdrift.engine.record import sites
from opdrift.engine.record.data import ScriptCall
from opdrift.engine.record.interception import Call, Kind, delegate_of, intercepted, partitioners
from opdrift.engine.record.programs import AtenProgram
from opdrift.engine.record.recorder import Lowering, inside_lowering

_STAGES: dict[Kind, Stage] = {
    "pass": "prepare",
    "prepare": "prepare",
    "convert": "quantize",
    "lower": "backend",
    "transform": "backend",
    "partition": "backend",
    "emit": "runtime",
}
"""Of the calls whose failure is looked into."""


class ScriptTracer(ScriptRecorder):
    def __init__(
        self, root: Path, most_samples: int | None, sequence: bool | None, recipes: Sequence[Recipe] = ()
    ) -> None:
        super().__init__(root, most_samples, sequence)
        self._history, self._calibration, self._recipes = CallHistory(), CalibrationWriter(root), recipes
        self._of_managers: WeakKeyDictionary[Any, LoweringInfo] = WeakKeyDictionary()
        self._under_way: tuple[Unfinished, Lowering] | None = None
        self._applying: dict[int, tuple[int, RecipeApplier]] = {}
        """By the number of the first call that a recipe can change. Lowerings may share that."""
        self._unsaved: list[Path] = []
        """The places of the programs that are being lowered, until those are known."""

    def __enter__(self) -> Self:
        super().__enter__()
        self._hooks.enter_context(intercepted(self._on_call, self._on_inner_lowering))
        return self

    def _on_call(self, call: Call) -> Any:
        """One call of the script's lowering: keep its arguments, make it, and note what came of it."""
        making = None
        # A quantizer exports small patterns of its own, and not only inside the calls that are followed.
        if self._listening and (call.kind in _STAGES or not inside_lowering()):
            with self._quietly("Following a call of the lowering"):
                making = self._begin(call)
        if making is None:
            return call.run()
        try:
            result = self._made(call, making)
        except Exception as error:
            with self._quietly("Recording a failed lowering"):
                self._failed(call, error)
            raise
        finally:
            self._unsaved = []
        with self._quietly("Following a call of the lowering"):
            self._end(call, result, making)
        return result

    def _made(self, call: Call, making: LoweringInfo) -> Any:
        """The call's result, under the recipe that is for this lowering."""
        own, making.applied = ordinals(making.chains), None
        meant = {n: each for n, each in enumerate(self._recipes) if each.lowering is None or each.lowering.has(own)}
        several, chains = len(making.chains) > 1, making.chains.values()
        kinds = ("lower",) if several else ("prepare", "lower")
        first = next((each.number for chain in chains for each in chain if each.kind in kinds), None)
        if not (meant and first) or making.unapplied:
            return call.run()
        try:
            if first not in self._applying:
                graph = own.get("prepare") if call.kind == "prepare" else None
                number, recipe = self._first_that_fits({n: r.for_prepare(graph) for n, r in meant.items()}, call)
                parts = [
                    self._applying.get(each.number) for chain in chains for each in chain if each.kind == "prepare"
                ]
                joined = [part[1] if part and part[0] == number else None for part in parts]
                self._applying[first] = number, RecipeApplier(recipe).joining(joined if several else ())
            number, applying = self._applying[first]
            if number not in meant:
                raise NotApplicable("it shares a call with the lowering of an earlier recipe")
            ready = applying.ready_for(call)
        except (NotApplicable, BadInput) as reason:
            making.unapplied = str(reason).rstrip(".")
            return call.run()
        making.applied, self._thread.in_graph = (number, applying.recipe), True  # its runs are not the script's
        try:
            return applying.made(ready)
        finally:
            self._thread.in_graph = False

    def _first_that_fits(self, recipes: Mapping[int, Recipe], call: Call) -> tuple[int, Recipe]:
        """Its rules become overrides. Raises `BadInput` if each names an operator that the model lacks."""
        parents = self._parents(call.subject) or (self._parents(programs_of(call)[1]) if call.kind == "lower" else {})
        known = {method: (each.history.sites.values(), each.history.sites) for method, each in parents.items()}
        for number, recipe in recipes.items():
            try:
                return number, for_methods(recipe, known, "the model")
            except BadInput as error:
                misfit = error
        raise misfit

    def _called(self, module: fx.GraphModule, program: AtenProgram, leaves: Sequence[Any]) -> None:
        super()._called(module, program, leaves)
        if call := self._history.calibrating(module.graph):
            with self._quietly("Keeping a calibration call"), self._writing:
                self._calibration.add(call.number, leaves)

    def _exported(self, program: ExportedProgram, module: Any) -> None:
        super()._exported(program, module)
        self._save_given(program)

    def _save_given(self, program: Any) -> None:
        """A trial of a fix can start from here, whatever the script did to the graph before."""
        if self._unsaved and isinstance(program, ExportedProgram):
            with self._quietly("Keeping the graph that is lowered"), suppress(*archive.UNSAVABLE):
                file = self._unsaved.pop(0)
                with untagging.tags_kept():
                    archive.save(program, file)

    def _begin(self, call: Call) -> LoweringInfo | None:
        """None for a call on a graph that is none of the script's models."""
        subjects = [*call.subject.values()] if isinstance(call.subject, dict) else [call.subject]
        for program in subjects if call.kind in ("module", "lower") else ():
            # It may have been loaded from a file, or exported before the recording began.
            if isinstance(program, ExportedProgram) and self.programs.parent(program.graph) is None:
                self._exported(program, None)
        earlier = self._of_managers.get(call.subject) if isinstance(call.subject, EdgeProgramManager) else None
        known = {method: self.programs.parent(graph) for method, graph in graphs(call.subject)}
        if not (earlier or call.kind in ("export", "lower") or any(known.values())):
            return None
        if call.kind == "pass" and not sites.is_vendors(type(call.arguments["self"])):
            self.programs.before_users_pass(call.subject)
        self._making = replace(earlier or LoweringInfo({}), chains=self._history.extended(call))
        self._under_way = None
        if call.kind == "lower":
            chains = self._making.chains
            self._unsaved = [
                capture_folder.given_to(self._root, own[-1].number, n, chains) for n, own in chains.items()
            ]
            for program in subjects:
                self._save_given(program)
        self._announce(call, call)
        return self._making if self._making.chains else None

    def _on_inner_lowering(self, call: Call) -> None:
        """A vendor's entry point has exported the model and made its partitioners."""
        if self._listening and self._making.chains:
            with self._quietly("Following a call of the lowering"):
                self._announce(call, next(iter(self._making.chains.values()))[-1])

    def _announce(self, call: Call, outermost: Call | ScriptCall) -> None:
        making = self._making
        making.backends = making.backends | {
            delegate: {spec.key: bytes(spec.value) for spec in partitioner.delegation_spec.compile_specs}
            for partitioner in partitioners(call.arguments)
            if (delegate := delegate_of(partitioner))
        }
        making.is_decoder |= bool((call.arguments.get("constant_methods") or {}).get("use_kv_cache"))
        known = self._parents(call.subject)
        if outermost.kind not in _STAGES or not known:
            return
        name = type(call.arguments["self"]).__name__ if call.kind == "pass" else outermost.function.split(":")[1]
        lowering = Lowering(known, {method: self.recording_of(method, program) for method, program in known.items()})
        self._under_way = Unfinished(_STAGES[outermost.kind], name), lowering
        # From here on, native code of backends runs, which may end the process.
        if outermost.kind in ("lower", "transform", "partition", "emit"):
            self._outbox.begin(*self._under_way, making)

    def _parents(self, subject: Any) -> dict[str, AtenProgram]:
        if isinstance(subject, EdgeProgramManager):
            return self._settle(subject, labels=False)
        found = {method: self.programs.parent(graph) for method, graph in graphs(subject)}
        return {method: program for method, program in found.items() if program}

    def _end(self, call: Call, result: Any, making: LoweringInfo) -> None:
        if self._under_way:
            self._outbox.withdraw()
        if isinstance(result, EdgeProgramManager):
            self._of_managers[result] = making
        if call.kind == "pass":
            result = getattr(result, "graph_module", call.subject)
        known = self.programs.parent(result.graph) if call.kind == "export" else None
        # Pieces are cut from a model's first graph, which has been through all that came before it.
        first = known is not None and known.source is result and known.root == known.number
        self._history.made(result, {"forward": ()} if first else making.chains)

    def _failed(self, call: Call, error: Exception) -> None:
        if self._under_way is None:
            return
        unfinished, lowering = self._under_way
        begun = [each for each in self.lowerings if not each.emitted and self._makings[each] is self._making]
        self.lowerings = [each for each in self.lowerings if each not in begun]
        lowered = call.kind == "emit" and bool(begun)
        lowering = begun[-1] if lowered else lowering
        log = sites.as_without_opdrift(error)
        self._makings[lowering] = self._making
        self._outbox.begin(
            replace(unfinished, reason=one_line(error), log=log, lowered=lowered), lowering, self._making
        )
        self._hand_over([lowering], self._outbox.unfinished)
