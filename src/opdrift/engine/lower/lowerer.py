"""Who lowers: the recipe with a target's defaults, or the user's own code. Checks and experiments ask here."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import UserError, UserErrorType
from torch.export import ExportedProgram

from opdrift.core import targets
from opdrift.core.errors import one_line
from opdrift.core.job import Job, blank_report
from opdrift.core.progress import Progress
from opdrift.core.recipe import Recipe
from opdrift.core.report import Stage
from opdrift.engine.graph.ir import Graph, Sample, copied
from opdrift.engine.load import archive
from opdrift.engine.load.subject import Loaded
from opdrift.engine.lower import cache, lowering
from opdrift.engine.lower.recipe_applier import RecipeApplier
from opdrift.engine.lower.script_steps import ScriptSteps
from opdrift.engine.lower.snippet_runner import Pasted, Snippet
from opdrift.engine.lower.substitutes import substitute
from opdrift.engine.protocol import Backend, backend_for
from opdrift.engine.record import pickling, snapshot
from opdrift.engine.record.data import Recording, ScriptCall
from opdrift.engine.record.interception import Call, intercepted


class NotExported(Exception):
    """A piece could not be made a program, so nothing was asked of the backend."""


class AxisFrozen(NotExported):
    """Tracing it gave a dynamic axis a fixed size."""


def exported(graph: Graph, sample: Sample, dynamic: bool) -> ExportedProgram:
    shapes = snapshot.dynamic_shapes(graph) if dynamic else None
    try:
        with torch.no_grad():
            return torch.export.export(snapshot.to_module(graph), copied(sample), dynamic_shapes=shapes)
    except Exception as error:
        frozen = isinstance(error, UserError) and error.error_type == UserErrorType.CONSTRAINT_VIOLATION
        raise (AxisFrozen if frozen else NotExported)(one_line(error)) from None


class _Prepared(Exception):
    """Ends a lowering early, and carries the prepared module out of it."""


@dataclass(frozen=True)
class Lowered:
    recording: Recording
    backend: Backend
    recipes: Mapping[str, Recipe] | None = None
    """For a lowering of the user's own, which may mix backends: each one's recipe, by ExecuTorch's name for it."""
    cached: bool = False
    apart: bool | None = None
    """Whether each method gets memory of its own, if the user's code has loaded the .pte."""


class Lowerer:
    """Lowers pieces of a model for experiments. Its subclasses know where the whole method comes from."""

    scripted = False
    """Whether the user's own code had a part in `whole`."""
    lowers_pieces = True

    def __init__(self, recipe: Recipe, dumping: bool = False) -> None:
        self.recipe, self._dumping = recipe, dumping
        self.quantizer: Callable[[], Any] | None = None
        """Makes the user's own, which takes the place of the backend's."""

    @cached_property
    def backend(self) -> Backend:
        return backend_for(self.recipe, self._dumping)

    @cached_property
    def faithful(self) -> bool:
        """Whether `piece` lowers as `whole` does. If not, the target's defaults stand in for the user's code."""
        return not self.scripted or self.quantizer is not None

    def whole(self, progress: Progress, until: Stage = "runtime") -> Lowered:
        """It uses the method's program up, so call it once."""
        raise NotImplementedError

    def piece(self, graph: Graph, sample: Sample, until: Stage = "runtime", dynamic: bool = False) -> Lowered:
        """Lower a graph from the start, calibrated on the one sample. With `dynamic`, its inputs keep their axes."""
        return self._piece(exported(graph, sample, dynamic), sample, until)

    def prepared(
        self, graph: Graph, sample: Sample, lines: str = "", rewritten: frozenset[str] = frozenset()
    ) -> fx.GraphModule | None:
        """The graph as `prepare_pt2e` leaves it after these lines and rewrites; None if nothing calls that."""
        pasted = Pasted(Snippet({"prepare": lines}))

        def until_prepared(call: Call) -> Any:
            if call.kind == "prepare":
                substitute(call.subject, rewritten - self.recipe.nodes("rewrite"))
                raise _Prepared(pasted.run(call))
            return call.run()

        try:
            with intercepted(until_prepared):
                self.piece(graph, sample, "quantize", dynamic=any(n.spec and n.spec.dynamic for n in graph.inputs))
        except _Prepared as reached:
            module: fx.GraphModule = reached.args[0]
            return module
        return None

    @property
    def _for_pieces(self) -> Recipe:
        """Stored weights fit only the whole model."""
        return replace(self.recipe, weights=None)

    def _piece(self, program: ExportedProgram, sample: Sample, until: Stage) -> Lowered:
        backend, methods = backend_for(self._for_pieces), {"forward": (program, [sample])}
        return Lowered(lowering.lower(methods, backend, until=until, quantizer=self.quantizer)["forward"], backend)


class RecipeLowerer(Lowerer):
    def __init__(self, job: Job, loaded: Loaded, dumping: bool = False) -> None:
        super().__init__(loaded.recipe.of_methods(loaded.method), dumping)
        self._job, self._loaded = job, loaded
        self.scripted = bool(job.subject.quantized or job.subject.quantizer)
        if file := job.subject.quantizer:
            self.quantizer = partial(pickling.loads, file.read_bytes())

    def whole(self, progress: Progress, until: Stage = "runtime") -> Lowered:
        job, loaded = self._job, self._loaded
        store = cache.LoweringCache.from_environment() if job.workspace.cache and not self.scripted else None
        if store is None or cache.is_patched():
            return Lowered(self._lowered(progress, until), self.backend)
        calibration = loaded.calibration if self.recipe.quantizes else ()
        sources, how = (
            loaded.eager.sources if loaded.eager else (),
            (loaded.method, loaded.consecutive, self._dumping),
        )
        key = cache.key_of(loaded.program, self.recipe, calibration, blank_report(job).versions, sources, how)
        if (recording := store.get(key)) is not None:
            return Lowered(recording, self.backend, cached=True)
        recording = self._lowered(progress, until)
        if (
            until == "runtime"
            and all(partition.interior for partition in recording.partitions)
            and not cache.is_patched()
        ):
            store.put(key, recording)
        return Lowered(recording, self.backend)

    def _lowered(self, progress: Progress, until: Stage) -> Recording:
        loaded, program, history = self._loaded, self._loaded.program, None
        if file := self._job.subject.quantized:
            program, history = archive.from_archive(file.with_suffix(".pt2")), torch.load(file, weights_only=False)
        methods, sequence = {loaded.method: (program, loaded.calibration)}, loaded.consecutive
        settings: dict[str, Any] = {"history": history, "until": until, "quantizer": self.quantizer}
        settings["for_device"] = self._dumping or self._job.workspace.runner is not None
        return lowering.lower(methods, self.backend, progress, sequence=sequence, **settings)[loaded.method]


class RecordedLowerer(Lowerer):
    """The whole method was lowered earlier, for a kit."""

    def __init__(self, recipe: Recipe, recording: Recording) -> None:
        super().__init__(recipe, dumping=True)
        self._recording = recording

    def whole(self, progress: Progress, until: Stage = "runtime") -> Lowered:
        return Lowered(self._recording, self.backend)


class ScriptLowerer(Lowerer):
    """The user's script has lowered the whole method. Pieces go through the same calls."""

    scripted = True

    def __init__(
        self,
        recipe: Recipe,
        recording: Recording,
        recipes: Mapping[str, Recipe],
        calls: Sequence[ScriptCall],
        apart: bool | None = None,
    ) -> None:
        """`recipes` are those of the script's backends."""
        super().__init__(recipe.of_methods(recording.method))
        self._apart = apart
        self.recording, self._recipes, self.calls, self.method = recording, recipes, calls, recording.method
        self.own_delegates = frozenset(name for name, each in recipes.items() if each.target == recipe.target)
        """ExecuTorch's names for the backend of `recipe`."""
        self._copied = bool(calls) and all(call.arguments is not None for call in calls)
        self.lowers_pieces = self._copied or (recipe.target != targets.OTHER.name and len(recipes) <= 1)

    @cached_property
    def trouble(self) -> str:
        """Why the script's calls cannot be repeated here; empty if they can."""
        if not self._copied:
            return next((call.trouble for call in self.calls if call.trouble), "no call was recorded")
        try:
            for call in self.calls:
                pickling.loads(call.arguments or b"")
        except Exception as error:  # a module that they need may not import here
            traceback.print_exc()
            return one_line(error)
        return ""

    @cached_property
    def faithful(self) -> bool:
        return not self.trouble

    @property
    def backends(self) -> dict[str, Backend]:
        """Those of the script that can lower here, by ExecuTorch's name for each."""
        usable = {name: r for name, r in self._recipes.items() if not targets.find(r.target).obstacle(running=False)}
        return {name: backend_for(recipe) for name, recipe in usable.items()}

    def whole(self, progress: Progress, until: Stage = "runtime") -> Lowered:
        return Lowered(self.recording, self.backend, self._recipes, apart=self._apart)

    def _piece(self, program: ExportedProgram, sample: Sample, until: Stage) -> Lowered:
        if not self.faithful:
            return super()._piece(program, sample, until)
        with ScriptSteps.of(self.backends, self._for_pieces) as replay:
            replay.begin(self.method, program, RecipeApplier(self._for_pieces))
            return Lowered(replay.piece(self.calls, sample, until), self.backend, self._recipes)
