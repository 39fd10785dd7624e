"""Decides whether rounding explains a segment's error. docs/tolerances.md gives the reasoning."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from opdrift.core.recipe import Tolerances
from opdrift.core.report import Deviation
from opdrift.core.thresholds import KERNEL_ERROR, LEAST_BIAS, USUAL_SIZE
from opdrift.engine.diagnose.case import Segment
from opdrift.engine.diagnose.error_sums import ErrorSums
from opdrift.engine.diagnose.noise_floor import Extent, NoiseFloor, roundoff
from opdrift.engine.graph import metrics, operators, weights
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Ref, copied
from opdrift.engine.graph.quantization import Grid, grid_after, grid_of, is_conversion, is_dequantize
from opdrift.engine.protocol import Arithmetic


@dataclass(frozen=True)
class Judgement:
    deviation: Deviation
    failed: bool
    expected: torch.Tensor
    grid: Grid | None
    tally: ErrorSums = ErrorSums()  # noqa: RUF009
    noise: float = 0
    """The error that rounding explains at an average element."""
    undefined: bool = False
    """Whether some elements passed whatever the backend gave, since the reference is NaN there."""


class Judge:
    def __init__(self, graph: Graph, arithmetic: Arithmetic, tolerances: Tolerances) -> None:
        self.graph = graph
        self._arithmetic = arithmetic
        self._tolerances = tolerances
        self.minds_nan = False
        """Backends differ on NaN, so one that is dropped counts only in a sample where that changes an output."""
        self.minds_shapes = False
        """Whether every tensor, and not only an output, is known to have its true shape."""

    def arithmetic(self, segment: Segment) -> Arithmetic:
        return self._arithmetic

    def expected(self, segment: Segment, inputs: Mapping[str, Any], interpreter: Interpreter | None = None) -> Any:
        """What the reference operators make of the inputs."""
        interpreter = interpreter or Interpreter(self.graph, self.wide(segment))
        value, grid = self._run(segment, inputs, interpreter), grid_after(self.graph, segment.end)
        return grid.snap(value) if grid else value

    def wide(self, segment: Segment) -> torch.dtype:
        """Beside the steps of a static or a dynamic scale, float32 is exact enough."""
        quantized = any(is_conversion(self.graph.nodes[name].target) for name in segment.nodes)
        stepped = self._is_dynamic(segment) or (quantized and grid_after(self.graph, segment.end))
        return torch.float32 if stepped else torch.float64

    def _is_dynamic(self, segment: Segment) -> bool:
        nodes = (self.graph.nodes[name] for name in segment.nodes if name in self.graph.varying)
        return any(is_conversion(node.target) and not grid_of(node) for node in nodes)

    def narrowest(self, segment: Segment) -> torch.dtype:
        specs = [self.graph.nodes[name].spec for name in (*segment.inputs, *segment.nodes)]
        dtypes = [spec.dtype for spec in specs if spec and spec.dtype.is_floating_point]
        # A quantized segment is computed in integers, whatever the backend does with floats.
        integers = self.wide(segment) == torch.float32 and grid_after(self.graph, segment.end)
        own = None if integers else self.arithmetic(segment).floats
        return max([*dtypes, own or torch.float32], key=lambda dtype: torch.finfo(dtype).eps)

    def judge(self, segment: Segment, inputs: Mapping[str, Any], actual: torch.Tensor) -> Judgement | None:
        """None for a segment whose result is random or undefined."""
        graph, nodes = self.graph, [self.graph.nodes[name] for name in segment.nodes]
        specs = ((graph.nodes[name].spec, value) for name, value in inputs.items() if name != segment.end)
        misshapen = any(spec and not spec.dynamic and spec.shape != value.shape for spec, value in specs)
        if misshapen or any(operators.draws(node, graph) for node in nodes):
            return None
        spec, returned = graph.nodes[segment.end].spec, Ref(segment.end) in graph.outputs
        try:
            for exact, spread, steady in self._floors(segment, inputs):
                if exact.shape != actual.shape or (returned and spec and spec.dtype != actual.dtype):
                    unlike = Deviation("absolute", None, metrics.sqnr(exact, actual))
                    return Judgement(unlike, True, exact, None) if returned or self.minds_shapes else None
                found = None if exact.is_complex() else self._compared(segment, exact, actual, spread, steady)
                if found is None or not (found.failed or found.tally.doubtful):
                    return found
        except (RuntimeError, IndexError):
            if all(metrics.as_tensor(value).is_floating_point() for value in inputs.values()):
                raise
            return None  # an index out of range is the fault of the segment that made it
        return None if any("empty" in node.target for node in nodes) else found

    def _floors(self, segment: Segment, inputs: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, Any, Any]]:
        """The exact result, its spread and the steady part of that. Most tensors pass by a quicker, lower floor."""
        wide, floats, limited = self.wide(segment), self.narrowest(segment), self._users_limit(segment) is not None

        def measured(wide: torch.dtype, extent: Extent) -> tuple[torch.Tensor, torch.Tensor]:
            floor = NoiseFloor(self.graph, wide, floats, self.arithmetic(segment), extent)
            exact = self._run(segment, inputs, floor)
            return exact, torch.as_tensor(0.0 if (spread := floor.spreads.get(exact)) is None else spread)

        if limited or floats == torch.float32:
            yield self._run(segment, inputs, Interpreter(self.graph, wide if limited else floats)), 0, 0
        else:
            exact, spread = measured(torch.float32, "quick")
            yield exact, spread.nan_to_num(0, 0), 0  # it may have overflowed
        if not limited:
            (exact, spread), (unrounded, steady) = measured(wide, "whole"), measured(wide, "steady")
            # What a dynamic scale's rounding does to one element of the reference, it can do to any of the backend's.
            apart = metrics.difference(exact, unrounded).nan_to_num(0, 0) * exact.is_floating_point()
            yield (
                exact,
                spread + 2 * (apart.max() if apart.numel() and self._is_dynamic(segment) else apart),
                steady + apart,
            )

    def _run(self, segment: Segment, inputs: Mapping[str, Any], interpreter: Interpreter) -> Any:
        """The segment's result, before it is rounded to its grid."""
        nodes, last = self.graph.nodes, self.graph.nodes[segment.end]
        own = copied(dict(inputs)) if self.graph.aliased else dict(inputs)
        if isinstance(interpreter, NoiseFloor):
            interpreter.given(segment.nodes, own)
        values = interpreter.run_nodes([nodes[name] for name in segment.nodes], own)
        if is_dequantize(last.target) and grid_of(last) and last.reads[0] in segment.nodes:
            last = nodes[next(iter(nodes[last.reads[0]].reads), last.name)]
        return weights.whole(values[last.name])

    def _compared(self, segment: Segment, exact: Any, actual: torch.Tensor, spread: Any, steady: Any) -> Judgement:
        grid, limit, floats = grid_after(self.graph, segment.end), self._users_limit(segment), self.narrowest(segment)
        expected, own, least = exact, torch.zeros(()), torch.zeros(())
        if grid:  # a result that is still float is judged as the reference's next operators would see it
            exact, expected, actual = exact.clamp(*grid.range), grid.snap(exact), grid.snap(actual)
            steps = self._steps(segment, grid.bits) if limit is None else limit
            own, least = own + grid.scale * (steps + 0.5), least + grid.scale * (LEAST_BIAS + max(steps - 2, 0))
        elif exact.is_floating_point():
            size = metrics.magnitudes(exact, USUAL_SIZE).add_(spread) if limit is None else metrics.magnitudes(exact)
            share = roundoff(floats, KERNEL_ERROR) if limit is None else limit
            own = size.mul_(share).nan_to_num_(0, 0).add_(torch.finfo(floats).tiny)  # that is flushed to zero
        error, undefined = metrics.difference(expected, actual, exact.dtype), False
        if error.numel() and error.max().isinf():
            nan, overflows = expected.isnan() & (not self.minds_nan), expected.float().isinf() & (expected * actual > 0)
            passed, undefined = nan | (overflows & actual.isinf()), bool(nan.any())
            error, actual = error.masked_fill(passed, 0), torch.where(passed, expected, actual)
        allowed, sqnr = (own + spread).nan_to_num(0).expand(error.shape), metrics.sqnr(expected, actual)
        failed = bool((beyond := error > allowed).any())
        # What float32 alone explains is too small to add up to anything.
        coarse = grid or floats != torch.float32 or torch.is_tensor(spread)
        counts = coarse and exact.is_floating_point() and limit is None and not failed
        tally = (
            ErrorSums.of(exact, actual, allowed, (least if grid else own / 2) + steady, grid) if counts else ErrorSums()
        )
        whole = tally.deviation(sqnr)
        deviation = whole or metrics.at_worst(expected, error, allowed, beyond if failed else None, grid, sqnr)
        noise = float(allowed.masked_fill(allowed > metrics.AS_INFINITE, 0).mean()) if failed or tally.doubtful else 0
        return Judgement(deviation, failed or bool(whole), expected, grid, tally, noise, undefined)

    def _users_limit(self, segment: Segment) -> float | None:
        return self._tolerances.max_lsb if grid_after(self.graph, segment.end) else self._tolerances.rtol

    def _steps(self, segment: Segment, bits: int) -> float:
        own, nodes = self.arithmetic(segment), (self.graph.nodes[name] for name in segment.nodes)
        kinds = {operators.kind(node.target) for node in nodes if node.is_call and not is_conversion(node.target)}
        return max(own.steps.get((bits, kind), own.default_steps) for kind in kinds or {"move"})
