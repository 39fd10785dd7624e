"""The devices of `compare`: files that came back, the user's command, and a .pte on this machine's runtime."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift.bundle.data import output_files
from opdrift.bundle.data.output_files import OutputFiles
from opdrift.core.board import Board, Exchange, Pte, agreed
from opdrift.core.errors import BadInput, DeviceFailed
from opdrift.core.isolation import Died
from opdrift.core.job import LOG, Job
from opdrift.core.progress import Progress
from opdrift.engine.execute import encoding, pte_file
from opdrift.engine.execute.remote import Remote, fed, read
from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.load import model
from opdrift.engine.load.subject import Loaded
from opdrift.engine.protocol import Device, Run
from opdrift.engine.record import snapshot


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
        remote, shared = Remote.of_user(board.runner, self._job), {"method": board.method}
        if built:
            data = {file.name: file.read_bytes() for file in built.data}
            shared = remote.placed(built.file.read_bytes(), data, built.method.name, scratch)
        sequence = self._samples if self.consecutive else None
        return _Command(remote, shared, self.exchange, built is not board.pte, sequence)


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
    module = program.module(check_guards=False)
    reset = model.state_keeper(dict(module.named_buffers()))  # they are the program's own
    with torch.no_grad():
        module(*args, **kwargs)
    reset()
    return sum(tensor._version != version for tensor, version in zip(tensors, before, strict=True))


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


class _Command(Device):
    name = "the board"

    def __init__(
        self,
        remote: Remote,
        shared: dict[str, str],
        exchange: Exchange,
        own_pte: bool,
        sequence: Iterable[Sample] | None,
    ) -> None:
        """With `sequence`, those samples are consecutive calls."""
        self._remote, self._shared, self._exchange, self._sequence = remote, shared, exchange, sequence
        self.between = f"the backend's compiler, {Device.between}" if own_pte else ReturnedOutputs.between

    def run(self, index: int, sample: Sample, folder: Path) -> Run:
        calls = [*itertools.islice(self._sequence or (), index), sample]
        return Run(self._remote.run(self._shared, index, calls, self._exchange, folder))
