"""Which outputs are so random that a run with other numbers cannot be held against PyTorch's."""

from typing import Any

import torch

from opdrift.core.report import MAX_SQNR
from opdrift.core.thresholds import DECISIVE_DB
from opdrift.engine.diagnose import metrics
from opdrift.engine.diagnose.stages import parts
from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample

DRAWS = 8
"""Enough that an output of one value does not pass for steady by chance."""


class Unseeded(Interpreter):
    """Draws from torch's own generator, as the eager module does."""

    seeded = False
    packs = True


def noisy_outputs(graph: Graph, sample: Sample, min_sqnr: float) -> frozenset[int]:
    """A little noise does not excuse an output: one whose draws agree far better than the limit is judged as usual."""
    if not (random := operators.random_outputs(graph)):
        return random
    run = Unseeded(graph)
    with torch.random.fork_rng(devices=[]):
        first, *others = (run.outputs(run.run(sample, wanted=())) for _ in range(DRAWS))

    def varies(one: Any, other: Any) -> bool:
        steady = min_sqnr + DECISIVE_DB
        # Draws that agree exactly, as those of a coin may, say nothing about the next.
        return not steady <= metrics.sqnr(one, other) < MAX_SQNR or bool(parts.worst_part(one, other, steady))

    return frozenset(number for number in random if any(varies(first[number], other[number]) for other in others))


def could_be_drawn(expected: Any, actual: Any) -> bool:
    """No draw explains NaN or infinity or another shape, unless PyTorch's own result is not finite."""
    found = metrics.unlike(expected, actual)
    return found is None or not metrics.as_tensor(expected).isfinite().all()
