"""The `runtime` stage where a vendor's own runner executes the .pte, and shows only its outputs."""

from typing import Any

from opdrift.backends.protocol import Device
from opdrift.checking import LOG
from opdrift.diagnosis import metrics
from opdrift.diagnosis.case import Case, Fault, Mismatch
from opdrift.errors import one_line
from opdrift.render.words import decibels
from opdrift.report import MAX_SQNR


def is_own_fault(from_simulation: float, from_reference: float, limit: float) -> bool:
    """An output that is right is no fault of the device's, even if it is unlike the simulation's."""
    return max(from_simulation, from_reference) < limit


def not_shared(device: str, simulation: str) -> str:
    return f"So on these samples {device} does not share the error of {simulation}."


def arises_after(simulation: str, between: str) -> str:
    return f"The difference arises after {simulation}: in {between}."


class DeviceStage:
    def __init__(self, case: Case, device: Device) -> None:
        self._device, self._limit = device, case.tolerances.min_sqnr
        self._runs = device.run(case.recording, case.samples)
        self._fault: Fault | None = None
        self.failure: Fault | None = None
        self._worst = self._from_simulation = self._from_reference = MAX_SQNR

    def add(self, index: int, reference: list[Any], simulated: list[Any]) -> list[Any] | None:
        """Return the runner's outputs for the next sample, or None once it has failed."""
        if self.failure:
            return None
        try:
            outputs = next(self._runs)
        except (RuntimeError, OSError) as error:  # what the earlier stages found is worth keeping
            summary = f"Failed while running on {self._device.name}: {one_line(error)}"
            self.failure = Fault("runtime", (), summary, sample=index, cause="crash", evidence=(f"The log is {LOG}.",))
            return None
        for number, (right, expected, actual) in enumerate(zip(reference, simulated, outputs, strict=True)):
            own, overall = metrics.sqnr(expected, actual), metrics.sqnr(right, actual)
            self._from_simulation = min(self._from_simulation, own)
            self._from_reference = min(self._from_reference, overall)
            if is_own_fault(own, overall, self._limit) and own < self._worst:
                self._worst, self._fault = own, self._described(index, number, Mismatch(expected, actual), own)
        return outputs

    def faults(self) -> list[Fault]:
        return [self._fault] if self._fault else []

    @property
    def notes(self) -> tuple[str, ...]:
        if self.failure:
            return ()
        device, simulation = self._device.name, self._device.simulation
        note = (
            f"Only outputs can be seen on {device}. Against {simulation}: {decibels(self._from_simulation)}; "
            f"against the graph that the backend was given: {decibels(self._from_reference)}."
        )
        if self._from_simulation < self._limit <= self._from_reference:
            note += f" {not_shared(device, simulation)}"
        return (note,)

    def _described(self, index: int, number: int, mismatch: Mismatch, sqnr: float) -> Fault:
        device = self._device
        summary = f"Output {number} on {device.name} keeps {sqnr:.1f} dB of what {device.simulation} gives."
        evidence = (arises_after(device.simulation, device.between),)
        deviation = metrics.distance(mismatch.expected, mismatch.actual)
        return Fault("runtime", (), summary, deviation, index, mismatch, evidence=evidence)
