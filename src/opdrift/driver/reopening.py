"""Opens a bundle again as a job, for the commands that lower its model anew."""

import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import msgspec

from opdrift.bundle import REPORT, Bundle, kept_lowering, staging, trust
from opdrift.bundle.data.discovery import natural
from opdrift.core import children, targets
from opdrift.core.capture_folder import Captured
from opdrift.core.errors import BadInput
from opdrift.core.job import PROGRAM, TEXT, Job, Route, Settings, Subject, Text, Workspace, method_prefix, program_of
from opdrift.core.report import Report
from opdrift.core.words import printable
from opdrift.driver import pipeline

_COMMAND = "artifacts/command.json"


@contextmanager
def reopened(
    path: Path,
    out: Path,
    trusted: bool,
    calibration: Path | None,
    workspace: Workspace,
    aimed: Callable[[Job], Job] | None,
) -> Iterator[tuple[Job, Report, Route]]:
    """A staged copy of the bundle, which becomes `out` if the block succeeds.

    For a fix, `aimed` gives the job its limits.
    """
    bundle = Bundle(path)
    report = bundle.report()
    try:
        settings = Settings.of(report)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path}: the settings in its {REPORT} are damaged ({error}). Check again.") from None
    if kept_lowering.is_usable(report):
        with kept_lowering.opened(bundle, report, trusted) as captured, _copied(bundle, report, out) as folder:
            subject = Subject(Path(report.model), _given_samples(report, captured, settings.decode), name=report.model)
            job = _with_files(Job(subject, settings, replace(workspace, folder=folder)), report)
            yield aimed(job) if aimed else job, replace(report, recipe=job.recipe), Route(captured)
        return
    _refer_to_script(path, bundle, report, "--fix" if aimed else "--reduce")
    if PROGRAM not in report.files:
        raise BadInput(
            f"{path}: holds no exported program to lower again. Check the model itself with --fix or --reduce."
        )
    named = [node.method for finding in report.findings for node in finding.nodes]
    saved = re.findall(rf"^{program_of('(.+)-')}$", "\n".join(report.files), re.MULTILINE)
    methods = list(dict.fromkeys([operator.method for operator in report.operators] + named + [*map(unquote, saved)]))
    others = {name: prefix for name in methods if program_of(prefix := method_prefix(1, name)) in report.files}
    trust.require(path, bundle.chunks, [PROGRAM], trusted)
    others = {
        name: prefix for name, prefix in others.items() if trusted or trust.is_signed(bundle.chunks, program_of(prefix))
    }
    recipe = report.recipe
    targets.recipe_for(recipe.target, recipe.precision if not report.scripted else None, recipe.options)
    if calibration is None and recipe.calibration is not None:
        calibration = Path(recipe.calibration)
        if not calibration.is_absolute() or not calibration.exists():
            raise BadInput(f"{path}: was calibrated on {recipe.calibration}, which is not here. Give --calibration.")
    with _copied(bundle, report, out) as folder, children.scratch() as samples:
        recipe = replace(recipe, calibration=str(calibration.resolve()) if calibration else None)
        subjects = {
            name: Subject(
                folder / program_of(prefix),
                _samples(report, prefix, 0, samples / f"{prefix}samples"),
                None,
                report.model,
                name,
            )
            for name, prefix in others.items()
        }
        first = next((name for name in methods if program_of(method_prefix(1, name)) not in report.files), "forward")
        inputs = _samples(report, "", settings.decode, samples / "samples")
        subject = Subject(folder / PROGRAM, inputs, calibration, report.model, first, others=subjects)
        job = _with_files(Job(subject, replace(settings, recipe=recipe), replace(workspace, folder=folder)), report)
        yield aimed(job) if aimed else job, replace(report, recipe=job.recipe), Route()


def _with_files(job: Job, report: Report) -> Job:
    """With the text and the recipe's weights that its folder holds."""
    if weights := job.recipe.weights:
        job = job.with_settings(recipe=replace(job.recipe, weights=str(job.folder.resolve() / Path(weights).name)))
    if TEXT not in report.files:
        return job
    try:
        return job.with_subject(text=msgspec.json.decode((job.folder / TEXT).read_bytes(), type=Text))
    except msgspec.DecodeError as error:
        raise BadInput(f"{report.model}: the bundle's {TEXT} is damaged ({error}). Check again.") from None


@contextmanager
def _copied(bundle: Bundle, report: Report, out: Path) -> Iterator[Path]:
    with staging.staged(out) as folder:
        for name in set(report.files) - {REPORT}:
            bundle.copy(name, folder / name)
        with pipeline.keeping(folder):
            yield folder


@dataclass(frozen=True)
class _Command:
    """How the script was run, as the bundles of the first releases have it."""

    words: tuple[str, ...]
    directory: str = "."
    inputs: str | None = None


def _refer_to_script(path: Path, bundle: Bundle, report: Report, flag: str) -> None:
    """For a bundle that lacks its script's lowering. If the script is here, only running it can prove anything."""
    command = _Command(report.command)
    if _COMMAND in report.files:
        with suppress(msgspec.DecodeError):
            command = msgspec.json.decode(bundle.read(_COMMAND), type=_Command)
    if not command.words:
        return
    words = shlex.join(
        ["opdrift", "run", flag, *(["--inputs", command.inputs] if command.inputs else []), *command.words]
    )
    place = "" if command.directory == "." else f" in {command.directory}"
    way_out = (
        f"{path}: does not hold its script's lowering in a form that this opdrift can repeat. Run this{place}: {words}"
    )
    if Path(command.directory, "." if "-m" in command.words else report.model).exists():
        raise BadInput(way_out)
    print(printable(f"opdrift: {way_out}"), file=sys.stderr)
    print(printable(f"opdrift: {report.model} is not here, so the target's defaults take its place."), file=sys.stderr)


def _given_samples(report: Report, captured: Captured, decoded: int) -> Path | None:
    """Those of --inputs, from the bundle's own tensors. The script's are in the lowering."""
    if not captured.inputs_mark.exists():
        return None
    methods, folder = list(captured.description().models), captured.root / "samples"
    found = [
        _samples(report, method_prefix(position, method), 0 if position else decoded, folder / method)
        for position, method in enumerate(methods)
    ]
    return folder if methods[1:] else found[0]


def _samples(report: Report, prefix: str, decoded: int, folder: Path) -> Path | None:
    import numpy as np

    groups = sorted((group for group in report.tensors if group.startswith(f"{prefix}sample-")), key=natural)
    # The last calls were decoded from the prompt, and the check decodes them again.
    for group in groups[: -decoded or None] or groups:
        inputs = {name: value for name, value in report.tensors[group].items() if name.startswith("input.")}
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / f"{group}.npz", **inputs)
    return folder if groups else None
