"""Runs a lowering that the user's own code made, whose partitions may belong to any backends."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from opdrift import backends
from opdrift.backends import other
from opdrift.backends.protocol import Arithmetic, Backend, Runner, backend_for
from opdrift.recipe import Recipe
from opdrift.recording import pte
from opdrift.recording.data import Partition, Recording, Site
from opdrift.recording.recorder import Sighting
from opdrift.render.words import counted


class Mixed(Backend):
    def __init__(self, recipe: Recipe, recipes: Mapping[str, Recipe], recording: Recording, on_runtime: bool) -> None:
        """`recipes` go by ExecuTorch's names for the backends."""
        super().__init__(recipe)
        self._backends = {delegate: backend_for(each) for delegate, each in recipes.items()}
        self._obstacles = {d: found for d, each in recipes.items() if (found := backends.find(each.target).obstacle())}
        used = {partition.backend_id: partition for partition in recording.partitions}
        self._running = [self._backends[delegate] for delegate, partition in used.items() if self.can_run(partition)]
        self.stays_loaded = all(backend.stays_loaded for backend in self._running)
        self.runs_pte = len(self._running) == len(used) and all(backend.runs_pte for backend in self._running)
        self.runs_pte &= on_runtime and not any(map(self.only_watched, used.values()))
        notes = [self._note(partition, recording) for partition in used.values()]
        if recording.pte is None:
            notes.append("The script wrote no .pte of this lowering.")
        elif self.runs_pte and _has_external_data(recording):
            self.runs_pte = False
            notes.append("The .pte was not run, since its weights are in a .ptd file.")
        elif self.runs_pte and (missing := pte.missing_kernels(recording.pte, recording.method)):
            self.runs_pte = False
            notes.append(
                f"The .pte was not run: this runtime has no kernel for {', '.join(missing)}. PyTorch stood in."
            )
        partitions = tuple(p if self.can_run(p) else other.as_given(p) for p in recording.partitions)
        self.recording = replace(recording, partitions=partitions, notes=(*recording.notes, *filter(None, notes)))

    def _note(self, partition: Partition, recording: Recording) -> str | None:
        delegate = partition.backend_id
        count = counted(sum(each.backend_id == delegate for each in recording.partitions), "partition")
        if not self.can_run(partition):
            why = self._obstacles.get(delegate, "this runtime does not have it.")
            return (
                f"{delegate} ({count}) was not checked: {why} PyTorch ran the edge graph that it was given. "
                "`opdrift compare` checks a device's outputs."
            )
        if self._backends[delegate].recipe.target == backends.OTHER.name:
            return f"opdrift cannot see into {delegate} ({count}), so only the boundaries were compared."
        return self.only_watched(partition)

    def only_watched(self, partition: Partition) -> str | None:
        return self._backends[partition.backend_id].only_watched(partition) if self.can_run(partition) else None

    @property
    def executed_on(self) -> str:
        names = [backends.find(backend.recipe.target).executed_on for backend in self._running]
        stand_in = not all(map(self.can_run, self.recording.partitions)) or not (names or self.runs_pte)
        return " and the ".join(dict.fromkeys([*names, *["host in PyTorch"] * stand_in])) or backends.OTHER.executed_on

    @property
    def arithmetic(self) -> Arithmetic:
        """The most that any of the backends needs."""
        each = [backend.arithmetic for backend in self._running] or [Arithmetic()]
        floats = max(filter(None, (a.floats for a in each)), key=lambda dtype: torch.finfo(dtype).eps, default=None)
        steps = {key: max(a.steps.get(key, a.default_steps) for a in each) for one in each for key in one.steps}
        return Arithmetic(floats, steps, max(a.default_steps for a in each), any(a.fuses_pointwise for a in each))

    def can_run(self, partition: Partition) -> bool:
        return partition.backend_id not in self._obstacles and self._backends[partition.backend_id].can_run(partition)

    def open(self, partition: Partition, watched: bool) -> Runner:
        if not self.can_run(partition):
            return other.interpreted(partition)
        return self._backends[partition.backend_id].open(partition, watched)

    def artifacts(self, partition: Partition) -> Mapping[str, bytes]:
        if not self.can_run(partition):
            return super().artifacts(partition)
        return self._backends[partition.backend_id].artifacts(partition)

    def records(self, partition: Partition, sites: Mapping[str, Site]) -> Mapping[str, bytes]:
        return self._backends[partition.backend_id].records(partition, sites) if self.can_run(partition) else {}

    def remarks(self, operators: Sequence[str]) -> Sequence[str]:
        return [remark for backend in self._running for remark in backend.remarks(operators)]

    def quantizer(self) -> Any | None:
        return backend_for(self.recipe).quantizer()

    def lower(self, program: ExportedProgram) -> Any:
        return backend_for(self.recipe).lower(program)

    def watch(self, sighting: Sighting) -> AbstractContextManager[Any]:
        return backend_for(self.recipe).watch(sighting)


def _has_external_data(recording: Recording) -> bool:
    assert recording.pte is not None
    in_delegates = any(
        partition.named_data and partition.named_data.external_data for partition in recording.partitions
    )
    return in_delegates or pte.has_external_tensors(recording.pte, recording.method)
