"""The user's eager module. It is called only after their code has ended, since a call could change what that does."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from opdrift.diagnosis.export_stage import ExportResult, check_graph
from opdrift.errors import BadInput
from opdrift.inputs.model import Eager
from opdrift.inputs.samples import Sample, Signature
from opdrift.lowering import arguments
from opdrift.recording.programs import Program

_CHANGED = "The script changed the model after exporting it, so the two were not compared."


class Original:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._then = module, _fingerprint(module)

    def compared(self, program: Program, samples: Iterable[Sample]) -> ExportResult:
        def result(eager: Eager | None, given: Iterable[Sample]) -> ExportResult:
            return check_graph(
                eager, program.graph, program.history.sites, lambda s: arguments(program.source, s), given
            )

        eager = Eager(type(self._module).__name__, self._module, ())
        try:
            # Export traced this very input, so a difference on it comes from a change that left no other sign.
            if (
                _fingerprint(self._module) == self._then
                and not result(eager, [Signature.of(program.source).example]).faults
            ):
                return result(eager, samples)
        except BadInput:
            pass
        bare = result(None, ())
        return bare if bare.in_training else replace(bare, notes=(_CHANGED,))


def _fingerprint(module: torch.nn.Module) -> list[object]:
    tensors = [(id(tensor), tensor.dtype) for tensor in (*module.parameters(), *module.buffers())]
    settings = [
        (type(child), name, value)
        for child in module.modules()
        for name, value in vars(child).items()
        if type(value) in (bool, int, float, str)
    ]
    return [*tensors, *settings]
