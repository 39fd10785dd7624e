"""The user's eager module. It is called only after their code has ended, since a call could change what that does."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import torch

from opdrift.core.errors import BadInput
from opdrift.core.thresholds import SAME_GRAPH_DB
from opdrift.engine.diagnose import metrics
from opdrift.engine.diagnose.stages.export import ExportResult, check_graph
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.load.model import Eager, arguments
from opdrift.engine.load.samples import Signature
from opdrift.engine.record import snapshot
from opdrift.engine.record.programs import AtenProgram

_CHANGED = "The script changed the model after exporting it, so the two were not compared."


class EagerModel:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._then = module, _fingerprint(module)

    def compared(self, program: AtenProgram, samples: Iterable[Sample]) -> ExportResult:
        def result(eager: Eager | None, given: Iterable[Sample]) -> ExportResult:
            return check_graph(
                eager, program.graph, program.history.sites, lambda s: arguments(program.source, s), given
            )

        example = Signature.of(program.source).example
        eager = Eager(type(self._module).__name__, self._module, *arguments(program.source, example))
        with suppress(BadInput):
            if _fingerprint(self._module) == self._then:
                found = result(eager, samples)
                if not found.faults or found.in_training or _exports_alike(eager, program.graph, example):
                    return found
        bare = result(None, ())
        return bare if bare.in_training else replace(bare, notes=(_CHANGED,))


def _exports_alike(eager: Eager, graph: Graph, example: Sample) -> bool:
    """A change can leave no sign on the module, as one of its configuration. Exporting it again shows that."""
    runs = Interpreter(graph), Interpreter(snapshot.of_program(eager.export()))
    then, now = (run.outputs(run.run(example, wanted=())) for run in runs)
    return metrics.worst_sqnr(then, now) >= SAME_GRAPH_DB


def _fingerprint(module: torch.nn.Module) -> list[object]:
    tensors = [(id(tensor), tensor.dtype) for tensor in (*module.parameters(), *module.buffers())]
    settings = [
        (type(child), name, value)
        for child in module.modules()
        for name, value in vars(child).items()
        if type(value) in (bool, int, float, str)
    ]
    return [*tensors, *settings]
