"""How far a correct backend can be from the exact result, at each element. docs/tolerances.md gives the reasoning.

A segment runs step by step, and each tensor carries a spread: how far rounding so far can have moved it. Each step is
run again with its operands at both ends of their spread, so a jump, a pole or a mask needs no rule of its own.
"""

import copy
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from opdrift.core.thresholds import KERNEL_ERROR, LEAST_BIAS, MOST_LOST_IN_A_SUM, ROUNDINGS, TYPICAL_SHARE, USUAL_SIZE
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Node, copied
from opdrift.engine.graph.quantization import before_conversions, grid_after, grid_of, is_conversion, is_dequantize
from opdrift.engine.protocol import Arithmetic

Extent = Literal["whole", "quick", "steady"]
"""All of the spread; all but its costly parts; or only the noise that does not average out."""
# The place of the first factor among the operands.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "convolution": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
# Kernels compute these by way of a value near 1, so their error does not shrink with their result.
_NEAR_ONE = frozenset({"expm1", "log1p", "tanh", "sigmoid", "erf", "sinh", "asinh", "atanh"})
# Their steps can cancel, as 1 + erf(x) does in GELU, so PyTorch's decomposition is followed.
_COMPOSED = frozenset({"softmax", "norm", "attention", "logsumexp", "lerp", "addcmul", "addcdiv", "logit", "softplus"})
_COMPOSED |= {"gelu", "silu", "mish", "elu", "celu", "glu", "hardswish", "hardsigmoid"}
# PyTorch does not say which of several equal elements these choose.
_UNORDERED = frozenset({"topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode", "pool"})
_MOST_ALIKE = 64
_HALFWAY_STEPS = 2


def roundoff(floats: torch.dtype, least: float = 0) -> float:
    """The relative error that one step may make."""
    return max(torch.finfo(floats).eps / 2 * ROUNDINGS, least)


class _Step:
    """One call of an ATen operator, which can be made again with other operands."""

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.name, self.args = func, operators.name_of(func), args
        widens = operators.is_cast(self.name) and kwargs.get("dtype", torch.float32).is_floating_point
        self.computes = not (widens or operators.is_move(self.name) or operators.is_view(self.name))
        self._own = copied if getattr(operators.schema(self.name), "is_mutable", True) else list
        operands, self._structure = tree_flatten((args, kwargs))
        self.operands: list[Any] = self._own(operands)

    def __call__(self, changed: Mapping[int, Any], number: int = 0) -> Any:
        """Its result of this number, with other values at some places among the operands."""
        given = [changed.get(place, each) for place, each in enumerate(self.operands)]
        args, kwargs = tree_unflatten(self._own(given), self._structure)
        return tree_leaves(self.func(*args, **kwargs))[number]

    def spread(self, result: Tensor, number: int, place: int, ends: Iterable[Tensor]) -> Tensor:
        """How far the result moves while one operand goes to these ends. A NaN there excuses nothing."""
        exact, changes = result.to(torch.promote_types(result.dtype, torch.float32)), []
        for end in ends:
            with suppress(RuntimeError, IndexError):  # it was an index or a size
                moved = self({place: _like(self.operands[place], end)}, number).to(exact.dtype).reshape(exact.shape)
                changes.append(moved.sub(exact).nan_to_num_(0, math.inf, -math.inf))
        found = functools.reduce(torch.maximum, map(torch.abs, changes), torch.zeros(()))
        if len(changes) == 2 and result.is_floating_point() and (turns := changes[0] * changes[1] > 0).any():
            # If both ends move it the same way, a jump lies between them or, where the sign changes, a pole.
            pole = (exact + changes[0]) * (exact + changes[1]) < 0
            found = torch.where(turns, (changes[0] + changes[1]).abs().masked_fill(pole, math.inf), found)
        return found


class NoiseFloor(Interpreter, TorchDispatchMode):
    packs = supports_higher_order_operators = True

    def __init__(
        self, graph: Graph, wide: torch.dtype, floats: torch.dtype, backend: Arithmetic, extent: Extent
    ) -> None:
        """`floats` is the type that the backend rounds to."""
        Interpreter.__init__(self, graph, wide)
        TorchDispatchMode.__init__(self)
        self.spreads: Any = WeakIdKeyDictionary()
        self._floats, self._backend, self._steady, self._quick = floats, backend, extent == "steady", extent == "quick"
        # Many elements are never all off by the most that one can be.
        self._roundoff, self._error = (roundoff(floats, least) / (1 + self._steady) for least in (0, KERNEL_ERROR))
        self._quantized: dict[str, Tensor] = {}
        self._kinds: dict[str, operators.Kind] = {}
        self._last_sum = 0.0

    def given(self, nodes: Sequence[str], inputs: Mapping[str, Any]) -> None:
        """Inputs are exact, unless the backend may feed pointwise operators from an accumulator that it never shows."""
        targets = [n.target for name in nodes if (n := self.graph.nodes[name]).is_call and not is_conversion(n.target)]
        results = {name: v for name, v in inputs.items() if self.graph.nodes[name].is_call and v.is_floating_point()}
        fused = self._backend.fuses_pointwise and targets and all(map(operators.is_pointwise, targets))
        for name, value in results.items() if fused else ():
            grid = grid_after(self.graph, name)
            computed = operators.kind(self.graph.nodes[name].target) != "move"  # then both versions have their errors
            sizes = metrics.magnitudes(value, USUAL_SIZE) * 2 if computed else value.abs()
            self.spreads[value] = torch.tensor(grid.scale) if grid else sizes * self._roundoff

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_conversion(node.target):
            self.spreads.update({t: self.spreads.get(t) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)})
            self._node, self._kinds[node.name] = node, operators.kind(node.target)
            with self:
                result = super().call(node, args, kwargs)
            if operators.words(node.target) & self._backend.on_input_grid and (
                grid := grid_after(self.graph, node.reads[0])
            ):
                own = torch.full_like(result, grid.scale * (LEAST_BIAS if self._steady else 1))
                self.spreads[result] = _together(own, self.spreads.get(result))
            return result
        value = super().call(node, args, kwargs)
        if not is_dequantize(node.target):
            self._quantized[node.name] = args[0]
        elif (before := self._quantized.get(node.reads[0])) is not None:
            other = torch.where(args[0] > 0, args[0] - 1, args[0] + 1)
            step = (super().call(node, (other, *args[1:]), kwargs) - value).abs()
            if node.name not in self.graph.varying:
                # A backend that is given float weights may round one that lies halfway to the other side.
                halfway = ((value - before).abs() - step / 2).abs() < step / 1024
                self.spreads[value] = _together(step * halfway * _HALFWAY_STEPS, self.spreads.get(before))
                return value
            if not (static := grid_of(node)) and self._steady:
                return before  # the judge counts what this changes, since many small values can be rounded one way
            # The backend may round to another step, by another dynamic scale, or not at all.
            if self._steady:  # nor need it clip what it does not store, and the judge counts that too
                value = torch.where((value - before).abs() > step, before, value)
            # A value that the segment was given has no error of its maker's to add.
            maker = (
                static.bits if static else 8,
                self._kinds.get(before_conversions(self.graph, node.name).name, "move"),
            )
            steps = max(self._backend.steps.get(maker, 0), self._backend.default_steps)
            inexact = ((value - before).abs() > step / 1024) | (not static or steps > self._backend.default_steps)
            own = step * inexact * (LEAST_BIAS + max(steps - 2, 0) if self._steady else steps + 0.5)
            self.spreads[value] = _together(own, self.spreads.get(before))
        return value

    def branch(self, graph: Graph) -> Interpreter:
        (inner := copy.copy(self)).graph = graph
        return inner

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tree_leaves((args, kwargs := kwargs or {}))
        if not any(torch.is_tensor(each) and each in self.spreads for each in given):
            return func(*args, **kwargs)
        step = _Step(func, args, kwargs)
        if operators.words(step.name) & _COMPOSED:
            with self:
                if (result := decomposition_table.get(func, func.decompose)(*args, **kwargs)) is not NotImplemented:
                    return result
        spreads = [self._spread(each, step.computes) if torch.is_tensor(each) else None for each in given]
        result = func(*args, **kwargs)
        for number, own in enumerate(tree_leaves(result.zero_() if "empty" in step.name else result)):
            if torch.is_tensor(own) and own.numel() and own.layout == torch.strided:
                product = operators.stem(step.name) in _PRODUCTS and own.is_floating_point()
                parts = self._of_product(step, spreads, own) if product else self._of_step(step, spreads, own, number)
                spread = functools.reduce(_together, parts, self.spreads.get(own) if "higher" in step.name else None)
                self.spreads[own] = spread if spread is None else spread.nan_to_num(0, math.inf).expand(own.shape)
        return result

    def _of_step(self, step: _Step, spreads: list[Any], result: Tensor, number: int) -> Iterator[Tensor]:
        """The parts of a result's spread: one for each operand, and what the step adds itself."""
        stem, words, kind = operators.stem(step.name), operators.words(step.name), operators.kind(step.name)
        first, pointwise, floats = step.operands[0], operators.is_pointwise(step.name), result.is_floating_point()
        opaque = step.computes and floats and (kind == "function" or not pointwise)  # its steps are not known
        rounds = opaque and (result.dtype != self.wide or bool(self._inexact(result).any()))
        function = pointwise and rounds  # a kernel reduces its argument, so even an exact one is rounded
        wanted = not (self._node.spec and self._node.spec.dtype.is_floating_point)  # a max pool also gives indices
        selects = wanted and step.computes and not pointwise and result.dtype == torch.int64
        tie = selects and bool(words & _UNORDERED)
        for place, (operand, spread) in enumerate(zip(step.operands, spreads, strict=True)):
            value = torch.tensor(operand, dtype=self.wide) if pointwise and isinstance(operand, float) else operand
            is_float, whole = step.computes and _is_float(value), tie or (function and value is operand)
            if is_float and (whole or (moved := self._inexact(value)).any()):
                sizes = value.abs().mul_(self._roundoff)
                spread = _together(sizes.add_(1e-37 * tie) if whole else sizes.mul_(moved), spread)
            if spread is not None:
                ends = [value + spread] if self._quick else [value + spread * sign for sign in _signs(value, selects)]
                if stem in ("eq", "ne"):  # they change only where the two sides meet
                    ends = [torch.as_tensor(step.operands[1 - place]).clamp(value - spread, ends[0])]
                elif is_float and not (pointwise or self._quick):  # moving all elements alike may change nothing
                    ends.append(value.to(self._floats).to(value.dtype).clamp(ends[1], ends[0]))
                found = step.spread(result, number, place, ends)
                yield found.masked_fill(found > 0, math.inf) if tie else found
        if floats and stem in self._backend.specified:
            yield self._backend.specified[stem](first)
        if stem in _NEAR_ONE:
            yield torch.tensor(self._roundoff)
        if floats and stem in ("add", "sub", "rsub"):
            # A kernel may start the last sum from its bias, and may put the steps of one operator in another order.
            larger = torch.maximum(*(torch.as_tensor(each, dtype=result.dtype).abs() for each in step.operands[:2]))
            yield larger * (self._last_sum + self._roundoff * (operators.stem(self._node.target) != stem))
        elif words & {"sum", "mean", "cumsum", "avg", "prod", "cumprod"} and floats and first.is_floating_point():
            terms = first.shape[step.operands[1]] if "cum" in stem and first.dim() else first.numel() // result.numel()
            usual = step({0: first.abs()}, number).abs() / math.sqrt(terms := max(terms, 1))
            size = result.abs() if "prod" in stem else usual + result.abs() / 2
            yield size * (self._error + self._growth(terms, self._floats))
            # Equal terms are all rounded the same way, which does not average out.
            yield result.abs() * self._roundoff * math.sqrt(min(terms, _MOST_ALIKE) - 1)
        elif rounds and kind == "resize":  # on each axis, a place among the inputs is rounded
            sizes = first.shape[2:] if "sampler" in words else [1] * (first.dim() - 2)
            yield first.abs().max() * self._error * max(sum(sizes), 1)
        elif rounds and not self._quick:  # its steps may cancel
            exact = {n: v.to(self._floats).to(v.dtype) for n, v in enumerate(step.operands) if _is_float(v)}
            if function or result.dtype != self.wide or self._inexact(step(exact, number)).any():  # or else it picks
                yield metrics.magnitudes(result, USUAL_SIZE if pointwise else metrics.AS_INFINITE) * self._error

    def _of_product(self, step: _Step, spreads: list[Any], result: Tensor) -> Iterator[Tensor]:
        """The errors of its terms are independent, so their squares add up, and only their typical size is steady."""
        weight = step.operands[right := (left := _PRODUCTS[operators.stem(step.name)]) + 1]
        axes, dense = [max(weight.dim() - 2, 0)], True
        if "convolution" in step.name:
            axes, dense = [int(not step.args[6]), *range(2, weight.dim())], step.args[8] == 1
        sums = (dense and self._backend.sums) or self._floats
        self._last_sum = growth = self._growth(math.prod(weight.shape[axis] for axis in axes), sums)
        others = ((n, each) for n, each in enumerate(step.operands) if torch.is_tensor(each) and n != right)
        errors = {n: _together(each * (self._error + growth), spreads[n]).square() for n, each in others}
        power = step(errors | {right: weight.square()}).abs_()
        if spreads[right] is not None:
            power += step(errors | {left: step.operands[left].square(), right: spreads[right].square()}).abs_()
        yield power.sqrt_() * (TYPICAL_SHARE if self._steady else 1)
        if spreads[left] is not None and not (self._steady or self._quick):  # as in a flat part of an image
            yield step.spread(result, 0, left, [step.operands[left] + spreads[left] / 2])
        # A sum is rounded by its size on the way, which in an edge filter is many times the result's.
        largest = result.abs()
        for axis in axes if sums.itemsize < 4 and growth else ():
            index = torch.arange(size := weight.shape[axis]).reshape(-1, *[1] * (weight.dim() - axis - 1))
            for end in {size // 3, 2 * size // 3} - {0}:
                largest = largest.maximum(step({right: weight * (index < end)}).abs_())
        yield largest.mul_(growth)

    def _spread(self, operand: Tensor, computes: bool) -> Any:
        """With the elements that are so small that a step in half precision may take them for zero."""
        if self._quick or not (computes and self._floats == torch.float16 and operand.is_floating_point()):
            return self.spreads.get(operand)
        flushed = (sizes := operand.abs()).mul_(sizes < torch.finfo(torch.float16).tiny).nan_to_num_(0)
        return _together(flushed if flushed.any() else None, self.spreads.get(operand))

    def _inexact(self, tensor: Tensor) -> Tensor:
        """What the backend's type holds exactly is not moved."""
        return torch.tensor(False) if tensor.dtype == self._floats else tensor.to(self._floats) != tensor

    def _growth(self, terms: int, sums: torch.dtype) -> float:
        """The relative error from rounding a sum after each of its terms."""
        return 0 if self._steady else min(roundoff(sums) * math.sqrt(max(terms - 1, 0)), MOST_LOST_IN_A_SUM)


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def _together(one: Any, other: Any) -> Any:
    """Two roundings seldom push the same way, and each spread is a multiple of the worst that one can do."""
    return other if one is None else one if other is None else torch.hypot(one, other)


def _signs(value: Tensor, pairs: bool) -> Iterator[Tensor]:
    """Up and down. With `pairs`, any two elements are also moved apart, since their places differ in some bit."""
    index = torch.arange(value.numel() * pairs)
    bits = ((index >> bit & 1).reshape(value.shape) * 2 - 1 for bit in range(len(index).bit_length()))
    return (pattern * sign for pattern in [torch.tensor(1), *bits] for sign in (1, -1))


def _like(operand: Any, value: Tensor) -> Any:
    if not torch.is_tensor(operand):
        return float(value)
    return value > 0.5 if operand.dtype == torch.bool else value.to(operand.dtype)
