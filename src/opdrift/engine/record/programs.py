"""The ATen programs that a recorder has seen, which was made of which, and the scales that calibration gave them."""

import math
import re
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import OBSERVER, Graph
from opdrift.engine.graph.quantization import grid_after, is_conversion, is_quantized
from opdrift.engine.record import labelling, provenance, sites, snapshot, training
from opdrift.engine.record.data import History, Rewrite, ScaleGroup, Site

_CONVERSION = "opdrift_conversion"
_TRAINED = "opdrift_trained"
_TWIN = "opdrift_twin"
_SETTLED = "opdrift_settled"


@dataclass(frozen=True, eq=False)
class AtenProgram:
    number: str
    source: ExportedProgram
    graph: Graph
    history: History
    root: str
    """The number of the first program of its model."""


class AtenPrograms:
    def __init__(self) -> None:
        self.in_eval = False
        """Whether a model that is exported for training counts as it is in eval mode, since a script may go on."""
        self.by_number: dict[str, AtenProgram] = {}
        self._conversions: dict[str, History] = {}

    def parent(self, graph: fx.Graph) -> AtenProgram | None:
        return self.by_number.get(labelling.lineage(graph) or "")

    def idle_parent(self, program: ExportedProgram) -> str | None:
        """A model that computes nothing has no operator to bear a label. The number of the last such one that fits."""
        later = snapshot.of_program(program)
        # Such as `positive`, an operator may turn out to compute nothing once it is decomposed.
        idle = not any(operators.is_computing(node, later) and not is_conversion(node.target) for node in later.calls)
        for known in reversed(self.by_number.values()):
            if (idle or not any(site.computing for site in known.history.sites.values())) and _continues(
                known.graph, later
            ):
                return known.number
        return None

    def converting(self, module: fx.GraphModule) -> None:
        """Take note of a calibrated graph. One model may be quantized in several ways, so its nodes say which."""
        if (history := self._history(module.graph)) is None or history.exported is None:
            return
        graph, groups = prepared_graph(module)
        # A corrected bias or weight makes up for rounding, so the float graph is right only with the old one.
        old = {node.name: node.meta["uncorrected"] for node in module.graph.nodes if "uncorrected" in node.meta}
        graph, exported = replace(graph, constants={**graph.constants, **old}), history.exported
        if was_trained(module):
            exported, graph = training.with_weights_of(exported, module), training.with_norms_joined(graph, exported)
        self._tag(module, _CONVERSION, replace(history, exported=exported, prepared=graph, scale_groups=groups))

    @contextmanager
    def switching(self, function: str, module: fx.GraphModule) -> Iterator[None]:
        """Take note of what a function changes in passing, while it switches a module to or from training, in place."""
        history, before = self._history(module.graph), training.settings(module)
        converted = any(provenance.read_tag(node, _CONVERSION) for node in module.graph.nodes)
        yield
        if history is None or history.exported is None:
            return
        after = training.settings(module)
        changed = (
            Rewrite(function, *key, old, after[key]) for key, old in before.items() if after.get(key, old) != old
        )
        exported = history.exported if converted else training.with_weights_of(history.exported, module)
        history = replace(history, exported=exported, rewrites=(*history.rewrites, *changed))
        self._tag(module, _CONVERSION if converted else _TRAINED, history)

    def _history(self, graph: fx.Graph) -> History | None:
        """That of the graph's parent, and what has been done to the graph since."""
        if (parent := self.parent(graph)) is None:
            return None
        tags = (
            tag for key in (_CONVERSION, _TRAINED) for node in graph.nodes for tag in provenance.read_tag(node, key)
        )
        return self._conversions.get(next(tags, ""), parent.history)

    def _tag(self, module: fx.GraphModule, key: str, history: History) -> None:
        self._conversions[token := uuid.uuid4().hex[:8]] = history
        for node in module.graph.nodes:
            provenance.write_tag(node, key, [token])

    def before_users_pass(self, module: fx.GraphModule) -> None:
        """Make a quantized graph the reference as it is now, so that what the pass does is not taken for rounding."""
        parent, inputs = self.parent(module.graph), module.graph.find_nodes(op="placeholder")
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        lifted = parent is not None and len(inputs) != len(parent.graph.inputs)
        # A quantizer may have found nothing to quantize in a piece of a model.
        converted = any(provenance.converts(node) or provenance.read_tag(node, _CONVERSION) for node in calls)
        if parent is None or lifted or _is_settled(module.graph) or not converted:
            return
        for node in calls:
            provenance.write_tag(node, _TWIN, [node.name])
        self.add(program := snapshot.exported_like(module, parent.source))
        twins = {name: node for node in program.graph.nodes for name in provenance.read_tag(node, _TWIN)}
        for node in calls:
            provenance.set_labels(node, provenance.labels(twins[node.name]) if node.name in twins else ())
            provenance.write_tag(node, _SETTLED, ["yes"])

    def resume(self, program: ExportedProgram, graph: Graph, history: History) -> None:
        """Take up a program whose nodes have the labels of this graph, from another process."""
        number = labelling.lineage(program.graph) or ""
        self.by_number[number] = AtenProgram(number, program, graph, history, number)

    def add(self, program: ExportedProgram, history: History | None = None, wraps: bool = False) -> AtenProgram:
        """`wraps` says that the exported module is more than an earlier graph."""
        if known := next((known for known in self.by_number.values() if known.source is program), None):
            return known
        number, plain = uuid.uuid4().hex[:8], snapshot.of_program(program)
        parent = None if wraps else self.parent(program.graph)
        if parent and not _continues(parent.graph, plain):
            parent = None
        if parent and _is_settled(program.graph) and _specs(parent.graph) == _specs(plain):
            return parent
        if parent:
            history = self._history(program.graph) or parent.history
            if history.prepared is None and not is_quantized(plain) and parent.number == parent.root:
                history = replace(history, prepared=plain)  # whatever the user's own passes made of it
        history = history or History(_new_sites(program), None)
        for node in (node for node in program.graph.nodes if provenance.read_tag(node, _SETTLED)):
            provenance.write_tag(node, _SETTLED, [])
        graph = labelling.label(program, number)
        if history.exported is None:
            switch = self.in_eval and any(map(operators.in_training_mode, plain.calls))
            exported = labelling.label(training.in_eval(program), number) if switch else graph
            history, root = replace(history, exported=exported), number
        else:
            graph, root = _from_initial_state(graph, history.exported), parent.root if parent else number
            if history.prepared:
                groups = as_applied(history.prepared, history.scale_groups, graph)
                prepared = _from_initial_state(history.prepared, history.exported)
                prepared = training.switched(prepared, history.rewrites) if self.in_eval else prepared
                history = replace(history, prepared=prepared, scale_groups=groups)
        self.by_number[number] = AtenProgram(number, program, graph, history, root)
        return self.by_number[number]


def _is_settled(graph: fx.Graph) -> bool:
    return any(provenance.read_tag(node, _SETTLED) for node in graph.nodes)


def _specs(graph: Graph) -> list[object]:
    return [node.spec for node in graph.inputs]


def _new_sites(program: ExportedProgram) -> dict[str, Site]:
    calls = {node: name for name, node in sites.calls(program.graph_module) if not provenance.converts(node)}
    # The pieces of other graphs bring ids that may clash. An experiment's graph has no labels, and keeps its ids.
    borrowed = labelling.lineage(program.graph) is not None
    for node, name in calls.items():
        provenance.set_origin(node, (not borrowed and provenance.origin(node)) or [name])
        for key in (key for key in (_CONVERSION, _TRAINED) if provenance.read_tag(node, key)):
            provenance.write_tag(node, key, [])
    bodies = [module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)][1:]
    plain = {program.graph: snapshot.of_program(program)} | {body.graph: snapshot.of_module(body) for body in bodies}
    found: dict[str, Site] = {}
    for site in (sites.site(node, plain[node.graph]) for node in calls):
        # Exporting a piece gives an operator's id also to what unpacks its results or asserts their size.
        if site.computing or site.id not in found or not found[site.id].computing:
            found[site.id] = site
    return found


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


def prepared_graph(module: fx.GraphModule) -> tuple[Graph, tuple[ScaleGroup | None, ...]]:
    """The graph with an observer node wherever it will be quantized, and each observer's scale."""
    indices = snapshot.Numbering()
    graph = snapshot.of_module(module, indices)
    annotators = {}
    for node in module.graph.nodes:
        if node.op == "call_module" and (annotator := _pinning_node(node)):
            annotators[module.get_submodule(str(node.target))] = annotator.name
    return graph, tuple(_group(observer, annotators.get(observer)) for observer in indices)


def was_trained(module: fx.GraphModule) -> bool:
    """Whether it was prepared for quantization-aware training."""
    return any(hasattr(child, "fake_quant_enabled") for child in module.modules())


def as_applied(
    prepared: Graph, groups: tuple[ScaleGroup | None, ...], converted: Graph
) -> tuple[ScaleGroup | None, ...]:
    """The groups with the scales that the converted graph really has: a script may write its own into it."""
    twins = {(node.origin, node.target): node.name for node in converted.calls if node.origin}
    inputs = {old.name: new.name for old, new in zip(prepared.inputs, converted.inputs, strict=False)}
    pieces = Counter((node.origin, node.target) for node in converted.calls)
    applied = list(groups)
    for observer in (node for node in prepared.calls if node.target == OBSERVER):
        source, group = prepared.nodes[observer.reads[0]], groups[observer.args[1]]
        key = source.origin, source.target
        twin = inputs.get(source.name) or (twins.get(key) if pieces[key] == 1 else None)
        grid = grid_after(converted, twin) if twin and len(prepared.readers[source.name]) == 1 else None
        if (
            group
            and grid
            and not group.dynamic
            and group.axis is None
            and not math.isclose(grid.scale, float(group.scale), rel_tol=1e-5)
        ):
            scale, zero_point = torch.tensor([grid.scale]), torch.tensor([grid.zero_point])
            applied[observer.args[1]] = replace(group, scale=scale, zero_point=zero_point)
    return tuple(applied)


def _group(observer: Any, pinned_by: str | None) -> ScaleGroup | None:
    if getattr(observer, "is_dynamic", False) and None not in (observer.quant_min, observer.quant_max):
        return ScaleGroup(torch.ones(1), torch.zeros(1), observer.quant_min, observer.quant_max, dynamic=True)
    if not hasattr(observer, "quant_min") or re.search("Placeholder|Derived", type(observer).__name__):
        return None
    # A bias has 32 bits. Some quantizers keep 16-bit activations in that dtype too.
    if observer.quant_min is None or observer.quant_max - observer.quant_min >= 1 << 16:
        return None
    scale, zero_point = observer.calculate_qparams()
    if block := getattr(observer, "block_size", None):
        grouped = ScaleGroup(scale.flatten(), zero_point.flatten(), observer.quant_min, observer.quant_max, 0)
        return replace(grouped, block=block[-1]) if math.prod(block[:-1]) == 1 else None
    axis = getattr(observer, "ch_axis", None) if scale.numel() > 1 else None
    if scale.numel() > 1 and (axis is None or scale.dim() > 1):
        return None
    return ScaleGroup(scale.detach(), zero_point.detach(), observer.quant_min, observer.quant_max, axis, pinned_by)


def _pinning_node(observer: fx.Node) -> fx.Node | None:
    producer = observer.all_input_nodes[0]
    for node in (producer, *observer.users):
        annotation = node.meta.get("quantization_annotation")
        if annotation is not None:
            specs = [annotation.output_qspec] if node is producer else annotation.input_qspec_map.values()
            if any(type(spec).__name__ == "FixedQParamsQuantizationSpec" for spec in specs):
                return node
    return None
