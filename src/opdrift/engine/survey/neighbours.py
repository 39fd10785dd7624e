"""Puts a sample between operators that provoke fusion and changes of layout."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from opdrift.core.survey import NEIGHBOURS, Neighbours
from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import CONSTANT, INPUT, Graph, Node, Ref, mapped
from opdrift.engine.remedy.subgraph import Subgraph

_PREFIX = "neighbour_"
# The sides of an image that a tensor of lower rank lacks. With one channel, every layout would be the same.
_IMAGE = (1, 4, 3, 5)
_MOST_CHANNELS = 2048
_LARGER = 100
"""OpInfo's values lie within 9. Some activations of transformers reach hundreds."""


def is_neighbour(name: str) -> bool:
    return _PREFIX in name


def fitting(subgraph: Subgraph) -> tuple[Neighbours, ...]:
    first, result = subgraph.graph.inputs[0].spec, subgraph.graph.output_specs[0]
    floats = first is not None and first.dtype.is_floating_point
    shape = first.shape if first else ()
    fits: dict[Neighbours, bool] = {
        "alone": True,
        "after-conv": floats and 0 < len(shape) <= 4 and (len(shape) < 3 or shape[-3] <= _MOST_CHANNELS),
        "constants": len(subgraph.sample) > 1 and all(map(torch.is_tensor, subgraph.sample)),
        "large": floats,
        "channels-last": floats and len(shape) == 4 and shape[1] > 1,
    }
    gives_floats = bool(result and result.dtype.is_floating_point)
    fits["conv-and-relu"] = fits["after-conv"] and gives_floats
    return tuple(each for each in NEIGHBOURS if fits.get(each, gives_floats))


def placed(subgraph: Subgraph, neighbours: Neighbours, half: bool = False) -> Subgraph | None:
    """None if PyTorch does not run it there, or has no finite result."""
    ways = (_halved(own) if half else own for own in _PLACERS[neighbours](subgraph) if own)
    return next((own for own in ways if own and is_finite(own)), None)


def _halved(subgraph: Subgraph) -> Subgraph | None:
    return subgraph.with_tensors({n: t.half() for n, t in subgraph.tensors.items() if t.dtype == torch.float32})


def is_finite(subgraph: Subgraph) -> bool:
    """Backends differ on NaN and infinity, and no quantizer takes them."""
    try:
        values = Interpreter(subgraph.graph).run(subgraph.sample)
    except (RuntimeError, IndexError, ValueError):
        return False
    return all(value.isfinite().all() for value in values.values() if isinstance(value, torch.Tensor))


def _node(name: str, target: str, *args: Any) -> Node:
    return Node(f"{_PREFIX}{name}", target, args, origin=(f"{_PREFIX}{name}",))


def _followed(subgraph: Subgraph, *nodes: Node) -> list[Subgraph | None]:
    graph = subgraph.graph
    added = {**graph.nodes, **{node.name: node for node in nodes}}
    return [subgraph.with_tensors({}, replace(graph, nodes=added, outputs=(Ref(nodes[-1].name), *graph.outputs[1:])))]


def _before_relu(subgraph: Subgraph) -> list[Subgraph | None]:
    return _followed(subgraph, _node("relu", "aten.relu.default", subgraph.graph.outputs[0]))


def _before_clamp(subgraph: Subgraph) -> list[Subgraph | None]:
    """One bound cuts into the result, and the other lies beyond it."""
    result = _result(subgraph)
    low, high = float(result.min()), float(result.max())
    bounds = (float(f"{bound:.3g}") for bound in (low + (high - low) / 4, high + max(high - low, abs(high), 1)))
    return _followed(subgraph, _node("clamp", "aten.hardtanh.default", subgraph.graph.outputs[0], *bounds))


def _read_twice(subgraph: Subgraph) -> list[Subgraph | None]:
    relu = _node("relu", "aten.relu.default", result := subgraph.graph.outputs[0])
    return _followed(subgraph, relu, _node("add", "aten.add.Tensor", Ref(relu.name), result))


def _constants(subgraph: Subgraph) -> list[Subgraph | None]:
    graph = subgraph.graph
    fixed = {node.name: value for node, value in zip(graph.inputs[1:], subgraph.sample[1:], strict=True)}
    nodes = {name: replace(node, target=CONSTANT) if name in fixed else node for name, node in graph.nodes.items()}
    return [Subgraph(replace(graph, nodes=nodes, constants={**graph.constants, **fixed}), subgraph.sample[:1])]


def _channels_last(subgraph: Subgraph) -> list[Subgraph | None]:
    name = subgraph.graph.inputs[0].name
    return [subgraph.with_tensors({name: subgraph.sample[0].contiguous(memory_format=torch.channels_last)})]


def _large(subgraph: Subgraph) -> list[Subgraph | None]:
    """The first input or all of them, with the way that gives the larger result first."""
    inputs = (node.name for node in subgraph.graph.inputs if node.spec and node.spec.dtype.is_floating_point)
    larger = [(name, subgraph.tensors[name] * _LARGER) for name in inputs]
    if len(larger) == 1:
        return [subgraph.with_tensors(dict(larger))]
    ways = (subgraph.with_tensors(dict(chosen)) for chosen in (larger[:1], larger))
    return [*sorted(filter(None, ways), key=lambda way: -float(_result(way).abs().nan_to_num(0).max()))]


def _result(subgraph: Subgraph) -> torch.Tensor:
    run = Interpreter(subgraph.graph)
    first: torch.Tensor = run.outputs(run.run(subgraph.sample))[0]
    return first.float()


def _after_conv(subgraph: Subgraph) -> list[Subgraph | None]:
    """The operator reads an image of the sample's values if it can, and else the convolution's result reshaped."""
    given = subgraph.sample[0]
    shape = (*_IMAGE[: 4 - given.dim()], *given.shape)
    picks = torch.randint(given.numel(), shape, generator=torch.Generator().manual_seed(0))
    image = given if given.dim() == 4 else given.flatten()[picks]
    # These arguments restate the input's shape, and PyTorch does not check that they still fit.
    fixed = given.dim() < 4 and any("HxW" in operators.named_arguments(node) for node in subgraph.graph.calls)
    reshaped = _convolved(subgraph, given[(None,) * (4 - given.dim())], given.shape)
    return [reshaped] if fixed else [_convolved(subgraph, image, None), reshaped]


def _convolved(subgraph: Subgraph, image: torch.Tensor, shape: Sequence[int] | None) -> Subgraph | None:
    graph, first, channels = subgraph.graph, subgraph.graph.inputs[0].name, image.shape[1]
    # Each result is a mean of inputs, so it stays in the operator's domain.
    weight = (0.9 * torch.eye(channels) + 0.1 / channels).to(image.dtype)[..., None, None]
    # Without a bias, QNN takes one channel's weight for a Hadamard matrix, and fails whatever follows.
    constants = {f"{_PREFIX}weight": weight} | ({f"{_PREFIX}bias": weight.new_zeros(1)} if channels == 1 else {})
    added = [Node(name, CONSTANT) for name in constants]
    added.append(_node("conv", "aten.conv2d.default", Ref(first), *map(Ref, constants)))
    if shape is not None:
        added.append(_node("reshape", "aten.reshape.default", Ref(added[-1].name), list(shape)))

    more = 4 - subgraph.sample[0].dim() if shape is None else 0

    def moved(name: str, argument: Any) -> Any:
        """An axis stays the one that it was."""
        if name.startswith("dim"):
            return mapped(argument, lambda axis: axis + more if type(axis) is int and axis >= 0 else axis)
        return mapped(argument, lambda item: Ref(added[-1].name) if item == Ref(first) else item)

    def rewired(node: Node) -> Node:
        names = itertools.chain(operators.named_arguments(node) if node.is_call else (), itertools.repeat(""))
        kwargs = {name: moved(name, value) for name, value in node.kwargs.items()}
        return replace(node, args=tuple(map(moved, names, node.args)), kwargs=kwargs)

    nodes = [*graph.inputs, *added, *(rewired(node) for node in graph.nodes.values() if node.target != INPUT)]
    constants |= graph.constants
    return subgraph.with_tensors({first: image}, Graph({n.name: n for n in nodes}, constants, graph.outputs))


_PLACERS: dict[Neighbours, Callable[[Subgraph], list[Subgraph | None]]] = {
    "alone": lambda subgraph: [subgraph],
    "after-conv": _after_conv,
    "conv-and-relu": lambda subgraph: [_before_relu(own)[0] for own in _after_conv(subgraph) if own],
    "before-relu": _before_relu,
    "large": _large,
    "constants": _constants,
    "channels-last": _channels_last,
    "read-twice": _read_twice,
    "before-clamp": _before_clamp,
}
