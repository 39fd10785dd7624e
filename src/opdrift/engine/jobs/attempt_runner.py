"""The attempts of a search for a fix. Each is a whole check in a process of its own."""

import fnmatch
import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from safetensors import safe_open

from opdrift.core import limits
from opdrift.core.errors import one_line
from opdrift.core.isolation import Died, isolated
from opdrift.core.job import FIXED, Job, Route, shipped_files
from opdrift.core.progress import Progress
from opdrift.core.recipe import Recipe, ScriptLowering
from opdrift.core.report import Report
from opdrift.core.words import size
from opdrift.engine import startup
from opdrift.engine.graph.ir import digest
from opdrift.engine.graph.likeness import equal_but_for_last_bits, operators_of
from opdrift.engine.jobs import pipeline, script
from opdrift.engine.lower import lowering
from opdrift.engine.lower.lowerer import ScriptLowerer
from opdrift.engine.lower.recipe_applier import RecipeApplier
from opdrift.engine.lower.script_rerun import Repeater, Start
from opdrift.engine.protocol import backend_for
from opdrift.engine.record import pickling
from opdrift.engine.record.data import Recording
from opdrift.engine.record.interception import intercepted
from opdrift.engine.remedy.attempts import CheckedRecipe
from opdrift.engine.remedy.subgraph_runner import Crash, SubgraphRunner

T = TypeVar("T")

_ANOTHER = "Repeating the recorded calls of your script gives another program than the script made"
_NOT_HERE = "The settings of your script are not at hand ({}), so the attempts took the target's defaults."


class AttemptRunner:
    """In opdrift's own lowering."""

    def __init__(self, job: Job, progress: Progress, shelf: Path) -> None:
        """The program of each attempt is kept in a folder of the shelf."""
        self._job, self._progress, self._numbers, self._shelf = job, progress, itertools.count(1), shelf

    def under(self, recipe: Recipe) -> CheckedRecipe:
        def work(progress: Progress, kept: Path) -> CheckedRecipe:
            return _checked(self._job.with_settings(recipe=recipe), Route(), progress, kept)

        return self._trial(work)

    def applied(self, recipe: Recipe, by_options: bool = False) -> CheckedRecipe:
        """With the recipe applied at the calls of the lowering, as in a script."""
        given = self._job.recipe
        unchanged = Recipe(given.target, given.precision, given.calibration, (), given.options, reading=given.reading)
        job = self._job.with_settings(recipe=unchanged).with_subject(quantized=None).with_workspace(cache=False)

        def work(progress: Progress, kept: Path) -> CheckedRecipe:
            applying = RecipeApplier(replace(recipe, lowering=ScriptLowering({}, given.precision)), by_options)
            with intercepted(applying.run):
                return _of(recipe, _checked(job, Route(), progress, kept), applying)

        return self._trial(work)

    def _trial(self, work: Callable[[Progress, Path], CheckedRecipe]) -> CheckedRecipe:
        kept = Path(tempfile.mkdtemp(dir=self._shelf))
        found = self._attempt(lambda progress: work(progress, kept))
        return found if isinstance(found, CheckedRecipe) else CheckedRecipe(None, failure=str(found))

    def _attempt(self, work: Callable[[Progress], T]) -> T | Died:
        number, workspace = next(self._numbers), self._job.workspace

        def told() -> T:
            return work(lambda stage, doing: self._progress(stage, f"fix {number}: {doing}"))

        try:
            return isolated(told, workspace.experiment_seconds + workspace.budget)
        except Died as death:
            print(f"Attempt {number} failed: {death}")
            return death


class ScriptAttemptRunner(AttemptRunner):
    """In a script's recorded calls. A trial says something of the script only if those give its program unchanged."""

    def __init__(
        self, job: Job, route: Route, lowerers: Sequence[ScriptLowerer], report: Report, progress: Progress, shelf: Path
    ) -> None:
        super().__init__(job, progress, shelf)
        assert route.captured is not None
        self._route, self._lowerers, self._report = route, lowerers, report
        self._trouble = next((each.trouble for each in lowerers if not each.faithful), "")
        self._repeater, self._unfinished = Repeater(route.captured, lowerers), route.captured.unfinished
        self._doubts: dict[Start, str] = {}

    def applied(self, recipe: Recipe, by_options: bool = False) -> CheckedRecipe:
        if (start := self._start(recipe)) is None:
            return CheckedRecipe(None, failure="the script's calls allow no such change")

        def work(progress: Progress, kept: Path) -> CheckedRecipe:
            progress("backend", "lowering")
            again = self._lowered(start, applying := RecipeApplier(recipe, by_options))
            startup.release_memory()
            return _of(recipe, _checked(self._job, self._route, progress, kept, again), applying)

        return self._trial(work)

    def doubt(self, recipe: Recipe | None) -> str:
        """Why a trial of the recipe, or else every trial, says nothing about the script; empty if it does."""
        if recipe is None:
            return next(iter(self._doubts.values()), "") if all(self._doubts.values()) else ""
        return self._doubts[start] if (start := self._start(recipe)) else ""

    def _start(self, recipe: Recipe) -> Start | None:
        starts = self._repeater.starts(recipe)[-1 if self._trouble else 0 :]
        return next((start for start in starts if not self._doubt_of(start)), starts[0] if starts else None)

    def _doubt_of(self, start: Start) -> str:
        if start not in self._doubts:
            self._doubts[start] = _NOT_HERE.format(self._trouble) if self._trouble else self._doubted(start)
            startup.release_memory()
        return self._doubts[start]

    def _lowered(self, start: Start, applying: RecipeApplier) -> list[Recording]:
        if not self._trouble:
            return self._repeater.lowered(start, applying)
        names = [each.method for each in self._lowerers]
        methods = {name: (self._repeater.program(start, name), self._repeater.calibration(name)) for name in names}
        return list(map(lowering.lower(methods, backend_for(applying.recipe)).__getitem__, names))

    def _doubted(self, start: Start) -> str:
        self._progress("backend", "repeating the script's lowering unchanged")
        unchanged = partial(self._lowered, start, RecipeApplier(self._job.recipe))
        if failure := self._unfinished:
            crash = SubgraphRunner(self._lowerers[0], self._job).attempted(lambda: bool(unchanged()))
            same = isinstance(crash, Crash) and crash.like(Crash(failure.reason or "", killed=failure.reason is None))
            return "" if same else "Repeating the recorded calls of your script does not give its failure."
        try:
            again = unchanged()  # not in a fork: it loads what every trial needs, and has the script's threads
        except Exception as error:
            return f"Repeating the recorded calls of your script fails with {one_line(error)}."
        recording, own = again[0], self._lowerers[0].recording
        if recording.pte is not None and (recording.pte, recording.data) == (own.pte, own.data):
            return ""
        # Calibrating anew can change a scale's last bit. Then the calls after it are held to the script's own graph.
        pairs = ((new.reference, old.recording.reference) for new, old in zip(again, self._lowerers, strict=True))
        requantized = start == "export" and "lower" in self._repeater.starts()
        if requantized and all(equal_but_for_last_bits(*pair) for pair in pairs):
            return self._doubt_of("lower")
        # Some compilers never give the same bytes twice, and a trial writes no debug files.
        same_files = dict(recording.data).keys() == dict(own.data).keys()
        same_operators = list(map(_operators, again)) == [_operators(each.recording) for each in self._lowerers]
        if same_files and same_operators and self._runs_alike(again):
            return ""
        if start == "export" and self._repeater.lost_calibration:
            return f"{_ANOTHER}: opdrift keeps at most {size(limits.MAX_CALIBRATION_BYTES)} of calibration data."
        return f"{_ANOTHER}. The script may change a graph, its weights or the backend outside those calls."

    def _runs_alike(self, again: Sequence[Recording]) -> bool:
        """Whether it gives the very outputs of the script's program on every sample, or fails as that does."""

        def outputs(progress: Progress) -> dict[str, bytes]:
            with _checking(self._job, self._route, progress, again) as (_, folder):
                return _outputs_digests(folder)

        failed, found = self._report.verdict == "error", self._attempt(outputs)
        if failed or isinstance(found, Died):
            return failed and isinstance(found, Died)
        own = _outputs_digests(self._job.folder)
        # One of the two may have kept only the first of a language model's logits.
        return own.keys() == found.keys() and all(own[n] == found[n] for n in own if own[n] and found[n])


def _operators(recording: Recording) -> list[Counter[str]]:
    """Those on the CPU, and those of each partition, with their plain arguments."""
    graphs = (recording.lowered, *(partition.graph for partition in recording.partitions))
    return list(map(operators_of, graphs))


def _outputs_digests(folder: Path) -> dict[str, bytes]:
    """By each sample's file; empty for one without outputs."""
    found = {}
    for file in folder.glob("tensors/*sample-*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names = sorted(fnmatch.filter(tensors.keys(), "output.*.target"))
            found[file.name] = digest(tuple(map(tensors.get_tensor, names))) if names else b""
    return found


def _of(recipe: Recipe, trial: CheckedRecipe, applying: RecipeApplier) -> CheckedRecipe:
    assert trial.report is not None
    return replace(trial, report=replace(trial.report, recipe=recipe), lines=applying.pasted.snippet.text)


def _checked(job: Job, route: Route, progress: Progress, kept: Path, again: Sequence[Recording] = ()) -> CheckedRecipe:
    with _checking(job, route, progress, again) as (report, folder):
        if job.subject.measures and not job.settings.goal:
            report = pickling.loads(job.subject.measures).measured(report, folder)
        for file in shipped_files(folder):
            shutil.move(file, kept / file.name.replace("model.pte", FIXED))
        return CheckedRecipe(report, tuple(kept.iterdir()))


@contextmanager
def _checking(job: Job, route: Route, progress: Progress, again: Sequence[Recording]) -> Iterator[tuple[Report, Path]]:
    """A check, and its folder. `again` takes the place of the script's own lowering."""
    with tempfile.TemporaryDirectory() as folder:
        own, source = job.with_workspace(folder=Path(folder), gather=False), partial(script.methods, again=again)
        yield pipeline.diagnose(own, replace(route, narrows=False), progress, source if again else None), Path(folder)
