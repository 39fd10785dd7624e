"""Works out how each TOSA tensor is laid out, from the graph's structure alone.

Until Arm's passes begin to move permutations and reshapes, every holder has its value's own layout.
Afterwards an operator may work on any rearrangement of its tensors, and no metadata says which. So the
graph is noted at that waypoint, and each operator's final layout follows from that of its inputs.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import fx

from opdrift.backend import Layout, Tap, TensorSpec, operators, provenance

_TWIN = "opdrift_waypoint"
_ELEMENTWISE = ("RESCALE", "TABLE", "clone", "_to_dim_order", "_clone_dim_order")
_READABLE = (torch.float32, torch.float16, torch.int8, torch.int16, torch.int32, torch.bool)


@dataclass(frozen=True)
class _View:
    """A tensor as a rearrangement of the result of the last operator that computed something."""

    root: fx.Node
    layout: Layout


@dataclass(frozen=True)
class _Operator:
    shape: tuple[int, ...]
    inputs: dict[str, Layout]
    """How it reads each root. One that it reads in two ways is left out."""
    elementwise: bool
    fixed: bool
    """TOSA prescribes the layout of convolutions, pools and their like, so no pass changes it."""


@dataclass(frozen=True)
class _Value:
    name: str
    root: str
    layout: Layout
    moved: bool
    """Whether the value is itself the result of moving another value."""


class Waypoint:
    def __init__(self, graph: fx.Graph) -> None:
        views = _views(graph)
        self._operators: dict[str, _Operator] = {}
        for node in (node for node, view in views.items() if view.root is node):
            provenance.write_tag(node, _TWIN, [node.name])
            target = operators.name_of(node.target) if node.op == "call_function" else ""
            elementwise = bool(target) and (operators.stem(target) in _ELEMENTWISE or operators.is_pointwise(target))
            fixed = not target or (target.startswith("tosa.") and not elementwise)
            inputs = {root.name: layout for root, layout in _reads(node, views).items()}
            self._operators[node.name] = _Operator(views[node].layout.shape, inputs, elementwise, fixed)

        holders = {value: provenance.quantizer_after(n) or n for value, n in provenance.holders(graph).items()}
        held = set(holders.values())
        self._values = [
            _Value(value, views[node].root.name, views[node].layout, _follows(node, views[node].root, held))
            for value, node in holders.items()
            if node in views
        ]

    def taps(self, final: fx.Graph) -> list[Tap]:
        views = _views(final)
        twins = {
            name: node
            for node, view in views.items()
            for name in provenance.read_tag(node, _TWIN)
            if view.root is node and name in self._operators and (node.op == "call_function" or node.name == name)
        }
        back = self._layouts_back(twins, views)
        taps = []
        for value in self._values:
            root = twins.get(value.root)
            if root not in back or root is None or root.meta["val"].dtype not in _READABLE:
                continue
            layout = back[root].then(value.layout)
            if not value.moved:
                taps.append(Tap(value.name, root.name, layout))
                continue
            # Reading such a value from the root would do the moving in the backend's place.
            for node, view in views.items():
                if view.root is root and view.layout.inverse().then(layout).keeps_order():
                    taps.append(Tap(value.name, node.name, Layout(view.layout.result).reshape(layout.result)))
                    break
        return taps

    def _layouts_back(self, twins: dict[str, fx.Node], views: dict[fx.Node, _View]) -> dict[fx.Node, Layout]:
        """For each final operator, what rearranges its result into the one it had at the waypoint."""
        names = {node: name for name, node in twins.items()}
        back: dict[fx.Node, Layout] = {}
        for node in (node for node in views if node in names):
            before, shape = self._operators[names[node]], views[node].layout.shape
            if math.prod(shape) != math.prod(before.shape):
                continue
            if (before.fixed and shape == before.shape) or sum(size > 1 for size in (*shape, *before.shape)) <= 2:
                back[node] = Layout(shape).reshape(before.shape)
                continue
            for root, reading in _reads(node, views).items():
                if root in back and names[root] in before.inputs:
                    operand = reading.inverse().then(back[root]).then(before.inputs[names[root]])
                    if layout := _carried(operand, shape, before):
                        back[node] = layout
                        break
        return back


def _carried(operand: Layout, shape: tuple[int, ...], before: _Operator) -> Layout | None:
    """The rearrangement of a result, given that of an operand."""
    if before.elementwise and (operand.shape, operand.result) == (shape, before.shape):
        return operand
    if not len(shape) == len(before.shape) == len(operand.shape) == len(operand.result):
        return None
    # An operator along an axis, or one that broadcasts, can only have had its axes permuted.
    options = [
        Layout(shape).permute(order)
        for order in itertools.permutations(range(len(shape)))
        if Layout(shape).permute(order).result == before.shape
        and (permuted := Layout(operand.shape).permute(order)).result == operand.result
        and permuted.inverse().then(operand).keeps_order()
    ]
    unique = options and all(other.inverse().then(options[0]).keeps_order() for other in options[1:])
    return options[0] if unique else None


def _views(graph: fx.Graph) -> dict[fx.Node, _View]:
    views: dict[fx.Node, _View] = {}
    for node in graph.nodes:
        spec = TensorSpec.of(node.meta.get("val"))
        if spec is None or spec.dynamic or node.op == "output":
            continue
        action = operators.stem(operators.name_of(node.target)).lower() if node.op == "call_function" else ""
        source = views.get(node.all_input_nodes[0]) if node.all_input_nodes else None
        if source and action in ("permute", "transpose"):
            order = node.args[1] if len(node.args) > 1 else node.kwargs["perms"]
            views[node] = _View(source.root, source.layout.permute(tuple(order)))
        elif source and action in ("view", "reshape", "identity"):
            views[node] = _View(source.root, source.layout.reshape(spec.shape))
        else:
            views[node] = _View(node, Layout(spec.shape))
    return views


def _reads(node: fx.Node, views: dict[fx.Node, _View]) -> dict[fx.Node, Layout]:
    read = {views[operand]: None for operand in node.all_input_nodes if operand in views}
    roots = [view.root for view in read]
    return {view.root: view.layout for view in read if roots.count(view.root) == 1}


def _follows(node: fx.Node, root: fx.Node, held: set[fx.Node]) -> bool:
    while node is not root:
        node = node.all_input_nodes[0]
        if node in held or node.op == "placeholder":
            return True
    return False
