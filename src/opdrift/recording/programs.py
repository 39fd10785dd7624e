"""The ATen programs that a recorder has seen, and which was made of which."""

import uuid
from dataclasses import dataclass, replace

from torch import fx
from torch.export import ExportedProgram

from opdrift.graph.ir import Graph
from opdrift.graph.quantization import is_quantized
from opdrift.recording import labelling, observers, provenance, sites, snapshot
from opdrift.recording.data import History, Site

_CONVERSION = "opdrift_conversion"


@dataclass(frozen=True, eq=False)
class Program:
    number: str
    source: ExportedProgram
    graph: Graph
    history: History
    root: str
    """The number of the first program of its model."""


class Programs:
    def __init__(self) -> None:
        self.by_number: dict[str, Program] = {}
        self._conversions: dict[str, History] = {}

    def parent(self, graph: fx.Graph) -> Program | None:
        return self.by_number.get(labelling.lineage(graph) or "")

    def converting(self, module: fx.GraphModule) -> None:
        """Take note of a calibrated graph. One model may be quantized in several ways, so its nodes say which."""
        if (parent := self.parent(module.graph)) is None:
            return
        token = uuid.uuid4().hex[:8]
        if observers.was_trained(module):
            self._conversions[token] = History(parent.history.sites, None)
        else:
            self._conversions[token] = History(
                parent.history.sites, parent.history.exported, *observers.prepared_graph(module)
            )
        for node in module.graph.nodes:
            provenance.write_tag(node, _CONVERSION, [token])

    def add(self, program: ExportedProgram, history: History | None = None, wraps: bool = False) -> Program:
        """`wraps` says that the exported module is more than an earlier graph."""
        if known := next((known for known in self.by_number.values() if known.source is program), None):
            return known
        number, plain = uuid.uuid4().hex[:8], snapshot.of_program(program)
        parent = None if wraps else self.parent(program.graph)
        if parent and not _continues(parent.graph, plain):
            parent = None
        if parent:
            tags = (tag for node in program.graph.nodes for tag in provenance.read_tag(node, _CONVERSION))
            history = self._conversions.get(next(tags, ""), parent.history)
            if history.prepared is None and not is_quantized(plain) and parent.number == parent.root:
                history = replace(history, prepared=plain)  # whatever the user's own passes made of it
        history = history or History(_new_sites(program), None)
        graph = labelling.label(program, number)
        if history.exported is None:
            history, root = replace(history, exported=graph), number
        else:
            graph, root = _from_initial_state(graph, history.exported), parent.root if parent else number
            if history.prepared:
                groups = observers.as_applied(history.prepared, history.scale_groups, graph)
                prepared = _from_initial_state(history.prepared, history.exported)
                history = replace(history, prepared=prepared, scale_groups=groups)
        self.by_number[number] = Program(number, program, graph, history, root)
        return self.by_number[number]


def _new_sites(program: ExportedProgram) -> dict[str, Site]:
    calls = {node: name for name, node in sites.calls(program.graph_module) if not provenance.converts(node)}
    # The pieces of other graphs bring ids that may clash. An experiment's graph has no labels, and keeps its ids.
    borrowed = labelling.lineage(program.graph) is not None
    for node, name in calls.items():
        provenance.set_origin(node, (not borrowed and provenance.origin(node)) or [name])
        if provenance.read_tag(node, _CONVERSION):
            provenance.write_tag(node, _CONVERSION, [])
    bodies = [module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)][1:]
    plain = {program.graph: snapshot.of_program(program)} | {body.graph: snapshot.of_module(body) for body in bodies}
    return {site.id: site for site in (sites.site(node, plain[node.graph]) for node in calls)}


def _continues(earlier: Graph, later: Graph) -> bool:
    """Whether the earlier graph takes the later one's inputs, and has its outputs."""
    if len(earlier.inputs) != len(later.inputs) or len(earlier.outputs) != len(later.outputs):
        return False
    pairs = [(old.spec, new.spec) for old, new in zip(earlier.inputs, later.inputs, strict=True)]
    return all(old.admits(new.shape) and old.dtype == new.dtype for old, new in pairs if old and new)


def _from_initial_state(graph: Graph, exported: Graph) -> Graph:
    """Calibration leaves its traces in the buffers, but they are no part of the model."""
    initial = {path: exported.constants[name] for name, path in exported.paths.items()}
    fresh = {
        name: initial[path]
        for name, path in graph.paths.items()
        if path in initial and initial[path].dtype == graph.constants[name].dtype
    }
    return replace(graph, constants={**graph.constants, **fresh}) if fresh else graph
