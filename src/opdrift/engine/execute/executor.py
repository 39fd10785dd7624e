"""What executes a recording: each partition's simulator, the runtime on this machine, or a device that dumps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opdrift.core import targets
from opdrift.core.job import Route
from opdrift.core.words import counted
from opdrift.engine.execute.board import Remote
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import GETITEM
from opdrift.engine.lower.lowerer import Lowered
from opdrift.engine.protocol import Arithmetic, Backend, Device, Dump, OtherBackend, Runner, backend_for
from opdrift.engine.record import pte
from opdrift.engine.record.data import Interior, Partition, Recording, Tap


@dataclass(frozen=True)
class Executor:
    name: str
    """As `Report.executed_on` has it."""
    backend: Backend
    arithmetic: Arithmetic
    runs_pte: bool
    stays_loaded: bool
    by_delegate: Mapping[str, Backend] = field(default_factory=dict)
    """Where a lowering mixes backends: each by ExecuTorch's name for it."""
    device: Device | None = None
    """One that shows its tensors. Nothing then runs on this machine."""
    remote: Remote | None = None
    """The command behind that device, which can run pieces of the model too."""

    @staticmethod
    def of(backend: Backend, device: Device | None = None) -> "Executor":
        name = device.name if device else targets.find(backend.recipe.target).executed_on
        return Executor(name, backend, backend.arithmetic, backend.runs_pte, backend.stays_loaded, device=device)

    def backend_of(self, partition: Partition) -> Backend:
        return self.by_delegate.get(partition.backend_id, self.backend)

    def arithmetics(self, recording: Recording) -> dict[str, list[Arithmetic]]:
        """For each exported operator that was not folded away, those of the places where it runs."""
        found = defaultdict(list)
        for partition in recording.partitions:
            for name in {name for node in partition.graph.calls for name in node.origin}:
                backend = self.backend_of(partition)
                found[name].append((backend.on_devices if self.device else None) or backend.arithmetic)
        # A delegate may be the one that quantizes the result of an operator on the CPU.
        on_cpu = replace(self.arithmetic, floats=None)
        for node in recording.lowered.calls:
            for name in node.origin if node.target != GETITEM else ():
                found[name].append(self.arithmetic if node.target.startswith("higher_order.") else on_cpu)
        return dict(found)

    def can_run(self, partition: Partition) -> bool:
        """False where PyTorch only interprets the graph that the partition was compiled from."""
        return not isinstance(self.backend_of(partition), _Interpreting)

    def remarks(self, operators: Sequence[str]) -> list[str]:
        return [
            remark for backend in self.by_delegate.values() or [self.backend] for remark in backend.remarks(operators)
        ]


class _Interpreting(OtherBackend):
    """Stands in for a backend that cannot run here. That still shows what the edge passes did."""

    def open(self, partition: Partition, watched: bool) -> Runner:
        interpreter = Interpreter(partition.graph)

        def run(inputs: Sequence[Any]) -> Dump:
            values = interpreter.run(inputs)
            tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
            return Dump(interpreter.outputs(values), tensors)

        return run


def for_lowering(
    lowered: Lowered, route: Route, device: Device | None, elsewhere: bool = False
) -> tuple[Executor, Recording]:
    """The executor, and the recording as that can see it. `elsewhere`, this machine need not have the backends."""
    recording = lowered.recording
    if not route.watched:
        recording = recording.without_interiors()
    if lowered.recipes is None:
        executor = Executor.of(lowered.backend, device if device and device.shows_tensors else None)
        return replace(executor, runs_pte=executor.runs_pte and route.until == "runtime"), recording
    backends: dict[str, Backend] = {}
    notes, runs_pte = [], route.until == "runtime" and not elsewhere
    for delegate, partition in {partition.backend_id: partition for partition in recording.partitions}.items():
        count = counted(sum(each.backend_id == delegate for each in recording.partitions), "partition")
        recipe = lowered.recipes[delegate]
        target = targets.find(recipe.target)
        lacking = target is targets.OTHER and not elsewhere and not pte.has_backend(delegate)
        if obstacle := "this runtime does not have it." if lacking else target.obstacle(running=not elsewhere):
            backends[delegate], runs_pte = _Interpreting(recipe), False
            notes.append(
                f"{delegate} ({count}) was not checked: {obstacle} PyTorch ran the edge graph that it was given. "
                "With --runner, a device runs it."
            )
            continue
        backends[delegate] = backend = backend_for(recipe)
        if target is targets.OTHER and partition.interior is None:
            notes.append(f"opdrift cannot see into {delegate} ({count}), so only the boundaries were compared.")
        notes += filter(None, [only_watched := backend.only_watched(partition)])
        runs_pte &= backend.runs_pte and not only_watched
    if (obstacle := _pte_obstacle(recording) if runs_pte or recording.pte is None else None) is not None:
        notes.append(obstacle)
        runs_pte &= recording.pte is None
    executor = _mixed(lowered.backend, backends, runs_pte)
    partitions = tuple(p if executor.can_run(p) else _as_given(p) for p in recording.partitions)
    return executor, replace(recording, partitions=partitions, notes=(*recording.notes, *notes))


def _mixed(main: Backend, backends: Mapping[str, Backend], runs_pte: bool) -> Executor:
    running = [backend for backend in backends.values() if not isinstance(backend, _Interpreting)]
    names = [targets.find(backend.recipe.target).executed_on for backend in running]
    names += ["host in PyTorch"] * (len(running) < len(backends) or not (names or runs_pte))
    arithmetic = Arithmetic.loosest([backend.arithmetic for backend in running] or [Arithmetic()])
    name = " and the ".join(dict.fromkeys(names)) or targets.OTHER.executed_on
    return Executor(name, main, arithmetic, runs_pte, all(backend.stays_loaded for backend in running), backends)


def _pte_obstacle(recording: Recording) -> str | None:
    if recording.pte is None:
        return "The script wrote no .pte of this lowering."
    in_delegates = any(each.named_data and each.named_data.external_data for each in recording.partitions)
    if in_delegates or pte.has_external_tensors(recording.pte, recording.method):
        return "The .pte was not run, since its weights are in a .ptd file."
    if missing := pte.missing_kernels(recording.pte, recording.method):
        return f"The .pte was not run: this runtime has no kernel for {', '.join(missing)}. PyTorch stood in."
    return None


def _as_given(partition: Partition) -> Partition:
    """The partition with every value of the graph that it was compiled from in sight."""
    taps = tuple(Tap(value, node.name) for value, node in partition.graph.holders.items() if node.is_call)
    return replace(partition, interior=Interior(taps))
