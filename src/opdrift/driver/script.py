"""Makes a bundle of each lowering that a user's own code made."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from opdrift import bundle
from opdrift.bundle import staging
from opdrift.bundle.measures import Measures
from opdrift.core import job
from opdrift.core.capture_folder import Captured
from opdrift.core.errors import BadInput
from opdrift.core.isolation import Progress, quietly
from opdrift.core.job import Route
from opdrift.core.report import Report
from opdrift.driver import pipeline
from opdrift.driver.finishing import finish

Outcome = tuple[Path, Report | BadInput]


def _listed(out: Path) -> Iterable[str]:
    if (out / bundle.REPORT).exists():
        return bundle.load(out).files
    return [f"{each.name}/{name}" for each in out.glob("lowering-*") for name in bundle.load(each).files]


_BUNDLES = staging.FolderKind("a bundle", _listed)


def require_room(out: Path) -> None:
    staging.refuse_unless_replaceable(out, _BUNDLES)


def diagnose(
    job: job.Job, lowerings: list[Captured], out: Path, measures: Measures, progress: Progress = quietly
) -> list[Outcome]:
    """`out` becomes the one lowering's bundle, or the parent of several. With none to write, it stays as it is."""
    outcomes: list[Outcome] = []
    with suppress(_NoBundle), staging.staged(out, _BUNDLES) as parent:
        for captured in lowerings:
            name = captured.folder.name if lowerings[1:] else ""
            (folder := parent / name).mkdir(exist_ok=True)
            try:
                if captured.refusal is not None:
                    raise BadInput(f"{job.subject}: lowering {captured.number} cannot be diagnosed: {captured.refusal}")
                recipe = replace(captured.description().recipe, reading=job.recipe.reading)
                own = job.with_settings(recipe=recipe).with_workspace(folder=folder)
                report = pipeline.examine(own, Route(captured), progress)
                outcomes.append((out / name, finish(folder, report, measures)))
            except BadInput as refusal:
                shutil.rmtree(folder)
                outcomes.append((out / name, refusal))
        if not any(isinstance(result, Report) for _, result in outcomes):
            raise _NoBundle
    return outcomes


class _NoBundle(Exception):
    pass
