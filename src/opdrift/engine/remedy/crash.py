"""Names the operator behind a failure to lower, load or run."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from opdrift.core.isolation import Progress
from opdrift.engine.diagnose.case import Fault
from opdrift.engine.graph import extract, operators
from opdrift.engine.graph.ir import Graph, Ref, Sample
from opdrift.engine.record.data import Site
from opdrift.engine.remedy.lab import Crash, Lab
from opdrift.engine.remedy.search import Budget, Search
from opdrift.engine.remedy.specimen import Specimen, SpecimenSource

_MOST_BLAMED = 8


def locate(
    fault: Fault,
    graph: Graph,
    sites: Mapping[str, Site],
    sample: Sample,
    lab: Lab,
    budget: Budget,
    progress: Progress,
    seen: Crash | None = None,
) -> Fault | None:
    """The fault with the operators that fail on their own. None if a plain lowering and run does not fail at all.

    `seen` is how the user's script failed. An experiment that fails in another way says nothing about that.
    """
    progress(fault.stage, "repeating the failure")
    crash = lab.crash(Specimen(graph, sample))
    if crash is None:
        return _with_dynamic_axes(fault, graph, sample, lab, progress, seen)
    if crash.ours:
        return replace(fault, evidence=("The operator was not found: the model cannot be cut apart.", *fault.evidence))

    if seen and not crash.like(seen):
        other = f"The operator was not found: repeated by opdrift, the lowering fails in another way ({crash.reason})."
        return replace(fault, evidence=(other, *fault.evidence))
    fault = replace(fault, faulty_pass=crash.inside)

    def fails(specimen: Specimen) -> bool:
        progress(fault.stage, f"looking for the failure in {len(specimen.ids)} operator(s)")
        again = lab.crash(specimen)
        return again is not None and again.like(crash)

    model = SpecimenSource(graph, sample)
    if not model.ids:
        return fault
    for model.padded in (False, True):
        search = Search(model, fails, budget)
        if search.shows(ids := _smallest(search, model, crash)) and len(ids) <= _MOST_BLAMED:
            break
    else:
        why = "Time ran out; allow more with --budget." if budget.ran_out else "No few operators fail alike."
        return replace(fault, evidence=(f"The operator was not found. {why}", *fault.evidence))
    specimen = model.cut(ids)
    blamed = [name for name in ids if len(ids) == 1 or not _replaceable(specimen, name, fails)] or ids
    # A reshape or a copy is no operator of the search, but the exception may name one that lies between them.
    hint = (lab.crash(specimen) or crash).hint if len(ids) > 1 else ()
    named = [name for name in hint if name in sites and any(name in node.origin for node in specimen.graph.calls)]
    ops = ", ".join(sites[name].op for name in ids)
    if len(ids) == 1:
        beside = " with the reshapes beside it" if model.padded else ""
        evidence = [f"Lowered on its own{beside}, it fails in the same way."]
    else:
        evidence = [f"The fewest operators that were found to fail in the same way are {ops}."]
    if innocent := [sites[name].op for name in ids if name not in (*blamed, *named)]:
        evidence.append(f"It fails too with an everyday operator in place of {', '.join(innocent)}.")
    if named:
        evidence.append(f"The failing code was working on {sites[named[0]].op}.")
    return replace(fault, ids=tuple(dict.fromkeys((*named, *blamed))), evidence=(*evidence, *fault.evidence))


def _with_dynamic_axes(
    fault: Fault, graph: Graph, sample: Sample, lab: Lab, progress: Progress, seen: Crash | None
) -> Fault | None:
    """For a model that does not fail with fixed shapes."""
    dynamic = any(node.spec and node.spec.declared for node in graph.inputs)
    crash = lab.crash(Specimen(graph, sample), dynamic=True) if dynamic else None
    if crash is None or crash.ours or (seen and not crash.like(seen)):
        return None
    fault = replace(fault, faulty_pass=crash.inside)

    def fails(beginning: Graph) -> bool | None:
        progress(fault.stage, f"looking for the failure in the first {len(beginning.calls)} operator(s)")
        again = lab.crash(Specimen(beginning, sample), dynamic=True)
        return False if again is None else again.like(crash) or None

    evidence = ["With the fixed shapes of this sample it does not fail, so the dynamic axes are part of the cause."]
    if node := extract.first_showing(graph, fails):
        evidence.append("The shortest beginning of the model that fails ends with this operator.")
    return replace(fault, ids=node.origin[-1:] if node else (), evidence=(*evidence, *fault.evidence))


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
