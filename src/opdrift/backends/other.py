"""A backend that opdrift has no target for. The runtime executes it if it can, and otherwise PyTorch stands in."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from executorch.exir import to_edge
from torch.export import ExportedProgram

from opdrift.backends.protocol import Arithmetic, Backend, Dump, Runner
from opdrift.graph.interpreter import Interpreter
from opdrift.recording import pte
from opdrift.recording.data import Interior, Partition, Tap
from opdrift.recording.recorder import Sighting


class OtherBackend(Backend):
    runs_pte = True

    @property
    def arithmetic(self) -> Arithmetic:
        # Nothing is known of its rounding, and many accelerators compute floats in half precision.
        return Arithmetic(floats=torch.float16)

    def quantizer(self) -> None:
        return None

    def lower(self, program: ExportedProgram) -> Any:
        return to_edge(program)

    def watch(self, sighting: Sighting) -> AbstractContextManager[Any]:
        return nullcontext()

    def can_run(self, partition: Partition) -> bool:
        return pte.has_backend(partition.backend_id)

    def open(self, partition: Partition, watched: bool) -> Runner:
        method = pte.Method(pte.of_partition(partition))
        return lambda inputs: Dump(method(inputs))


def as_given(partition: Partition) -> Partition:
    """The partition with every value of the graph that it was compiled from in sight."""
    taps = tuple(Tap(value, node.name) for value, node in partition.graph.holders.items() if node.is_call)
    return replace(partition, interior=Interior(taps))


def interpreted(partition: Partition) -> Runner:
    """That still shows what the edge passes did."""
    interpreter = Interpreter(partition.graph)

    def run(inputs: Sequence[Any]) -> Dump:
        values = interpreter.run(inputs)
        tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
        return Dump(interpreter.outputs(values), tensors)

    return run
