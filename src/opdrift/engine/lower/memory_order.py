"""Gives single operators contiguous tensors, for kernels that misread any other order in memory."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from opdrift.engine.graph import operators
from opdrift.engine.record import provenance

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def make_contiguous(program: ExportedProgram, ids: frozenset[str]) -> None:
    """Their results get their old order back, so the rest of the program and its outputs stay as they are."""
    if not ids:
        return
    module = program.graph_module
    writes = any(
        operators.mutates(operators.name_of(each.target)) for each in module.graph.nodes if callable(each.target)
    )
    for node in [n for n in module.graph.nodes if not ids.isdisjoint(provenance.origin(n)) and _can_copy(n, writes)]:
        for read in (read for read in node.all_input_nodes if _is_reordered(read)):
            with module.graph.inserting_before(node):
                node.replace_input_with(read, _copy(read, torch.contiguous_format, node))
        if _is_reordered(node):
            readers = list(node.users)
            with module.graph.inserting_after(node):
                back = _copy(node, _FORMATS[node.meta["val"].dim()], node)
            node.meta["val"] = node.meta["val"].contiguous()
            for reader in readers:
                reader.replace_input_with(node, back)
            for output in (each.arg for each in program.graph_signature.output_specs if each.arg.name == node.name):
                output.name = back.name
    module.recompile()


def _can_copy(node: fx.Node, writes: bool) -> bool:
    """A view or a write needs the very memory that it was given, and only channels-last can be given back."""
    if writes and operators.is_view(operators.name_of(node.target)):  # what works in place counts as a view too
        return False
    order = _FORMATS.get(node.meta["val"].dim()) if _is_reordered(node) else None
    return not _is_reordered(node) or (order is not None and node.meta["val"].is_contiguous(memory_format=order))


def _is_reordered(node: fx.Node) -> bool:
    return torch.is_tensor(value := node.meta.get("val")) and not value.is_contiguous()


def _copy(source: fx.Node, order: Any, serving: fx.Node) -> fx.Node:
    made = source.graph.call_function(torch.ops.aten.clone.default, (source,), {"memory_format": order})
    made.meta = {key: serving.meta[key] for key in ("stack_trace", "nn_module_stack") if key in serving.meta}
    made.meta["val"] = source.meta["val"].clone(memory_format=order)
    provenance.set_origin(made, provenance.origin(serving))
    return made
