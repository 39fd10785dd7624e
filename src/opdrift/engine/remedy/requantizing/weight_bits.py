"""Chooses 4 or 8 bits for each layer's weight, so that the files fit into a size with the least noise."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from opdrift.core.recipe import Recipe
from opdrift.engine.diagnose.noise.quant_sim import QuantSim
from opdrift.engine.protocol import backend_for
from opdrift.engine.remedy.requantizing import mixed_precision
from opdrift.engine.remedy.requantizing.simulator import Plan, Simulator

# The size of a build is only foreseen, so each proof that is too large leaves this much more room.
_MARGIN = 0.004


@dataclass(frozen=True)
class SizeBudget:
    """Foresees the size of the files from the bytes of the weights. A compiler may compress those."""

    most: int
    size: int
    weights: int
    """These two are of one build that was lowered."""
    slope: float
    misses: int = 0

    @staticmethod
    def of(most: int, size: int, weights: int) -> "SizeBudget":
        return SizeBudget(most, size, weights, min(1.0, size / max(weights, 1)))

    @property
    def for_weights(self) -> float:
        return self.weights + (self.most * (1 - _MARGIN * self.misses) - self.size) / self.slope

    def after(self, size: int, weights: int) -> "SizeBudget":
        """With what another build has shown."""
        apart = abs(weights - self.weights) > self.weights / 20
        slope = max((size - self.size) / (weights - self.weights), 0.05) if apart else self.slope
        return replace(self, size=size, weights=weights, slope=slope, misses=self.misses + (size > self.most))


def fitted(start: Plan, simulator: Simulator, most_bytes: float, barred: Collection[str]) -> Recipe:
    """Layers get 8 bits in the order of the noise that this removes for each byte, as long as they fit."""
    if backend_for(recipe := start.recipe).four_bit_group() is None:
        return recipe
    usual = _layers(simulator.built(recipe)[0])
    if start.stored <= most_bytes and not any(narrow for _, narrow in usual.values()):
        return recipe
    chosen = {*recipe.nodes("8bit"), *recipe.nodes("4bit"), *barred}  # the user's own choice stands
    least = simulator.simulated(recipe.changed("4bit", (name for name in usual if name not in chosen)))
    if least is None:
        return recipe
    noise, sim = simulator.noise(least, 0), simulator.built(least.recipe)[0]
    narrow = {name: index for name, (index, is_narrow) in _layers(sim).items() if is_narrow and name not in chosen}
    more = {name: _bytes_for_8_bits(sim, index) for name, index in narrow.items()}
    left, wide = most_bytes - least.stored, set()
    for name in sorted(narrow, key=lambda name: -noise.get(narrow[name], 0) / max(more[name], 1)):
        if more[name] <= left:
            left -= more[name]
            wide.add(name)
    recipe = recipe.changed("8bit", (name for name in narrow if name in wide and usual[name][1]))
    return recipe.changed("4bit", (name for name in narrow if name not in wide and not usual[name][1]))


def _layers(sim: QuantSim) -> dict[str, tuple[int, bool]]:
    """By each layer's id: the scale group of its weight, and whether that has 4 bits."""
    graph, found = sim.graph, {}
    for index in sorted(sim.weights):
        for layer in (reader for member in sim.members[index] for reader in graph.readers[member.name]):
            if (
                mixed_precision.is_layer(layer, graph)
                and layer.origin
                and graph.nodes[layer.reads[1]].args[1:] == (index,)
            ):
                found[layer.origin[0]] = index, sim.scales[index].bits <= 4
    return found


def _bytes_for_8_bits(sim: QuantSim, index: int) -> float:
    spec, group = sim.members[index][0].spec, sim.scales[index]
    return (spec.nbytes / spec.dtype.itemsize / 2 if spec else 0) - group.scale_bytes
