"""Adds products with a factor of 1 for each channel to a prepared graph, where nothing else could take a factor.

`equalizing` then moves its factors into them. Each costs one pass over the tensor at run time.
"""

import copy
from typing import Any

import torch
from torch import fx

from opdrift.engine.graph.operators import GATES
from opdrift.engine.lower.ranges import follow_input, quantized_layers, stem_of
from opdrift.engine.record import provenance

ADDED = "opdrift_added"
"""A key in the `meta` of the nodes that are made here."""
_UNREACHED = -1e9


def before_layers(prepared: fx.GraphModule, chosen: list[fx.Node]) -> list[fx.Node]:
    """The products. Layers that read one tensor share one."""
    made: dict[tuple[fx.Node, int], fx.Node] = {}
    for layer, _, weight in [each for each in quantized_layers(prepared, grouped=True) if each[0] in chosen]:
        if ADDED in layer.meta or (old := _calibrating(prepared, read := layer.all_input_nodes[0])) is None:
            continue
        if (key := (read, weight.dim() - 2)) not in made:
            made[key] = _times_ones(prepared, layer, old, key[1])
        layer.replace_input_with(read, made[key])
        follow_input(prepared, layer, old, getattr(prepared, str(made[key].target)))
    return [each.all_input_nodes[0] for each in made.values()]


def split_gates(prepared: fx.GraphModule, chosen: list[fx.Node]) -> None:
    """`hardswish(x)` becomes `x * hardsigmoid(x * ones)`, so that only the gate needs the channels' true sizes."""
    for node in (node for node in chosen if stem_of(node) in GATES):
        if (old := _calibrating(prepared, read := node.all_input_nodes[0])) is None:
            continue
        axis, gate = channel_axis(node.meta["val"].dim(), stem_of(read.all_input_nodes[0])), GATES[stem_of(node)]
        if not (node.meta["val"].dim() and isinstance(node.meta["val"].shape[axis], int)):
            continue
        # It clamps nothing. Without it, Vela does a 16-bit product in 32 bits, which takes ten times as long.
        same = _observed(prepared, node, old, torch.ops.aten.clamp.default, read, _UNREACHED)
        same.target, node.args = read.target, (same,)
        true = _times_ones(prepared, node, old, -1 - axis)
        opened = _observed(prepared, node, old, getattr(torch.ops.aten, gate).default, true)
        node.target, node.args = torch.ops.aten.mul.Tensor, (same, opened)
    prepared.recompile()


def channel_axis(rank: int, writer: str) -> int:
    """From the end: that of an image or of a convolution's result, and otherwise the last."""
    return 1 - rank if rank == 4 or writer.startswith("conv") else -1


def _calibrating(prepared: fx.GraphModule, node: fx.Node) -> Any:
    """The node's observer, if that finds a static range."""
    observer = getattr(prepared, str(node.target)) if node.op == "call_module" else None
    return observer if hasattr(observer, "min_val") and not getattr(observer, "is_dynamic", False) else None


def _times_ones(prepared: fx.GraphModule, serving: fx.Node, observer: Any, after: int) -> fx.Node:
    """Of what this node reads. `after` axes follow its channels.

    An image gets a depthwise convolution, which an Ethos-U runs far faster than a 16-bit product.
    """
    from torchao.quantization.pt2e import PerChannelMinMaxObserver

    read, name = serving.all_input_nodes[0], f"{serving.name}_factors"
    value = _value(read)
    channels, is_image = value.shape[-1 - after], after == 2
    prepared.register_buffer(name, ones := torch.ones(channels, *[1] * (after + is_image), dtype=value.dtype))
    weights = {"dtype": torch.int8, "qscheme": torch.per_channel_symmetric, "quant_min": -127, "quant_max": 127}
    own = PerChannelMinMaxObserver(**weights, eps=2**-20) if is_image else copy.deepcopy(observer)
    setattr(prepared, f"{name}_observer", own)
    with prepared.graph.inserting_before(serving):
        (constant := prepared.graph.get_attr(name)).meta["val"] = value.new_empty(ones.shape)
        observed = prepared.graph.call_module(f"{name}_observer", (constant,))
    if is_image:
        settings = None, [1, 1], [0, 0], [1, 1], channels
        return _observed(prepared, serving, observer, torch.ops.aten.conv2d.default, read, observed, *settings)
    return _observed(prepared, serving, observer, torch.ops.aten.mul.Tensor, read, observed)


def _observed(prepared: fx.GraphModule, serving: fx.Node, observer: Any, function: Any, *args: Any) -> fx.Node:
    with prepared.graph.inserting_before(serving):
        made = prepared.graph.call_function(function, args)
        setattr(prepared, name := f"{made.name}_observer", copy.deepcopy(observer))
        # Arm's partitioner reads in `custom` whether an operator is quantized.
        made.meta = {"val": _value(args[0]), ADDED: True, **provenance.inherited(serving)}
        provenance.set_labels(made, ())
        return prepared.graph.call_module(name, (made,))


def _value(node: fx.Node) -> Any:
    return _value(node.all_input_nodes[0]) if node.op == "call_module" else node.meta["val"]
