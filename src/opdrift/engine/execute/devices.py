"""The executor elsewhere: a phone, a runner or a folder of dumps. And the choice between it and this machine."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opdrift.core.job import Route
from opdrift.core.report import Gap
from opdrift.engine.execute import pte_file
from opdrift.engine.execute.executor import Executor, Session, SessionRequest
from opdrift.engine.execute.host import HostExecutor
from opdrift.engine.execute.probing import RemoteDevice
from opdrift.engine.execute.remote import Remote
from opdrift.engine.execute.simulators import for_lowering
from opdrift.engine.execute.trace import RecordedTracer, Trace, to_target
from opdrift.engine.graph.ir import Sample
from opdrift.engine.lower.lowerer import Lowered
from opdrift.engine.protocol import Device, Run
from opdrift.engine.record.data import Recording


def executing(
    lowered: Lowered,
    route: Route = Route(),  # noqa: B008
    device: Device | None = None,
    remote: Remote | None = None,
    known: Mapping[int, Sequence[Any]] | None = None,
) -> tuple[Executor, Recording]:
    """The executor, and the recording as that can see it. `known` has the outputs that `remote` has given already.

    A device that shows its tensors comes first, then the user's runner, the target's own, and this machine.
    """
    if not route.watched:
        lowered = replace(lowered, recording=lowered.recording.without_interiors())
    remote = None if device or route.until == "quantize" else remote or Remote.of_backend(lowered.backend)
    device = device if device and device.shows_tensors else None
    simulators, recording = for_lowering(lowered, elsewhere=bool(device or remote))
    if remote:
        probing = RemoteDevice(remote, simulators.backend_of, known or {})
        return _RemoteExecutor(remote.name, simulators, probing), recording
    if device:
        return _DeviceExecutor(device.name, simulators, device), recording
    return HostExecutor(simulators.name, simulators, route.until == "runtime", lowered.apart), recording


@dataclass(frozen=True)
class _DeviceExecutor(Executor):
    """It has run, or can run, only the one program. A piece would run on the simulator, which says nothing of it."""

    device: Device
    resizes = runs_pieces = shows_state = False

    def open(self, request: SessionRequest) -> Session:
        return _DeviceSession(self, request)

    def carries_state(self, recording: Recording) -> bool:
        return False


@dataclass(frozen=True)
class _RemoteExecutor(_DeviceExecutor):
    device: RemoteDevice
    runs_pieces = shared = True

    @property
    def remote(self) -> Remote:
        """A piece needs a plain run beside it only if probes are known to hide something."""
        return replace(self.device.remote, verifies=bool(self.device.hiding))

    def carries_state(self, recording: Recording) -> bool:
        return self.device.remote.command.makes_calls

    def runs_unwatched(self, recording: Recording) -> bool:
        """No runner returns a plain number."""
        return recording.pte is not None and all(recording.lowered.output_specs)

    def run_plainly(self, recording: Recording, sample: Sample) -> None:
        if recording.pte is not None:
            exchange = pte_file.exchange_of(recording.pte, recording.method)
            self.device.remote.execute(recording.pte, recording, 0, [to_target(recording, sample)], exchange)


class _DeviceSession(Session):
    def __init__(self, executor: _DeviceExecutor, request: SessionRequest) -> None:
        super().__init__(request)
        self._device, self._simulators = executor.device, executor.simulators
        self._run, self._outputs, self._calls = Run(), list[Any](), list[Sample]()
        request.progress("backend", "copying to the device")
        self._device.load(request.recording, request.samples)

    def watched(self, index: int, sample: Sample) -> Trace:
        self.request.progress("backend", f"running sample {index} on the backend")
        with tempfile.TemporaryDirectory() as folder:
            try:
                self._run = self._device.run(index, sample, Path(folder))
            finally:
                self.request.on_files(index, Path(folder))
        if self._run.agreement_db is not None:
            self.watching.saw(self._run.agreement_db)
        trace = RecordedTracer(self.request.recording, self._simulators, self._run).trace(sample)
        self._outputs = trace.outputs
        return trace

    def shipped(self, index: int, sample: Sample, fresh: bool) -> list[Any]:
        """A program that dumps its tensors is its own plain run. No runner returns a plain number."""
        plain, self._calls = self._run.outputs or self._outputs, [sample] if fresh else [*self._calls, sample]
        if self._calls[1:] and isinstance(self._device, RemoteDevice):
            plain = self._device.after(index, self._calls)
        return [seen if own is None else own for own, seen in zip(plain, self._outputs, strict=True)]

    def unwatched(self, index: int, sample: Sample) -> Trace:
        assert isinstance(self._device, RemoteDevice)
        outputs = list(self._device.plain(index, sample) or ())
        return Trace(outputs, {}, {}, shipped=outputs)

    def on_runtime(self, trace: Trace, anyhow: bool = False) -> Mapping[str, torch.Tensor]:
        return trace.on_device

    def notes(self) -> Sequence[str]:
        return (*self._device.notes(), *super().notes())

    def gaps(self) -> Sequence[Gap]:
        return self._device.gaps()
