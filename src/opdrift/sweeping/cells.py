"""One model on one target at one precision: its check, and the stamp that lets a later sweep keep the result."""

import functools
import hashlib
import platform
import signal
from collections.abc import Collection
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import msgspec

from opdrift import backends, bundle, checking, staging
from opdrift.checking import Job
from opdrift.errors import BadInput
from opdrift.report import Report
from opdrift.sweeping import reads
from opdrift.worker import client
from opdrift.worker.isolation import cause_of_death
from opdrift.worker.messages import Progress

STAMP = "artifacts/sweep.json"
ATTEMPTS = 3


class Lost(Exception):
    """No result came, through no fault of the input. The message says why."""


@dataclass(frozen=True)
class Cell:
    name: str
    """The model's, in the table and on disk."""
    job: Job
    """Its paths are absolute."""
    include: tuple[Path, ...] = ()
    """What the user says that the model needs."""
    files: tuple[Path, ...] = ()
    """All that it is known to need."""
    digest: str = ""
    """Of the job and those files."""

    @property
    def bundle(self) -> str:
        return f"{self.name}/{self.job.recipe.target}-{self.job.recipe.precision}"


@dataclass(frozen=True)
class Stamp:
    """What a bundle was made of. It lies inside the bundle, so the two are replaced together."""

    digest: str
    installation: str
    reads: dict[str, reads.Mark]


@functools.cache
def installation() -> str:
    """A digest of this machine's versions. All packages count, since a model can come from any."""
    packages = sorted({f"{found.name} {found.version}" for found in metadata.distributions()})
    sdks = [target.notes for target in backends.targets().values()]
    return hashlib.sha256(
        msgspec.json.encode([platform.python_version(), platform.machine(), packages, sdks])
    ).hexdigest()


def examine(cell: Cell, folder: Path, progress: Progress, note_reads: bool) -> Report:
    """Fill the empty folder with all but the report."""
    recipe = cell.job.recipe
    options = backends.recipe_for(recipe.target, recipe.precision, recipe.options).options
    job = replace(cell.job, recipe=replace(recipe, options=options), folder=folder)
    opened: dict[str, reads.Mark] | None = {}
    if note_reads:
        _ask("start", job)
    report = checking.examine(job, progress)
    if note_reads:
        opened = _ask("collect", job)
    # A failure may pass, and of a worker that died it is not known what it read.
    if opened is not None and report.verdict != "error" and not was_killed(report):
        (folder / STAMP).write_bytes(msgspec.json.encode(Stamp(cell.digest, installation(), opened)))
    return report


def check(task: tuple[Cell, Path], progress: Progress) -> None:
    """Make the empty folder the cell's bundle."""
    cell, folder = task
    staging.seal(folder, examine(cell, folder, progress, note_reads=True))


def was_killed(report: Report) -> bool:
    """Whether its worker was ended from outside, which says nothing about the model."""
    said = (*report.notes, *(finding.summary for finding in report.findings))
    return any(cause_of_death(-signal.SIGKILL) in sentence for sentence in said)


def kept(cell: Cell, folder: Path, installations: Collection[str]) -> Report | None:
    """The report in the folder, if it is whole and nothing that it was made of has changed."""
    try:
        source = bundle.Bundle(folder)
        stamp, report = msgspec.json.decode(source.read(STAMP), type=Stamp), source.report()
    except (BadInput, msgspec.DecodeError, UnicodeDecodeError):
        return None
    same = stamp.digest == cell.digest and stamp.installation in installations
    unchanged = same and all(reads.mark(name) == mark for name, mark in stamp.reads.items())
    return report if unchanged and all((folder / name).is_file() for name in report.files) else None


def _ask(function: str, job: Job) -> dict[str, reads.Mark] | None:
    try:
        answer: dict[str, reads.Mark] | None = checking.in_worker(f"{reads.__name__}:{function}", job)
    except client.WorkerFailed:
        return None
    return answer
