"""What runs each partition of a lowering on its own, and how exactly."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opdrift.core import targets
from opdrift.core.report import Gap
from opdrift.core.words import counted
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import GETITEM
from opdrift.engine.lower.lowerer import Lowered
from opdrift.engine.protocol import Arithmetic, Backend, Dump, OtherBackend, Runner, backend_for
from opdrift.engine.record import pte
from opdrift.engine.record.data import Interior, Partition, Recording, Tap


@dataclass(frozen=True)
class Simulators:
    backend: Backend
    by_delegate: Mapping[str, Backend] = field(default_factory=dict)
    """For a lowering of the user's own, which may mix backends: each by ExecuTorch's name for it."""
    as_devices: bool = False
    """Whether real devices take their place, whose arithmetic may be another."""

    @property
    def _running(self) -> list[Backend]:
        return [each for each in self.by_delegate.values() or [self.backend] if not isinstance(each, _Interpreting)]

    @property
    def name(self) -> str:
        names = [targets.find(backend.recipe.target).executed_on for backend in self._running]
        names += ["host in PyTorch"] if len(names) < len(self.by_delegate) else []
        return " and the ".join(dict.fromkeys(names))

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic.loosest([backend.arithmetic for backend in self._running] or [Arithmetic()])

    @property
    def stays_loaded(self) -> bool:
        return all(backend.stays_loaded for backend in self._running)

    def backend_of(self, partition: Partition) -> Backend:
        return self.by_delegate.get(partition.backend_id, self.backend)

    def arithmetics(self, recording: Recording) -> dict[str, list[Arithmetic]]:
        """For each exported operator that was not folded away, those of the places where it runs."""
        found, loosest = defaultdict(list), self.arithmetic
        for partition in recording.partitions:
            for name in {name for node in partition.graph.calls for name in node.origin}:
                backend = self.backend_of(partition)
                found[name].append((backend.on_devices if self.as_devices else None) or backend.arithmetic)
        # A delegate may be the one that quantizes the result of an operator on the CPU.
        on_cpu = replace(loosest, floats=None, sums=None)
        for node in recording.lowered.calls:
            for name in node.origin if node.target != GETITEM else ():
                found[name].append(loosest if node.target.startswith("higher_order.") else on_cpu)
        return dict(found)

    def can_run(self, partition: Partition) -> bool:
        """False where PyTorch only interprets the graph that the partition was compiled from."""
        return not isinstance(self.backend_of(partition), _Interpreting)

    def would_halve(self, partition: Partition) -> bool:
        """Whether it cannot run here, and is known to compute in fp16 where it can."""
        own = self.backend_of(partition)
        known = not self.can_run(partition) and own.target is not targets.OTHER and not own.target.obstacle(False)
        return known and backend_for(own.recipe).arithmetic.floats == torch.float16

    def in_runtime(self, partition: Partition) -> bool:
        """Whether this machine's ExecuTorch runtime can call the partition's own blob."""
        backend = self.backend_of(partition)
        return backend.runs_pte and not backend.only_watched(partition)

    def notes(self, recording: Recording) -> list[str]:
        return [note for backend in self._running for note in backend.notes(recording)]

    def remarks(self, operators: Sequence[str]) -> list[str]:
        return [remark for backend in self._running for remark in backend.remarks(operators)]


class _Interpreting(OtherBackend):
    """Stands in for a backend that cannot run here. That still shows what the edge passes did."""

    runs_pte = False

    def open(self, partition: Partition, watched: bool) -> Runner:
        interpreter = Interpreter(partition.graph)

        def run(inputs: Sequence[Any]) -> Dump:
            values = interpreter.run(inputs)
            tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
            return Dump(interpreter.outputs(values), tensors)

        return run


def for_lowering(lowered: Lowered, elsewhere: bool) -> tuple[Simulators, Recording]:
    """The simulators, and the recording as they can see it. `elsewhere`, this machine need not have the backends."""
    recording, backends = lowered.recording, dict[str, Backend]()
    notes, gaps = list(recording.notes), list(recording.gaps)
    each_backend = {partition.backend_id: partition for partition in recording.partitions}
    recipes = lowered.recipes
    if recipes is None:  # opdrift's own lowering is of a target that can run, or else has `runs_with`
        recipes = dict.fromkeys(each_backend, lowered.backend.recipe) if lowered.backend.target.runs_with else {}
    for delegate, partition in each_backend.items() if recipes else ():
        count = counted(sum(each.backend_id == delegate for each in recording.partitions), "partition")
        target = targets.find((recipe := recipes[delegate]).target)
        lacking = target.runs_with and not elsewhere and not pte.has_backend(delegate)
        if obstacle := "this runtime does not have it." if lacking else target.obstacle(running=not elsewhere):
            backends[delegate] = _Interpreting(recipe)
            notes.append(
                f"{delegate} ({count}) was not checked: {obstacle} PyTorch ran the edge graph that it was given."
            )
            gaps.append(Gap("the backend was not run", f"It needs {target.runs_with or targets.OTHER.runs_with}."))
            continue
        backends[delegate] = backend_for(recipe)
        if target.opaque and partition.interior is None:
            notes.append(f"opdrift cannot see into {delegate} ({count}), so only the boundaries were compared.")
        if not elsewhere and (why := backends[delegate].only_watched(partition)):
            notes.append(why)
            way_out = "Run the .pte on your device, and give its outputs to `opdrift compare`."
            gaps.append(Gap(f"the .pte's own blobs for {delegate} were not run", way_out))
    simulators = Simulators(lowered.backend, backends, elsewhere)
    partitions = tuple(each if simulators.can_run(each) else _as_given(each) for each in recording.partitions)
    return simulators, replace(recording, partitions=partitions, notes=tuple(notes), gaps=tuple(gaps))


def _as_given(partition: Partition) -> Partition:
    """The partition with every value of the graph that it was compiled from in sight."""
    taps = tuple(Tap(value, node.name) for value, node in partition.graph.holders.items() if node.is_call)
    return replace(partition, interior=Interior(taps))
