"""Makes a bundle of each lowering that was captured. Nothing here imports torch."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from opdrift import backends, bundle, checking, listing, staging
from opdrift.capturing.folder import Captured
from opdrift.errors import BadInput
from opdrift.report import Report
from opdrift.task import Task
from opdrift.worker import client
from opdrift.worker.messages import Progress, quietly

Outcome = tuple[Path, Report | BadInput]


def _listed(out: Path) -> Iterable[str]:
    if (out / bundle.REPORT).exists():
        return bundle.load(out).files
    return [f"{each.name}/{name}" for each in out.glob("lowering-*") for name in bundle.load(each).files]


_BUNDLES = staging.Kind("a bundle", _listed)


def require_room(out: Path) -> None:
    staging.refuse_unless_replaceable(out, _BUNDLES)


def diagnose(
    job: checking.Job, lowerings: list[Captured], out: Path, task: Task, progress: Progress = quietly
) -> list[Outcome]:
    """`out` becomes the one lowering's bundle, or the parent of several. With none to write, it stays as it is."""
    outcomes: list[Outcome] = []
    with suppress(_NoBundle), staging.staged(out, _BUNDLES) as parent:
        for captured in lowerings:
            name = captured.folder.name if lowerings[1:] else ""
            (folder := parent / name).mkdir(exist_ok=True)
            try:
                if captured.refusal is not None:
                    raise BadInput(f"{job.name}: lowering {captured.number} cannot be diagnosed: {captured.refusal}")
                recipe = replace(captured.manifest().recipe, reading=job.recipe.reading)
                report = _examine(replace(job, recipe=recipe, folder=folder), captured, progress)
                report = task.measured(replace(report, listing=listing.around(report)), folder)
                outcomes.append((out / name, staging.seal(folder, report)))
            except BadInput as refusal:
                shutil.rmtree(folder)
                outcomes.append((out / name, refusal))
        if not any(isinstance(result, Report) for _, result in outcomes):
            raise _NoBundle
    return outcomes


class _NoBundle(Exception):
    pass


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
