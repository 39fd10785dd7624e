"""One comparison, as the command starts it. Nothing here imports torch."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from opdrift import backends, checking, staging
from opdrift.board import output_files, programs, runner
from opdrift.board.interface import Built, Exchange, Port, Stored, agreed
from opdrift.board.output_files import Places
from opdrift.board.runner import Runner, RunnerFailed
from opdrift.board.trial import INPUT_LIST, Reference, Trial
from opdrift.checking import Job
from opdrift.errors import BadInput
from opdrift.report import Finding, Report
from opdrift.worker import client
from opdrift.worker.messages import Progress

MANIFEST = "inputs.json"
_CHECKED_PTE = "artifacts/model.pte"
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
        built = _built(comparison.pte, comparison.method, job)
        reference: Reference = _call("reference", (job, scratch), job, progress)
        if not reference.samples:
            raise BadInput(f"{job.model}: is in training mode, so no output could be judged. Call `.eval()` on it.")
        trial = _trial(comparison, job, scratch, reference, built)
        lists = _call("write_inputs", (trial, folder), job, progress)
        (folder / INPUT_LIST).write_text("".join(" ".join(names) + "\n" for names in lists))
        written = InputSet(trial.samples, trial.exchange.inputs, tuple(sorted(staging.files(folder) | {MANIFEST})))
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(written)) + b"\n")
    return written


def compare(comparison: Comparison, out: Path, progress: Progress) -> Report:
    """Write the bundle. A failure to run is a report too."""
    with staging.staged(out) as folder, _scratch() as scratch:
        job = replace(comparison.job, folder=folder)
        built = _built(comparison.pte, comparison.method, job)
        if built and built.obstacle and not (comparison.outputs or comparison.runner):
            raise BadInput(
                f"{built.file}: {built.obstacle}. Run it on your simulator or board with --runner, "
                "or give its outputs with --outputs."
            )
        report = checking.blank_report(job)
        try:
            # The check would repeat the `export` stage's files, so then they are not kept.
            first = replace(job, folder=scratch) if comparison.simulate else job
            reference: Reference = _call("reference", (first, scratch), job, progress)
            trial = _trial(comparison, job, scratch, reference, built) if reference.samples else None
            report = checking.examine(job, progress) if comparison.simulate else reference.report
            if trial:
                report = _compared(comparison, trial, report, reference.exchange, progress)
        except client.WorkerFailed as failure:
            cause, log = "timeout" if failure.timed_out else "crash", f"The log is {checking.LOG}."
            report = _failed(report, Finding(failure.step.stage, None, (), "", (), cause, str(failure), (log,)))
        if not comparison.simulate:
            report = replace(report, recipe=replace(report.recipe, target="other", precision="as built"))
        return staging.seal(folder, report)


def _trial(comparison: Comparison, job: Job, scratch: Path, reference: Reference, built: Built | None) -> Trial:
    """Refuses what does not fit the model, before anything is lowered."""
    exchange = agreed(reference.exchange, built, comparison.stored)
    if not exchange.written:
        raise BadInput(f"{job.model}: returns no tensor, so there is nothing to compare. Make `forward` return one.")
    if comparison.runner:
        comparison.runner.require_inputs(sum(port.shape is not None for port in exchange.inputs))
    places = output_files.locate(comparison.outputs, exchange, reference.samples) if comparison.outputs else ()
    return Trial(job, scratch, exchange, reference.samples, built, tuple(places))


def _compared(comparison: Comparison, trial: Trial, report: Report, model: Exchange, progress: Progress) -> Report:
    job, built = trial.job, trial.built
    if comparison.simulate and report.outputs:
        trial = replace(trial, simulation=report.executed_on)
    elif not comparison.simulate:
        size = built.file.stat().st_size if built else None
        where = "board" if comparison.outputs or comparison.runner else "ExecuTorch runtime on this machine"
        report = replace(report, executed_on=where, on_device=True, size_bytes=size)
    if built:
        shutil.copyfile(built.file, job.folder / _COMPARED_PTE)
        failure = None if built.obstacle else _call("run_on_host", trial, job, progress)
        if failure and not (comparison.outputs or comparison.runner):
            summary = f"Failed while running {built.file.name} on this machine: {failure[1]}"
            advice = (
                f"The log is {checking.LOG}.",
                "A backend that runs on a simulator needs its --target, and one that needs a board needs --runner.",
            )
            return _failed(report, Finding("runtime", None, (), "", (), "crash", summary, advice, sample=failure[0]))
        trial = replace(trial, on_host=not (built.obstacle or failure))
        if not trial.on_host:
            why = built.obstacle or f"failed ({failure and failure[1]})"
            report = replace(report, notes=(*report.notes, f"The .pte was run only on the board. Here it {why}."))
    if comparison.runner:
        if not built and "pte" in comparison.runner.placeholders:
            if not (job.folder / _CHECKED_PTE).exists():
                summary = "The check wrote no .pte, so --runner was not run. Give one with --pte."
                return _failed(report, Finding("runtime", None, (), "", (), None, summary))
            built = _built(job.folder / _CHECKED_PTE, None, job)
            exchange = agreed(model, built, comparison.stored)
            trial = replace(trial, built=built, exchange=exchange, own_pte=True)
        places: list[Places] = []
        try:
            places.extend(_run(comparison.runner, trial, progress))
        except RunnerFailed as error:
            summary = f"The runner failed on sample {len(places)}: {error}"
            said = (*([f"It said: {error.said}"] if error.said else []), f"The log is {runner.LOG}.")
            return _failed(report, Finding("runtime", None, (), "", (), error.cause, summary, said, sample=len(places)))
        trial = replace(trial, places=tuple(places))
    judged: Report = _call("judge", (trial, replace(report, samples=trial.samples)), job, progress)
    return judged


def _run(command: Runner, trial: Trial, progress: Progress) -> Iterator[Places]:
    """Once a sample, so that each starts from fresh state. The paths are opdrift's own, with no name of the user's."""
    scratch, job, built = trial.scratch, trial.job, trial.built
    shared = {"pte": str(scratch / "model.pte"), "method": built.method.name if built else "forward"}
    if built:
        shutil.copyfile(built.file, shared["pte"])
    for index, names in enumerate(_call("write_inputs", (trial, scratch), job, progress)):
        progress("runtime", f"running sample {index + 1} with your command")
        folder = scratch / f"sample-{index}"
        inputs, outputs = folder / "inputs", folder / "outputs"
        inputs.mkdir(parents=True)
        outputs.mkdir()
        files = [str((scratch / name).rename(inputs / Path(name).name)) for name in names]
        (folder / INPUT_LIST).write_text(" ".join(files) + "\n")
        values = shared | {f"input{number}": file for number, file in enumerate(files)}
        values |= {"inputs": ",".join(files), "input_list": str(folder / INPUT_LIST), "sample": str(index)}
        values |= {"input_dir": str(inputs), "output_dir": str(outputs)}
        said = command.run(values, job.folder / runner.LOG, job.timeout)
        found, wanted = len(output_files.listed(outputs)), len(trial.exchange.written)
        if found < wanted:
            reason = f"it ended well, but left {found} of {wanted} outputs in {{output_dir}}, as .bin, .raw or .npy."
            raise RunnerFailed(reason, "never-written", said)
        try:
            yield from output_files.locate(outputs, trial.exchange, 1)
        except BadInput as error:
            raise BadInput(str(error).replace(str(outputs), "--runner's {output_dir}")) from None


def _built(file: Path | None, method: str | None, job: Job) -> Built | None:
    if file is None:
        return None
    program = programs.read(file, backends.find(job.recipe.target).environment())
    return Built(file, program.method(method, file), program.missing_backends)


def _failed(report: Report, finding: Finding) -> Report:
    return replace(
        report, verdict="error", findings=(finding, *report.findings), samples=report.samples * bool(report.outputs)
    )


def _call(step: str, task: object, job: Job, progress: Progress) -> Any:
    environment = backends.find(job.recipe.target).environment()
    function, log = f"opdrift.worker.board:{step}", job.folder / checking.LOG
    return client.call(function, task, log=log, environment=environment, timeout=job.timeout, progress=progress)


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="opdrift-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)
