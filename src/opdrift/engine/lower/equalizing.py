"""Evens out the channels of activations, which share one scale, at the expense of the weights that read them.

A channel can be scaled where it is made and scaled back where a layer reads it, as long as every operator between them
commutes with a positive factor. All tensors that such operators join, as a residual sum does, take the same factors.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from opdrift.engine.lower.calibration import Calibration
from opdrift.engine.lower.factors import ADDED
from opdrift.engine.lower.ranges import quantized_layers, readers_of, stem_of, stored_tensor
from opdrift.engine.lower.rewrites import own_tensor, replace_tensor, watch_inputs
from opdrift.engine.lower.substitutes import averages_images

_ELEMENTWISE = frozenset({"relu", "leaky_relu", "dropout", "clone", "contiguous", "alias", "view", "reshape"})
_SPATIAL = frozenset({"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"})
_GATES = frozenset({"sigmoid", "hardsigmoid", "silu", "gelu", "tanh"})


@dataclass
class _Stream:
    """Tensors whose channels are scaled together."""

    channels: int
    after: dict[fx.Node, int] = field(default_factory=dict)
    """For each tensor, how many axes follow its channels."""
    makers: dict[fx.Node, int] = field(default_factory=dict)
    """The same for the constants that are divided by the factors."""
    layers: list[fx.Node] = field(default_factory=list)
    """Those that read the tensors."""
    takers: dict[fx.Node, int] = field(default_factory=dict)
    """As `makers`, for the constants of products that read the tensors. They are multiplied by the factors."""


def equalize_channels(prepared: fx.GraphModule, calls: Calibration, chosen: list[fx.Node], whole: bool) -> None:
    """The tensors that the chosen layers read or the other chosen operators write; with `whole`, all."""
    layers = [node for node, _, _ in quantized_layers(prepared, grouped=True)]
    streams, done = list[_Stream](), set[fx.Node]()
    for layer in (layer for layer in layers if layer not in done):
        after, shape = _trailing(prepared, layer), _shape(layer.args[0])
        stream = _Stream(shape[-1 - after] if len(shape) > after else 0)
        if _joined(prepared, stream, _source(layer.args[0]), after, layers) and (
            whole or not {*stream.layers, *stream.after.keys() - layers}.isdisjoint(chosen)
        ):
            streams.append(stream)
        done.update(stream.layers)
    axes = {node: after for stream in streams for node, after in stream.after.items()}
    peaks: dict[fx.Node, torch.Tensor] = {}

    def see(observer: fx.Node, args: Any) -> None:
        if (node := _source(observer)) in axes and args[0].numel():
            by_channel = args[0].abs().movedim(-1 - axes[node], 0)
            peak = by_channel.reshape(len(by_channel), -1).amax(1)
            peaks[node] = peak.maximum(peaks.get(node, peak))

    watch_inputs(prepared, calls, see, observers=True)
    for stream in streams:
        # How much of its range a channel uses, in the tensor where it uses the most.
        if shares := [(peaks[node] / peaks[node].max()).nan_to_num(0) for node in stream.after if node in peaks]:
            _scale(prepared, stream, torch.stack(shares).amax(0))
    _calibrate_anew(prepared, calls)


def divisors(share: torch.Tensor, depthwise: bool = False) -> torch.Tensor:
    """What the channels are divided by, given how much of the range each uses. Each keeps room for other data.

    A depthwise layer's weights have a scale for each channel, so they take any factor. Others share the burden.
    """
    found = 1.25 * share + share.median() / 4 if depthwise else (2 * share + share.median() / 2).sqrt()
    return found.nan_to_num(1).clamp(1 / 256, 1)


def _joined(prepared: fx.GraphModule, stream: _Stream, node: Any, after: int, layers: list[fx.Node]) -> bool:
    """Add the tensor to the stream, with all that it is joined to. False if some operator stands in the way."""
    pending = [(node, after)]
    while pending:
        node, after = pending.pop()
        if node in stream.after:
            if stream.after[node] != after:
                return False
            continue
        stream.after[node] = after
        if (carried := _carried(prepared, node)) is None and not _made(prepared, stream, node, after, layers):
            return False
        for operand in carried or ():
            if (own := own_tensor(prepared, operand))[0] is None:
                pending.append((_source(operand), after + len(_shape(operand)) - len(_shape(node))))
            elif _fits(own[1], stream.channels, after):
                stream.makers[own[0]] = after
            else:
                return False
        if carried and stem_of(node) in _SPATIAL and after != 2:
            return False
        for reader in readers_of(node):
            if reader in layers and _source(reader.args[0]) is node and own_tensor(prepared, reader.args[1])[0]:
                if _trailing(prepared, reader) != after:
                    return False
                stream.layers.append(reader)
            elif stem_of(reader) == "mul" and (own := own_tensor(prepared, reader.args[1]))[0] is not None:
                if not _fits(own[1], stream.channels, after):
                    return False
                stream.takers[own[0]] = after
            elif node in map(_source, _carried(prepared, reader) or ()):
                pending.append((reader, after + len(_shape(reader)) - len(_shape(node))))
            else:
                return False
    return all(
        after >= 0 and _shape(node)[-1 - after :][:1] == (stream.channels,) for node, after in stream.after.items()
    )


def _carried(prepared: fx.GraphModule, node: fx.Node) -> list[Any] | None:
    """The operands whose factors the node hands on, if it commutes with them."""
    stem = stem_of(node)
    operands = [each for each in node.args[:2] if isinstance(each, fx.Node)]
    varying = [each for each in operands if stored_tensor(prepared, each)[0] is None]
    if stem in ("add", "sub") and len(operands) == 2:
        return operands if all(len(_shape(each)) == len(_shape(node)) for each in varying) else None
    if stem == "mul" and len(varying) == 2:  # the other one is a gate
        whole = (each for each in varying if _shape(each) == _shape(node) and stem_of(_source(each)) not in _GATES)
        return ([*whole][:1] or None) if _source(varying[0]) is not _source(varying[1]) else None
    if not operands or not _shape(node):
        return None
    pooled = len(_shape(operands[0])) == 4 and _shape(node) in (
        (*_shape(operands[0])[:2], 1, 1),
        _shape(operands[0])[:2],
    )
    flattened = stem in ("flatten", "view", "reshape") and pooled and _shape(operands[0])[2:] == (1, 1)
    averaged = stem == "mean" and any(averages_images(4, axes) for axes in node.args[1:2])
    elementwise = stem in _ELEMENTWISE or (stem == "clamp" and ADDED in node.meta)
    same = elementwise and _shape(node) == _shape(operands[0])
    return operands[:1] if same or flattened or stem in _SPATIAL or (pooled and averaged) else None


def _made(prepared: fx.GraphModule, stream: _Stream, node: fx.Node, after: int, layers: list[fx.Node]) -> bool:
    """Whether the node has constants of its own that scale each channel of its result. They join the stream."""
    stem = stem_of(node)
    given = [own_tensor(prepared, argument) for argument in node.args if isinstance(argument, fx.Node)]
    given = [each for each in given if each[0]] if stem == "mul" else given[1:]
    if not (given and all(each for each, _ in given)):
        return False
    if node in layers and _trailing(prepared, node) == after:
        stream.makers |= {each: tensor.dim() - 1 for each, tensor in given}
        return True
    stream.makers |= {each: after for each, _ in given}
    scales = stem == "mul" or (stem in ("layer_norm", "rms_norm") and bool(node.args[2]))
    return scales and all(_fits(tensor, stream.channels, after) for _, tensor in given)


def _scale(prepared: fx.GraphModule, stream: _Stream, share: torch.Tensor) -> None:
    weights = [own_tensor(prepared, layer.args[1]) for layer in stream.layers]
    # As groups, outputs of a group, inputs of a group, and the kernel.
    grouped = [w.reshape(len(share) // w.shape[1], -1, w.shape[1], w[0, 0].numel()) for _, w in weights]
    factor = divisors(share, all(weight.shape[1] == 1 for _, weight in weights))
    for (node, weight), split in zip(weights, grouped, strict=True):
        replace_tensor(prepared, node, (split * factor.reshape(len(split), 1, -1, 1)).reshape(weight.shape))
    for constants, by in ((stream.makers, 1 / factor), (stream.takers, factor)):
        for node, after in constants.items():
            replace_tensor(prepared, node, stored_tensor(prepared, node)[1].detach() * by.reshape(-1, *[1] * after))


def _calibrate_anew(prepared: fx.GraphModule, calls: Calibration) -> None:
    for observer in prepared.modules():
        if hasattr(observer, "granularity") and hasattr(observer, "min_val"):
            del observer.min_val, observer.max_val
        elif hasattr(observer, "ch_axis") and hasattr(observer, "min_val"):
            observer.min_val, observer.max_val = torch.tensor([]), torch.tensor([])
            vars(observer)["calibrated"] = False  # Qualcomm's looks at a weight only once
        elif hasattr(observer, "min_val"):
            observer.min_val, observer.max_val = torch.tensor(torch.inf), torch.tensor(-torch.inf)
    with torch.no_grad():
        for args, kwargs in calls:
            prepared(*args, **kwargs)


def _source(node: Any) -> Any:
    return _source(node.args[0]) if node.op == "call_module" else node


def _shape(node: Any) -> tuple[Any, ...]:
    """A dynamic size is given by its name, since comparing it would fix it."""
    value = _source(node).meta.get("val")
    return tuple(n if isinstance(n, int) else str(n) for n in value.shape) if torch.is_tensor(value) else ()


def _trailing(prepared: fx.GraphModule, layer: fx.Node) -> int:
    return int(stored_tensor(prepared, layer.args[1])[1].dim() - 2)


def _fits(constant: torch.Tensor, channels: int, after: int) -> bool:
    return constant.numel() == channels and constant.shape[-1 - after :] == (channels, *[1] * after)
