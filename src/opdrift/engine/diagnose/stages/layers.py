"""The layers of a model, and how well the target keeps what each hands on."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch

from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import refs
from opdrift.engine.record.data import Recording


def layer_of(module: str) -> str:
    """The numbered block that a module is in, such as `model.layers.3`; outside of one, the module itself."""
    return found[0] if (found := re.match(r"(.*?\.)??\d+(?=\.|$)", module)) else module


class Layers:
    def __init__(self, recording: Recording) -> None:
        graph, reference = recording.exported, recording.reference
        layers = {
            node.name: layer_of(recording.sites[node.origin[0]].module)
            for node in graph.calls
            if node.origin and node.origin[0] in recording.sites
        }
        returned = {ref.name for ref in refs(graph.outputs)}
        self._ends: dict[str, dict[str, str]] = defaultdict(dict)
        """For each layer, its results in the exported graph, each with the reference's value that stands for it."""
        for name, layer in layers.items():
            readers = (reader for reader in graph.readers[name] if "assert" not in reader.target)
            if not (
                layer
                and name in graph.varying
                and (name in returned or any(layers.get(r.name) != layer for r in readers))
            ):
                continue
            # A backend has no tensor for a reshape, and its error is that of what it reshapes.
            node = graph.nodes[name]
            while (
                node.origin and not recording.sites[node.origin[0]].computing and node.reads and node.reads[0] in layers
            ):
                node = graph.nodes[node.reads[0]]
            if holder := node if reference is graph else reference.holders.get(node.name):
                self._ends[layer][node.name] = holder.name
        self.needs = frozenset(name for ends in self._ends.values() for name in ends)
        """Of the exported graph's values."""

    def sqnrs(self, pytorch: Values, observed: Mapping[str, torch.Tensor]) -> dict[str, float]:
        """Of each layer's worst result. A layer whose results were not seen is left out."""
        found: dict[str, float] = {}
        for layer, ends in self._ends.items():
            for expected, actual in ((pytorch.get(name), observed.get(holder)) for name, holder in ends.items()):
                if isinstance(expected, torch.Tensor) and actual is not None and expected.shape == actual.shape:
                    sqnr = metrics.sqnr(expected, actual)
                    found[layer] = min(sqnr, found.get(layer, sqnr))
        return found
