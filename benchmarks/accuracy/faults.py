"""The kinds of fault. Each breaks one operator of the backend, to a random degree where it has degrees."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .editors import Operator
from .results import STEADY_BIAS

Random = np.random.Generator


@dataclass(frozen=True)
class Fault:
    kind: str
    fits: Callable[[Operator], object]
    inject: Callable[[Operator, Random], str]
    """Returns what it did."""


def _between(random: Random, low: float, high: float) -> float:
    """Even in the logarithm, so that small faults are as common as gross ones."""
    return math.exp(random.uniform(math.log(low), math.log(high)))


def _wrong_multiplier(operator: Operator, random: Random) -> str:
    # Downwards only, since TOSA's multipliers are close to overflow.
    scaled, least = (operator.weight, 0.005) if operator.multiplier is None else (operator.multiplier, 0.02)
    factor = 1 - _between(random, least, 0.3)
    scaled[...] = scaled * factor
    return f"sums scaled by {factor:.4f}"


def _wrong_tensor_scale(operator: Operator, random: Random) -> str:
    factor = _between(random, 4, 32) if random.integers(2) else _between(random, 0.2, 0.8)
    operator.encode(replace(operator.grid, scale=float(np.float32(operator.grid.scale * factor))))
    return f"output's scale times {factor:.2f}"


def _wrong_written_zero_point(operator: Operator, random: Random) -> str:
    steps = round(_between(random, 2, 32)) * int(random.choice((-1, 1)))
    operator.offset(steps)
    return f"writes with a zero point {abs(steps)} off"


def _steady_bias(operator: Operator, random: Random) -> str:
    operator.offset(int(random.choice((-1, 1))))
    return "every element is one step off"


def _lost_terms(operator: Operator, random: Random) -> str:
    """As a kernel does that skips the rest after its last full block."""
    channels = operator.weight.shape[-1]
    lost = round(_between(random, 1, channels / 16))
    operator.weight[..., -lost:] = 0
    return f"the last {lost} of {channels} input channels are not summed"


def _wrong_tensor_zero_point(operator: Operator, random: Random) -> str:
    grid = operator.grid
    zero_point = int(random.integers(grid.low, grid.high + 1))
    operator.encode(replace(grid, zero_point=zero_point))
    return f"output's zero point {zero_point} for {grid.zero_point}"


def _changed_weights(operator: Operator, random: Random) -> str:
    channel = operator.weight[random.integers(len(operator.weight))]
    count = round(_between(random, 1, channel.size))
    places = np.unravel_index(random.choice(channel.size, count, replace=False), channel.shape)
    channel[places] = random.uniform(-1, 1, count) * np.abs(channel.astype(np.float64)).max()
    return f"{count} weights of one channel replaced"


def _dropped_bias(operator: Operator, random: Random) -> str:
    if random.integers(2):
        operator.bias[...] = 0
        return "bias dropped"
    operator.bias.flat[random.integers(operator.bias.size)] = 0
    return "one channel's bias dropped"


def _dropped_activation(operator: Operator, random: Random) -> str:
    operator.drop_activation()
    return "activation dropped"


def _equal_axes(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(a, b) for a, b in itertools.combinations(range(len(shape)), 2) if shape[a] == shape[b] > 1]


def _swapped_weight_axes(operator: Operator, random: Random) -> str:
    first, second = random.choice(_equal_axes(operator.weight.shape))
    operator.weight[...] = operator.weight.swapaxes(first, second).copy()
    return f"weight's axes {first} and {second} swapped"


def _swapped_tensor_axes(operator: Operator, random: Random) -> str:
    order, (first, second) = operator.permutation, random.choice(_equal_axes(operator.shape))
    order[first], order[second] = order[second], order[first]
    return f"transposition's axes {first} and {second} swapped"


def _shifted_padding(operator: Operator, random: Random) -> str:
    operator.shift_padding(axis := int(random.integers(2)))
    return f"padding shifted by one {('row', 'column')[axis]}"


def _can_lose_activation(operator: Operator) -> bool:
    """A range that starts at zero does a ReLU's work, so there its loss is no fault."""
    return bool(operator.drop_activation) and not (operator.grid and operator.grid.range[0] == 0)


def _has_float_weight(operator: Operator) -> bool:
    return operator.weight is not None and operator.weight.dtype.kind == "f"


FAULTS = (
    Fault("scale", lambda o: o.multiplier is not None or _has_float_weight(o), _wrong_multiplier),
    Fault("scale", lambda o: o.encode, _wrong_tensor_scale),
    Fault("zero point", lambda o: o.offset, _wrong_written_zero_point),
    Fault("zero point", lambda o: o.encode, _wrong_tensor_zero_point),
    Fault("weight", lambda o: o.weight is not None, _changed_weights),
    Fault("bias", lambda o: o.bias is not None, _dropped_bias),
    Fault("activation", _can_lose_activation, _dropped_activation),
    Fault("axes", lambda o: o.weight is not None and _equal_axes(o.weight.shape), _swapped_weight_axes),
    Fault("axes", lambda o: o.permutation is not None and _equal_axes(o.shape), _swapped_tensor_axes),
    Fault("padding", lambda o: o.shift_padding, _shifted_padding),
    Fault(STEADY_BIAS, lambda o: o.offset, _steady_bias),
    Fault("lost terms", lambda o: o.weight is not None and o.weight.shape[-1] >= 32, _lost_terms),
)
