"""A float tensor that is too large or too small as a whole.

In half precision, each element of a long sum may be off by several percent. Those errors differ in sign, so
they do not explain even a far smaller one that is in proportion to every element.
"""

from collections.abc import Sequence

import torch

from opdrift.diagnosis import metrics
from opdrift.graph import operators
from opdrift.graph.ir import Graph, Node
from opdrift.graph.quantization import is_conversion
from opdrift.report import Deviation


def applies(nodes: Sequence[Node], graph: Graph) -> bool:
    """Only to convolutions and matrix products in float. A sum of like terms, as in a mean, can stall."""
    if any(is_conversion(node.target) for node in nodes):
        return False
    summing = [node for node in nodes if operators.terms(node, graph) > 1 and "batch_norm" not in node.target]
    return bool(summing) and all(operators.kind(node.target) == "linear" for node in summing)


def unexplained(
    expected: torch.Tensor, actual: torch.Tensor, slack: float, tiny: float, allowed: torch.Tensor
) -> Deviation | None:
    """The slope of the error over the value, if it is more than the slack and what chance gives.

    Each element counts by how little it may be off. Values below `tiny` may all have been flushed to zero.
    """
    values, trust = expected.double(), allowed.double() ** -2
    centred = values - (trust * values).sum() / trust.sum()
    weights = trust * centred / (trust * centred.square()).sum()
    slope = abs(float((weights * (actual - values)).sum()))
    limit = slack + float((weights * allowed).norm()) + tiny * float(weights.abs().sum())
    if not slope > limit:  # NaN, where the tensor is constant or not finite
        return None
    return Deviation("relative", metrics.finite(slope), metrics.sqnr(expected, actual), metrics.finite(limit))
