"""The devices of `compare`: files that came back, the user's command, and a .pte on this machine's runtime."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift.bundle import gathered
from opdrift.bundle.data import output_files
from opdrift.bundle.data.output_files import OutputFiles
from opdrift.bundle.manifests import INPUT_LIST
from opdrift.core import runner, targets, worker
from opdrift.core.board import Board, Exchange, Pte, agreed
from opdrift.core.errors import BackendFailed, BadInput, DeviceFailed
from opdrift.core.isolation import Died
from opdrift.core.job import LOG, Job, Workspace
from opdrift.core.progress import Progress
from opdrift.core.runner import RunnerCommand
from opdrift.engine.execute import bundled, encoding, pte_file, serial_outputs
from opdrift.engine.execute.encoding import RawOutput
from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.load import model
from opdrift.engine.load.subject import Loaded
from opdrift.engine.protocol import Backend, Device, Run
from opdrift.engine.record import snapshot
from opdrift.engine.record.data import Recording


class Fitted:
    """A board and the method that it stands for. Making one refuses what does not fit, before anything is lowered."""

    def __init__(self, job: Job, board: Board, loaded: Loaded) -> None:
        self._job, self._board = job, board
        self.pte, self.on_board, self.precision = board.pte, board.is_elsewhere, board.precision
        self.graph = graph = snapshot.of_program(loaded.program)
        self._samples, self.consecutive = loaded.samples, loaded.consecutive
        sample = next(iter(loaded.samples))
        writes = any(operators.mutates(node.target) for node in graph.calls)
        self._model = replace(exchange_of(graph, sample), leading=_mutated(loaded.program, sample) if writes else 0)
        self.exchange = exchange = agreed(self._model, board.pte, board.stored)
        if not exchange.written:
            raise BadInput(f"{job.subject}: returns no tensor, so there is nothing to compare. Make it return one.")
        if board.runner:
            board.runner.require_inputs(sum(port.shape is not None for port in exchange.inputs))
        self._files = output_files.locate(board.outputs, exchange, loaded.count) if board.outputs else []

    @property
    def host(self) -> "HostRuntime | None":
        seconds, sequence = self._job.workspace.experiment_seconds, self._samples if self.consecutive else None
        return HostRuntime(self.pte, self.exchange, seconds, sequence) if self.pte else None

    def device(self, own_pte: Path, scratch: Path, progress: Progress) -> Device:
        """`own_pte` is where the check has left its .pte, if it made one."""
        board, built = self._board, self._board.pte
        if board.runner is None:
            return ReturnedOutputs(self._files, self.exchange) if self._files else cast(Device, self.host)
        if not built and board.runner.takes_programs:
            if not own_pte.exists():
                raise DeviceFailed("The check wrote no .pte, so --runner was not run. Give one with --pte.", cause=None)
            built = pte_file.describe(own_pte, progress).choose(None, own_pte)
            self.exchange = agreed(self._model, built, board.stored)
        # The paths are opdrift's own, with no name of the user's.
        shared = {"pte": str(scratch / "model.pte"), "method": built.method.name if built else board.method}
        if built:
            shutil.copyfile(built.file, shared["pte"])
            for file in built.data:
                shutil.copyfile(file, scratch / file.name)
        return _Command(Remote.of_user(board.runner, self._job), shared, self.exchange, own_pte=built is not board.pte)


def data_file(name: str) -> str:
    """The file for a .ptd, whose name is the user's."""
    return f"{quote(name, safe='')}.ptd"


def stands_for(job: Job, board: Board, loaded: Loaded) -> bool:
    """A board stands for the method of its name if the model file has one, and else for `forward`."""
    if board.method in ("forward", *loaded.others):
        return loaded.method == board.method
    if not board.pte:
        raise BadInput(
            f"{job.subject}: names no method {board.method!r} in ModelMethods. Add it, or give the --pte that has it."
        )
    return loaded.method == "forward"


def exchange_of(graph: Graph, sample: Sample) -> Exchange:
    interpreter = Interpreter(graph)
    outputs = interpreter.outputs(interpreter.run(sample, wanted=()))
    inputs = tuple(map(encoding.port_of, sample, (node.spec for node in graph.inputs)))
    return Exchange(inputs, tuple(map(encoding.port_of, outputs, graph.output_specs)), stateful=bool(graph.state))


def _mutated(program: ExportedProgram, sample: Sample) -> int:
    """How many inputs the model writes into. Before decomposition, the program's signature does not say."""
    args, kwargs = model.arguments(program, sample)
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    before = [tensor._version for tensor in tensors]
    with torch.no_grad():
        program.module(check_guards=False)(*args, **kwargs)
    return sum(tensor._version != version for tensor, version in zip(tensors, before, strict=True))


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


class HostRuntime(Device):
    name = "the .pte"

    def __init__(self, pte: Pte, exchange: Exchange, seconds: float, sequence: Iterable[Sample] | None) -> None:
        """With `sequence`, those samples are consecutive calls."""
        self.obstacle, self._pte, self._exchange, self._seconds = pte.obstacle, pte, exchange, seconds
        self._sequence, self._results = sequence, list[list[Any]]()

    def run(self, index: int, sample: Sample, folder: Path) -> Run:
        try:
            if not self._results:
                calls = enumerate(self._sequence) if self._sequence else [(index, sample)]
                self._results = pte_file.execute(self._pte, [fed(*c, self._exchange) for c in calls], self._seconds)
        except Died as error:
            advice = f"The log is {LOG}.", "If it needs other kernels or hardware, run it with --runner."
            raise DeviceFailed(f"Failed while running the .pte on this machine: {error}", *advice) from error
        return Run(self._results.pop(0)[self._exchange.leading :])


class ReturnedOutputs(Device):
    name = "the board"
    between = f"how the board's program was built, {Device.between}"

    def __init__(self, files: Sequence[OutputFiles], exchange: Exchange) -> None:
        self._files, self._exchange = files, exchange

    def run(self, index: int, sample: Sample, folder: Path) -> Run:
        return Run(read(self._files[index], self._exchange))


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
        space = job.workspace
        return Remote(command, "device behind --runner", job.folder / runner.LOG, space.timeout, space.probe_bytes)

    @staticmethod
    def of_job(job: Job) -> "Remote | None":
        return Remote.of_user(job.workspace.runner, job) if job.workspace.runner else None

    @staticmethod
    def of_backend(backend: Backend) -> "Remote | None":
        words = backend.runner()
        return Remote(RunnerCommand(tuple(words)), targets.find(backend.recipe.target).executed_on) if words else None

    def execute(
        self, pte: bytes, recording: Recording, index: int, sample: Sample, exchange: Exchange
    ) -> list[RawOutput | None]:
        """`pte` is the recording's, or an edit of it. Its .ptd files lie beside it."""
        require_full_size(index, sample, exchange)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (file := Path(folder, "model.pte")).write_bytes(pte)
            for name, content in recording.data:
                Path(folder, data_file(name)).write_bytes(content)
            return self.run({"pte": str(file), "method": recording.method}, index, sample, exchange, Path(folder))

    def run(
        self, shared: Mapping[str, str], index: int, sample: Sample, exchange: Exchange, folder: Path
    ) -> list[RawOutput | None]:
        inputs, outputs, wanted = folder / "inputs", folder / "outputs", len(exchange.written)
        inputs.mkdir()
        outputs.mkdir()
        written = [folder / "raw" / name for name in write_sample(folder / "raw", index, sample, exchange)]
        files = [str(file.rename(inputs / file.name)) for file in written]
        (folder / INPUT_LIST).write_text(" ".join(files) + "\n")
        tensors = [file for file, port in zip(files, exchange.inputs, strict=True) if port.shape is not None]
        if self.command.placeholders - set(runner.PLACEHOLDERS) - {f"input{n}" for n in range(len(tensors))}:
            raise runner.failure(index, "it names an input that this program lacks. Use {inputs} or {input_list}.")
        values = {**shared, **{f"input{number}": file for number, file in enumerate(tensors)}}
        values |= {"inputs": ",".join(files), "input_list": str(folder / INPUT_LIST), "sample": str(index)}
        values |= {"input_dir": str(inputs), "output_dir": str(outputs)}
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
            raise runner.failure(index, reason, said, "never-written")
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


class _Command(Device):
    name = "the board"

    def __init__(self, remote: Remote, shared: dict[str, str], exchange: Exchange, own_pte: bool) -> None:
        self._remote, self._shared, self._exchange = remote, shared, exchange
        self.between = f"the backend's compiler, {Device.between}" if own_pte else ReturnedOutputs.between

    def run(self, index: int, sample: Sample, folder: Path) -> Run:
        return Run(self._remote.run(self._shared, index, sample, self._exchange, folder))
