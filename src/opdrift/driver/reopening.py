"""Opens a bundle again as a job, for the commands that lower its model anew."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from opdrift.bundle import REPORT, Bundle, staging, trust
from opdrift.bundle.data.discovery import natural
from opdrift.core import targets
from opdrift.core.errors import BadInput
from opdrift.core.job import COMMAND, PROGRAM, Job, Route, Settings, Subject, Workspace, method_prefix, program_of
from opdrift.core.report import Report
from opdrift.driver import pipeline, script


@contextmanager
def reopened(
    path: Path,
    out: Path,
    trusted: bool,
    calibration: Path | None,
    workspace: Workspace,
    aimed: Callable[[Job], Job] | None,
) -> Iterator[tuple[Job, Report, Route]]:
    """A staged copy of the bundle, which becomes `out` if the block succeeds. A script's bundle runs that again.

    For a fix, `aimed` gives the job its limits.
    """
    bundle = Bundle(path)
    report = bundle.report()
    try:
        settings = Settings.of(report)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path}: the settings in its {REPORT} are damaged ({error}). Check again.") from None
    if command := _command(path, bundle, report, trusted):
        subject = Subject(Path(report.model), Path(command.inputs) if command.inputs else None, name=report.model)
        with _copied(bundle, report, out) as folder:
            job = Job(subject, settings, replace(workspace, folder=folder))
            wanted = aimed(job) if aimed else job
            with _run_again(path, job, report, command, bool(aimed)) as route:
                yield wanted, report, route
        return
    if PROGRAM not in report.files:
        raise BadInput(
            f"{path}: holds no exported program to lower again. Check the model itself with --fix or --reduce."
        )
    named = [node.method for finding in report.findings for node in finding.nodes]
    methods = list(dict.fromkeys([operator.method for operator in report.operators] + named))
    others = {name: prefix for name in methods if program_of(prefix := method_prefix(1, name)) in report.files}
    trust.require(path, bundle.read, [PROGRAM], trusted)
    others = {
        name: prefix for name, prefix in others.items() if trusted or trust.is_signed(bundle.read, program_of(prefix))
    }
    recipe = report.recipe
    targets.recipe_for(recipe.target, recipe.precision if not report.scripted else None, recipe.options)
    if calibration is None and recipe.calibration is not None:
        calibration = Path(recipe.calibration)
        if not calibration.is_absolute() or not calibration.exists():
            raise BadInput(f"{path}: was calibrated on {recipe.calibration}, which is not here. Give --calibration.")
    with _copied(bundle, report, out) as folder, tempfile.TemporaryDirectory(prefix="opdrift-") as samples:
        recipe = replace(recipe, calibration=str(calibration.resolve()) if calibration else None)
        subjects = {
            name: Subject(
                folder / program_of(prefix), _samples(report, prefix, 0, Path(samples)), None, report.model, name
            )
            for name, prefix in others.items()
        }
        first = next((name for name in methods if program_of(method_prefix(1, name)) not in report.files), "forward")
        inputs = _samples(report, "", settings.decode, Path(samples))
        subject = Subject(folder / PROGRAM, inputs, calibration, report.model, first, others=subjects)
        job = Job(subject, replace(settings, recipe=recipe), replace(workspace, folder=folder))
        yield aimed(job) if aimed else job, replace(report, recipe=job.recipe), Route()


@contextmanager
def _copied(bundle: Bundle, report: Report, out: Path) -> Iterator[Path]:
    with staging.staged(out) as folder:
        for name in set(report.files) - {REPORT}:
            bundle.copy(name, folder / name)
        yield folder


def _command(path: Path, bundle: Bundle, report: Report, trusted: bool) -> script.Command | None:
    """None unless the bundle came from a script that is still here."""
    if COMMAND not in report.files:
        return None
    try:
        command = msgspec.json.decode(bundle.read(COMMAND), type=script.Command)
        needed = [command.words[0] if command.words[0] != "-m" else ".", command.inputs or "."]
    except (msgspec.DecodeError, IndexError) as error:
        raise BadInput(f"{path}: its {COMMAND} is damaged ({error}). Use `opdrift run --reduce --fix`.") from None
    if not all(Path(command.directory, name).exists() for name in needed):
        print(f"opdrift: {report.model} is not here, so the target's defaults take its place.", file=sys.stderr)
        return None
    trust.require(path, bundle.read, [COMMAND], trusted)
    return command


@contextmanager
def _run_again(path: Path, job: Job, report: Report, command: script.Command, fixing: bool) -> Iterator[Route]:
    print(f"opdrift: running {report.model} again, in {command.directory}.", file=sys.stderr, flush=True)
    with (
        script.launched(job, command, job.settings.decode, fixing, stdout=2) as (_, lowerings),
        tempfile.TemporaryDirectory() as folder,
    ):
        way_out = "Use `opdrift run --reduce --fix` on the script as it is now."
        if command.lowering not in range(len(lowerings)):
            raise BadInput(f"{path}: run again, {report.model} did not get to this lowering. {way_out}")
        captured = lowerings[command.lowering]
        again = job.for_lowering(captured, job.settings.decode).with_workspace(folder=Path(folder))
        found = pipeline.examine(again.with_settings(goal=None, sensitivity=False), Route(captured))
        # What quantization may do depends on the goal, whose labels or function may not be at hand.
        old, new = (
            {f.nodes for f in r.findings if not (report.goal and (f.stage == "quantize" or not f.nodes))}
            for r in (report, found)
        )
        if again.recipe != job.recipe or old != new:
            raise BadInput(f"{path}: run again, {report.model} gives other findings than this bundle. {way_out}")
        yield Route(captured)


def _samples(report: Report, prefix: str, decoded: int, parent: Path) -> Path | None:
    import numpy as np

    groups = sorted((group for group in report.tensors if group.startswith(f"{prefix}sample-")), key=natural)
    (folder := parent / f"{prefix}samples").mkdir()
    # The last calls were decoded from the prompt, and the check decodes them again.
    for group in groups[: -decoded or None] or groups:
        inputs = {name: value for name, value in report.tensors[group].items() if name.startswith("input.")}
        np.savez(folder / f"{group}.npz", **inputs)
    return folder if groups else None
