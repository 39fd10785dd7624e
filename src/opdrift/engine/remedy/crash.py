"""Names the operator behind a failure to lower, load or run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from opdrift.core.progress import Progress
from opdrift.engine.diagnose.case import Fault
from opdrift.engine.graph import extract, operators
from opdrift.engine.graph.ir import Graph, Ref, Sample
from opdrift.engine.record.data import Site
from opdrift.engine.remedy.search import Budget, Search
from opdrift.engine.remedy.subgraph import Subgraph, SubgraphSource
from opdrift.engine.remedy.subgraph_runner import Crash, SubgraphRunner

_MOST_BLAMED = 8
# Every backend is tested on these, so the search tries the others first. That decides only the order.
_EVERYDAY = frozenset({"conv2d", "linear", "batch_norm", "add", "mul", "relu", "sigmoid", "tanh"})


class Location:
    """The search for the operators that fail on their own. No piece is lowered twice."""

    def __init__(
        self,
        fault: Fault,
        graph: Graph,
        sites: Mapping[str, Site],
        sample: Sample,
        subgraph_runner: SubgraphRunner,
        budget: Budget,
        progress: Progress,
    ) -> None:
        self._fault, self._graph, self._sites, self._sample = fault, graph, sites, sample
        self._subgraph_runner, self._budget, self._progress = subgraph_runner, budget, progress
        self._tried: dict[tuple[str, ...], Crash | None] = {}

    @cached_property
    def _model(self) -> SubgraphSource:
        return SubgraphSource(self._graph, self._sample)

    @property
    def saw_a_piece_work(self) -> bool:
        return None in self._tried.values()

    def by_clue(self, crash: Crash) -> Fault | None:
        """For a failure that is known to need no watching: the fault, if one of the first suspects fails alike."""
        search = self._search(crash)
        ids = self._among_suspects(search, crash)
        return self._blaming(ids, crash) if ids and len(ids) <= _MOST_BLAMED else None

    def by_repeating(self, seen: Crash | None = None) -> Fault | None:
        """None if a plain lowering and run of the whole model does not fail at all.

        `seen` is how the user's script failed. An experiment that fails in another way says nothing about that.
        """
        fault = self._fault
        self._progress(fault.stage, "repeating the failure")
        crash = self._subgraph_runner.crash(Subgraph(self._graph, self._sample))
        if crash is None:
            return _with_dynamic_axes(fault, self._graph, self._sample, self._subgraph_runner, self._progress, seen)
        if crash.ours:
            return _noted(fault, "The operator was not found: the model cannot be cut apart.")
        if seen and not crash.like(seen):
            other = f"repeated by opdrift, the lowering fails in another way ({crash.reason})"
            return _noted(fault, f"The operator was not found: {other}.")
        fault, model = replace(fault, faulty_pass=crash.inside), self._model
        if not model.ids:
            return fault
        for model.padded in (False, True):
            search = self._search(crash)
            ids = self._among_suspects(search, crash) or self._by_halving(search)
            if search.shows(ids) and len(ids) <= _MOST_BLAMED:
                return self._blaming(ids, crash)
        why = "Time ran out; allow more with --budget." if self._budget.ran_out else "No few operators fail alike."
        return _noted(fault, f"The operator was not found. {why}")

    def _crash(self, subgraph: Subgraph) -> Crash | None:
        if (key := tuple(node.name for node in subgraph.graph.calls)) not in self._tried:
            self._tried[key] = self._subgraph_runner.crash(subgraph)
        return self._tried[key]

    def _search(self, crash: Crash) -> Search:
        def fails(subgraph: Subgraph) -> bool:
            self._progress(self._fault.stage, f"looking for the failure in {len(subgraph.ids)} operator(s)")
            return _alike(self._crash(subgraph), crash)

        return Search(self._model, fails, self._budget)

    def _among_suspects(self, search: Search, crash: Crash) -> list[str] | None:
        return next((search.fewest(ids) for ids in self._suspects(crash) if search.shows(ids)), None)

    def _suspects(self, crash: Crash) -> Iterator[list[str]]:
        """What the exception names, and then one call of each less common kind: alone, and with what feeds them."""
        model, unusual = self._model, dict[str, tuple[str, ...]]()
        for node in self._graph.calls:
            if operators.stem(node.target) not in _EVERYDAY:
                unusual.setdefault(operators.call_key(node, self._graph), node.origin)
        for group in (set(crash.hint), {name for origin in unusual.values() for name in origin}):
            yield (ids := [name for name in model.ids if name in group])
            yield model.around(ids, after=False)

    def _by_halving(self, search: Search) -> list[str]:
        last, ids = search.last_needed(), self._model.ids
        return search.fewest(search.near([last]) or ids[: ids.index(last) + 1])

    def _blaming(self, ids: Sequence[str], crash: Crash) -> Fault:
        sites, subgraph = self._sites, self._model.cut(ids)
        own = self._crash(subgraph) or crash
        # An operator is innocent if the piece fails too with an everyday one in its place.
        swaps = {name: swapped for name in ids if len(ids) > 1 and (swapped := _without(subgraph, name))}
        begin = partial(self._progress, self._fault.stage, "trying an everyday operator in place of a suspect")
        again = dict(zip(swaps, self._subgraph_runner.crashes(list(swaps.values()), begin), strict=True))
        blamed = [name for name in ids if not _alike(again.get(name), crash)] or list(ids)
        # A reshape or a copy is no operator of the search, but the exception may name one that lies between them.
        hint = own.hint if len(ids) > 1 else ()
        named = [name for name in hint if name in sites and any(name in node.origin for node in subgraph.graph.calls)]
        if len(ids) == 1:
            beside = " with the reshapes beside it" if self._model.padded else ""
            evidence = [f"Lowered on its own{beside}, it fails in the same way."]
        else:
            ops = ", ".join(sites[name].op for name in ids)
            evidence = [f"The fewest operators that were found to fail in the same way are {ops}."]
        if innocent := [sites[name].op for name in ids if name not in (*blamed, *named)]:
            evidence.append(f"It fails too with an everyday operator in place of {', '.join(innocent)}.")
        if named:
            evidence.append(f"The failing code was working on {sites[named[0]].op}.")
        fault = replace(
            self._fault, ids=tuple(dict.fromkeys((*named, *blamed))), faulty_pass=crash.inside or own.inside
        )
        return _noted(fault, *evidence)


def _alike(again: Crash | None, crash: Crash) -> bool:
    return again is not None and again.like(crash)


def _noted(fault: Fault, *evidence: str) -> Fault:
    return replace(fault, evidence=(*evidence, *fault.evidence))


def _with_dynamic_axes(
    fault: Fault, graph: Graph, sample: Sample, subgraph_runner: SubgraphRunner, progress: Progress, seen: Crash | None
) -> Fault | None:
    """For a model that does not fail with fixed shapes."""
    dynamic = any(node.spec and node.spec.declared for node in graph.inputs)
    crash = subgraph_runner.crash(Subgraph(graph, sample), dynamic=True) if dynamic else None
    if crash is None or crash.ours or (seen and not crash.like(seen)):
        return None
    fault = replace(fault, faulty_pass=crash.inside)

    def fails(beginning: Graph) -> bool | None:
        progress(fault.stage, f"looking for the failure in the first {len(beginning.calls)} operator(s)")
        again = subgraph_runner.crash(Subgraph(beginning, sample), dynamic=True)
        return False if again is None else again.like(crash) or None

    evidence = ["With the fixed shapes of this sample it does not fail, so the dynamic axes are part of the cause."]
    if node := extract.first_showing(graph, fails):
        evidence.append("The shortest beginning of the model that fails ends with this operator.")
    return replace(fault, ids=node.origin[-1:] if node else (), evidence=(*evidence, *fault.evidence))


def _without(subgraph: Subgraph, name: str) -> Subgraph | None:
    """The subgraph with an everyday operator in this one's place; None where none fits."""
    graph = subgraph.graph
    (node, *more) = [node for node in graph.calls if name in node.origin]
    first = next((graph.nodes[read] for read in node.reads if read in graph.varying), None)
    if more or first is None or node.spec is None or first.spec != node.spec or not node.spec.dtype.is_floating_point:
        return None
    target = "aten.abs.default" if operators.stem(node.target) != "abs" else "aten.relu.default"
    stand_in = replace(node, target=target, args=(Ref(first.name),), kwargs={})
    return replace(subgraph, graph=replace(graph, nodes={**graph.nodes, node.name: stand_in}))
