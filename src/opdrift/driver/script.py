"""Runs a user's script, and makes a bundle of each lowering that their own code made."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from opdrift import bundle
from opdrift.bundle import staging, trust
from opdrift.bundle.measures import Measures
from opdrift.core import capture_folder, targets
from opdrift.core.capture_folder import Captured
from opdrift.core.errors import BadInput
from opdrift.core.isolation import Progress, quietly
from opdrift.core.job import COMMAND, Job, Route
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


@dataclass(frozen=True)
class Command:
    """How a script was run. A bundle keeps it, so that `reduce` and `fix` can run the script again."""

    words: tuple[str, ...]
    """What follows `python`."""
    directory: str
    most_samples: int | None
    inputs: str | None = None
    lowering: int = 0
    """The bundle's place among the script's lowerings, from 0."""


@contextmanager
def capture_place(fixing: bool) -> Iterator[tuple[Path, int | None]]:
    """The folder for a script's lowerings. If `fixing`, also the pipe whose end lets its waiting copies go."""
    with tempfile.TemporaryDirectory(prefix="opdrift-", ignore_cleanup_errors=True) as root, ExitStack() as pipe:
        ends = os.pipe() if fixing else ()
        for end in ends:
            pipe.callback(os.close, end)
        yield Path(root), ends[0] if ends else None


@contextmanager
def launched(
    job: Job, command: Command, decode: int | None, fixing: bool, stdout: int | None
) -> Iterator[tuple[int, list[Captured]]]:
    """Run the script to its end. Gives its exit status and its lowerings."""
    with capture_place(fixing) as (root, lifeline):
        if job.workspace.runner:
            (root / capture_folder.RUNNER_MARK).touch()
        (root / capture_folder.REQUEST).write_bytes(pickle.dumps((job, command.most_samples, decode)))
        launch = ["-m", "opdrift.engine.capture.launch", str(root), str(lifeline or -1)]
        status = subprocess.call(
            [sys.executable, *launch, *command.words],
            cwd=command.directory,
            env=os.environ | _environment(),
            stdout=stdout,
            pass_fds=[lifeline] if lifeline else [],
        )
        yield status, capture_folder.lowerings(root, failed=status != 0)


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
    command: Command | None = None,
) -> list[Outcome]:
    """`out` becomes the one lowering's bundle, or the parent of several. With none to write, it stays as it is."""
    outcomes: list[Outcome] = []
    with suppress(_NoBundle), staging.staged(out, _BUNDLES) as parent:
        for position, captured in enumerate(lowerings):
            name = f"lowering-{position + 1}" if lowerings[1:] else ""
            (folder := parent / name).mkdir(exist_ok=True)
            try:
                own = job.for_lowering(captured, decode).with_workspace(folder=folder)
                report = pipeline.examine(own, Route(captured), progress, remedies)
                if command:
                    (folder / COMMAND).write_bytes(bundle.encode(replace(command, lowering=position)))
                    trust.mark(folder, [COMMAND])
                outcomes.append((out / name, finish(folder, report, measures)))
            except BadInput as refusal:
                shutil.rmtree(folder)
                outcomes.append((out / name, refusal))
        if not any(isinstance(result, Report) for _, result in outcomes):
            raise _NoBundle
    return outcomes


class _NoBundle(Exception):
    pass
