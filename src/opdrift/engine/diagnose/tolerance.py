"""Decides whether rounding explains a segment's error. docs/tolerances.md gives the reasoning."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opdrift.core.recipe import Tolerances
from opdrift.core.report import Deviation
from opdrift.core.thresholds import LARGE_PARTIAL_SUMS, SLACK_FLOAT32, SLACK_NARROW
from opdrift.engine.diagnose import dynamic_rounding
from opdrift.engine.diagnose.case import Segment
from opdrift.engine.graph import metrics, operators, sums, weights
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import CONSTANT, Graph, Node, Ref, TensorSpec
from opdrift.engine.graph.quantization import (
    Grid,
    before_conversions,
    grid_after,
    grid_of,
    is_conversion,
    is_dequantize,
    is_quantize,
)
from opdrift.engine.protocol import Arithmetic

_EXACT = frozenset({"round", "floor", "ceil", "trunc"})

_RANDOM_TRIALS = 4
# The input times a gate between 0 and 1. A gate such as 1 + erf(x) cancels, so its rounding scales with the input.
_GATED = frozenset({"gelu", "silu", "mish", "hardswish"})

Pattern = Callable[[torch.Tensor], torch.Tensor]
"""Gives each element a direction between -1 and 1."""


@dataclass(frozen=True)
class Judgement:
    deviation: Deviation
    failed: bool
    expected: torch.Tensor
    grid: Grid | None
    as_a_whole: bool = False
    """Whether the deviation is the tensor's gain, and not its worst element."""
    undefined: bool = False
    """Whether some elements passed whatever the backend gave, since the reference is NaN there."""


class Judge:
    def __init__(self, graph: Graph, arithmetic: Arithmetic, tolerances: Tolerances) -> None:
        self.graph = graph
        self._arithmetic = arithmetic
        self._tolerances = tolerances
        self.minds_nan = False
        """Backends differ on NaN, so one that is dropped counts only once that has changed an output."""
        self.minds_shapes = False
        """Whether every tensor, and not only an output, is known to have its true shape."""

    def arithmetic(self, segment: Segment) -> Arithmetic:
        return self._arithmetic

    def expected(self, segment: Segment, inputs: Mapping[str, Any], interpreter: Interpreter | None = None) -> Any:
        """What the reference operators make of the inputs."""
        nodes = [self.graph.nodes[name] for name in segment.nodes]
        interpreter = interpreter or Interpreter(self.graph, self.wide(segment))
        value = weights.whole(interpreter.run_nodes(nodes, dict(inputs))[segment.end])
        grid = grid_after(self.graph, segment.end)
        return grid.snap(value) if grid else _in_range(value, self.graph.nodes[segment.end].spec)

    def wide(self, segment: Segment) -> torch.dtype:
        quantized = any(is_conversion(self.graph.nodes[name].target) for name in segment.nodes)
        return torch.float32 if quantized and grid_after(self.graph, segment.end) else torch.float64

    def judge(self, segment: Segment, inputs: Mapping[str, Any], actual: torch.Tensor) -> Judgement | None:
        """None for a segment whose result is random or undefined."""
        nodes = self._calls(segment)
        if (nodes and "empty" in nodes[-1].target) or any(operators.draws(node, self.graph) for node in nodes):
            return None
        if self._follows_misshapen(segment, inputs):
            return None
        try:
            expected, grid = self.expected(segment, inputs), grid_after(self.graph, segment.end)
        except (RuntimeError, IndexError):
            if all(metrics.as_tensor(value).is_floating_point() for value in inputs.values()):
                raise
            return None  # an index out of range is the fault of the segment that made it
        spec, returned = self.graph.nodes[segment.end].spec, Ref(segment.end) in self.graph.outputs
        if expected.shape != actual.shape and not (returned or self.minds_shapes):
            return None
        if expected.shape != actual.shape or (returned and spec and spec.dtype != actual.dtype):
            return Judgement(Deviation("absolute", None, metrics.sqnr(expected, actual)), True, expected, None)
        if expected.is_complex():
            return None
        if grid is None and expected.is_floating_point() and self.narrowest(segment).bits >= 32:
            # Most tensors pass by their worst element, which takes no copy of the whole to find.
            largest, limit = metrics.largest_relative(expected, actual), self._roundoff(segment)
            if largest <= limit:
                passed = Deviation(
                    "relative", metrics.finite(largest), metrics.sqnr(expected, actual), metrics.finite(limit)
                )
                return Judgement(passed, False, expected, None)
        unit, size = metrics.unit_of(expected, grid)
        allowed = self.allowance(segment, expected)
        # A result that is still float is judged as the reference's next operators would see it.
        actual = grid.snap(actual) if grid and _off_grid(actual, grid) else actual
        undefined = _undefined(expected, inputs) & ~(expected.isnan() & self.minds_nan)
        actual = torch.where(undefined, expected.to(actual.dtype), actual)
        error = metrics.difference(expected, actual)
        if unit == "relative" and self.arithmetic(segment).partial_sums > 1:
            usual = size * self._roundoff(segment) + self.narrowest(segment).tiny
            allowed = usual if (error > usual).sum() > max(1, LARGE_PARTIAL_SUMS * error.numel()) else allowed
        overridden = (self._tolerances.max_lsb if grid else self._tolerances.rtol) is not None
        narrowest = self.narrowest(segment)
        proportional = unit == "relative" and narrowest.bits < 32 and not overridden and _has_gain(nodes, self.graph)
        drift = functools.partial(_unexplained_gain, expected, actual, self._slack(segment), narrowest.tiny)
        likely = torch.zeros(())
        if (
            not overridden
            and any(dynamic_rounding.is_dynamic(n, self.graph) for n in nodes)
            and (error > allowed).any()
        ):
            # The two sides are apart by the reference's own rounding, which is known, and by the backend's.
            exact = self.expected(segment, inputs, dynamic_rounding.Unrounded(self.graph, torch.float64))
            noise = metrics.difference(expected, exact).nan_to_num(0, 0, 0)
            likely = dynamic_rounding.likely_bound(noise)
            allowed = allowed + noise + likely
        if ((error > allowed).any() and not overridden) or (proportional and drift(allowed)):
            if metrics.difference(expected, self.expected(segment, inputs)).any():
                return None
            envelope = self._envelope(segment, nodes, inputs, expected, self._roundoff(segment))
            allowed = allowed + (envelope - likely).clamp(min=0)
        beyond = error > allowed
        failed = bool(beyond.any())
        if proportional and not failed and (deviation := drift(allowed)):
            return Judgement(deviation, True, expected, grid, as_a_whole=True)
        error, allowed = (error / size).flatten(), (allowed / size).flatten()
        if grid:
            error, allowed = error.round(), (allowed - 0.5).round()
        if error.numel():
            worst = (error.masked_fill(~beyond.flatten(), 0) if failed else error).argmax()
            figures = float(error[worst]), float(allowed[worst])
        else:
            figures = 0.0, 0.0
        deviation = Deviation(
            unit, metrics.finite(figures[0]), metrics.sqnr(expected, actual), metrics.finite(figures[1])
        )
        return Judgement(deviation, failed, expected, grid, undefined=bool((undefined & expected.isnan()).any()))

    def allowance(self, segment: Segment, expected: torch.Tensor) -> torch.Tensor:
        """The error at each element that rounding the result explains."""
        grid = grid_after(self.graph, segment.end)
        unit, size = metrics.unit_of(expected, grid)
        if grid:
            return size * (self._steps(segment, grid) + 0.5)
        roundoff = self._roundoff(segment, self.arithmetic(segment).partial_sums)
        # Below `tiny`, backends flush to zero.
        return size * roundoff + self.narrowest(segment).tiny if unit == "relative" else size * 0

    def narrowest(self, segment: Segment) -> torch.finfo:
        specs = [self.graph.nodes[name].spec for name in (*segment.inputs, *segment.nodes)]
        dtypes = [spec.dtype for spec in specs if spec and spec.dtype.is_floating_point]
        # A quantized segment is computed in integers, whatever the backend does with floats.
        own = self.arithmetic(segment).floats if self.wide(segment) == torch.float64 else None
        return max(map(torch.finfo, [*dtypes, own or torch.float32]), key=lambda info: info.eps)

    def _follows_misshapen(self, segment: Segment, inputs: Mapping[str, Any]) -> bool:
        specs = ((self.graph.nodes[name].spec, value) for name, value in inputs.items() if name != segment.end)
        return any(spec and not spec.dynamic and spec.shape != value.shape for spec, value in specs)

    def _calls(self, segment: Segment) -> list[Node]:
        return [node for name in segment.nodes if (node := self.graph.nodes[name]).target != CONSTANT]

    def _steps(self, segment: Segment, grid: Grid) -> float:
        if self._tolerances.max_lsb is not None:
            return self._tolerances.max_lsb
        kinds = {operators.kind(n.target) for n in self._calls(segment) if not is_conversion(n.target)} or {"move"}
        return max(
            self.arithmetic(segment).steps.get((grid.bits, kind), self.arithmetic(segment).default_steps)
            for kind in kinds
        )

    def _roundoff(self, segment: Segment, partial_sums: float = 1) -> float:
        """The relative error that the segment's narrowest float explains."""
        if self._tolerances.rtol is not None:
            return self._tolerances.rtol
        terms = max((sums.terms(node, self.graph) for node in self._calls(segment)), default=1)
        narrowest = self.narrowest(segment)
        growth = partial_sums if narrowest.bits == 16 and terms > 1 else 1
        return self._slack(segment) + narrowest.eps * math.sqrt(terms) * growth

    def _slack(self, segment: Segment) -> float:
        """The part of that which does not grow with the length of a sum."""
        narrowest = self.narrowest(segment)
        return narrowest.eps / 2 * (SLACK_FLOAT32 if narrowest.bits >= 32 else SLACK_NARROW)

    def _envelope(
        self, segment: Segment, nodes: list[Node], inputs: Mapping[str, Any], expected: torch.Tensor, roundoff: float
    ) -> torch.Tensor:
        """How far each element moves when every value that the backend may round differently is nudged."""
        spread = torch.zeros(expected.shape, dtype=torch.float64)
        # A lone rounding operator computes nothing that could be inexact.
        exact = all(operators.stem(node.target) in _EXACT for node in nodes) and self.arithmetic(segment).floats is None
        computing = [node.target for node in nodes if not is_conversion(node.target)]
        fused = (
            self.arithmetic(segment).fuses_pointwise and bool(computing) and all(map(operators.is_pointwise, computing))
        )
        grids = {name: grid_after(self.graph, name) for name in inputs if name != segment.end}
        unrounded = {name: inputs[name] for name, grid in grids.items() if grid and _off_grid(inputs[name], grid)}
        for pattern in [] if exact else _patterns():
            nudged = _Nudged(self.graph, segment, pattern, roundoff, fused, unrounded)
            try:
                result = self.expected(segment, {n: nudged.nudge(value) for n, value in inputs.items()}, nudged)
            except (RuntimeError, IndexError):
                continue  # a nudged value was an index or a size
            if result.shape == expected.shape:
                spread = torch.maximum(spread, metrics.difference(expected, result))
        if not expected.is_floating_point():
            return spread
        # A few trials understate some elements, so each also gets the typical movement.
        typical = spread.nan_to_num(0, 0, 0).median()
        return spread + typical


def _in_range(value: Any, spec: TensorSpec | None) -> Any:
    """A float32 result is infinite where it overflows, in PyTorch too, though float64 has a number for it."""
    if not (spec and spec.dtype == torch.float32 and torch.is_tensor(value) and value.numel()):
        return value
    fits = all(end.float().isfinite() for end in value.aminmax())
    return value if fits else value.where(value.float().isfinite(), value.float())


def _undefined(expected: torch.Tensor, inputs: Mapping[str, Any]) -> torch.Tensor:
    """NaN, and what follows from an infinite input, which is not this segment's doing."""
    tensors = [value for value in inputs.values() if isinstance(value, torch.Tensor)]
    return expected.isnan() if all(tensor.isfinite().all() for tensor in tensors) else ~expected.isfinite()


def _has_gain(nodes: Sequence[Node], graph: Graph) -> bool:
    """Only to convolutions and matrix products in float. A sum of like terms, as in a mean, can stall."""
    if any(is_conversion(node.target) for node in nodes):
        return False
    summing = [node for node in nodes if sums.terms(node, graph) > 1]
    return bool(summing) and all(operators.kind(node.target) == "linear" for node in summing)


def _unexplained_gain(
    expected: torch.Tensor, actual: torch.Tensor, slack: float, tiny: float, allowed: torch.Tensor
) -> Deviation | None:
    """The slope of the error over the value, if it is more than the slack and what chance gives.

    In half precision, each element of a long sum may be off by several percent. Those errors differ in sign, so
    they do not explain even a far smaller one that is in proportion to every element.
    Each element counts by how little it may be off. Values below `tiny` may all have been flushed to zero.
    """
    values, trust = expected.double(), allowed.double() ** -2
    centred = values - (trust * values).sum() / trust.sum()
    weights = trust * centred / (trust * centred.square()).sum()
    slope = abs(float((weights * (actual - values)).sum()))
    limit = slack + float((weights * allowed).norm()) + tiny * float(weights.abs().sum())
    if not slope > limit:  # NaN, where the tensor is constant or not finite
        return None
    return Deviation("relative", metrics.finite(slope), metrics.sqnr(expected, actual), metrics.finite(limit))


class _Nudged(Interpreter):
    """Moves every float by the roundoff, and every integer that was quantized inside the segment by one."""

    def __init__(
        self,
        graph: Graph,
        segment: Segment,
        pattern: Pattern,
        roundoff: float,
        fused: bool,
        unrounded: Mapping[str, Any],
    ) -> None:
        super().__init__(graph, torch.float64)
        self._fused = fused
        self._unrounded = unrounded
        self._segment = segment
        self._pattern = pattern
        self._roundoff = roundoff

    def nudge(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        value = value.double()
        # The tiny term breaks ties between zeros.
        return value + self._pattern(value) * (value.abs().nan_to_num(0, 0, 0) * self._roundoff + 1e-300)

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = super().call(node, args, kwargs)
        return value + self.nudge(args[0]) - args[0] if operators.stem(node.target) in _GATED else value

    def keep(self, node: Node, value: Any) -> Any:
        # Between two CPU operators, a lowering may drop the quantization and hand the float on.
        if is_dequantize(node.target) and (source := before_conversions(self.graph, node.name).name) in self._unrounded:
            return self.nudge(self._unrounded[source])
        if node.name == self._segment.end or operators.is_move(node.target):
            return value
        if is_quantize(node.target) and (grid := grid_of(node)) and self._rounds_anew(node):
            return (value + self._pattern(value).round()).clamp(grid.low, grid.high).to(value.dtype)
        # A backend may choose a dynamic scale in another way, say for each row, and so round every element anew.
        if dynamic_rounding.is_dynamic(node, self.graph):
            limits = torch.iinfo(value.dtype)
            return (value + self._pattern(value).round()).clamp(limits.min, limits.max).to(value.dtype)
        return self.nudge(value)

    def _rounds_anew(self, node: Node) -> bool:
        """False for the quantizer before the segment's result and, unless it is fused away, for an input's."""
        source = self.graph.nodes[node.reads[0]]
        if source.name in self._segment.inputs:
            return self._fused
        return not operators.is_move(source.target) and self.graph.nodes[self._segment.end].reads != (node.name,)


def _off_grid(tensor: torch.Tensor, grid: Grid) -> bool:
    return bool(((grid.snap(tensor) - tensor).abs() > grid.scale / 8).any())


def _patterns() -> Iterator[Pattern]:
    generator = torch.Generator().manual_seed(0)
    for sign in (1.0, -1.0):
        yield lambda tensor, sign=sign: torch.full(tensor.shape, sign)  # type: ignore[misc]
        yield lambda tensor, sign=sign: torch.linspace(sign, -sign, tensor.numel()).reshape(tensor.shape)  # type: ignore[misc]
    for _ in range(_RANDOM_TRIALS):
        yield lambda tensor: torch.randint(2, tensor.shape, generator=generator) * 2.0 - 1
