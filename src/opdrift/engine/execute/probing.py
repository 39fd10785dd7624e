"""A device that shows its tensors through probing programs, whether a command runs them or they ran earlier."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opdrift.core.errors import BadInput, OutOfMemory
from opdrift.core.report import MAX_SQNR, Gap
from opdrift.core.thresholds import CONVINCING_DB, PREDICTS_DB, ROUNDING_DB
from opdrift.core.words import counted
from opdrift.engine.execute import probes
from opdrift.engine.execute.probes import Probe, Probed, Prober, ProbingProgram
from opdrift.engine.execute.remote import Remote
from opdrift.engine.execute.trace import from_target, to_target
from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Sample
from opdrift.engine.protocol import Backend, Device, Run
from opdrift.engine.record.data import Partition, Recording

Group = tuple[Probe, ...]

_MOST_HALVINGS = 24


class ProbedDevice(Device):
    shows_tensors = True
    halves = False
    """Whether it can run a program with fewer probes."""

    def __init__(self) -> None:
        self._halvings, self._unjudged = 0, False
        self.groups: list[Group] = []
        self.hiding: set[Probe] = set()
        """The probes under which the device is clearly more right than without."""
        self._harming: set[Probe] = set()
        self._unfit: set[Probe] = set()

    def load(self, recording: Recording, samples: Iterable[Sample]) -> None:
        self.recording = recording

    @abstractmethod
    def probed(self, group: Group, index: int, sample: Sample) -> Probed:
        """One run of the program with these probes."""

    def plain(self, index: int, sample: Sample) -> Sequence[Any] | None:
        """The model's outputs from the program as it ships; None if that is not run."""
        return None

    def run(self, index: int, sample: Sample, folder: Path) -> Run:
        plain, tensors, resolution, agreement = self.plain(index, sample), dict[Probe, torch.Tensor](), 0.0, MAX_SQNR
        pending, self.groups = self.groups[::-1], []
        while pending:
            try:
                found = self.probed(group := pending.pop(), index, sample)
            except OutOfMemory:
                if not group[1:] and group[0].needed:
                    raise
                pending += _halves(group) if group[1:] else ()
                self._unfit.update(() if group[1:] else group)
                continue
            self.require_inputs(found, index, sample)
            own = metrics.agreement(watched := self.outputs(found), plain) if plain is not None else MAX_SQNR
            harms = plain is not None and own < CONVINCING_DB and self.closer(sample, plain, watched)
            if harms or (plain is not None and own < ROUNDING_DB and self.closer(sample, watched, plain)):
                if self.halves and len(group) > 1 and self._halvings < _MOST_HALVINGS:
                    self._halvings += 1
                    pending += _halves(group)
                    continue
                # With these left out, their operators are compared together with the next ones.
                if len(self.groups) + len(pending) and not any(probe.needed for probe in group):
                    (self._harming if harms else self.hiding).update(group)
                    continue
                if harms:
                    raise BadInput(
                        f"On the {self.name}, the probing program is wrong where the plain one is better: they agree "
                        f"to {own:.1f} dB. Its tensors cannot show a fault of the plain one. "
                        "`opdrift compare` judges the plain program by its outputs."
                    )
            self.groups.append(group)
            tensors, resolution = tensors | dict(found.tensors), max(resolution, found.resolution)
            agreement = min(agreement, own)
        run = probes.as_run(self.recording, tensors, resolution)
        if plain is None:
            self._unjudged = True
            return run
        return replace(run, outputs=plain, agreement_db=agreement)

    def gaps(self) -> Sequence[Gap]:
        way_out = "Run model.pte on the device too, as the kit's run.sh does, and bring its outputs back."
        return [Gap("only the probing programs were run", way_out)] if self._unjudged else []

    def notes(self) -> Sequence[str]:
        effects = (
            (self.hiding, "hid the fault"),
            (self._harming, "made the outputs wrong"),
            (self._unfit, "took too much memory"),
        )
        return [
            f"Probing {counted(len(left_out), 'tensor')} {effect}, so the diagnosis went without."
            for left_out, effect in effects
            if left_out
        ]

    def outputs(self, found: Probed) -> list[Any]:
        # Mutated inputs come first.
        return from_target(self.recording, found.outputs[len(found.outputs) - len(self.recording.lowered.outputs) :])

    def closer(self, sample: Sample, better: Sequence[Any], worse: Sequence[Any]) -> bool:
        """Whether one run is clearly closer to the reference than another, in some output."""
        reference = Interpreter(self.recording.reference)
        right = reference.outputs(reference.run(sample, wanted=()))
        return any(
            metrics.agreement([one], [good]) > metrics.agreement([one], [poor]) + PREDICTS_DB
            for one, good, poor in zip(right, better, worse, strict=True)
            if good is not None and poor is not None
        )

    def require_inputs(self, found: Probed, index: int, sample: Sample) -> None:
        """On other inputs, the first operator would be blamed."""
        given = dict(zip((node.name for node in self.recording.lowered.inputs), to_target(self.recording, sample)))  # noqa: B905
        for probe, tensor in found.tensors.items():
            if probe.partition is None and probe.name in given:
                own = given[probe.name].double()
                if not torch.allclose(tensor.double(), own, rtol=0, atol=found.resolution, equal_nan=True):
                    raise BadInput(
                        f"The {self.name} ran sample {index} on other values of {probe.name} than opdrift gave it. "
                        "Check that the runner is given this sample's input files."
                    )


class RemoteDevice(ProbedDevice):
    halves = True

    def __init__(
        self, remote: Remote, backend_of: Callable[[Partition], Backend], known: Mapping[int, Sequence[Any]]
    ) -> None:
        """`known` has the plain outputs of the samples that have run already."""
        super().__init__()
        self.name, self.remote, self._backend_of, self._known = remote.name, remote, backend_of, known
        self._programs: dict[Group, tuple[ProbingProgram, bytes]] = {}

    def load(self, recording: Recording, samples: Iterable[Sample]) -> None:
        super().load(recording, samples)
        self._prober = Prober(recording, self._backend_of)
        self.groups, self._too_large = self._prober.groups(self.remote.probe_bytes)

    def probed(self, group: Group, index: int, sample: Sample) -> Probed:
        return self._last_of(group, index, [sample])

    def after(self, index: int, calls: Sequence[Sample]) -> list[Any]:
        """The plain program's outputs in the last of these consecutive calls."""
        return self.outputs(self._last_of((), index, calls))

    def _last_of(self, group: Group, index: int, calls: Sequence[Sample]) -> Probed:
        if group not in self._programs:
            self._programs[group] = self._prober.built(group)
        program, content = self._programs[group]
        inputs = [to_target(self.recording, sample) for sample in calls]
        buffers = self.remote.execute(content, self.recording, index, inputs, program.exchange)
        return program.read(buffers, f"--runner's output for sample {index}")

    def plain(self, index: int, sample: Sample) -> Sequence[Any] | None:
        if index in self._known or not self.remote.verifies:
            return self._known.get(index)
        return self.outputs(self.probed((), index, sample))

    def notes(self) -> Sequence[str]:
        return (*super().notes(), *too_large_notes(self._too_large))


def _halves(group: Group) -> tuple[Group, Group]:
    """The later one first, as a stack takes them."""
    return group[len(group) // 2 :], group[: len(group) // 2]


def too_large_notes(left_out: Sequence[Probe]) -> list[str]:
    most = max((probe.nbytes for probe in left_out), default=0)
    return [
        f"No probe for {counted(len(left_out), 'tensor')}: that takes --probe-bytes {most}, and room for it."
    ] * bool(left_out)
