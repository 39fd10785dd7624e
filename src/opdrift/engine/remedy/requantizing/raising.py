"""What more bits cost on a target, and the order in which operators are best given them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from opdrift.core.recipe import Change
from opdrift.engine.diagnose.noise import cost
from opdrift.engine.diagnose.noise.bench import Bench
from opdrift.engine.diagnose.noise.cost import FLOAT, Ledger

BITS: dict[Change, int] = {"16bit": 16, "float": FLOAT}
# Writing an element takes about as long as this many multiply-accumulates, which run many at a time.
_MACS_AN_ELEMENT = 4
# An NPU that has no floats leaves such an operator to a far slower CPU, and the tensors cross over twice.
_OFF_THE_NPU = 100


class Tariff:
    """Prices builds of one model, so that the first costs 2: 1 for its arithmetic and 1 for its weights."""

    def __init__(self, first: Ledger, cycles: Mapping[str, float], mixes_floats: bool) -> None:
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

    def of_build(self, ledger: Ledger) -> float:
        arithmetic = sum(self.of_operator(name, work.bits) for name, work in ledger.work.items())
        return arithmetic + ledger.cost().weight_bytes / self._bytes


def raisable(bench: Bench, change: Change, barred: Collection[str]) -> dict[int, frozenset[str]]:
    """The groups whose noise this change can remove, each with the operators that must all get it."""

    def is_layers_weight(index: int) -> bool:
        readers = (reader for member in bench.members[index] for reader in bench.graph.readers[member.name])
        return index in bench.weights and any(cost.macs(reader, bench.graph) for reader in readers)

    return {
        index: bench.touching[index]
        for index, group in bench.scales.items()
        if bench.touching[index] and bench.touching[index].isdisjoint(barred)
        if change == "float" or (group.bits < BITS[change] and not is_layers_weight(index))
    }


def steps(
    groups: Mapping[int, frozenset[str]], noise: Mapping[int, float], extra: Mapping[str, float]
) -> Iterator[frozenset[str]]:
    """Growing sets of operators. Each step removes the most noise for what it adds, by each operator's `extra` cost."""
    pending: dict[frozenset[str], float] = defaultdict(float)
    for index, ids in groups.items():
        pending[ids] += noise.get(index, 0)
    near: dict[str, list[frozenset[str]]] = defaultdict(list)
    for ids in pending:
        for name in ids:
            near[name].append(ids)
    chosen = frozenset[str]()

    def gain(ids: frozenset[str]) -> float:
        new, both = ids - chosen, ids | chosen
        freed = {other for name in new for other in near[name] if other in pending and other <= both}
        return sum(sorted(pending[other] for other in freed)) / (sum(sorted(extra.get(name, 0) for name in new)) + 1e-6)

    while pending:
        chosen |= max(pending, key=gain)
        pending = {ids: value for ids, value in pending.items() if not ids <= chosen}
        yield chosen
