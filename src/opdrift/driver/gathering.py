"""Completes a bundle with the files of NXP's test layout and the summary that NXP's tests write."""

import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from opdrift.bundle import gathered, staging
from opdrift.core import children
from opdrift.core.report import Report
from opdrift.driver.finishing import finish


@dataclass(frozen=True)
class Provenance:
    """What a bundle was gathered for."""

    test_name: str
    project: Path
    """A folder in the repository whose branch and commit belong in the summary."""
    seed: int
    comparator: str
    passed: bool

    @staticmethod
    def of_file(model: Path, passed: bool) -> "Provenance":
        # The worker seeds torch with 0 before it runs a model file.
        return Provenance(model.stem, model.parent, 0, "Derived()", passed)


def publish(examined: Path, report: Report, provenance: Provenance, out: Path) -> None:
    """Make a bundle at `out` of a folder that `pipeline.examine` has filled. The folder is used up."""
    with staging.staged(out) as folder:
        for entry in list(examined.iterdir()):
            shutil.move(entry, folder)
        finish(folder, report, more=complete(folder, provenance))


def complete(folder: Path, provenance: Provenance) -> dict[str, object]:
    """Write the gathered files, and return what the summary has to say of them."""
    gathered.complete(folder)
    # NXP's layout has each partition's IR at the top.
    for file in (folder / "artifacts").glob("partition-*"):
        try:
            (folder / file.name).hardlink_to(file)
        except OSError:
            shutil.copyfile(file, folder / file.name)
    return {
        "test_name": provenance.test_name,
        "outcome": "passed" if provenance.passed else "failed",
        "comparator": provenance.comparator,
        "seed": provenance.seed,
        "git_branch": _git(provenance.project, "branch", "--show-current"),
        "git_commit": _git(provenance.project, "rev-parse", "--short", "HEAD"),
        "eiq_neutron_sdk_version": _version("eiq_neutron_sdk"),
        "eiq_nsys_version": _version("eiq_nsys"),
    }


def _git(project: Path, *arguments: str) -> str | None:
    """None outside a repository, and without git."""
    try:
        done = children.run(["git", *arguments], timeout=10, cwd=project)
    except (OSError, subprocess.SubprocessError):
        return None
    return None if done.returncode else done.stdout.strip() or None


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
