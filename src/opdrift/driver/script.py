"""Runs a user's script, and makes a bundle of each lowering that their own code made."""

import os
import pickle
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from opdrift import bundle
from opdrift.bundle import kept_lowering, staging
from opdrift.bundle.measures import Measures
from opdrift.core import capture_folder, children, targets
from opdrift.core.capture_folder import Captured
from opdrift.core.errors import BadInput, Interrupted
from opdrift.core.job import Job, Route
from opdrift.core.progress import Progress, quietly
from opdrift.core.recipe import Recipe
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


@contextmanager
def launched(
    job: Job,
    words: Sequence[str],
    most_samples: int | None,
    decode: int | None,
    recipes: Sequence[Recipe],
    stdout: int | None,
) -> Iterator[tuple[int, list[Captured]]]:
    """Run the script to its end. Gives its exit status and its lowerings. `words` are what follows `python`."""
    with children.scratch() as root:
        if job.workspace.runner:
            (root / capture_folder.RUNNER_MARK).touch()
        (root / capture_folder.REQUEST).write_bytes(pickle.dumps((job, most_samples, decode, recipes)))
        launch = [sys.executable, "-m", "opdrift.engine.capture.launch", str(root), *words]
        with children.started(launch, env=os.environ | _environment(), stdout=stdout) as process:
            status = process.wait()
        yield status, capture_folder.lowerings(root, failed=status != 0)


def misfits(files: Sequence[Path], recipes: Sequence[Recipe], lowerings: Sequence[Captured]) -> list[BadInput]:
    """An error for each recipe that the script's files lack."""
    reasons = (_unapplied(number, recipe, lowerings) for number, recipe in enumerate(recipes))
    way_out = (
        "Do not take the script's files for fixed. `opdrift run --fix` finds a recipe for the script as it is now."
    )
    return [
        BadInput(f"{f}: does not fit this script: {why}. {way_out}")
        for f, why in zip(files, reasons, strict=True)
        if why
    ]


def _unapplied(number: int, recipe: Recipe, lowerings: Sequence[Captured]) -> str | None:
    known = [each.description() for each in lowerings if each.refusal is None]
    made = [each.recipe for each in known if each.applied == number]
    if not made:
        return next(
            filter(None, (each.unapplied for each in known)), "the script did not make the lowering that it is for"
        )
    delegate = targets.find(recipe.target).delegate
    if not any(targets.find(own.target).delegate == delegate and own.precision == recipe.precision for own in made):
        meant, own = (f"{each.target} in {each.precision}" for each in (recipe, made[0]))
        return f"it is for {meant}, and the script lowers for {own}"
    return None


def _environment() -> dict[str, str]:
    """A vendor's libraries have to be on the path as the process starts."""
    usable = (
        target for target in targets.installed().values() if target.delegate and not target.obstacle(running=False)
    )
    return {name: value for target in usable for name, value in target.environment().items()}


def diagnose(
    job: Job,
    lowerings: list[Captured],
    out: Path,
    measures: Measures,
    progress: Progress = quietly,
    remedies: Iterable[pipeline.Remedy] = (),
    decode: int | None = None,
    command: Sequence[str] = (),
) -> list[Outcome]:
    """`out` becomes the one lowering's bundle, or the parent of several. With none to write, it stays as it is."""
    outcomes: list[Outcome] = []
    with suppress(_NoBundle), staging.staged(out, _BUNDLES) as parent:
        for position, captured in enumerate(lowerings):
            name = f"lowering-{position + 1}" if lowerings[1:] else ""
            (folder := parent / name).mkdir(exist_ok=True)
            try:
                own = job.for_lowering(captured, decode).with_workspace(folder=folder)
                with pipeline.keeping(folder, measures, name), pipeline.sharing(own) as own:
                    report = _examined(own, captured, progress, remedies, tuple(command))
                    with pipeline.having(report):
                        outcomes.append((out / name, finish(folder, report, measures)))
            except KeyboardInterrupt as interrupt:
                stop = Interrupted.of(interrupt)
                if not stop.bundles:
                    shutil.rmtree(folder)
                whole = {place.relative_to(out): each for place, each in outcomes if isinstance(each, Report)}
                stop.bundles = whole | stop.bundles
                raise stop from None
            except BadInput as refusal:
                shutil.rmtree(folder)
                outcomes.append((out / name, refusal))
        if not any(isinstance(result, Report) for _, result in outcomes):
            raise _NoBundle
    return outcomes


def _examined(
    job: Job, captured: Captured, progress: Progress, remedies: Iterable[pipeline.Remedy], command: tuple[str, ...]
) -> Report:
    if job.subject.inputs:
        captured.inputs_mark.touch()
    report = replace(pipeline.examine(job, Route(captured), progress), command=command)
    # Without a finding, only a stricter goal can call for a search, and that needs a quantizer to change.
    prepares = job.recipe.lowering and "prepare" in job.recipe.lowering.calls
    if report.findings or prepares:
        with pipeline.having(report):
            kept_lowering.store(captured, job.folder)
    return pipeline.remedied(job, report, Route(captured), progress, remedies)


class _NoBundle(Exception):
    pass
