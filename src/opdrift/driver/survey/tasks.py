"""What a lane does for a survey, on this machine or on a cluster. Nothing but `draw` reads a file of the user's."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from opdrift.core.errors import BadInput
from opdrift.core.job import Job
from opdrift.core.progress import Progress
from opdrift.core.reads import Marks
from opdrift.core.survey import Catalogue, Planned, Trial
from opdrift.driver import pipeline
from opdrift.driver.sweep import cells, cluster


def draw(job: Job, like: bool, operators: Sequence[str], seed: int, progress: Progress) -> Catalogue:
    with _in_scratch(job) as own:
        catalogue: Catalogue = pipeline.call("draw", own, like, operators, seed, progress=progress)
        return catalogue


def try_cases(job: Job, batch: Sequence[Planned], progress: Progress) -> list[Trial | None]:
    with _in_scratch(job) as own:
        trials: list[Trial | None] = pipeline.call("try_cases", own, batch, progress=progress)
        return trials


def try_noting_sources(job: Job, batch: Sequence[Planned], progress: Progress) -> tuple[list[Trial | None], Marks]:
    with cells.noting_reads(job) as (own, sources):
        trials = try_cases(own, batch, progress)
    return trials, sources


def check_case(job: Job, planned: Planned, progress: Progress) -> bytes | str:
    """The zipped bundle of `check --reduce` on the case, or why that was refused."""
    with _in_scratch(job) as own:
        own, out = own.with_subject(model=own.folder / "case.pt2", name=planned.id), own.folder / "bundle"
        try:
            pipeline.call("write_case", own, planned, progress=progress)
            pipeline.check(own, out, progress, remedies=[pipeline.reduced])
        except BadInput as refusal:
            return str(refusal).rstrip(".")
        return cluster.zipped(out)


@contextmanager
def _in_scratch(job: Job) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(prefix="opdrift-") as folder:
        yield cells.in_lane(job, Path(folder))
