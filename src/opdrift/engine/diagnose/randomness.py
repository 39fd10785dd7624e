"""How much an output varies by itself: through random operators, and through the last bits of rounding."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from opdrift.core.report import MAX_SQNR
from opdrift.core.thresholds import DECISIVE_DB, JITTER_MARGIN_DB
from opdrift.engine.diagnose import output_parts
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import Graph, Node, Sample

DRAWS = 8
"""Enough that an output of one value does not pass for steady by chance."""
_JITTERED_RUNS = 4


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
        return not steady <= metrics.sqnr(one, other) < MAX_SQNR or bool(output_parts.worst_part(one, other, steady))

    return frozenset(number for number in random if any(varies(first[number], other[number]) for other in others))


def could_be_drawn(expected: Any, actual: Any) -> bool:
    """No draw explains NaN or infinity or another shape, unless PyTorch's own result is not finite."""
    found = metrics.unlike(expected, actual)
    return found is None or not metrics.as_tensor(expected).isfinite().all()


def is_rounding(
    graph: Graph,
    sample: Sample,
    output: int,
    sqnr: float,
    floats: torch.dtype | None = None,
    measure: Callable[[Any, Any], float] = metrics.sqnr,
) -> bool:
    """Whether the model magnifies rounding to `floats`, or else to its own types, to about this SQNR."""
    plain, jittered = Interpreter(graph), _Jittered(graph, floats)
    exact = plain.outputs(plain.run(sample, wanted=()))[output]
    runs = (jittered.outputs(jittered.run(sample, wanted=()))[output] for _ in range(_JITTERED_RUNS))
    return any(sqnr >= measure(exact, result) - JITTER_MARGIN_DB for result in runs)


class _Jittered(Interpreter):
    def __init__(self, graph: Graph, floats: torch.dtype | None) -> None:
        super().__init__(graph)
        self._random, self._floats = torch.Generator().manual_seed(0), floats

    def run(self, inputs: Sequence[Any], wanted: Collection[str] | None = None) -> Values:
        return super().run([self._jittered(value) if self._floats else value for value in inputs], wanted)

    def keep(self, node: Node, value: Any) -> Any:
        fresh = operators.is_computing(node, self.graph) and not operators.is_view(node.target)
        return self._jittered(value) if fresh and not operators.is_move(node.target) else value

    def _jittered(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        noise = torch.randn(value.shape, generator=self._random) * torch.finfo(self._floats or value.dtype).eps
        return value * (1 + noise).to(value.dtype)
