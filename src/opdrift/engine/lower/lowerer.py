"""Who lowers: the recipe with a target's defaults, or the user's own code. Checks and experiments ask here."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from opdrift.core import targets
from opdrift.core.errors import one_line
from opdrift.core.isolation import Progress
from opdrift.core.job import Job, blank_report
from opdrift.core.recipe import Recipe
from opdrift.core.report import Stage
from opdrift.engine.graph.ir import Graph, Sample, copied
from opdrift.engine.load import archive
from opdrift.engine.load.subject import Loaded
from opdrift.engine.lower import cache, lowering
from opdrift.engine.protocol import Backend, backend_for
from opdrift.engine.record import snapshot
from opdrift.engine.record.data import Recording


class NotExported(Exception):
    """A piece could not be made a program, so nothing was asked of the backend."""


@dataclass(frozen=True)
class Lowered:
    recording: Recording
    backend: Backend
    recipes: Mapping[str, Recipe] | None = None
    """For a lowering of the user's own, which may mix backends: each one's recipe, by ExecuTorch's name for it."""
    cached: bool = False


class Lowerer:
    """Lowers pieces of a model for experiments. Its subclasses know where the whole method comes from."""

    scripted = False
    """Whether the user's own code had a part in `whole`. `piece` uses the target's defaults all the same."""
    lowers_pieces = True

    def __init__(self, recipe: Recipe, dumping: bool = False) -> None:
        self.recipe, self._dumping = recipe, dumping

    @cached_property
    def backend(self) -> Backend:
        return backend_for(self.recipe, self._dumping)

    def whole(self, progress: Progress, until: Stage = "runtime") -> Lowered:
        """It uses the method's program up, so call it once."""
        raise NotImplementedError

    def piece(self, graph: Graph, sample: Sample, until: Stage = "runtime", dynamic: bool = False) -> Lowered:
        """Lower a graph from the start, calibrated on the one sample. With `dynamic`, its inputs keep their axes."""
        backend, shapes = backend_for(self.recipe), snapshot.dynamic_shapes(graph) if dynamic else None
        try:
            with torch.no_grad():
                program = torch.export.export(snapshot.to_module(graph), copied(sample), dynamic_shapes=shapes)
        except Exception as error:
            raise NotExported(one_line(error)) from None
        return Lowered(lowering.lower({"forward": (program, [sample])}, backend, until=until)["forward"], backend)


class RecipeLowerer(Lowerer):
    def __init__(self, job: Job, loaded: Loaded, dumping: bool = False) -> None:
        super().__init__(loaded.recipe, dumping)
        self._job, self._loaded, self.scripted = job, loaded, job.subject.quantized is not None

    def whole(self, progress: Progress, until: Stage = "runtime") -> Lowered:
        job, loaded = self._job, self._loaded
        store = cache.Store.from_environment() if job.workspace.cache and not self.scripted else None
        if store is None or cache.is_patched():
            return Lowered(self._lowered(progress, until), self.backend)
        calibration = loaded.calibration if self.recipe.quantizes else ()
        sources, how = (
            loaded.eager.sources if loaded.eager else (),
            (loaded.method, job.settings.consecutive, self._dumping),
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
        methods, sequence = {loaded.method: (program, loaded.calibration)}, self._job.settings.consecutive
        return lowering.lower(methods, self.backend, progress, sequence=sequence, history=history, until=until)[
            loaded.method
        ]


class RecordedLowerer(Lowerer):
    """The whole method was lowered earlier: by the user's script, or for a kit."""

    def __init__(self, recipe: Recipe, recording: Recording, recipes: Mapping[str, Recipe] | None = None) -> None:
        """`recipes` are those of a script's backends."""
        super().__init__(recipe, dumping=recipes is None)
        self._recording, self._recipes, self.scripted = recording, recipes, recipes is not None
        self.lowers_pieces = recipe.target != targets.OTHER.name and len(recipes or ()) <= 1

    def whole(self, progress: Progress, until: Stage = "runtime") -> Lowered:
        return Lowered(self._recording, self.backend, self._recipes)
