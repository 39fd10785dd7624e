"""What a lane does for a survey, on this machine or on a cluster. Nothing but `draw` reads a file of the user's."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from opdrift.core import targets
from opdrift.core.errors import BadInput
from opdrift.core.isolation import Progress
from opdrift.core.job import Job
from opdrift.core.survey import Drawn, Planned, Trial
from opdrift.driver import packing, pipeline


def draw(job: Job, like: bool, operators: Sequence[str], seed: int, progress: Progress) -> list[Drawn]:
    with _in_scratch(job) as own:
        drawn: list[Drawn] = pipeline.call("draw", own, like, operators, seed, progress=progress)
        return drawn


def try_cases(job: Job, batch: Sequence[Planned], progress: Progress) -> list[Trial | None]:
    with _in_scratch(job) as own:
        trials: list[Trial | None] = pipeline.call("try_cases", own, batch, progress=progress)
        return trials


def check_case(job: Job, planned: Planned, progress: Progress) -> bytes | str:
    """The zipped bundle of `check --reduce` on the case, or why that was refused."""
    with _in_scratch(job) as own:
        own, out = own.with_subject(model=own.folder / "case.pt2", name=planned.id), own.folder / "bundle"
        try:
            pipeline.call("write_case", own, planned, progress=progress)
            pipeline.check(own, out, progress, remedies=[pipeline.reduced])
        except BadInput as refusal:
            return str(refusal).rstrip(".")
        packing.pack(out, packing.beside(out))
        return packing.beside(out).read_bytes()


@contextmanager
def _in_scratch(job: Job) -> Iterator[Job]:
    """The job with a folder of its own. A target that cannot run on this machine is refused."""
    options = targets.recipe_for(job.recipe.target, job.recipe.precision, job.recipe.options).options
    with tempfile.TemporaryDirectory(prefix="opdrift-") as folder:
        yield job.with_settings(recipe=replace(job.recipe, options=options)).with_workspace(folder=Path(folder))
