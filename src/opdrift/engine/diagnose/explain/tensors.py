"""Hypotheses about tensors: overflow, wrong quantization parameters, another layout, a lost operator or state."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opdrift.core.thresholds import FEWEST_VALUES
from opdrift.engine.diagnose.explain.suspect import Hypothesis, Suspect, invoke
from opdrift.engine.graph import operators, sums
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Node, Ref, arranged, mapped
from opdrift.engine.graph.metrics import HALF_MAX
from opdrift.engine.graph.quantization import Grid, before_conversions, grid_after, is_conversion

_HALF_FITS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "in float16, where values past its range become infinite": lambda t: t.where(t.abs() <= HALF_MAX, t * torch.inf),
    "in float16, where values past its range saturate": lambda t: t.clamp(-HALF_MAX, HALF_MAX),
    # A half format without infinity has that exponent for one more octave.
    "in a 16-bit float that saturates at 131008": lambda t: t.clamp(-2 * HALF_MAX, 2 * HALF_MAX),
}
_INT32_FITS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "in int32, where values past its range wrap around": lambda t: t.int().long(),
    "in int32, where values past its range saturate": lambda t: t.clamp(-(2**31), 2**31 - 1),
}

_HIGHEST_RANK = 4


class _Narrow(Interpreter):
    """Keeps every result within a narrower type, as a backend that has no wider one does."""

    def __init__(self, suspect: Suspect, fit: Callable[[torch.Tensor], torch.Tensor], floats: bool) -> None:
        super().__init__(suspect.graph, torch.float64)
        self._fit, self._floats = fit, floats

    def keep(self, node: Node, value: Any) -> Any:
        def applies(item: Any) -> bool:
            return isinstance(item, torch.Tensor) and item.dtype == (torch.float64 if self._floats else torch.int64)

        return mapped(value, lambda item: self._fit(item) if applies(item) else item)


def overflow(suspect: Suspect) -> Iterator[Hypothesis]:
    half = suspect.judge.narrowest(suspect.segment).itemsize == 2
    for floats, fits in ((True, _HALF_FITS if half else {}), (False, _INT32_FITS)):
        for claim, fit in fits.items():
            yield Hypothesis("overflow", claim, partial(suspect.run, _Narrow(suspect, fit, floats)))
    for node in suspect.nodes if half and not suspect.mismatch.actual.isfinite().all() else ():
        if sums.terms(node, suspect.graph) > 1:
            claim = f"with sums in float16, which pass {HALF_MAX:,.0f} on the way to a result that fits"
            yield Hypothesis("overflow", claim, partial(_with_infinite_sums, suspect, node), node.origin)
    if grid := suspect.mismatch.grid:
        yield Hypothesis("overflow", f"with {grid.bits}-bit results that wrap around", partial(_wrapped, suspect, grid))


def _with_infinite_sums(suspect: Suspect, node: Node) -> torch.Tensor:
    """The order of the terms is not known. A sum can reach infinity only if its terms of that sign come to enough."""

    def supposing(sign: int, infinite: bool) -> torch.Tensor:
        def call(given: dict[str, Any]) -> Any:
            exact = invoke(node.target, given)
            sizes = {
                k: v.abs() if isinstance(v, torch.Tensor) and v.is_floating_point() else v for k, v in given.items()
            }
            total = invoke(node.target, sizes)
            if not infinite:  # large partial sums are rounded coarsely
                return exact + sign * total * torch.finfo(torch.float16).eps
            return exact.where((total + sign * exact) / 2 <= HALF_MAX, sign * torch.inf)

        result: torch.Tensor = suspect.suppose("", "", node, call).predict().double()
        return result

    actual = suspect.mismatch.actual.double()
    (above, below), ends = (supposing(sign, True) for sign in (1, -1)), [supposing(sign, False) for sign in (1, -1)]
    both = (above != suspect.mismatch.expected) & (below != suspect.mismatch.expected)
    possible = (actual == above) | (actual == below) | (actual.isnan() & both)
    return actual.where(possible, actual.nan_to_num(0, 0, 0).clamp(torch.minimum(*ends), torch.maximum(*ends)))


def _unrounded(suspect: Suspect) -> torch.Tensor:
    nodes = [suspect.graph.nodes[name] for name in suspect.segment.nodes]
    values = Interpreter(suspect.graph, torch.float64).run_nodes(nodes, dict(suspect.mismatch.inputs))
    unrounded = before_conversions(suspect.graph, suspect.segment.end).name
    result: torch.Tensor = values[unrounded if unrounded in values else suspect.segment.end].double()
    return result


def _wrapped(suspect: Suspect, grid: Grid) -> torch.Tensor:
    steps = (_unrounded(suspect) / grid.scale).round() + grid.zero_point
    return grid.dequantize((steps - grid.low) % 2**grid.bits + grid.low)


def wrong_parameters(suspect: Suspect) -> Iterator[Hypothesis]:
    grid, actual = suspect.mismatch.grid, suspect.mismatch.actual.double()
    if grid is None:
        return
    for name, value in suspect.mismatch.inputs.items():
        own = grid_after(suspect.graph, name)
        if isinstance(value, torch.Tensor) and not value.is_floating_point() and _casts(suspect):
            claim = "as if its input's integers were on the result's scale already"
            yield Hypothesis("wrong-scale", claim, partial(_uncast, suspect, grid))
        if own and own != grid and (own.low, own.high) == (grid.low, grid.high) and len(suspect.mismatch.inputs) == 1:
            relabelled = {name: grid.dequantize(own.quantize(value))}
            claim = "as if its input's integers were on the result's scale already"
            yield Hypothesis("wrong-scale", claim, partial(suspect.run, _Unclamped(suspect), relabelled))
        if own and own.zero_point:
            shifted = {**suspect.mismatch.inputs, name: value + own.zero_point * own.scale}
            claim = f"as if the zero point of its input were 0, not {own.zero_point}"
            yield Hypothesis("wrong-zero-point", claim, partial(suspect.run, _Unclamped(suspect), shifted))
    # One parameter is fitted, on the elements that neither side clipped. It must then predict all of them.
    exact = _unrounded(suspect)
    free = (actual > grid.range[0] + grid.scale / 2) & (actual < grid.range[1] - grid.scale / 2) & (exact != 0)
    free &= exact.isfinite()
    if exact[free].unique().numel() < FEWEST_VALUES:
        return
    if shift := round(float((actual - exact)[free].median()) / grid.scale):
        yield Hypothesis(
            "wrong-zero-point", f"with a zero point that is off by {shift}", lambda: exact + shift * grid.scale
        )
    gain = float((actual * exact)[free].sum() / exact[free].square().sum())
    yield Hypothesis("wrong-scale", f"with a scale that is off by a factor of {gain:.4g}", lambda: exact * gain)


def _casts(suspect: Suspect) -> bool:
    """Whether the segment makes floats of integers, and otherwise only moves them."""
    return all(operators.is_move(node.target) or operators.is_cast(node.target) for node in suspect.nodes)


def _uncast(suspect: Suspect, grid: Grid) -> torch.Tensor:
    return grid.dequantize(_unrounded(suspect))


class _Unclamped(Interpreter):
    """Lets an input past its grid, so that it can be shifted."""

    def __init__(self, suspect: Suspect) -> None:
        super().__init__(suspect.graph, torch.float32)
        self._inputs = suspect.segment.inputs

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_conversion(node.target) and before_conversions(self.graph, node.name).name in self._inputs:
            return args[0]
        return super().call(node, args, kwargs)


def left_out(suspect: Suspect) -> Iterator[Hypothesis]:
    for node in suspect.nodes:
        if operators.is_computing(node, suspect.graph):
            claim = f"as if {operators.stem(node.target)} were left out"
            yield suspect.suppose("operator-dropped", claim, node, lambda given: next(iter(given.values())))


def other_layouts(suspect: Suspect) -> Iterator[Hypothesis]:
    for node in suspect.nodes:
        for name, value in operators.named_arguments(node).items():
            spec = suspect.graph.nodes[value.name].spec if isinstance(value, Ref) else None
            for order in _orders(len(spec.shape) if spec else 0):
                claim = f"as if the memory of `{name}` had its axes in the order {list(order)}"
                yield suspect.suppose("layout", claim, node, partial(_reading, node, name, order))
    expected = suspect.mismatch.expected
    for order in _orders(expected.dim()):
        claim = f"right, but stored with its axes in the order {list(order)}"
        yield Hypothesis("layout", claim, partial(_stored, expected, order))
    if expected.dim() > 3:
        order = (0, *range(2, expected.dim()), 1)
        claim = "right, but stored as a contiguous tensor and read as a channels-last one"
        yield Hypothesis("layout", claim, partial(arranged, expected, expected.shape, order))
        claim = "as if its channels-last input and result were contiguous"
        yield Hypothesis("layout", claim, partial(_ignoring, suspect, order))


def _ignoring(suspect: Suspect, order: tuple[int, ...]) -> torch.Tensor:
    def read(name: str, value: Any) -> Any:
        spec = suspect.graph.nodes[name].spec
        return _stored(value, order) if spec and spec.dim_order == order else value

    result = suspect.run(inputs={name: read(name, value) for name, value in suspect.mismatch.inputs.items()})
    return arranged(result, result.shape, order)


def _orders(rank: int) -> Iterator[tuple[int, ...]]:
    return itertools.islice(itertools.permutations(range(rank)), 1, None if rank <= _HIGHEST_RANK else 1)


def _stored(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return tensor.permute(order).reshape(tensor.shape)


def _reading(node: Node, name: str, order: tuple[int, ...], given: dict[str, Any]) -> Any:
    return invoke(node.target, {**given, name: _stored(given[name], order)})


def lost_state(suspect: Suspect) -> Iterator[Hypothesis]:
    graph = suspect.graph
    for name in set(graph.state).intersection(suspect.segment.nodes):
        emptied = replace(graph, constants={**graph.constants, name: torch.zeros_like(graph.constants[name])})
        interpreter = Interpreter(emptied, suspect.judge.wide(suspect.segment))
        claim = f"as if the buffer {graph.paths.get(name, name)} began at zero"
        yield Hypothesis("state", claim, partial(suspect.run, interpreter))
        claim = f"as if the buffer {graph.paths.get(name, name)} began with whatever its memory held"
        yield Hypothesis("state", claim, partial(_keeping_garbage, suspect, name))


def _keeping_garbage(suspect: Suspect, name: str) -> torch.Tensor | None:
    """The right result wherever it does not depend on the buffer; None if it depends on that everywhere."""
    graph, mismatch = suspect.graph, suspect.mismatch
    poisoned = replace(graph, constants={**graph.constants, name: torch.full_like(graph.constants[name], torch.nan)})
    depends = suspect.run(Interpreter(poisoned, suspect.judge.wide(suspect.segment))).isnan()
    return None if depends.all() else torch.where(depends, mismatch.actual, mismatch.expected)
