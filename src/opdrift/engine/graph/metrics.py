"""Measures of the distance between two tensors."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from opdrift.core.report import MAX_SQNR, Deviation, Unit
from opdrift.engine.graph.ir import TensorSpec
from opdrift.engine.graph.quantization import Grid

_PIECE = 1 << 18
"""Elements that are widened at a time. Whole copies of a large tensor cost more in page faults than in arithmetic."""
_MASK_BEYOND = 256
_ENOUGH = 2048
"""So many elements of a tensor leave little to chance."""
_SAFE_ENERGIES = (1e-20, 1e30)
_TINY = torch.finfo(torch.float32).tiny
HALF_MAX = torch.finfo(torch.float16).max
AS_INFINITE = 1e30
"""Masks use the largest float as often as infinity itself."""


def as_tensor(value: Any) -> torch.Tensor:
    """Outputs can also be plain numbers, or None."""
    return value if isinstance(value, torch.Tensor) else torch.tensor(value if isinstance(value, int | float) else 0)


def difference(expected: torch.Tensor, actual: torch.Tensor, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """The absolute error: zero where both are NaN or the same infinity, infinite where only one is.

    Hardware without infinity holds its largest number in that place, which is no error.
    """
    expected, actual = (each.to(dtype if dtype == torch.float32 else torch.float64) for each in (expected, actual))
    error = (expected - actual).abs_()
    if not error.numel() or error.max() < AS_INFINITE / 2:
        return error
    saturated = (expected.abs() > AS_INFINITE) & (actual * expected.sign() >= HALF_MAX) & actual.isfinite()
    alike = (expected == actual) | (expected.isnan() & actual.isnan()) | saturated
    return error.nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(alike, 0)


@dataclass(frozen=True)
class Unlike:
    """A difference that no SQNR can express. The two texts fit "gives ... where PyTorch ..."."""

    actual: str
    expected: str
    cause: str | None = None


def unlike(expected: Any, actual: Any, spec: TensorSpec | None = None) -> Unlike | None:
    """The dtype is held against the spec's, since a reference may have been computed in a wider one."""
    expected, actual = as_tensor(expected), as_tensor(actual)
    if expected.shape != actual.shape:
        return Unlike(f"the shape {list(actual.shape)}", f"has {list(expected.shape)}", "shape")
    stray = ~actual.isfinite() & difference(expected, actual).isinf() if not expected.is_complex() else None
    if stray is not None and stray.any():
        other = "is finite" if expected[stray].isfinite().any() else "has another value"
        return Unlike("NaN or infinity", other)
    if drops_nan([expected], [actual]):
        return Unlike("a number", "has NaN", "nan-dropped")
    if stray is not None and difference(expected, actual).isinf().any():
        return Unlike("a finite number", "is infinite")
    if spec and spec.dtype != actual.dtype:
        return Unlike(str(actual.dtype), f"has {spec.dtype}", "dtype")
    return None


def drops_nan(expected: Sequence[Any], actual: Sequence[Any]) -> bool:
    pairs = zip(map(as_tensor, expected), map(as_tensor, actual), strict=False)
    return any(one.shape == other.shape and (one.isnan() & ~other.isnan()).any() for one, other in pairs)


def misshapen(expected: Sequence[Any], actual: Sequence[Any]) -> bool:
    return any(as_tensor(one).shape != as_tensor(other).shape for one, other in zip(expected, actual, strict=False))


def sqnr(expected: Any, actual: Any) -> float:
    """Signal to noise, in dB. Integers are labels, so there the noise is the share that differs."""
    expected, actual = as_tensor(expected), as_tensor(actual)
    if expected.shape != actual.shape:
        return -MAX_SQNR
    if expected.is_complex():
        expected, actual = torch.view_as_real(expected), torch.view_as_real(actual)
    if quick := _float32_energies(expected, actual):
        signal, noise = quick
    elif expected.is_floating_point():
        signal = noise = 0
        for right, seen in _pieces(expected, actual):
            signal += float(right.double().nan_to_num(0, 0, 0).square().sum())
            noise += float(difference(right, seen).square().sum())
    else:
        signal, noise = expected.numel(), float((expected != actual).sum())
    if noise == 0:
        return MAX_SQNR
    if signal == 0 or math.isinf(noise):
        return -MAX_SQNR
    return max(-MAX_SQNR, min(MAX_SQNR, round(10 * math.log10(signal / noise), 2)))


def _pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(tensor.reshape(-1).split(_PIECE) for tensor in tensors), strict=True)


def _float32_energies(expected: torch.Tensor, actual: torch.Tensor) -> tuple[float, float] | None:
    """Signal and noise without widening, which costs several times as much. None where float32 may not hold them."""
    if expected.dtype != torch.float32 or actual.dtype != torch.float32:
        return None
    signal, noise = (float(torch.dot(flat, flat)) for flat in (expected.reshape(-1), (expected - actual).reshape(-1)))
    if not _SAFE_ENERGIES[0] < signal < _SAFE_ENERGIES[1]:
        return None
    exact = noise == 0 and torch.equal(expected, actual)
    return (signal, noise) if exact or _SAFE_ENERGIES[0] < noise < _SAFE_ENERGIES[1] else None


def worst_sqnr(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    if len(expected) != len(actual):
        return -MAX_SQNR
    return min(map(sqnr, expected, actual), default=MAX_SQNR)


def magnitudes(expected: torch.Tensor, most: float = AS_INFINITE) -> torch.Tensor:
    """What a float's error is relative to: the element plus the mean size of those up to `most`, since sums cancel."""
    sizes = expected.to(torch.promote_types(expected.dtype, torch.float32)).abs().nan_to_num_(0, 0, 0)
    usual = sizes
    if sizes.numel() and sizes.max() > most:
        usual = (some := sizes.take(some_places(sizes.numel())))[some <= most]
    return sizes.add_(float(usual.mean().nan_to_num(0, 0))).clamp_(min=_TINY)


@functools.lru_cache(maxsize=1024)
def some_places(count: int) -> torch.Tensor:
    """Among so many elements. They are drawn, since every n-th may all lie in one channel."""
    generator = torch.Generator().manual_seed(0)
    return torch.arange(count) if count <= _ENOUGH else torch.randint(count, (_ENOUGH,), generator=generator)


def distance(expected: torch.Tensor, actual: torch.Tensor, grid: Grid | None = None) -> Deviation:
    """A deviation that is reported but not judged."""
    if expected.shape != actual.shape:
        return Deviation("absolute", None, -MAX_SQNR)
    error = difference(expected, actual, expected.dtype)
    return replace(at_worst(expected, error, error, None, grid, sqnr(expected, actual)), tolerance=None)


def at_worst(
    expected: torch.Tensor,
    error: torch.Tensor,
    allowed: torch.Tensor,
    among: torch.Tensor | None,
    grid: Grid | None,
    sqnr_db: float,
) -> Deviation:
    """The largest error, or the largest among some elements, with what is allowed there."""
    unit: Unit = "LSB" if grid else "relative" if expected.is_floating_point() else "absolute"
    if not error.numel():
        return Deviation(unit, 0, sqnr_db, 0)
    most = AS_INFINITE
    if among is not None:  # a mask would make any error look small
        error = error.masked_fill(~among, 0)
        most = min(most, _MASK_BEYOND * float((expected.double().abs() + error)[among].nan_to_num(0).max()))
    sizes = (
        magnitudes(expected, most)
        if unit == "relative"
        else torch.tensor(grid.scale if grid else 1).expand(error.shape)
    )
    worst = torch.tensor((error / sizes).numpy().argmax())
    size = float(sizes.take(worst))
    found, limit = float(error.take(worst)) / size, float(allowed.take(worst)) / size
    found, limit = (float(np.rint(found)), float(np.floor(limit))) if grid else (found, limit)
    return Deviation(unit, finite(found), sqnr_db, finite(limit))


def finite(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None


def agreement(first: Sequence[Any], second: Sequence[Any]) -> float:
    """Of the worst output that both sides have. A runner gives only tensors."""
    return min(
        (sqnr(a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None), default=MAX_SQNR
    )
