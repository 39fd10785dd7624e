"""One comparison, as the command starts it. Nothing here imports torch."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from opdrift import backends, checking, staging
from opdrift.board import output_files, programs, steps
from opdrift.board.interface import Built, Exchange, Port, Stored, agreed
from opdrift.board.runner import Runner
from opdrift.board.trial import INPUT_LIST, Reference, Trial
from opdrift.checking import Job
from opdrift.errors import BadInput
from opdrift.report import Finding, Report
from opdrift.worker import client
from opdrift.worker.messages import Progress

MANIFEST = "inputs.json"
_COMPARED_PTE = "artifacts/compared.pte"


@dataclass(frozen=True)
class Comparison:
    job: Job
    simulate: bool
    """Whether the job has a target to be checked on."""
    pte: Path | None = None
    method: str | None = None
    outputs: Path | None = None
    runner: Runner | None = None
    stored: tuple[Stored, ...] = ()

    @property
    def on_board(self) -> bool:
        return bool(self.outputs or self.runner)


@dataclass(frozen=True)
class InputSet:
    """What `--write-inputs` wrote."""

    samples: int
    inputs: tuple[Port, ...]
    files: tuple[str, ...]


def _input_files(folder: Path) -> tuple[str, ...]:
    try:
        return msgspec.json.decode((folder / MANIFEST).read_bytes(), type=InputSet).files
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BadInput(f"{folder}: is not a set of inputs.") from None


def write_inputs(comparison: Comparison, out: Path, progress: Progress) -> InputSet:
    """The samples as the board takes them. Raises `WorkerFailed` for a model that cannot be exported."""
    with staging.staged(out, staging.Kind("a set of inputs", _input_files)) as folder, _scratch() as scratch:
        job = replace(comparison.job, folder=scratch)
        _, trial = _prepared(comparison, job, scratch, _built(comparison.pte, comparison.method, job), progress)
        if trial is None:
            raise BadInput(f"{job.model}: is in training mode, so no output could be judged. Call `.eval()` on it.")
        lists = steps.call("write_inputs", (trial, folder), job, trial.built, progress)
        (folder / INPUT_LIST).write_text("".join(" ".join(names) + "\n" for names in lists))
        written = InputSet(trial.samples, trial.exchange.inputs, tuple(sorted(staging.files(folder) | {MANIFEST})))
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(written)) + b"\n")
    return written


def compare(comparison: Comparison, out: Path, progress: Progress) -> Report:
    """Write the bundle. A failure to run is a report too."""
    with staging.staged(out) as folder, _scratch() as scratch:
        job = replace(comparison.job, folder=folder)
        built = _built(comparison.pte, comparison.method, job)
        if built and built.obstacle and not comparison.on_board:
            raise BadInput(
                f"{built.file}: {built.obstacle}. Run it on your simulator or board with --runner, "
                "or give its outputs with --outputs."
            )
        report = checking.blank_report(job)
        try:
            reference, trial = _prepared(comparison, job, scratch, built, progress)
            report = checking.examine(job, progress) if comparison.simulate else reference.report
            if trial:
                report = _compared(comparison, trial, report, reference.exchange, progress)
        except client.WorkerFailed as failure:
            report = _failed(report, checking.failed(job, failure).findings[0])
        except steps.NoOutputs as failure:
            report = _failed(report, failure.finding)
        if not comparison.simulate:
            size = built.file.stat().st_size if built else None
            where = "board" if comparison.on_board else "ExecuTorch runtime on this machine"
            recipe = replace(report.recipe, precision="as built")
            report = replace(report, recipe=recipe, executed_on=where, on_device=True, size_bytes=size)
        return staging.seal(folder, report)


def _prepared(
    comparison: Comparison, job: Job, scratch: Path, built: Built | None, progress: Progress
) -> tuple[Reference, Trial | None]:
    """Run the model in PyTorch, and refuse what does not fit it before anything is lowered."""
    # A check writes the `export` stage's files itself.
    first = replace(job, folder=scratch) if comparison.simulate else job
    method = built.method.name if built else comparison.method or job.method
    reference: Reference = steps.call("reference", (first, scratch, method), job, built, progress)
    if not built and reference.method != method:
        raise BadInput(
            f"{job.model}: names no method {method!r} in ModelMethods. Add it, or give the --pte that has it."
        )
    if not reference.samples:
        return reference, None
    exchange = agreed(reference.exchange, built, comparison.stored)
    if not exchange.written:
        raise BadInput(f"{job.model}: returns no tensor, so there is nothing to compare. Make `forward` return one.")
    if comparison.runner:
        comparison.runner.require_inputs(sum(port.shape is not None for port in exchange.inputs))
    places = output_files.locate(comparison.outputs, exchange, reference.samples) if comparison.outputs else ()
    program = first.folder / checking.PROGRAM
    return reference, Trial(job, scratch, exchange, reference.samples, reference.method, program, built, tuple(places))


def _compared(comparison: Comparison, trial: Trial, report: Report, model: Exchange, progress: Progress) -> Report:
    job, built = trial.job, trial.built
    if any(output.method == trial.method for output in report.outputs):
        trial = replace(trial, simulation=report.executed_on)
    if built:
        (job.folder / _COMPARED_PTE).write_bytes(built.file.read_bytes())
        problem = built.obstacle or steps.run_on_host(trial, progress, needed=not comparison.on_board)
        trial = replace(trial, on_host=not problem)
        if problem:
            report = replace(report, notes=(*report.notes, f"The .pte was run only on the board. Here it {problem}."))
    if comparison.runner:
        if not built and "pte" in comparison.runner.placeholders:
            if not (own := job.folder / f"artifacts/{trial.prefix}model.pte").exists():
                raise steps.NoOutputs("The check wrote no .pte, so --runner was not run. Give one with --pte.")
            built = _built(own, None, job)
            trial = replace(trial, built=built, exchange=agreed(model, built, comparison.stored), own_pte=True)
        trial = replace(trial, places=steps.run_on_board(comparison.runner, trial, progress), ran=True)
    report = report if trial.simulation else replace(report, samples=trial.samples)
    judged: Report = steps.call("judge", (trial, report), job, trial.built, progress)
    return judged


def _built(file: Path | None, method: str | None, job: Job) -> Built | None:
    if file is None:
        return None
    program = programs.read(file, backends.find(job.recipe.target).environment())
    return Built(file, program.method(method, file), program.missing_backends)


def _failed(report: Report, finding: Finding) -> Report:
    compared = report.samples if report.outputs else 0
    return replace(report, verdict="error", findings=(finding, *report.findings), samples=compared)


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="opdrift-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)
