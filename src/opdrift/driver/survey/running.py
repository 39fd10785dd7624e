"""Takes a survey from its samples to its page. What is known is on disk within seconds, so it can resume."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from opdrift import bundle
from opdrift.bundle import staging, survey_folder, sweep_folder
from opdrift.bundle.survey_folder import FAULTS, FORMAT, Column, Survey, SurveyFault
from opdrift.core import targets, worker
from opdrift.core.errors import BadInput
from opdrift.core.job import Job, blank_report
from opdrift.core.progress import quietly
from opdrift.core.reads import Marks
from opdrift.core.recipe import Recipe
from opdrift.core.survey import Catalogue, Drawn, Planned, Trial
from opdrift.driver.survey import tasks
from opdrift.driver.survey.faults import Results
from opdrift.driver.survey.schedule import Schedule
from opdrift.driver.sweep import cluster
from opdrift.driver.sweep.cells import ATTEMPTS, Lost
from opdrift.driver.sweep.lanes import Local
from opdrift.driver.sweep.running import Machines
from opdrift.render import survey_table, terminal

_CHECK_SECONDS = 20.0
"""What a fault's check and reproducer are expected to take, until that has been measured."""
_SHARE_FOR_CRASHES = 0.15
_SAVE_SECONDS = 5.0


@dataclass(frozen=True)
class Request:
    jobs: Sequence[Job]
    """One for each target and precision."""
    out: Path
    seconds: float
    operators: Sequence[str] = ()
    per_operator: int | None = None
    seed: int = 0
    like: Path | None = None
    fresh: bool = False
    reproducers: bool = True


def survey(request: Request, machines: Machines, told: Callable[[str], None]) -> Survey:
    end = time.monotonic() + request.seconds
    with ThreadPoolExecutor(machines.queue) as threads:
        try:
            whole = _earlier(request, machines)
            told("drawing samples")
            catalogue = _catalogue(request, machines, threads)
            whole = _without_stale(_of_these_samples(whole, request, catalogue), request, machines)
            for number, job in enumerate(request.jobs):
                share = (end - time.monotonic()) / (len(request.jobs) - number)
                whole = _OneTarget(request, job, whole, catalogue.samples, machines).run(threads, share, told)
            return whole
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            machines.close()


def _catalogue(request: Request, machines: Machines, threads: ThreadPoolExecutor) -> Catalogue:
    job, local = request.jobs[0], isinstance(machines, Local)
    if request.like or not local:
        job = job.with_settings(recipe=Recipe(targets.PORTABLE, "fp32")).with_subject(model=request.like or Path())
    arguments = job, bool(request.like), request.operators, request.seed
    try:
        # A lane stays warm for the cases, but a cluster has neither the user's model nor, perhaps, the extra.
        catalogue: Catalogue = (
            threads.submit(machines.call, tasks.draw, *arguments).result() if local else tasks.draw(*arguments, quietly)
        )
    except (Lost, worker.WorkerFailed) as failure:
        moved = "If an import failed, this release of PyTorch may have moved OpInfo."
        way_out = "`opdrift check` tells why." if request.like else moved
        raise BadInput(f"{request.like or 'OpInfo'}: no samples could be drawn ({failure}). {way_out}") from None
    finally:
        worker.stop()
    if not catalogue.samples:
        raise BadInput(
            f"{request.like or ' '.join(request.operators)}: has no sample that can be compared. "
            "Those that are random, empty, complex or not finite are left out, as are reshapes. Choose other operators."
        )
    return catalogue


def _earlier(request: Request, machines: Machines) -> Survey:
    """What the folder holds that can be kept."""
    if request.fresh or not survey_folder.is_survey(request.out):
        return Survey(FORMAT, request.seed)
    earlier = survey_folder.load(request.out)
    if earlier.seed != request.seed:
        raise _unlike(request, f"with --seed {earlier.seed}")
    for column in earlier.columns:
        for job in (job for job in request.jobs if (job.recipe.target, job.recipe.precision) == column.key):
            if (column.options, column.tolerances) != (job.recipe.options, job.settings.tolerances):
                raise _unlike(request, f"of {column.target} with other options or tolerances")
            if column.installation not in machines.installations:
                raise _unlike(request, f"of {column.target} with other packages, or another PYTHONPATH")
    return earlier


def _of_these_samples(earlier: Survey, request: Request, catalogue: Catalogue) -> Survey:
    model = catalogue.samples[0].model
    if earlier.columns and earlier.like != model:
        raise _unlike(request, "of another model or other inputs" if earlier.like else "of OpInfo's samples")
    if request.fresh:
        _require_only_bundles(request.out)
        shutil.rmtree(request.out / FAULTS, ignore_errors=True)
    return replace(earlier, like=model, operators=catalogue.operators)


def _without_stale(earlier: Survey, request: Request, machines: Machines) -> Survey:
    """A target whose code has changed starts over. What was known of it moves aside, where `diff` can read it."""
    asked = {(job.recipe.target, job.recipe.precision) for job in request.jobs}
    tried = (each for each in earlier.columns if each.key in asked and earlier.counts(each))
    if not (stale := {each.key for each in tried if not (each.sources and machines.unchanged(each.sources))}):
        return earlier
    old, kept = (_part(earlier, keys) for keys in (stale, {each.key for each in earlier.columns} - stale))
    (aside := staging.free_name(request.out / "survey", "earlier")).mkdir()
    _publish(old, aside)
    for folder in (fault.bundle for fault in old.faults if fault.bundle and (request.out / fault.bundle).is_dir()):
        (aside / FAULTS).mkdir(exist_ok=True)
        (request.out / FAULTS / Path(folder).name).rename(aside / FAULTS / Path(folder).name)
    _publish(kept, request.out)
    names = ", ".join(" ".join(key) for key in sorted(stale))
    terminal.say(
        f"opdrift: The code behind {names} has changed, so that starts over. See {aside} for what it gave.", stderr=True
    )
    return kept


def _part(whole: Survey, keys: Collection[tuple[str, str]]) -> Survey:
    parts = {name: getattr(whole, name) for name in ("columns", "faults", "cases")}
    own: dict[str, Any] = {n: tuple(e for e in each if (e.target, e.precision) in keys) for n, each in parts.items()}
    return replace(whole, **own)


def _publish(whole: Survey, out: Path) -> None:
    sweep_folder.write(out, survey_folder.TABLE, bundle.encode(whole))
    sweep_folder.write(out, sweep_folder.PAGE, survey_table.page(whole))


def _require_only_bundles(out: Path) -> None:
    """Refuses if a file of the user's lies among the bundles."""

    def listed(faults: Path) -> list[str]:
        bundles = (each.parent for each in faults.glob(f"*/{bundle.REPORT}"))
        return [f"{each.name}/{name}" for each in bundles for name in bundle.load(each).files]

    staging.refuse_unless_replaceable(out / FAULTS, staging.FolderKind("a survey", listed))


def _unlike(request: Request, how: str) -> BadInput:
    return BadInput(f"{request.out}: holds a survey {how}. Choose another --out, or add --fresh to replace it.")


class _OneTarget:
    def __init__(self, request: Request, job: Job, whole: Survey, drawn: Sequence[Drawn], machines: Machines) -> None:
        self._request, self._job, self._whole, self._machines = request, job, whole, machines
        recipe, made_with = job.recipe, (blank_report(job).versions, min(machines.installations))
        column = Column(recipe.target, recipe.precision, dict(recipe.options), *made_with, job.settings.tolerances)
        self._results = Results(next((each for each in whole.columns if each.key == column.key), column), whole)
        self._schedule = Schedule(drawn, self._results.cases.values(), request.per_operator)
        self._checking: set[str] = set()
        self._check_seconds, self._for_crashes = [_CHECK_SECONDS], 0.0
        self._running: dict[Future[Any], Callable[[Any], None]] = {}
        self._under_way = self._batches = self._finished = 0
        self._left_before, self._sources = self._results.column.left, dict(self._results.column.sources)
        self._interrupted = False

    def run(self, threads: ThreadPoolExecutor, seconds: float, told: Callable[[str], None]) -> Survey:
        start = saved = time.monotonic()
        before = self._results.column.seconds
        try:
            while True:
                while len(self._running) < self._machines.slots:
                    if not self._start(threads, start + seconds - time.monotonic(), seconds):
                        break
                if not self._running:
                    break
                for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                    self._running.pop(future)(future.result())
                column, cases, faults = self._results.column, self._results.cases, self._results.faults
                told(f"{column.target} {column.precision}: {len(cases):,} cases, {len(faults)} faults")
                if time.monotonic() > saved + _SAVE_SECONDS:
                    self._save(before + (saved := time.monotonic()) - start)
        except KeyboardInterrupt:
            self._interrupted = True
            raise
        finally:
            self._save(before + time.monotonic() - start)
        return self._whole

    def _start(self, threads: ThreadPoolExecutor, left: float, budget: float) -> bool:
        """Cases come first, until the time that is left is needed for the reproducers of the faults so far."""
        waiting = sorted(self._waiting(), key=lambda pair: pair[0].verdict == "crashed")
        counts = Counter(fault.verdict == "crashed" for fault, _ in waiting)
        each = sum(self._check_seconds) / len(self._check_seconds) / self._machines.slots
        needed = counts[False] * each + min(counts[True] * each, _SHARE_FOR_CRASHES * budget)
        if (left > needed or not self._batches) and (batch := self._schedule.batch()):
            self._batches += 1
            self._under_way += len(batch)
            self._running[threads.submit(self._trials, batch)] = partial(self._tried, batch)
        elif waiting and (left > 0 or counts[False] or self._for_crashes < _SHARE_FOR_CRASHES * budget):
            fault, planned = waiting[0]
            self._checking.add(fault.id)
            self._for_crashes += each * (fault.verdict == "crashed")
            done = partial(self._checked, fault.id, planned, time.monotonic())
            self._running[threads.submit(self._attempted, tasks.check_case, planned)] = done
        else:
            return False
        return True

    def _waiting(self) -> list[tuple[SurveyFault, Planned]]:
        """The faults without a reproducer, each with its next case to check."""
        planned, faults = self._schedule.planned, self._results.faults.values() if self._request.reproducers else ()
        cases = ((fault, [planned[n] for n in self._results.unchecked(fault) if n in planned]) for fault in faults)
        return [(fault, own[0]) for fault, own in cases if own and fault.id not in self._checking]

    def _attempted(self, task: Callable[..., Any], argument: object) -> Any:
        """The task's result, or the `Lost` of its last attempt."""
        for _ in range(ATTEMPTS):
            try:
                return self._machines.call(task, self._job, argument)
            except Lost as error:
                lost = error
        return lost

    def _trials(self, batch: Sequence[Planned]) -> list[Trial | None]:
        """A case that takes its whole worker with it, as by using all memory, costs only itself."""
        answer: tuple[list[Trial | None], Marks] | Lost = self._attempted(tasks.try_noting_sources, batch)
        if not isinstance(answer, Lost):
            for name, mark in answer[1].items():
                self._sources.setdefault(name, mark)
            return answer[0]
        if isinstance(idle := self._attempted(tasks.try_cases, []), Lost):
            raise BadInput(
                f"{self._job.recipe.target}: gives no result even without a case ({idle}). `opdrift check` on a small "
                f"model tells whether the target works. What has finished is in {self._request.out}."
            )
        if len(batch) == 1:
            return [Trial("unconfirmed", f"It gave no result in {ATTEMPTS} attempts: {answer}")]
        return [*self._trials(batch[: len(batch) // 2]), *self._trials(batch[len(batch) // 2 :])]

    def _tried(self, batch: Sequence[Planned], trials: Sequence[Trial | None]) -> None:
        self._under_way -= len(batch)
        self._finished += len(batch)
        for planned, trial in zip(batch, trials, strict=True):
            if trial:
                self._results.add(planned, trial)
                self._schedule.note(planned, trial.verdict)

    def _checked(self, fault: str, planned: Planned, start: float, zipped: bytes | Lost | str) -> None:
        self._checking.remove(fault)
        self._check_seconds.append(time.monotonic() - start)
        if not isinstance(zipped, bytes):
            self._results.checked(fault, planned.id, f"Its check gave no result: {zipped}.")
            return
        with staging.staged(place := self._request.out / FAULTS / fault) as folder:
            cluster.receive(zipped, folder)
        self._results.checked(fault, planned.id, bundle.load(place))

    def _save(self, seconds: float) -> None:
        # An earlier run may have chosen more operators than this one.
        left = max(self._schedule.left + self._under_way, self._left_before - self._finished)
        self._results.column = replace(
            self._results.column,
            left=left,
            seconds=round(seconds, 1),
            sources=dict(self._sources),
            interrupted=self._interrupted,
        )
        self._whole = self._results.into(self._whole)
        _publish(self._whole, self._request.out)
