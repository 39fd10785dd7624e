"""One model on one target at one precision: its check, and the stamp that lets a later sweep keep the result."""

import functools
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import msgspec

from opdrift import bundle
from opdrift.core import reads, targets
from opdrift.core.errors import BadInput
from opdrift.core.job import Job
from opdrift.core.progress import Progress
from opdrift.core.report import Report
from opdrift.driver import finishing, pipeline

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
    """A digest of this machine's versions. All packages count, since a model can come from any.

    So does where they are found: another checkout has the same version.
    """
    each = (f"{found.name} {found.version} {found.read_text('direct_url.json')}" for found in metadata.distributions())
    packages = [os.environ.get("PYTHONPATH"), *sorted(set(each))]
    sdks = [target.notes for target in targets.installed().values()]
    return hashlib.sha256(
        msgspec.json.encode([platform.python_version(), platform.machine(), packages, sdks])
    ).hexdigest()


def in_lane(job: Job, folder: Path) -> Job:
    """The job with this machine's defaults for its target. A target that cannot run here is refused."""
    options = targets.recipe_for(job.recipe.target, job.recipe.precision, job.recipe.options).options
    job = job.with_settings(recipe=replace(job.recipe, options=options))
    return job.with_workspace(folder=folder, shares_machine=True)


@contextmanager
def noting_reads(job: Job) -> Iterator[tuple[Job, dict[str, reads.Mark]]]:
    """The job, and a dictionary that has the files which its work rested on once the block has ended."""
    with tempfile.NamedTemporaryFile(prefix="opdrift-") as noted:
        opened: dict[str, reads.Mark] = {}
        yield job.with_workspace(reads=Path(noted.name)), opened
        opened |= reads.read(Path(noted.name))


def examine(cell: Cell, folder: Path, progress: Progress, copies: Path | None = None) -> Report:
    """Fill the empty folder with all but the report. The cell's digest stands for the files in `copies`."""
    with noting_reads(in_lane(cell.job, folder)) as (job, opened), pipeline.sharing(job) as job:
        report = pipeline.examine(job, progress=progress)
    opened = {name: mark for name, mark in opened.items() if not (copies and Path(name).is_relative_to(copies))}
    # A failure may pass, and of a worker that died it is not known what it read.
    if report.verdict != "error" and not report.killed:
        (folder / STAMP).write_bytes(msgspec.json.encode(Stamp(cell.digest, installation(), opened)))
    return report


def check(cell: Cell, folder: Path, progress: Progress) -> None:
    """Make the empty folder the cell's bundle."""
    finishing.finish(folder, examine(cell, folder, progress))


def kept(
    cell: Cell, folder: Path, installations: Collection[str], unchanged: Callable[[reads.Marks], bool]
) -> Report | None:
    """The report in the folder, if it is whole and nothing that it was made of has changed."""
    try:
        source = bundle.Bundle(folder)
        stamp, report = msgspec.json.decode(source.read(STAMP), type=Stamp), source.report()
    except (BadInput, msgspec.DecodeError, UnicodeDecodeError):
        return None
    same = stamp.digest == cell.digest and stamp.installation in installations
    return (
        report if same and unchanged(stamp.reads) and all((folder / name).is_file() for name in report.files) else None
    )
