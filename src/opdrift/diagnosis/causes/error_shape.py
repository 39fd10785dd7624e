"""Where in its tensor an unexplained error lies."""

import torch

from opdrift.diagnosis import metrics
from opdrift.diagnosis.case import Mismatch

# Errors below this share of the largest count as rounding.
_NEGLIGIBLE = 0.1


def describe(mismatch: Mismatch) -> str:
    expected, actual = mismatch.expected.double(), mismatch.actual.double()
    error = metrics.difference(expected, actual)
    if error.isinf().any():
        return f"{_share(error.isinf())} of the elements are NaN or infinite on one side only."
    floor = max(_NEGLIGIBLE * float(error.max()), 1.5 * mismatch.grid.scale if mismatch.grid else 0)
    wrong = error > floor
    offset = (actual - expected).median()
    if expected.numel() > 1 and ((actual - expected - offset).abs() <= floor).all():
        return f"Every element is off by about {float(offset):.3g}."
    if actual.numel() > 1 and (actual == actual.flatten()[0]).all():
        return f"Every element is {float(actual.flatten()[0]):.4g}."
    for axis, size in enumerate(expected.shape):
        for step in (1, -1) if size > 2 else ():
            moved = (actual - expected.roll(step, axis)).abs().narrow(axis, 1, size - 2)
            if (moved <= floor).all():
                return f"The result is shifted by {step:+d} along axis {axis}."
    for axis, size in enumerate(expected.shape):
        hit = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        if len(hit) == 1 and size > 1 and wrong.sum() > 1:
            return f"The error lies only at index {hit[0]} of axis {axis}."
    if expected.dim() >= 3 and min(expected.shape[-2:]) > 2 and not wrong[..., 1:-1, 1:-1].any():
        return "The error lies only on the borders of the last two axes."
    return f"The error is spread over {_share(wrong)} of the elements."


def _share(mask: torch.Tensor) -> str:
    return f"{100 * float(mask.double().mean()):.3g}%"
