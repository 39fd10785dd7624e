"""Gets the outputs that are to be judged: from this machine's runtime, or from the user's command. No torch here."""

import shutil
from pathlib import Path
from typing import Any

from opdrift import backends, checking
from opdrift.board import output_files, runner
from opdrift.board.interface import Built
from opdrift.board.output_files import Places
from opdrift.board.runner import Runner, RunnerFailed
from opdrift.board.trial import INPUT_LIST, Trial
from opdrift.checking import Job
from opdrift.errors import BadInput
from opdrift.report import Finding
from opdrift.worker import client
from opdrift.worker.messages import Progress


class NoOutputs(Exception):
    def __init__(self, summary: str, *evidence: str, cause: str | None = None, sample: int | None = None) -> None:
        super().__init__(summary)
        self.finding = Finding("runtime", None, (), "", (), cause, summary, evidence, sample=sample)


def call(step: str, task: object, job: Job, built: Built | None, progress: Progress) -> Any:
    """A step in the worker, whose environment also suits the simulators that the .pte runs on."""
    delegates = built.method.backends if built and not built.obstacle else ()
    targets = [target for target in map(backends.for_delegate, set(delegates)) if not target.obstacle()]
    targets.append(backends.find(job.recipe.target))
    environment = {name: value for target in targets for name, value in target.environment().items()}
    function, log = f"opdrift.worker.board:{step}", job.folder / checking.LOG
    return client.call(function, task, log=log, environment=environment, timeout=job.timeout, progress=progress)


def run_on_host(trial: Trial, progress: Progress, needed: bool) -> str | None:
    """What went wrong, if it failed and there are other outputs to judge."""
    if (failure := call("run_on_host", trial, trial.job, trial.built, progress)) is None:
        return None
    sample, reason = failure
    if needed:
        advice = f"The log is {checking.LOG}.", "If it needs other kernels or hardware, run it with --runner."
        raise NoOutputs(
            f"Failed while running the .pte on this machine: {reason}", *advice, cause="crash", sample=sample
        )
    return f"failed ({reason})"


def run_on_board(command: Runner, trial: Trial, progress: Progress) -> tuple[Places, ...]:
    """Once a sample, so that each starts from fresh state. The paths are opdrift's own, with no name of the user's."""
    scratch, built, places = trial.scratch, trial.built, []
    shared = {"pte": str(scratch / "model.pte"), "method": built.method.name if built else trial.method}
    if built:
        shutil.copyfile(built.file, shared["pte"])
    for index, names in enumerate(call("write_inputs", (trial, scratch), trial.job, built, progress)):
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
        try:
            places += _left(outputs, trial, command.run(values, trial.job.folder / runner.LOG, trial.job.timeout))
        except RunnerFailed as error:
            said = (*([f"It said: {error.said}"] if error.said else []), f"The log is {runner.LOG}.")
            raise NoOutputs(
                f"The runner failed on sample {index}: {error}", *said, cause=error.cause, sample=index
            ) from None
    return tuple(places)


def _left(folder: Path, trial: Trial, said: str) -> list[Places]:
    found, wanted = len(output_files.listed(folder)) if folder.exists() else 0, len(trial.exchange.written)
    if found < wanted:
        reason = f"it ended well, but left {found} of {wanted} outputs in {{output_dir}}, as .bin, .raw or .npy."
        raise RunnerFailed(reason, "never-written", said)
    try:
        return output_files.locate(folder, trial.exchange, 1)
    except BadInput as error:
        raise BadInput(str(error).replace(str(folder), "--runner's {output_dir}")) from None
