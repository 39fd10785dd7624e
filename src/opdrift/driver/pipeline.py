"""The pipeline as a command sees it: stage a bundle, have the worker fill it, cope with a failure, and finish it."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from opdrift.bundle import manifests, recipes, staging
from opdrift.bundle.manifests import DumpIndex, InputSet, Kit, Manifest
from opdrift.bundle.measures import Measures
from opdrift.core import children, targets, words, worker
from opdrift.core.errors import BadInput, Interrupted
from opdrift.core.failure import Failure
from opdrift.core.job import LOG, RECIPE, SNIPPET, TEXT, Job, Route, Work, fixed_files
from opdrift.core.progress import Progress, Status, quietly, tell
from opdrift.core.report import Finding, Report, noted, without_idle_stages
from opdrift.core.targets import Option
from opdrift.driver import failure_report, finishing, gathering, packing
from opdrift.driver.finishing import finish

Remedy = Callable[[Job, Report, Route, Progress], Report]
Sealed = TypeVar("Sealed", Kit, DumpIndex, InputSet)
_ON_DEVICE = "it was found on a device, so give --runner to try it there"


def call(
    work: Work,
    job: Job,
    *arguments: object,
    progress: Progress = quietly,
    route: Route | None = None,
) -> Any:
    """The one way to the worker: `work(job, *arguments)`. Raises `WorkerFailed` if that raises, crashes or hangs."""
    used = [*(route.more_targets if route else ()), targets.find(job.recipe.target)]
    try:
        return worker.call(
            "opdrift.engine.jobs:do",
            work,
            job,
            arguments,
            log=job.folder / LOG,
            environment={name: value for target in used for name, value in target.environment().items()},
            timeout=job.workspace.timeout,
            progress=progress,
            warm_up="opdrift.engine.jobs:warm_up",
            max_memory=job.workspace.max_memory,
        )
    except worker.OverLimit as over:
        reason = f"needs more than the {words.size(job.workspace.max_memory or 0)} of --max-memory"
        if work in ("locate", "reduce", "fix", "try_cases"):  # the findings so far stay
            raise worker.WorkerFailed(over.activity, Failure(f"it {reason}.")) from None
        raise BadInput(
            f"{job.subject}: {reason}, and was stopped while {over.activity.doing}. "
            "Allow more, use smaller inputs, or check a part of the model."
        ) from None


def check(
    job: Job,
    out: Path,
    progress: Progress = quietly,
    measures: Measures | None = None,
    route: Route = Route(),  # noqa: B008
    remedies: Iterable[Remedy] = (),
) -> Report:
    """Diagnose the job and write its bundle. A failure to lower or run is a report too."""
    if job.workspace.gather:
        packing.refuse_unless_replaceable(packing.beside(out))
    with staging.staged(out) as folder, keeping(folder, measures), sharing(job) as job:
        job, summary = job.with_workspace(folder=folder), None
        report = examine(job, route, progress, remedies)
        with having(report):
            if job.workspace.gather:
                progress("backend", "gathering")
                summary = gathering.complete(
                    folder, gathering.Provenance.of_file(job.subject.model, not report.findings)
                )
            report = finish(folder, report, measures, summary)
    if job.workspace.gather:
        packing.pack(out, packing.beside(out))
    return report


@contextmanager
def keeping(folder: Path, measures: Measures | None = None, name: str = "") -> Iterator[None]:
    """If the block is interrupted, make the staged folder a bundle of what it had found."""
    try:
        yield
    except Interrupted as stop:
        if stop.report:
            stop.bundles[Path(name)] = finish(folder, replace(stop.report, interrupted=True), measures)
        raise


@contextmanager
def having(report: Report) -> Iterator[None]:
    """If the block is interrupted, this report is kept, unless the block has got further."""
    try:
        yield
    except KeyboardInterrupt as stop:
        raise Interrupted(Interrupted.of(stop).report or report) from None


@contextmanager
def sharing(job: Job) -> Iterator[Job]:
    """The job with a folder for what its check and the attempts of its search have in common."""
    with nullcontext(job.workspace.shared) if job.workspace.shared else children.scratch() as folder:
        yield job.with_workspace(shared=folder)


def examine(
    job: Job,
    route: Route = Route(),  # noqa: B008
    progress: Progress = quietly,
    remedies: Iterable[Remedy] = (),
) -> Report:
    """Fill the job's folder with tensors and artifacts, and return the report for it."""

    def diagnosed(way: Route) -> Report:
        # A backend may need what it noted while lowering, which a cached recording has only beside its taps.
        own = job if way.watched else job.with_workspace(cache=False)
        found: Report = call("diagnose", own, way, progress=progress, route=way)
        return found

    def locate(finding: Finding, failure: Failure) -> Finding | None:
        found: Finding | None = call("locate", job, finding, failure, route, progress=progress, route=route)
        return found

    try:
        if route.captured and (unfinished := route.captured.unfinished):
            raise failure_report.in_script(job, unfinished)
        report = diagnosed(route)
    except worker.WorkerFailed as failed:
        progress(failed.stage, Status())  # the pass that it was in is over
        tell(progress, (unlocated := failure_report.unlocated(job, route, failed)).findings)
        with having(unlocated):
            report = failure_report.after_failure(job, route, failed, diagnosed, locate)
    # The recipe may have come from the very bundle that this one replaces.
    if not job.recipe.is_default:
        recipes.write(job.recipe, job.folder)
    if job.subject.text:
        (job.folder / TEXT).write_bytes(msgspec.json.encode(job.subject.text))
    report = replace(without_idle_stages(report), listing=finishing.listing(report))
    return remedied(job, report, route, progress, remedies)


def remedied(job: Job, report: Report, route: Route, progress: Progress, remedies: Iterable[Remedy]) -> Report:
    for remedy in remedies if report.findings or job.workspace.max_size else ():
        tell(progress, report.findings)
        with having(report), sharing(job) as own:
            report = remedy(own, report, route, progress)
    return report


def remedies(reduce: bool, fix: bool, max_size: int | None = None) -> list[Remedy]:
    if max_size and not fix:
        raise BadInput("--max-size is for the search for a fix. Add --fix, or leave it out.")
    return [remedy for remedy, wanted in ((reduced, reduce), (fixed, fix)) if wanted]


def checked_again(job: Job, report: Report, route: Route, progress: Progress = quietly) -> Report:
    """A bundle's report under the job's other limits. Its files for the old findings go."""
    shutil.rmtree(job.folder / "repro", ignore_errors=True)
    exported = tuple(replace(finding, tensors=None) for finding in report.findings if finding.stage == "export")
    for stale in [
        *job.folder.glob("tensors/*finding-*"),
        *fixed_files(job.folder),
        job.folder / SNIPPET,
        job.folder / RECIPE,
    ]:
        stale.unlink(missing_ok=True)
    again = examine(job, route, progress)
    if route.captured:
        return replace(again, command=report.command)
    # A bundle's program has no eager module, and its source files may have changed.
    return replace(
        again,
        verdict="diverged" if exported and again.verdict == "clean" else again.verdict,
        findings=(*again.findings, *exported),
        not_checked=tuple(stage for stage in again.not_checked if stage != "export" or stage in report.not_checked),
        stages=(*(quality for quality in report.stages if quality.stage == "export"), *again.stages),
        listing=report.listing,
        measures=(*again.measures, *(each for each in report.measures if each.name not in words.OF_PREDICTIONS)),
    )


def reduced(job: Job, report: Report, route: Route, progress: Progress = quietly) -> Report:
    """The report with reproducers, which are written into the job's folder."""
    shutil.rmtree(job.folder / "repro", ignore_errors=True)
    if not report.findings:
        return report
    notes = tuple(note for note in report.notes if note not in words.no_reproducers(report))
    bare = tuple(replace(finding, reproducer=None, no_reproducer=None) for finding in report.findings)
    report = replace(report, findings=bare, notes=notes, interrupted=False)
    try:
        report = call("reduce", job, report, route, progress=progress, route=route)
        if report.on_device and Option.DEVICE not in job.recipe.options and not job.workspace.runner:
            unseen = (each if each.reproducer else replace(each, no_reproducer=_ON_DEVICE) for each in report.findings)
            report = replace(report, findings=tuple(unseen))
    except worker.WorkerFailed as failure:
        reason = str(failure).rstrip(".")
        report = replace(report, findings=tuple(replace(each, no_reproducer=reason) for each in bare))
    return noted(report, *words.no_reproducers(report))


def fixed(job: Job, report: Report, route: Route, progress: Progress = quietly) -> Report:
    """The report with the best fix that was found. Its recipe is written into the job's folder."""
    if report.on_device and Option.DEVICE not in job.recipe.options and not job.workspace.runner:
        return noted(
            report, "A fix for a device's findings must be proved on it: give --runner, or check with --device."
        )
    try:
        mended: Report = call("fix", job, replace(report, interrupted=False), route, progress=progress, route=route)
    except worker.WorkerFailed as failure:
        return noted(report, f"No fix could be looked for. {failure}")
    except Interrupted as stop:
        if stop.report:
            _write_fix(job.folder, stop.report)
        raise
    _write_fix(job.folder, mended)
    return replace(mended, notes=tuple(dict.fromkeys(mended.notes)))


def _write_fix(folder: Path, report: Report) -> None:
    if report.fix and report.fix.recipe:
        recipes.write(report.fix.recipe, folder)
    elif report.recipe.is_default:
        (folder / RECIPE).unlink(missing_ok=True)
    else:
        recipes.write(report.recipe, folder)
    (folder / SNIPPET).unlink(missing_ok=True)
    if report.fix and report.fix.snippet:
        (folder / SNIPPET).write_text(f"{report.fix.snippet}\n", encoding="utf-8")


def write(
    manifest: Manifest[Sealed], out: Path, work: Work, job: Job, *arguments: object, progress: Progress
) -> Sealed:
    """Have the worker fill a folder that is no bundle. After a failure, `WorkerFailed` has the log."""
    with staging.staged(out, manifest.kind) as folder:
        try:
            content: Sealed = call(work, job.with_workspace(folder=folder), *arguments, progress=progress)
        except worker.WorkerFailed as failure:
            with tempfile.NamedTemporaryFile(prefix="opdrift-", suffix=".log", delete=False) as log:
                shutil.copyfile(folder / LOG, log.name)
            failure.log = Path(log.name)
            raise
        if manifest is manifests.INPUTS:  # this folder is pushed to a board as it is
            shutil.rmtree((folder / LOG).parent)
        return manifest.seal(folder, content)
