"""One model's check, as the command and the API start it. Nothing here imports torch."""

import platform
import shutil
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from opdrift import backends, listing, staging
from opdrift.backends.target import DEVICE_OPTION
from opdrift.errors import BadInput
from opdrift.recipe import Recipe, Tolerances
from opdrift.report import FORMAT, STAGES, Coverage, Finding, Fix, Report
from opdrift.task import Task
from opdrift.worker import client
from opdrift.worker.messages import Progress, quietly

TESTED_EXECUTORCH = "1.6.0"
LOG = "artifacts/worker.log"
PROGRAM = "artifacts/exported_program.pt2"
RECIPE = "recipe.json"
DEFAULT_BUDGET = 300.0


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
    gather: bool = False
    """Whether the worker also leaves the tensors of `gathering.layout`."""
    folder: Path = Path()
    """The staged bundle."""
    repeat: int = 1
    reduce: bool = False
    fix: bool = False
    budget: float = DEFAULT_BUDGET
    """Seconds for each search."""
    narrow: bool = True
    """Whether to lower faulty segments again."""
    watched: bool = True
    """False compares only at the boundaries of partitions."""
    on_runtime: bool = True
    """False leaves out the run of a captured .pte, which has failed."""
    cache: bool = True
    sequence: bool = False
    decode: int = 0
    """The calls that a language model makes after the samples."""
    modules: tuple[str, ...] = ()
    """Patterns for the modules to compare; none for all."""
    method: str = "forward"
    history: Path | None = None
    """Where the caller's process ran its own quantizer: the converted program, beside its pickled `History`."""

    @property
    def consecutive(self) -> bool:
        """Whether the calls share their buffers. Decoding implies that."""
        return self.sequence or self.decode > 0


def check(job: Job, out: Path, progress: Progress = quietly, task: Task | None = None) -> Report:
    """Check the model in a worker and write its bundle. A failure to lower or run is a report too."""
    require_model(job.model)
    with staging.staged(out) as folder:
        report = examine(replace(job, folder=folder), progress)
        return staging.seal(folder, task.measured(report, folder) if task else report)


def examine(job: Job, progress: Progress = quietly) -> Report:
    """Fill the job's folder with tensors and artifacts, and return the report for it."""
    try:
        report: Report = in_worker("opdrift.worker.check:run", job, progress)
    except client.WorkerFailed as failure:
        report = _after_failure(job, failure, progress)
    report = replace(report, listing=listing.around(report))
    # The recipe may have come from the very bundle that this one replaces.
    if job.recipe.overrides or job.recipe.initialize_state:
        _write_recipe(job.folder, job.recipe)
    report = reduced(job, report, progress) if job.reduce and report.findings else report
    return fixed(job, report, progress) if job.fix and report.findings else report


def failed(job: Job, failure: client.WorkerFailed) -> Report:
    cause = "timeout" if failure.timed_out else "crash"
    done = len(list(job.folder.glob("tensors/sample-*")))
    finding = Finding(failure.step.stage, None, (), "", (), cause, str(failure), (f"The log is {LOG}.",), sample=done)
    return replace(blank_report(job), verdict="error", findings=(finding,))


def _after_failure(job: Job, failure: client.WorkerFailed, progress: Progress) -> Report:
    report = failed(job, failure)
    if failure.timed_out or failure.step.stage == "export" or not job.watched or job.history:
        return report
    try:
        located = in_worker("opdrift.worker.remedies:locate", job, progress, report)
    except client.WorkerFailed as again:
        return _noted(report, f"The operator could not be looked for. {again}")
    if located is not None:
        return replace(report, findings=(located,))
    note = f"A plain run works but the whole check failed, so only partition boundaries were compared. {failure}"
    return _noted(examine(replace(job, watched=False, reduce=False, fix=False), progress), note)


def reduced(job: Job, report: Report, progress: Progress = quietly) -> Report:
    """The report with reproducers, which are written into the job's folder."""
    shutil.rmtree(job.folder / "repro", ignore_errors=True)
    report = replace(report, findings=tuple(replace(finding, reproducer=None) for finding in report.findings))
    try:
        with_scripts: Report = in_worker("opdrift.worker.remedies:reduce", job, progress, report)
    except client.WorkerFailed as failure:
        return _noted(report, f"No reproducer. {failure}")
    return with_scripts


def fixed(job: Job, report: Report, progress: Progress = quietly) -> Report:
    """The report with the best fix that was found. Its recipe is written into the job's folder."""
    if report.on_device and DEVICE_OPTION not in job.recipe.options:
        return _noted(report, "A fix for a device's findings must be proved on it: use `opdrift check --device --fix`.")
    try:
        fix: Fix | str = in_worker("opdrift.worker.remedies:mend", job, progress, report)
    except client.WorkerFailed as failure:
        return _noted(report, f"No fix could be looked for. {failure}")
    if isinstance(fix, str):
        return _noted(report, fix)
    if fix.recipe is not None:
        _write_recipe(job.folder, fix.recipe)
    return replace(report, fix=fix)


def _write_recipe(folder: Path, recipe: Recipe) -> None:
    (folder / RECIPE).write_bytes(msgspec.json.format(msgspec.json.encode(recipe)) + b"\n")


def _noted(report: Report, note: str) -> Report:
    return replace(report, notes=(*report.notes, note))


def in_worker(function: str, job: Job, progress: Progress = quietly, report: Report | None = None) -> Any:
    """Call the function on the job or, if there is a report, on the pair of both."""
    environment = backends.find(job.recipe.target).environment()
    task = job if report is None else (job, replace(report))  # the copy holds no open bundle
    return client.call(
        function, task, log=job.folder / LOG, environment=environment, timeout=job.timeout, progress=progress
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
