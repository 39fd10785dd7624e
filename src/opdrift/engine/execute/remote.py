"""Runs a .pte through a command: the files that it is given, and those that it leaves."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from opdrift.bundle import gathered
from opdrift.bundle.data import output_files
from opdrift.bundle.data.output_files import OutputFiles
from opdrift.bundle.manifests import INPUT_LIST
from opdrift.core import runner, runner_failures, targets, worker
from opdrift.core.board import Exchange
from opdrift.core.errors import BackendFailed, BadInput, DeviceFailed
from opdrift.core.job import Job, Workspace
from opdrift.core.runner import RunnerCommand
from opdrift.engine.execute import bundled, encoding, pte_file, serial_outputs
from opdrift.engine.execute.encoding import RawOutput
from opdrift.engine.execute.serving import joined
from opdrift.engine.graph.ir import Sample
from opdrift.engine.protocol import Backend
from opdrift.engine.record.data import Recording
from opdrift.engine.record.pte import echo, with_first

_SET_UP_WORKS = "The runner does run a trivial model, so the connection and the runner work."
_BROKEN_SET_UP = "--runner: fails on a trivial model too, so the fault is in the set-up and not in your model."


def data_file(name: str) -> str:
    """The file for a .ptd, whose name is the user's."""
    return f"{quote(name, safe='')}.ptd"


def write_sample(folder: Path, index: int, sample: Sample, exchange: Exchange) -> list[str]:
    """Write its inputs as raw files, and return their paths in the folder."""
    names = [f"inputs/{name}" for name in gathered.input_files(index, len(sample))]
    for name, value, port in zip(names, fed(index, sample, exchange), exchange.inputs, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoding.raw(value, port))
    return names


def fed(index: int, sample: Sample, exchange: Exchange) -> list[Any]:
    pairs = enumerate(zip(sample, exchange.inputs, strict=True))
    return [encoding.fed(value, port, f"Input {number} of sample {index}") for number, (value, port) in pairs]


def read(files: OutputFiles, exchange: Exchange) -> list[RawOutput | None]:
    first = next(iter(files.values()))
    buffers = (
        serial_outputs.outputs(first.run, first.file, exchange)
        if first.run
        else {n: encoding.read(files[n]) for n in files}
    )
    return [buffers.get(number) for number in range(len(exchange.outputs))]


def write_bundled(file: Path, pte: Path, method: str, inputs: Sequence[Any]) -> None:
    """For a runner that has no files. It expects zeros, since only the outputs that it prints count."""
    exchange = pte_file.exchange_of(pte.read_bytes(), method)
    zeros = [torch.zeros(p.shape, dtype=encoding.dtype_of(p)) for p in exchange.outputs if p.shape is not None]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bundled.made(pte, {method: [(inputs, zeros)]}))


def require_full_size(index: int, sample: Sample, exchange: Exchange) -> None:
    for value, port in zip(sample, exchange.inputs, strict=True):
        if port.dynamic and tuple(value.shape) != port.shape:
            raise BadInput(
                f"Sample {index} has the shape {list(value.shape)}, and a raw file has none, so a device runs the "
                f"model at its largest, {list(port.shape or ())}. Give samples of that shape."
            )


@dataclass(frozen=True)
class Remote:
    """A command that runs a .pte somewhere else."""

    command: RunnerCommand
    name: str
    log: Path | None = None
    """None for a target's own command, which is a simulator. The user's runs in the user's own process."""
    seconds: float = Workspace.timeout
    probe_bytes: int | None = None
    verifies: bool = True
    """Whether the plain program runs beside the probing ones."""

    @staticmethod
    def of_user(command: RunnerCommand, job: Job) -> "Remote":
        space, told = job.workspace, command.told(job.recipe.options)
        return Remote(
            told, "device behind --runner", job.folder / runner_failures.LOG, space.timeout, space.probe_bytes
        )

    @staticmethod
    def of_job(job: Job) -> "Remote | None":
        return Remote.of_user(job.workspace.runner, job) if job.workspace.runner else None

    @staticmethod
    def of_backend(backend: Backend) -> "Remote | None":
        words = backend.runner()
        return Remote(RunnerCommand(tuple(words)), targets.find(backend.recipe.target).executed_on) if words else None

    def execute(
        self, pte: bytes, recording: Recording, index: int, calls: Sequence[Sample], exchange: Exchange
    ) -> list[RawOutput | None]:
        """`pte` is the recording's, or an edit of it."""
        require_full_size(index, calls[-1], exchange)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            shared = self.placed(
                pte, {data_file(n): data for n, data in recording.data}, recording.method, Path(folder)
            )
            return self.run(shared, index, calls, exchange, Path(folder))

    def placed(self, pte: bytes, data: Mapping[str, bytes], method: str, folder: Path) -> dict[str, str]:
        """Write a program with its .ptd files, and return the placeholders for it. No path has a name of the user's."""
        named = "method" in self.command.placeholders
        (folder / "model.pte").write_bytes(pte if named else with_first(pte, method))
        if self.command.is_built_in and (whole := joined(list(data.values()))):  # stock runners take one
            data = {"model.ptd": whole}
        for name, content in data.items():
            (folder / name).write_bytes(content)
        return {"pte": str(folder / "model.pte"), "method": method}

    def run(
        self, shared: Mapping[str, str], index: int, calls: Sequence[Sample], exchange: Exchange, folder: Path
    ) -> list[RawOutput | None]:
        """The outputs of the last call. The calls before it are those that have written its state."""
        try:
            return self._run(shared, index, calls, exchange, folder)
        except DeviceFailed as failure:
            if self.command.is_built_in and type(failure) is DeviceFailed and failure.cause != "timeout":
                self._test_set_up()
                failure.evidence = (*failure.evidence[:-1], _SET_UP_WORKS, *failure.evidence[-1:])
            raise

    def _test_set_up(self) -> None:
        """With a program that only returns its input, and so needs no backend and no kernel."""
        sent, content = torch.arange(8.0), echo(8)
        exchange = pte_file.exchange_of(content, "forward")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                shared = self.placed(content, {}, "forward", Path(folder))
                (back,) = self._run(shared, 0, [(sent,)], exchange, Path(folder))
            except DeviceFailed as failure:
                said = failure.evidence[:-1] or (str(failure).partition(": ")[2].capitalize(),)
                raise BadInput(" ".join((_BROKEN_SET_UP, *said))) from None
        if back is None or not torch.equal(back.data, RawOutput.of(sent).data):
            raise BadInput(f"{_BROKEN_SET_UP} Its output is wrong. Use ExecuTorch's own runner, unchanged.")

    def _run(
        self, shared: Mapping[str, str], index: int, calls: Sequence[Sample], exchange: Exchange, folder: Path
    ) -> list[RawOutput | None]:
        inputs, outputs, wanted, sample = folder / "inputs", folder / "outputs", len(exchange.written), calls[-1]
        for number, call in enumerate(calls if self.command.makes_calls else ()):
            (own := folder / f"calls/{number:06}").mkdir(parents=True)
            for place, (value, port) in enumerate(zip(fed(index, call, exchange), exchange.inputs, strict=True)):
                (own / f"{place:03}.bin").write_bytes(encoding.raw(value, port))
        inputs.mkdir()
        outputs.mkdir()
        written = [folder / "raw" / name for name in write_sample(folder / "raw", index, sample, exchange)]
        files = [str(file.rename(inputs / file.name)) for file in written]
        (folder / INPUT_LIST).write_text(" ".join(files) + "\n")
        tensors = [file for file, port in zip(files, exchange.inputs, strict=True) if port.shape is not None]
        if self.command.placeholders - set(runner.PLACEHOLDERS) - {f"input{n}" for n in range(len(tensors))}:
            raise runner_failures.failure(
                index, "it names an input that this program lacks. Use {inputs} or {input_list}."
            )
        values = {**shared, **{f"input{number}": file for number, file in enumerate(tensors)}}
        values |= {"inputs": ",".join(files), "input_list": str(folder / INPUT_LIST), "sample": str(index)}
        values |= {"input_dir": str(inputs), "calls": str(folder / "calls"), "output_dir": str(outputs)}
        if "bpte" in self.command.placeholders:
            write_bundled(folder / "model.bpte", Path(shared["pte"]), shared["method"], fed(index, sample, exchange))
            values["bpte"] = str(folder / "model.bpte")
        said = self._called(values, folder)
        left = output_files.listed(outputs) if outputs.exists() else []
        if output_files.too_few(left, exchange):
            reason = (
                f"it ended well, but left {len(left)} of {wanted} outputs in {{output_dir}}, "
                "as .bin, .raw or .npy, and no serial log with them."
            )
            raise runner_failures.failure(index, reason, said, "never-written")
        try:
            return read(output_files.locate(outputs, exchange, 1)[0], exchange)
        except BadInput as error:
            raise BadInput(str(error).replace(str(outputs), "--runner's {output_dir}")) from None

    def _called(self, values: Mapping[str, str], folder: Path) -> str:
        if self.log:
            self.log.parent.mkdir(parents=True, exist_ok=True)
            return str(worker.in_caller(self.command.run, values, self.log, self.seconds))
        try:
            return self.command.run(values, folder / "log", self.seconds)
        except DeviceFailed as failure:  # a simulator's failure is searched for like any other
            print((folder / "log").read_text(errors="replace"))
            raise BackendFailed(" ".join((str(failure).partition(": ")[2], *failure.evidence[:-1]))) from None
