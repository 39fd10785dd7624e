"""Names the operator behind a failure to lower, load or run."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from opdrift.core.isolation import Progress
from opdrift.engine.diagnose.case import Fault
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Graph, Ref, Sample
from opdrift.engine.record.data import Site
from opdrift.engine.remedy.lab import Crash, Lab
from opdrift.engine.remedy.search import Budget, Search
from opdrift.engine.remedy.specimen import Specimen, SpecimenSource

_MOST_BLAMED = 4


def locate(
    fault: Fault, graph: Graph, sites: Mapping[str, Site], sample: Sample, lab: Lab, budget: Budget, progress: Progress
) -> Fault | None:
    """The fault with the operators that fail on their own. None if a plain lowering and run does not fail at all."""
    progress(fault.stage, "repeating the failure")
    crash = lab.crash(Specimen(graph, sample))
    if crash is None:
        return None

    def fails(specimen: Specimen) -> bool:
        progress(fault.stage, f"looking for the failure in {len(specimen.ids)} operator(s)")
        again = lab.crash(specimen)
        return again is not None and again.like(crash)

    model = SpecimenSource(graph, sample)
    if not model.ids:
        return fault
    search = Search(model, fails, budget)
    ids = _smallest(search, model, crash)
    if len(ids) > _MOST_BLAMED or (ids != model.ids and not search.shows(ids)):
        why = "Time ran out; allow more with --budget." if budget.ran_out else "No few operators fail alike."
        return replace(fault, evidence=(f"The operator was not found. {why}", *fault.evidence))
    specimen = model.cut(ids)
    blamed = [name for name in ids if len(ids) == 1 or not _replaceable(specimen, name, fails)] or ids
    others = ", ".join(sites[name].op for name in ids if name not in blamed)
    alone = "Lowered on its own, it fails" if len(blamed) == 1 else "Lowered on their own, these operators fail"
    evidence = f"{alone} in the same way{f', given {others} or another operator beside it' if others else ''}."
    blamed.sort(key=lambda name: name not in crash.hint)
    return replace(fault, ids=tuple(blamed), evidence=(evidence, *fault.evidence))


def _smallest(search: Search, model: SpecimenSource, crash: Crash) -> list[str]:
    hinted = [name for name in crash.hint if name in model.ids]
    if hinted and search.shows(hinted):
        return search.fewest(hinted)
    last = search.last_needed()
    return search.fewest(search.near([last]) or model.ids[: model.ids.index(last) + 1])


def _replaceable(specimen: Specimen, name: str, fails: Callable[[Specimen], bool]) -> bool:
    """Whether it fails too with an everyday operator in this one's place, which shows that this one is innocent."""
    graph = specimen.graph
    (node, *more) = [node for node in graph.calls if name in node.origin]
    first = next((graph.nodes[read] for read in node.reads if read in graph.varying), None)
    if more or first is None or node.spec is None or first.spec != node.spec or not node.spec.dtype.is_floating_point:
        return False
    target = "aten.abs.default" if operators.stem(node.target) != "abs" else "aten.relu.default"
    stand_in = replace(node, target=target, args=(Ref(first.name),), kwargs={})
    return fails(replace(specimen, graph=replace(graph, nodes={**graph.nodes, node.name: stand_in})))
