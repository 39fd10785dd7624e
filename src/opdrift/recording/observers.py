"""Reads the scales of a calibrated graph, before conversion folds them away."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from opdrift.graph.ir import OBSERVER, Graph
from opdrift.graph.quantization import grid_after
from opdrift.recording import snapshot
from opdrift.recording.data import ScaleGroup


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
        if group and grid and group.axis is None and not math.isclose(grid.scale, float(group.scale), rel_tol=1e-5):
            scale, zero_point = torch.tensor([grid.scale]), torch.tensor([grid.zero_point])
            applied[observer.args[1]] = replace(group, scale=scale, zero_point=zero_point)
    return tuple(applied)


def _group(observer: Any, pinned_by: str | None) -> ScaleGroup | None:
    static = hasattr(observer, "quant_min") and not getattr(observer, "is_dynamic", False)
    if not static or type(observer).__name__.startswith(("Placeholder", "Derived")):
        return None
    # A bias has 32 bits. Some quantizers keep 16-bit activations in that dtype too.
    if observer.dtype == torch.int32 and observer.quant_max - observer.quant_min >= 1 << 16:
        return None
    scale, zero_point = observer.calculate_qparams()
    axis = getattr(observer, "ch_axis", None) if scale.numel() > 1 else None
    if scale.numel() > 1 and (axis is None or scale.dim() > 1):
        return None  # one scale a block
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
