"""A model that was lowered once, and the recordings that edited partitions make of it."""

import pkgutil
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from executorch.exir._serialize._program import deserialize_pte_binary

from opdrift.core import targets
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Sample
from opdrift.engine.lower import lowering
from opdrift.engine.protocol import Backend
from opdrift.engine.record.data import Partition, Recording
from opdrift.engine.record.pte import serialized

from .editors import Editor
from .models import Model

LEAST_QUANTIZED_DB = 21
_MOST_DRAWS = 200
_EDITORS = {
    "tosa": "tosa:TosaEditor",
    "xnnpack": "xnnpack:XnnpackEditor",
    "qnn": "qnn:QnnEditor",
    "neutron-ir": "neutron:NeutronEditor",
}


@dataclass(frozen=True)
class Subject:
    backend: Backend
    recording: Recording
    captured: dict[bytes, Any]

    def editor(self, partition: int) -> Editor:
        return _editor_class(self.backend)(self.recording.partitions[partition], self.captured)

    def with_partition(self, edited: Partition) -> Recording:
        """The recording of a lowering that had made this partition. The reference graph is untouched."""
        healthy, program = self.recording.partitions[edited.index], self.recording.pte
        partitions = tuple(edited if partition is healthy else partition for partition in self.recording.partitions)
        program = relinked(program, healthy.blob, edited.blob, edited.named_data)
        return replace(self.recording, partitions=partitions, pte=program)


def lowered(model: Model, backend: Backend, calibration: list[Sample]) -> Subject:
    module = model.module.half() if targets.halves_model(backend.recipe) else model.module
    with torch.no_grad():
        program = torch.export.export(module, calibration[0])
    captured: dict[bytes, Any] = {}
    with _editor_class(backend).capturing(captured):
        return Subject(backend, lowering.lower({"forward": (program, calibration)}, backend)["forward"], captured)


def healthy_sample(model: Model, subject: Subject, random: np.random.Generator) -> Sample:
    """A sample that quantization alone does not spoil: that would be a second fault, and opdrift would say so."""
    graphs = Interpreter(subject.recording.exported), Interpreter(subject.recording.reference)
    for _ in range(_MOST_DRAWS):
        sample = sample_of(model, subject.backend, random)
        exact, quantized = (graph.outputs(graph.run(sample))[0].double() for graph in graphs)
        if (quantized - exact).norm() <= exact.norm() * 10 ** (-LEAST_QUANTIZED_DB / 20):
            return sample
    raise RuntimeError(f"none of {_MOST_DRAWS} samples keeps {LEAST_QUANTIZED_DB} dB when the model is quantized")


def sample_of(model: Model, backend: Backend, random: np.random.Generator) -> Sample:
    return (model.draw(random).to(torch.float16 if targets.halves_model(backend.recipe) else torch.float32),)


def relinked(program: bytes, old: bytes, new: bytes, named_data: Any) -> bytes:
    """The .pte with another blob for one delegate, and with the weights that this names."""
    file = deserialize_pte_binary(program)
    (delegate,) = (entry for entry in file.program.backend_delegate_data if entry.data == old)
    delegate.data = new
    for key, entry in named_data.pte_data.items() if named_data else ():
        if key not in file.named_data.pte_data:
            file.named_data.pte_data[key] = replace(entry, buffer_index=len(file.named_data.buffers))
            file.named_data.buffers.append(named_data.buffers[entry.buffer_index])
    return serialized(file)


def _editor_class(backend: Backend) -> type[Editor]:
    return pkgutil.resolve_name(f"{__package__}.editors.{_EDITORS[backend.recipe.target]}")
