"""Experiments on an output whose bytes may mean something else than they were taken for."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import torch

from opdrift.core.board import QUANTIZED
from opdrift.core.thresholds import FEWEST_VALUES
from opdrift.engine.diagnose.outputs.wrong_output import Explanation, Observed, WrongOutput
from opdrift.engine.execute import encoding
from opdrift.engine.graph.ir import arranged

Decoder = Callable[[Observed], torch.Tensor | None]

_MOST_AXES = 5
_MOST_FITTED = 16
_PROBES = 1024
_WIDE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


def misread(wrong: WrongOutput) -> Explanation | None:
    """The values are there, in another order, another dtype, or as integers on a scale."""
    number, port, first = wrong.number, wrong.exchange.outputs[wrong.number], next(wrong.each())
    buffer, expected = first.buffers[number], wrong.expected(first)
    enough = wrong.samples * expected.numel() >= FEWEST_VALUES
    declared, grid = buffer.dtype or encoding.dtype_of(port), encoding.grid_of(port)
    orders = _orders(expected.shape, port.dim_order if buffer.shape is None else ())[: None if enough else 1]
    promising = _screen(expected)

    def values(seen: Observed, dtype: torch.dtype, order: tuple[int, ...]) -> torch.Tensor | None:
        shape = wrong.expected(seen).shape
        flat = seen.buffers[number].values(dtype, shape.numel())
        return None if flat is None else arranged(flat, shape, order)

    dtypes = dict.fromkeys((declared, *(getattr(torch, name) for name in QUANTIZED), *_WIDE))
    for order, dtype in itertools.product(orders, dtypes):
        if (found := values(first, dtype, order)) is None or not promising(found):
            continue
        reading, name = partial(values, dtype=dtype, order=order), encoding.name_of(dtype)
        axes = f"its axes lie in the order {list(order)}" + ", channels last" * (order == (0, 2, 3, 1))
        also = (f"Also, {axes}.",) * (order != orders[0])
        own = (grid.scale, grid.zero_point) if grid and dtype == encoding.dtype_of(port) else None
        if quality := wrong.mended(_scaled(reading, *own) if own else reading):
            evidence = (f"Read that way, against PyTorch: {quality}.",)
            if dtype == declared:
                return Explanation("layout", f"Output {number} is permuted: {axes}.", evidence)
            way_out = f"If that is meant, add --stored output{number}={name}."
            return Explanation("dtype", f"Output {number} is {name}, not {port.dtype}.", (*evidence, *also, way_out))
        whole = enough and expected.is_floating_point() and bool((found.double() == found.double().round()).all())
        if whole and (fit := _fitted(wrong, reading)) and (quality := wrong.mended(_scaled(reading, *fit))):
            scale, zero_point = fit
            evidence = (f"With the fitted scale {scale:.4g} and zero point {zero_point}, against PyTorch: {quality}.",)
            if own:
                summary = f"Output {number} is not on its stated scale {own[0]:.4g} with zero point {own[1]}."
                return Explanation("scale", summary, (*evidence, *also))
            flag = f"If that is meant, give the export's values as --stored output{number}={name},SCALE,ZERO_POINT."
            summary = f"Output {number} is still quantized: it holds whole numbers, as {name}."
            return Explanation("still-quantized", summary, (*evidence, *also, *[flag] * (name in QUANTIZED)))
    return None


def _screen(expected: torch.Tensor) -> Callable[[torch.Tensor], bool]:
    """A quick look at a large tensor, since five axes have 120 orders: does it rise and fall with PyTorch's?"""
    if expected.numel() <= 4 * _PROBES or not expected.is_floating_point() or not expected.isfinite().all():
        return lambda _: True
    flat = expected.reshape(-1).double()
    # The outliers hold most of a sparse tensor's signal.
    spread = torch.randint(len(flat), (_PROBES,), generator=torch.Generator().manual_seed(0))
    chosen = torch.cat([(flat - flat.mean()).abs().topk(_PROBES).indices, spread])
    places = torch.unravel_index(chosen, expected.shape)
    return lambda found: (
        not torch.stack([found[places].double().nan_to_num(0, 0, 0), flat[chosen]]).corrcoef()[0, 1] < 0.5
    )


def _orders(shape: torch.Size, usual: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Each distinct order in memory, the usual one first."""
    axes = tuple(range(len(shape)))
    likely = [usual if len(usual) == len(axes) else axes, axes, *[(0, 2, 3, 1)] * (len(axes) == 4)]
    long = [axis for axis in axes if shape[axis] > 1]
    short = tuple(axis for axis in axes if axis not in long)
    others = [short + order for order in itertools.permutations(long)] if len(long) <= _MOST_AXES else []
    distinct: dict[tuple[int, ...], tuple[int, ...]] = {}
    for order in (*likely, *others):
        distinct.setdefault(tuple(axis for axis in order if axis in long), order)
    return list(distinct.values())


def _scaled(reading: Decoder, scale: float, zero_point: int) -> Decoder:
    return lambda seen: None if (found := reading(seen)) is None else (found.double() - zero_point) * scale


def _fitted(wrong: WrongOutput, reading: Decoder) -> tuple[float, int] | None:
    """The scale and zero point that bring the integers nearest to PyTorch's values."""
    pairs = [(reading(seen), wrong.expected(seen)) for seen in itertools.islice(wrong.each(), _MOST_FITTED)]
    usable = [
        torch.stack([ours.double(), theirs.double()]).reshape(2, -1) for ours, theirs in pairs if ours is not None
    ]
    integers, floats = torch.cat(usable, 1)
    centred = integers - integers.mean()
    scale = float((centred * floats).sum() / centred.square().sum())
    if not 0 < scale < math.inf:
        return None
    zero_point = round(float(integers.mean() - floats.mean() / scale))
    # A large offset matches by itself, so the integers must also explain how the values vary.
    varies = wrong.matches(floats - floats.mean(), centred * scale)
    return (scale, zero_point) if varies else None
