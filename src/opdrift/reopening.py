"""Opens a bundle again as a job, for the commands that lower its program anew. Nothing here imports torch."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from opdrift import backends, checking, staging, trust
from opdrift.bundle import REPORT, Bundle
from opdrift.errors import BadInput
from opdrift.report import Report


@contextmanager
def reopened(path: Path, out: Path, trusted: bool, calibration: Path | None) -> Iterator[tuple[checking.Job, Report]]:
    """A staged copy of the bundle, which becomes `out` if the block succeeds."""
    bundle = Bundle(path)
    report = bundle.report()
    if checking.PROGRAM not in report.files:
        raise BadInput(
            f"{path}: holds no exported program to lower again. Check the model itself with --fix or --reduce."
        )
    trust.require(path, bundle.read, [checking.PROGRAM], trusted)
    recipe = report.recipe
    backends.recipe_for(recipe.target, recipe.precision, recipe.options)
    if calibration is None and recipe.calibration is not None:
        calibration = Path(recipe.calibration)
        if not calibration.is_absolute() or not calibration.exists():
            raise BadInput(f"{path}: was calibrated on {recipe.calibration}, which is not here. Give --calibration.")
    with staging.staged(out) as folder, tempfile.TemporaryDirectory(prefix="opdrift-") as samples:
        for name in set(report.files) - {REPORT}:
            content = bundle.read(name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        job = checking.Job(
            folder / checking.PROGRAM,
            replace(recipe, calibration=str(calibration.resolve()) if calibration else None),
            inputs=_samples(report, Path(samples)),
            calibration=calibration,
            tolerances=report.tolerances,
            name=report.model,
            folder=folder,
            sequence=bool(report.steps),
        )
        yield job, replace(report, recipe=job.recipe)


def _samples(report: Report, folder: Path) -> Path | None:
    import numpy as np

    for group in report.tensors:
        if group.startswith("sample-"):
            inputs = {name: value for name, value in report.tensors[group].items() if name.startswith("input.")}
            np.savez(folder / f"{group}.npz", **inputs)
    return folder if any(folder.iterdir()) else None
