"""One model's check, as the command and the API start it. Nothing here imports torch."""

import platform
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from opdrift import backends, staging
from opdrift.errors import BadInput
from opdrift.recipe import Recipe, Tolerances
from opdrift.report import FORMAT, STAGES, Coverage, Finding, Report
from opdrift.worker import client
from opdrift.worker.messages import Progress, quietly

TESTED_EXECUTORCH = "1.6.0"
LOG = "artifacts/worker.log"


@dataclass(frozen=True)
class Job:
    model: Path
    recipe: Recipe
    inputs: Path | None = None
    calibration: Path | None = None
    tolerances: Tolerances = Tolerances()  # noqa: RUF009
    verify: bool = False
    keep_tensors: bool = False
    timeout: float = client.DEFAULT_TIMEOUT
    name: str | None = None
    """What the report calls the model, if not its path."""
    export_result: Path | None = None
    """The pickled `export` stage, where the caller's process had the eager module."""
    folder: Path = Path()
    """The staged bundle."""


def check(job: Job, out: Path, progress: Progress = quietly) -> Report:
    """Check the model in a worker and write its bundle. A failure to lower or run is a report too."""
    require_model(job.model)
    with staging.staged(out) as folder:
        return staging.seal(folder, examine(replace(job, folder=folder), progress))


def examine(job: Job, progress: Progress = quietly) -> Report:
    """Fill the job's folder with tensors and artifacts, and return the report for it."""
    try:
        report: Report = in_worker("opdrift.worker.check:run", job, progress)
    except client.WorkerFailed as failure:
        cause = "timeout" if failure.timed_out else "crash"
        finding = Finding(failure.step.stage, None, (), "", (), cause, str(failure), (f"The log is {LOG}.",))
        report = replace(blank_report(job), verdict="error", findings=(finding,))
    return report


def in_worker(function: str, job: Job, progress: Progress = quietly) -> Any:
    environment = backends.find(job.recipe.target).environment()
    return client.call(
        function, job, log=job.folder / LOG, environment=environment, timeout=job.timeout, progress=progress
    )


def require_model(path: Path) -> None:
    if not path.is_file():
        raise BadInput(f"{path}: no such model file. Give a .py file that defines ModelUnderTest, or a .pt2.")
    if path.suffix.lower() not in (".py", ".pt2"):
        raise BadInput(f"{path}: not a model file. Give a .py file that defines ModelUnderTest, or a .pt2.")


def require_data(path: Path) -> Path:
    if not path.exists():
        raise BadInput(f"{path}: no such file or folder of samples. Check the path.")
    return path


def blank_report(job: Job) -> Report:
    """The report before anything has been checked."""
    target = backends.find(job.recipe.target)
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for package in ("opdrift", "executorch", "torch", "torchao", *target.packages):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "unknown"
    notes = target.notes
    if (found := versions["executorch"]).partition("+")[0] != TESTED_EXECUTORCH:
        notes += (f"ExecuTorch {found} is untested; opdrift is tested with {TESTED_EXECUTORCH}.",)
    return Report(
        format=FORMAT,
        verdict="clean",
        findings=(),
        coverage=Coverage(),
        executed_on=target.executed_on,
        not_checked=STAGES,
        model=job.name or str(job.model),
        recipe=job.recipe,
        tolerances=job.tolerances,
        notes=notes,
        versions=versions,
    )
