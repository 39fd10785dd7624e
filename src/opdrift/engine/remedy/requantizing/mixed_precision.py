"""What more bits cost on a target, and the order in which operators are best given them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from opdrift.core.recipe import Change, Override, Recipe
from opdrift.core.thresholds import CLEARLY_BETTER_DB
from opdrift.engine.diagnose.noise import cost
from opdrift.engine.diagnose.noise.attribution import attributed
from opdrift.engine.diagnose.noise.cost import FLOAT, CostCounter
from opdrift.engine.diagnose.noise.quant_sim import FloatReference, QuantSim, power
from opdrift.engine.diagnose.simulation import refitted
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import OBSERVER, Graph, Node, Ref
from opdrift.engine.lower import equalizing, factors
from opdrift.engine.record.data import ScaleGroup

Needs = frozenset[Override]

BITS: dict[Change, int] = {"16bit": 16, "float": FLOAT}
# Writing an element takes about as long as this many multiply-accumulates, which run many at a time.
_MACS_AN_ELEMENT = 4
# An NPU that has no floats leaves such an operator to a far slower CPU, and the tensors cross over twice.
_OFF_THE_NPU = 100
# Even an operator that costs nothing needs its tensors converted.
_BOUNDARY = 2e-4
_LOUDEST = 3


class CostModel:
    """Prices builds of one model, so that the first costs 2: 1 for its arithmetic and 1 for its weights."""

    def __init__(self, first: CostCounter, cycles: Mapping[str, float], mixes_floats: bool) -> None:
        self._first, self._mixes_floats = first, mixes_floats
        self._bytes = max(first.cost().weight_bytes, 1)
        counted = {name: (w.macs + _MACS_AN_ELEMENT * w.elements) * w.bits for name, w in first.work.items()}
        # The compiler's cycles are for this one build, so they only weigh the operators against each other.
        measures = [(each, sum(each.values())) for each in (counted, cycles) if any(each.values())]
        self._shares = {
            name: sum(each.get(name, 0) / total for each, total in measures) / max(len(measures), 1) for name in counted
        }

    def of_operator(self, name: str, bits: int) -> float:
        if name not in self._first.work:
            return 0
        usual = self._first.work[name].bits
        leaves = bits == FLOAT > usual and not self._mixes_floats
        return self._shares[name] * bits / usual + leaves * _OFF_THE_NPU * (self._shares[name] + 1)

    def of_override(self, override: Override, now: CostCounter) -> float:
        """What it adds to this build."""
        if (work := now.work.get(override.node)) is None:
            return 0
        usual = self.of_operator(override.node, work.bits)
        if override.change in ("16bit-result", "equalize"):
            return usual * _MACS_AN_ELEMENT * work.elements / max(work.macs, 1)
        bits = BITS[override.change]
        # A layer's weights stay in 8 bits beside 16-bit activations. Other constants are as wide as those.
        grown = 0 if work.macs and bits < FLOAT else work.stored * max(0, bits - work.bits) / 8
        return max(0, self.of_operator(override.node, bits) - usual) + grown / self._bytes

    def of_build(self, ledger: CostCounter) -> float:
        arithmetic = sum(self.of_operator(name, work.bits) for name, work in ledger.work.items())
        return arithmetic + ledger.cost().weight_bytes / self._bytes


def widened(sim: QuantSim, indices: Collection[int]) -> dict[int, ScaleGroup]:
    """About the scales that these groups get at 16 bits."""
    found = {}
    for index, ends in sim.extremes(indices).items():
        reach = max(float(each.abs().max()) for each in ends)
        # An observer that is kept from a mask's values has a narrower range than they.
        usual = (sim.scales[index].high - sim.scales[index].low) * float(sim.scales[index].scale.max())
        found[index] = ScaleGroup(torch.tensor(min(reach, 2 * usual) / 32767 or 1.0), torch.zeros(()), -32767, 32767)
    return found


def evened(
    sim: QuantSim, float_reference: FloatReference, groups: Mapping[int, Needs], noise: Mapping[int, float]
) -> dict[int, tuple[ScaleGroup, Needs, float]]:
    """The layers' inputs that gain by `equalize`: about the scales that they get, what it takes, and the noise left."""
    graph, found = sim.graph, {}
    readers = {index: graph.readers[sim.members[index][0].name] for index in groups if index not in sim.weights}
    layers = {index: own[0] for index, own in readers.items() if len(own) == 1 and is_layer(own[0], graph)}
    axes = {index: 1 - len(spec.shape) for index, layer in layers.items() if (spec := graph.nodes[layer.reads[1]].spec)}
    for index, (group, left) in _by_channel(sim, float_reference, axes).items():
        if left < noise.get(index, 0) / 2:
            before = frozenset(each for each in groups[index] if each.node not in layers[index].origin)
            found[index] = group, before | {Override(name, "equalize") for name in layers[index].origin[:1]}, left
    return found


def uneven_gates(
    sim: QuantSim, float_reference: FloatReference, noise: Mapping[int, float], enough_db: float
) -> list[str]:
    """The hard swishes and SiLUs whose input and result alone miss the objective, and would gain most by `equalize`."""
    graph, sides, axes = sim.graph, dict[str, list[int]](), dict[int, int]()
    for node in (node for node in graph.calls if operators.stem(node.target) in operators.GATES and node.spec):
        around = (graph.nodes[node.reads[0]], *graph.readers[node.name])
        own = [each.args[1] for each in around if each.target == OBSERVER and each.args[1] in noise]
        # A scale may be shared with a reshaped tensor, whose channels are others.
        alike = all(
            member.spec and node.spec and member.spec.shape == node.spec.shape
            for index in own
            for member in sim.members[index]
        )
        if alike and node.spec and node.origin and sum(map(noise.__getitem__, own)) > power(enough_db):
            sides[node.origin[0]] = own
            writer = operators.stem(graph.nodes[next(iter(around[0].reads), node.name)].target)
            axes |= dict.fromkeys(own, factors.channel_axis(len(node.spec.shape), writer))
    left = {index: each for index, (_, each) in _by_channel(sim, float_reference, axes).items()}
    ratios = {n: sum(left.get(i, noise[i]) for i in own) / sum(noise[i] for i in own) for n, own in sides.items()}
    return [name for name, ratio in ratios.items() if ratio < power(CLEARLY_BETTER_DB)]


def _by_channel(
    sim: QuantSim, float_reference: FloatReference, axes: Mapping[int, int]
) -> dict[int, tuple[ScaleGroup, float]]:
    """About the scales that these groups get if their channels are evened out, and the noise that is left then."""
    found = {}
    for index, (low, high) in sim.channel_extremes(axes).items():
        factor = equalizing.divisors((peaks := high.maximum(-low)) / peaks.max())
        span = refitted(sim.scales[index], [low / factor, high / factor])
        zeros = span.zero_point.expand(len(factor))
        found[index] = replace(span, scale=span.scale * factor, zero_point=zeros, axis=axes[index])
    groups = [found.get(index, group) for index, group in enumerate(sim.groups)]
    left = attributed(sim.on(sim.graph, groups), float_reference, 0, 0).noise if found else {}
    return {index: (group, left[index]) for index, group in found.items()}


def loudest(sim: QuantSim, float_reference: FloatReference, wide: Mapping[int, ScaleGroup]) -> list[int]:
    """The few activations that add the most noise on these scales."""
    groups = [None if index in sim.weights else wide.get(index) for index in range(len(sim.groups))]
    noise = attributed(sim.on(sim.graph, groups), float_reference, 0, 0).noise if wide else {}
    return sorted(noise, key=lambda index: -noise[index])[:_LOUDEST]


def by_reader(sim: QuantSim) -> QuantSim:
    """The simulation with a group of its own for each activation that a layer reads.

    A layer can go on reading 8 bits of a tensor that the operators beside it, such as a residual sum, get in 16.
    """
    graph, nodes, groups = sim.graph, dict[str, Node](), list(sim.groups)
    for node in graph.nodes.values():
        read = graph.nodes[node.reads[0]] if is_layer(node, graph) else None
        if read and read.target == OBSERVER and read.name in graph.varying:
            own = replace(read, name=f"{node.name}.input", args=(read.args[0], len(groups)))
            groups.append(groups[read.args[1]])
            nodes[own.name], node = own, replace(node, args=(Ref(own.name), *node.args[1:]))
        nodes[node.name] = node
    return sim.on(replace(graph, nodes=nodes), groups)


def is_layer(node: Node, graph: Graph) -> bool:
    """A linear layer or a convolution."""
    weighted = len(node.reads) > 1 and node.args[:1] == (Ref(node.reads[0]),) and node.reads[1] not in graph.varying
    return weighted and cost.macs(node, graph) > 0


def needs(sim: QuantSim, change: Change, widens_results: bool) -> Iterator[tuple[int, Needs]]:
    """Of one `by_reader`: the groups whose noise this change removes, each with the overrides that it takes."""
    graph, found = sim.graph, dict[int, Needs]()
    for index, members in sim.members.items():
        writers = [graph.nodes[member.reads[0]] for member in members]
        readers = [reader for member in members for reader in graph.readers[member.name] if reader.name in graph.live]
        layers = [node for node in readers if is_layer(node, graph)]
        if change == "16bit" and (sim.scales[index].bits >= BITS[change] or (layers and index in sim.weights)):
            continue
        # What a cast makes of integers loses nothing to 8 bits, and a backend may have no wider one.
        if change == "16bit" and any(
            operators.is_cast(node.target) and operators.is_computing(node, graph) for node in writers
        ):
            continue
        result: Change = "16bit-result" if change == "16bit" and widens_results else change
        wanted = [(node, result if is_layer(node, graph) else change) for node in writers]
        wanted += [(node, change) for node in readers] + [(node, result) for node in layers]
        found[index] = frozenset(Override(name, each) for node, each in wanted for name in node.origin)
        # What a reshape hands on was rounded before it.
        for before in (graph.nodes[name] for node in writers if layers and _moves(node) for name in node.reads):
            found[index] |= found.get(before.args[1], frozenset()) if before.target == OBSERVER else frozenset()
        if found[index]:
            yield index, found[index]


def _moves(node: Node) -> bool:
    return node.is_call and node.target != OBSERVER and operators.kind(node.target) == "move"


def with_overrides(recipe: Recipe, chosen: Needs, order: Sequence[str]) -> Recipe:
    """They are listed in the order of these ids."""
    position = {name: number for number, name in enumerate(order)}
    for each in sorted(chosen, key=lambda each: (position.get(each.node, len(order)), each.node, each.change)):
        if each.change not in ("16bit-result", "equalize") or Override(each.node, "16bit") not in chosen:
            recipe = recipe.changed(each.change, [each.node])
    return recipe


def steps(
    groups: Mapping[int, Needs], noise: Mapping[int, float], price: Callable[[Override], float]
) -> Iterator[Needs]:
    """Growing sets of overrides. Each step removes the most noise for the price that it adds."""
    pending: dict[Needs, float] = defaultdict(float)
    for index, needed in groups.items():
        pending[needed] += noise.get(index, 0)
    near: dict[Override, list[Needs]] = defaultdict(list)
    for needed in pending:
        for override in needed:
            near[override].append(needed)
    chosen, prices = frozenset[Override](), {override: price(override) for override in near}

    def gain(needed: Needs) -> float:
        new = needed - chosen
        freed = {other for each in new for other in near[each] if other in pending and other - new <= chosen}
        return math.fsum(pending[other] for other in freed) / (
            math.fsum(prices[each] for each in new) + _BOUNDARY * len(new)
        )

    while pending:
        chosen |= max(pending, key=gain)
        pending = {needed: value for needed, value in pending.items() if not needed <= chosen}
        yield chosen
