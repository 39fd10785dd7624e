"""Makes a bundle of each lowering that was captured. Nothing here imports torch."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from opdrift import backends, bundle, checking, listing, staging
from opdrift.capturing.folder import Captured
from opdrift.report import Report
from opdrift.task import Task
from opdrift.worker import client
from opdrift.worker.messages import Progress, quietly


def require_room(out: Path) -> None:
    """Refuse before the script runs: `out` may become one bundle, or the parent of several."""
    if not _holds_bundles(out):
        staging.refuse_unless_replaceable(out)


def places(out: Path, lowerings: list[Captured]) -> Iterator[tuple[Captured, Path]]:
    """A single lowering's bundle is `out` itself, unless that holds those of an earlier run with several."""
    if len(lowerings) == 1 and not _holds_bundles(out):
        yield lowerings[0], out
        return
    if (out / bundle.REPORT).exists():
        with staging.staged(out):
            pass  # the earlier run's single bundle gives way
    for number, captured in enumerate(lowerings, 1):
        yield captured, out / f"lowering-{number}"


def _holds_bundles(out: Path) -> bool:
    return (out / "lowering-1" / bundle.REPORT).exists()


def diagnose(job: checking.Job, captured: Captured, out: Path, task: Task, progress: Progress = quietly) -> Report:
    recipe = replace(captured.manifest().recipe, reading=job.recipe.reading)
    with staging.staged(out) as folder:
        report = _examine(replace(job, recipe=recipe, folder=folder), captured, progress)
        return staging.seal(folder, task.measured(replace(report, listing=listing.around(report)), folder))


def _examine(job: checking.Job, captured: Captured, progress: Progress) -> Report:
    environment: dict[str, str] = {}
    for recipe in captured.manifest().recipes.values():
        environment |= backends.find(recipe.target).environment()
    try:
        report: Report = client.call(
            "opdrift.worker.captured:run",
            (job, captured),
            log=job.folder / checking.LOG,
            environment=environment,
            timeout=job.timeout,
            progress=progress,
        )
    except client.WorkerFailed as failure:
        report = replace(checking.failed(job, failure), scripted=True)
        if failure.step.stage == "runtime" and job.on_runtime:
            earlier = _examine(replace(job, on_runtime=False), captured, progress)
            return replace(earlier, verdict="error", findings=(*report.findings, *earlier.findings))
    return report
