"""An input that the model writes in place, such as a cache that the caller holds, is a result too."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opdrift.core.words import decibels
from opdrift.engine.diagnose import blame
from opdrift.engine.diagnose.case import Fault, Mismatch
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import INPUT, Graph, Node, Sample
from opdrift.engine.record.data import Recording

Written = list[tuple[Node, torch.Tensor]]


def in_model(recording: Recording, sample: Sample, values: Values) -> Written:
    """Each input that this run of the exported graph has changed, with its new value."""
    graph = recording.exported
    given = {node.name: value for node, value in zip(graph.inputs, sample, strict=True)}
    after = ((name, values[value]) for name, value in graph.written if not _is_scratch(graph, name, value))
    return [(graph.nodes[name], new) for name, new in after if not new.allclose(given[name], 0, 0, equal_nan=True)]


def notes(graph: Graph) -> Iterator[str]:
    """A caller that goes on passing its own tensor, as it does to the model, may never see the new value."""
    if names := ", ".join(name for name, value in graph.written if not _is_scratch(graph, name, value)):
        yield (
            f"The model writes into its input {names}. The .pte returns the new value before its outputs, so pass that "
            "to the next call. It changes your own tensor only if it was made with alloc_graph_input=False."
        )


def _is_scratch(graph: Graph, name: str, value: str) -> bool:
    """No caller reads back what `x /= 255` or an in-place activation leaves. A cache takes in something else."""
    sources = {node.name for node in graph.ancestors([value]) if node.target == INPUT}
    return sources == {name} and (spec := graph.nodes[name].spec) is not None and spec.dtype.is_floating_point


def faults(recording: Recording, index: int, model: Written, shipped: Sequence[Any], limit: float) -> Iterator[Fault]:
    """A .pte returns the inputs that it wrote, without saying which they are. A lost write has the cause `state`."""
    for node, expected in model:
        alike = [each for each in shipped if each.shape == expected.shape]
        if len(alike) < sum(other.shape == expected.shape for _, other in model):
            if all(metrics.sqnr(expected, each) < limit for each in alike):
                summary = f"Writes the input {node.name}, and the .pte does not."
                evidence = ("Return the new value as an output, or keep it in a buffer.",)
                writer = blame.maker_of(recording, dict(recording.exported.written)[node.name])
                yield Fault("runtime", writer, summary, sample=index, cause="state", evidence=evidence)
        elif comparable := [each for each in alike if each.dtype == expected.dtype]:
            actual = max(comparable, key=lambda each: metrics.sqnr(expected, each))
            if (sqnr := metrics.sqnr(expected, actual)) < limit and not operators.random_ids(recording.exported):
                summary = f"What the .pte writes into the input {node.name} keeps {decibels(sqnr)}."
                yield Fault(
                    "runtime", (), summary, metrics.distance(expected, actual), index, Mismatch(expected, actual)
                )
