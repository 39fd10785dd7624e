"""The caller's part of gathering: the finished folder, its summary and its zip. Nothing here imports torch."""

import shutil
import subprocess
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from opdrift import checking, packing, staging
from opdrift.gathering import layout
from opdrift.report import Report
from opdrift.task import Task
from opdrift.worker.messages import Progress, quietly

DERIVED = "Derived()"


@dataclass(frozen=True)
class Occasion:
    """What a bundle was gathered for."""

    test_name: str
    project: Path
    """A folder in the repository whose branch and commit belong in the summary."""
    seed: int
    comparator: str
    passed: bool


def check(job: checking.Job, out: Path, progress: Progress = quietly, task: Task | None = None) -> Report:
    """`checking.check`, with the gathered files in the bundle and its zip beside it."""
    checking.require_model(job.model)
    packing.refuse_unless_replaceable(packing.beside(out))
    with staging.staged(out) as folder:
        report = checking.examine(replace(job, folder=folder, gather=True), progress)
        report = task.measured(report, folder) if task else report
        progress("backend", "gathering")
        # The worker seeds torch with 0 before it runs a model file.
        report = _sealed(folder, report, Occasion(job.model.stem, job.model.parent, 0, DERIVED, not report.findings))
    packing.pack(out, packing.beside(out))
    return report


def publish(examined: Path, report: Report, occasion: Occasion, out: Path) -> None:
    """Make a bundle at `out` of a folder that `checking.examine` has filled. The folder is used up."""
    with staging.staged(out) as folder:
        for entry in list(examined.iterdir()):
            shutil.move(entry, folder)
        _sealed(folder, report, occasion)


def _sealed(folder: Path, report: Report, occasion: Occasion) -> Report:
    layout.complete(folder)
    # NXP's layout has each partition's IR at the top.
    for file in (folder / "artifacts").glob("partition-*"):
        try:
            (folder / file.name).hardlink_to(file)
        except OSError:
            shutil.copyfile(file, folder / file.name)
    summary = {
        "test_name": occasion.test_name,
        "outcome": "passed" if occasion.passed else "failed",
        "comparator": occasion.comparator,
        "seed": occasion.seed,
        "git_branch": _git(occasion.project, "branch", "--show-current"),
        "git_commit": _git(occasion.project, "rev-parse", "--short", "HEAD"),
        "eiq_neutron_sdk_version": _version("eiq_neutron_sdk"),
        "eiq_nsys_version": _version("eiq_nsys"),
    }
    return staging.seal(folder, report, summary)


def _git(project: Path, *arguments: str) -> str | None:
    """None outside a repository, and without git."""
    try:
        done = subprocess.run(["git", *arguments], cwd=project, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip() or None


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
