"""Opens a bundle again as a job, for the commands that lower its program anew."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from opdrift.bundle import REPORT, Bundle, staging, trust
from opdrift.bundle.data.discovery import natural
from opdrift.core import job, targets
from opdrift.core.errors import BadInput
from opdrift.core.job import PROGRAM, Job, Settings, Subject, Workspace
from opdrift.core.report import Report


@contextmanager
def reopened(path: Path, out: Path, trusted: bool, calibration: Path | None) -> Iterator[tuple[job.Job, Report]]:
    """A staged copy of the bundle, which becomes `out` if the block succeeds."""
    bundle = Bundle(path)
    report = bundle.report()
    if PROGRAM not in report.files:
        raise BadInput(
            f"{path}: holds no exported program to lower again. Check the model itself with --fix or --reduce."
        )
    trust.require(path, bundle.read, [PROGRAM], trusted)
    try:
        settings = Settings.of(report)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path}: the settings in its {REPORT} are damaged ({error}). Check again.") from None
    recipe = report.recipe
    targets.recipe_for(recipe.target, recipe.precision, recipe.options)
    if calibration is None and recipe.calibration is not None:
        calibration = Path(recipe.calibration)
        if not calibration.is_absolute() or not calibration.exists():
            raise BadInput(f"{path}: was calibrated on {recipe.calibration}, which is not here. Give --calibration.")
    with staging.staged(out) as folder, tempfile.TemporaryDirectory(prefix="opdrift-") as samples:
        for name in set(report.files) - {REPORT}:
            bundle.copy(name, folder / name)
        recipe = replace(recipe, calibration=str(calibration.resolve()) if calibration else None)
        subject = Subject(folder / PROGRAM, _samples(report, settings, Path(samples)), calibration, report.model)
        job = Job(subject, replace(settings, recipe=recipe), Workspace(folder))
        yield job, replace(report, recipe=job.recipe)


def _samples(report: Report, settings: Settings, folder: Path) -> Path | None:
    import numpy as np

    groups = sorted((group for group in report.tensors if group.startswith("sample-")), key=natural)
    # The last calls were decoded from the prompt, and the check decodes them again.
    for group in groups[: -settings.decode or None] or groups:
        inputs = {name: value for name, value in report.tensors[group].items() if name.startswith("input.")}
        np.savez(folder / f"{group}.npz", **inputs)
    return folder if groups else None
