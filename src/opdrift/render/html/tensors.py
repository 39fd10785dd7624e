"""A finding's two tensors, reduced to the few thousand numbers that its plots need."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opdrift.core import words

Array = NDArray[np.float64]
Figures = list[float | None]
"""None stands for NaN or infinity."""

_POINTS = 1000
_WORST_POINTS = 200
_BINS = 48
_BARS = 256
_MAP_SIDE = 64
# Differences and plot ranges of values up to this size still fit a float.
_LARGEST = 1e150
# A quantization range this many times wider than the values would squeeze them into a few bins.
_WIDEST_RANGE = 4


@dataclass(frozen=True)
class Scatter:
    expected: Figures
    actual: Figures
    of: int
    """How many finite pairs the points were chosen from."""


@dataclass(frozen=True)
class Histograms:
    low: float
    high: float
    expected: list[int]
    actual: list[int]


@dataclass(frozen=True)
class Profile:
    """The largest error at each index of one axis, or in each run of `step` indices."""

    axis: int
    size: int
    step: int
    errors: Figures


@dataclass(frozen=True)
class ErrorMap:
    """The largest error over all axes but two, row by row."""

    axes: tuple[int | None, int]
    sizes: tuple[int, int]
    steps: tuple[int, int]
    errors: list[Figures]


@dataclass
class Plots:
    facts: list[str]
    quantization_range: tuple[float, float] | None = None
    scatter: Scatter | None = None
    histograms: Histograms | None = None
    profiles: list[Profile] = field(default_factory=list)
    map: ErrorMap | None = None


def plots(
    expected: NDArray[Any], actual: NDArray[Any], dtype: str, quantization_range: tuple[float, float] | None
) -> Plots:
    facts = [", ".join(filter(None, (f"Shape {list(expected.shape)}" if expected.ndim else "A scalar", dtype))) + "."]
    if np.iscomplexobj(expected) or np.iscomplexobj(actual):
        facts.append("A last axis holds the real and imaginary parts.")
        expected, actual = (np.stack([side.real, side.imag], -1) for side in (expected, actual))
    labels = expected.dtype.kind != "f"
    expected, actual = _real(expected), _real(actual)
    result = Plots(facts, quantization_range, histograms=_histograms(expected, actual, quantization_range))
    for side, values in (("reference", expected), ("result", actual)):
        counts = (("NaN", np.isnan(values).sum()), ("infinite", np.isinf(values).sum()))
        if odd := " and ".join(f"{count:,} {kind}" for kind, count in counts if count):
            facts.append(f"The {side} has {odd} among its values.")
    if expected.shape != actual.shape:
        facts.append(f"The result has shape {list(actual.shape)}, so elements cannot be paired.")
    elif expected.size == 0:
        facts.append("The tensor is empty.")
    else:
        error = _difference(expected, actual)
        facts.append(_worst(expected, actual, error))
        if labels:
            facts.append(f"{np.count_nonzero(error):,} of {words.counted(error.size, 'element')} differ.")
        result.scatter = _scatter(expected.ravel(), actual.ravel(), error.ravel())
        axes = [axis for axis, size in enumerate(error.shape) if size > 1] if error.any() else []
        result.profiles = [_profile(error, axis) for axis in axes]
        result.map = _map(error, axes[-2:]) if axes else None
    return result


def _real(tensor: NDArray[Any]) -> Array:
    values = tensor.astype(np.float64)
    return np.where(np.isinf(values), values, values.clip(-_LARGEST, _LARGEST)) if tensor.itemsize > 4 else values


def _difference(expected: Array, actual: Array) -> Array:
    """Zero where both are NaN or the same infinity, infinite where only one is."""
    with np.errstate(invalid="ignore"):
        error = np.abs(expected - actual)
    alike = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return np.where(alike, 0.0, np.where(np.isnan(error), np.inf, error))


def _worst(expected: Array, actual: Array, error: Array) -> str:
    index = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
    if error[index] == 0:
        return "No element differs."
    where = f"Worst at {list(index)}" if index else "Its value"
    return f"{where}: {actual[index]:.6g} instead of {expected[index]:.6g}."


def _figures(values: Array, digits: int) -> Figures:
    return [float(f"{value:.{digits}g}") if abs(value) < np.inf else None for value in values.tolist()]


def _scatter(expected: Array, actual: Array, error: Array) -> Scatter | None:
    chosen = np.flatnonzero(np.isfinite(expected) & np.isfinite(actual))
    finite = chosen.size
    if finite > _POINTS + _WORST_POINTS:
        # An even stride could fall in step with a row or a channel.
        drawn = np.random.default_rng(0).choice(finite, _POINTS, replace=False)
        chosen = chosen[np.union1d(drawn, np.argpartition(-error[chosen], _WORST_POINTS)[:_WORST_POINTS])]
    return Scatter(_figures(expected[chosen], 7), _figures(actual[chosen], 7), finite) if finite else None


def _histograms(expected: Array, actual: Array, marked: tuple[float, float] | None) -> Histograms | None:
    sides = [values[np.isfinite(values)] for values in (expected, actual)]
    ends = [float(end) for values in sides if values.size for end in (values.min(), values.max())]
    if not ends:
        return None
    low, high = min(ends), max(ends)
    if marked and max(high, marked[1]) - min(low, marked[0]) <= _WIDEST_RANGE * (high - low):
        low, high = min(low, marked[0]), max(high, marked[1])
    if high - low <= max(1e-9 * abs(high), 1 / _LARGEST):
        margin = max(abs(high) / 100, 0.5)
        low, high = low - margin, high + margin
    first, second = (np.histogram(values, _BINS, (low, high))[0].tolist() for values in sides)
    return Histograms(low, high, first, second)


def _pooled(error: Array, axis: int, most: int) -> tuple[Array, int]:
    """Maxima, so that a single wrong element is never averaged away."""
    step = -(-error.shape[axis] // most)
    return np.maximum.reduceat(error, np.arange(0, error.shape[axis], step), axis), step


def _largest(error: Array, kept: list[int]) -> Array:
    return np.asarray(error.max(axis=tuple(axis for axis in range(error.ndim) if axis not in kept)))


def _profile(error: Array, axis: int) -> Profile:
    errors, step = _pooled(_largest(error, [axis]), 0, _BARS)
    return Profile(axis, error.shape[axis], step, _figures(errors, 3))


def _map(error: Array, axes: list[int]) -> ErrorMap:
    plane = np.atleast_2d(_largest(error, axes))
    rows, row_step = _pooled(plane, 0, _MAP_SIDE)
    cells, column_step = _pooled(rows, 1, _MAP_SIDE)
    named = (axes[0] if len(axes) > 1 else None, axes[-1])
    sizes = (plane.shape[0], plane.shape[1])
    return ErrorMap(named, sizes, (row_step, column_step), [_figures(row, 2) for row in cells])
