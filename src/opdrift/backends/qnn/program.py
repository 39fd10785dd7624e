"""A dumping .pte as a whole: how much it logs, and which of the lowered graph's values a dump of it holds."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from opdrift.backend import BadInput, Dump, Run, etdump
from opdrift.backend.hints import Partition, Recording, Sample
from opdrift.backends.qnn import internals, runner


class DumpingPte:
    def __init__(self, recording: Recording) -> None:
        assert recording.pte is not None
        self.recording, self.pte = recording, recording.pte
        self._plan, blobs = internals.plan_of(recording.pte, recording.method)
        self._calls = [instruction.instr_args for instruction in self._plan.chains[0].instructions]
        by_blob = {partition.blob: partition for partition in recording.partitions}
        self._partitions = {
            number: by_blob[blobs[call.delegate_index]]
            for number, call in enumerate(self._calls)
            if isinstance(call, schema.DelegateCall)
        }
        if dtype := next((dtype for _, dtype in self._logged() if dtype in etdump.UNLOGGED), None):
            raise BadInput(
                f"The lowered model has {str(dtype).removeprefix('torch.')} tensors outside its delegates, and "
                "ExecuTorch cannot dump those. Use `opdrift check` on the emulator, or `opdrift compare` on a "
                "device's outputs. If you halved the model, leave it in float32: the HTP rounds to half by itself."
            )

    @property
    def buffer_size(self) -> int:
        sizes = [size for partition in self._partitions.values() for size in _dumped(partition).values()]
        return etdump.buffer_size([*sizes, *(count * dtype.itemsize for count, dtype in self._logged())])

    def read(self, sample: Sample, folder: Path) -> Run:
        runner.require_dump(folder)
        logged = etdump.read(folder)
        graph = self.recording.lowered
        values: dict[int, torch.Tensor] = {}
        dumps: dict[int, Dump] = {}
        for number, call in enumerate(self._calls):
            entry = logged.get(number, etdump.Logged())
            if (partition := self._partitions.get(number)) and (
                partition.index in self.recording.always_called or entry.values
            ):
                arguments = self._arguments(partition, call, entry, folder)
                values = dict(zip(call.args, arguments, strict=True)) | values
                inside = partition.interior.detail.whole(entry.inside) if partition.interior else entry.inside
                dumps[partition.index] = Dump(arguments[len(arguments) - len(partition.outputs) :], inside)
            elif isinstance(call, schema.KernelCall):
                for index, tensor in zip(self._items(call.args[-1]), entry.values, strict=False):
                    if tensor is not None and self._fits(index, tensor):
                        values.setdefault(index, tensor)
        for index, given in zip(self._plan.inputs, sample, strict=False):
            if index in values and not _same(values[index], given):
                raise BadInput(
                    f"{folder}: was run on other inputs than the kit has for this sample. "
                    "Run the kit's run.sh, and keep the names of the folders that it writes."
                )
        # An operator that works in place gives a later name to the same value.
        names = {place.value_index: name for name, place in reversed(list(self.recording.emitted.items()))}
        known = {names[index]: tensor for index, tensor in values.items() if index in names}
        computed = {name: t for name, t in known.items() if name in graph.varying and graph.nodes[name].is_call}
        return Run(values=computed, dumps=dumps)

    def _arguments(self, partition: Partition, call: Any, entry: etdump.Logged, folder: Path) -> list[torch.Tensor]:
        tensors = [tensor for tensor in entry.values[: len(call.args)] if tensor is not None]
        fits = len(tensors) == len(call.args) and all(map(self._fits, call.args, tensors))
        if fits and not entry.inside:
            raise BadInput(
                f"{folder / etdump.ETDUMP}: holds no tensors from inside the delegate, so its .pte was not "
                "compiled to dump them. Run the kit's own model.pte."
            )
        if not fits or (partition.interior and entry.inside.keys() != _dumped(partition).keys()):
            raise BadInput(
                f"{folder / etdump.ETDUMP}: comes from another build of the model. "
                "Run this kit's model.pte, or give the kit that the dump was made with."
            )
        return tensors

    def _items(self, index: int) -> list[int]:
        value = self._plan.values[index].val
        return list(value.items) if isinstance(value, schema.TensorList) else [index]

    def _logged(self) -> Iterator[tuple[int, torch.dtype]]:
        """The elements and type of what the runtime logs: delegates' arguments, kernels' results and the outputs."""
        indices = list(self._plan.outputs)
        for call in self._calls:
            if isinstance(call, schema.DelegateCall | schema.KernelCall):
                indices += call.args if isinstance(call, schema.DelegateCall) else call.args[-1:]
        for item in (item for index in indices for item in self._items(index)):
            if isinstance(tensor := self._plan.values[item].val, schema.Tensor):
                yield math.prod(tensor.sizes), get_scalar_type(tensor.scalar_type)

    def _fits(self, index: int, tensor: torch.Tensor) -> bool:
        planned = self._plan.values[index].val
        if not isinstance(planned, schema.Tensor) or get_scalar_type(planned.scalar_type) != tensor.dtype:
            return False
        return list(tensor.shape) == list(planned.sizes) or planned.shape_dynamism != schema.TensorShapeDynamism.STATIC


def _dumped(partition: Partition) -> dict[str, int]:
    return dict(partition.interior.detail.sizes) if partition.interior else {}


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
