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
from opdrift.engine.remedy.specimen import Specimen

_PREFIX = "neighbour_"
# The sides of an image that a tensor of lower rank lacks. With one channel, every layout would be the same.
_IMAGE = (1, 4, 3, 5)
_MOST_CHANNELS = 2048
_LARGER = 100
"""OpInfo's values lie within 9. Some activations of transformers reach hundreds."""


def is_neighbour(name: str) -> bool:
    return _PREFIX in name


def fitting(specimen: Specimen) -> tuple[Neighbours, ...]:
    first, result = specimen.graph.inputs[0].spec, specimen.graph.output_specs[0]
    floats = first is not None and first.dtype.is_floating_point
    shape = first.shape if first else ()
    fits: dict[Neighbours, bool] = {
        "alone": True,
        "after-conv": floats and 0 < len(shape) <= 4 and (len(shape) < 3 or shape[-3] <= _MOST_CHANNELS),
        "constants": len(specimen.sample) > 1 and all(map(torch.is_tensor, specimen.sample)),
        "large": floats,
        "channels-last": floats and len(shape) == 4 and shape[1] > 1,
    }
    gives_floats = bool(result and result.dtype.is_floating_point)
    fits["conv-and-relu"] = fits["after-conv"] and gives_floats
    return tuple(each for each in NEIGHBOURS if fits.get(each, gives_floats))


def placed(specimen: Specimen, neighbours: Neighbours, half: bool = False) -> Specimen | None:
    """None if PyTorch does not run it there, or has no finite result."""
    ways = (_halved(own) if half else own for own in _PLACERS[neighbours](specimen) if own)
    return next((own for own in ways if own and is_finite(own)), None)


def _halved(specimen: Specimen) -> Specimen | None:
    return specimen.with_tensors({n: t.half() for n, t in specimen.tensors.items() if t.dtype == torch.float32})


def is_finite(specimen: Specimen) -> bool:
    """Backends differ on NaN and infinity, and no quantizer takes them."""
    try:
        values = Interpreter(specimen.graph).run(specimen.sample)
    except (RuntimeError, IndexError, ValueError):
        return False
    return all(value.isfinite().all() for value in values.values() if isinstance(value, torch.Tensor))


def _node(name: str, target: str, *args: Any) -> Node:
    return Node(f"{_PREFIX}{name}", target, args, origin=(f"{_PREFIX}{name}",))


def _followed(specimen: Specimen, *nodes: Node) -> list[Specimen | None]:
    graph = specimen.graph
    added = {**graph.nodes, **{node.name: node for node in nodes}}
    return [specimen.with_tensors({}, replace(graph, nodes=added, outputs=(Ref(nodes[-1].name), *graph.outputs[1:])))]


def _before_relu(specimen: Specimen) -> list[Specimen | None]:
    return _followed(specimen, _node("relu", "aten.relu.default", specimen.graph.outputs[0]))


def _before_clamp(specimen: Specimen) -> list[Specimen | None]:
    """One bound cuts into the result, and the other lies beyond it."""
    result = _result(specimen)
    low, high = float(result.min()), float(result.max())
    bounds = (float(f"{bound:.3g}") for bound in (low + (high - low) / 4, high + max(high - low, abs(high), 1)))
    return _followed(specimen, _node("clamp", "aten.hardtanh.default", specimen.graph.outputs[0], *bounds))


def _read_twice(specimen: Specimen) -> list[Specimen | None]:
    relu = _node("relu", "aten.relu.default", result := specimen.graph.outputs[0])
    return _followed(specimen, relu, _node("add", "aten.add.Tensor", Ref(relu.name), result))


def _constants(specimen: Specimen) -> list[Specimen | None]:
    graph = specimen.graph
    fixed = {node.name: value for node, value in zip(graph.inputs[1:], specimen.sample[1:], strict=True)}
    nodes = {name: replace(node, target=CONSTANT) if name in fixed else node for name, node in graph.nodes.items()}
    return [Specimen(replace(graph, nodes=nodes, constants={**graph.constants, **fixed}), specimen.sample[:1])]


def _channels_last(specimen: Specimen) -> list[Specimen | None]:
    name = specimen.graph.inputs[0].name
    return [specimen.with_tensors({name: specimen.sample[0].contiguous(memory_format=torch.channels_last)})]


def _large(specimen: Specimen) -> list[Specimen | None]:
    """The first input or all of them, with the way that gives the larger result first."""
    inputs = (node.name for node in specimen.graph.inputs if node.spec and node.spec.dtype.is_floating_point)
    larger = [(name, specimen.tensors[name] * _LARGER) for name in inputs]
    if len(larger) == 1:
        return [specimen.with_tensors(dict(larger))]
    ways = (specimen.with_tensors(dict(chosen)) for chosen in (larger[:1], larger))
    return [*sorted(filter(None, ways), key=lambda way: -float(_result(way).abs().nan_to_num(0).max()))]


def _result(specimen: Specimen) -> torch.Tensor:
    run = Interpreter(specimen.graph)
    first: torch.Tensor = run.outputs(run.run(specimen.sample))[0]
    return first.float()


def _after_conv(specimen: Specimen) -> list[Specimen | None]:
    """The operator reads an image of the sample's values if it can, and else the convolution's result reshaped."""
    given = specimen.sample[0]
    shape = (*_IMAGE[: 4 - given.dim()], *given.shape)
    picks = torch.randint(given.numel(), shape, generator=torch.Generator().manual_seed(0))
    image = given if given.dim() == 4 else given.flatten()[picks]
    # These arguments restate the input's shape, and PyTorch does not check that they still fit.
    fixed = given.dim() < 4 and any("HxW" in operators.named_arguments(node) for node in specimen.graph.calls)
    reshaped = _convolved(specimen, given[(None,) * (4 - given.dim())], given.shape)
    return [reshaped] if fixed else [_convolved(specimen, image, None), reshaped]


def _convolved(specimen: Specimen, image: torch.Tensor, shape: Sequence[int] | None) -> Specimen | None:
    graph, first, channels = specimen.graph, specimen.graph.inputs[0].name, image.shape[1]
    # Each result is a mean of inputs, so it stays in the operator's domain.
    weight = (0.9 * torch.eye(channels) + 0.1 / channels).to(image.dtype)[..., None, None]
    # Without a bias, QNN takes one channel's weight for a Hadamard matrix, and fails whatever follows.
    constants = {f"{_PREFIX}weight": weight} | ({f"{_PREFIX}bias": weight.new_zeros(1)} if channels == 1 else {})
    added = [Node(name, CONSTANT) for name in constants]
    added.append(_node("conv", "aten.conv2d.default", Ref(first), *map(Ref, constants)))
    if shape is not None:
        added.append(_node("reshape", "aten.reshape.default", Ref(added[-1].name), list(shape)))

    more = 4 - specimen.sample[0].dim() if shape is None else 0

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
    return specimen.with_tensors({first: image}, Graph({n.name: n for n in nodes}, constants, graph.outputs))


_PLACERS: dict[Neighbours, Callable[[Specimen], list[Specimen | None]]] = {
    "alone": lambda specimen: [specimen],
    "after-conv": _after_conv,
    "conv-and-relu": lambda specimen: [_before_relu(own)[0] for own in _after_conv(specimen) if own],
    "before-relu": _before_relu,
    "large": _large,
    "constants": _constants,
    "channels-last": _channels_last,
    "read-twice": _read_twice,
    "before-clamp": _before_clamp,
}
