"""Causes by experiment: a hypothesis is stated only if it predicts the backend's wrong tensor.

To add one, write a function from a `Suspect` to its `Hypothesis` objects and list it in `_FAMILIES`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from opdrift.core.thresholds import KERNEL_ERROR, MOST_MISPREDICTED, PREDICTS_DB
from opdrift.core.words import decibels
from opdrift.engine.diagnose.case import Fault, Mismatch
from opdrift.engine.diagnose.explain import arguments, tensors
from opdrift.engine.diagnose.explain.suspect import Hypothesis, Suspect
from opdrift.engine.diagnose.noise_floor import roundoff
from opdrift.engine.diagnose.tolerance import Judge
from opdrift.engine.graph import metrics

# Where several predict the same tensor, the one that assumes least comes first.
_FAMILIES: tuple[Callable[[Suspect], Iterable[Hypothesis]], ...] = (
    tensors.overflow,
    arguments.ignored,
    tensors.left_out,
    arguments.sibling_modes,
    arguments.other_axes,
    tensors.other_layouts,
    tensors.lost_state,
    tensors.wrong_parameters,
)

# Errors below this share of the largest count as rounding.
_NEGLIGIBLE = 0.1


def explained(fault: Fault, judge: Judge) -> Fault:
    """The fault with its cause and the evidence for it, or else with a description of the error."""
    if fault.mismatch is None or fault.mismatch.segment is None or fault.cause in ("shape", "dtype", "nan-dropped"):
        return fault
    suspect = Suspect(judge, fault.mismatch, fault.mismatch.segment, fault.ids)
    confirmed = [
        (hypothesis, sqnr)
        for family in _FAMILIES
        for hypothesis in family(suspect)
        if (sqnr := _agreement(suspect, hypothesis)) is not None
    ]
    if not confirmed:
        unknown = () if fault.cause else (f"No hypothesis predicts the wrong tensor. {_error_shape(fault.mismatch)}",)
        return replace(fault, evidence=(*unknown, *fault.evidence))
    best, sqnr = confirmed[0]
    evidence = [f"Computed {best.claim}: that predicts the wrong tensor within rounding ({decibels(sqnr)})."]
    if other := next((hypothesis for hypothesis, _ in confirmed if hypothesis.cause != best.cause), None):
        evidence.append(f"On this data it is also what results {other.claim}.")
    ids = tuple(sorted(fault.ids, key=lambda name: name not in best.origin))
    # That the operators are right apart was measured, and no prediction overrules it.
    return replace(
        fault, ids=ids, cause=fault.cause or best.cause, evidence=(*evidence, *fault.evidence), prediction=evidence[0]
    )


def _agreement(suspect: Suspect, hypothesis: Hypothesis) -> float | None:
    """The prediction's SQNR against the wrong tensor, if it matches."""
    expected, actual = suspect.mismatch.expected, suspect.mismatch.actual
    try:
        predicted = hypothesis.predict()
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, ZeroDivisionError):
        return None  # the operator does not take these arguments
    if getattr(predicted, "shape", None) != actual.shape:
        return None
    if grid := suspect.mismatch.grid:
        predicted = grid.snap(predicted)
    if (predicted.isinf() & expected.isfinite() & actual.isfinite()).any():
        return None  # the largest number may stand in for a true infinity, but confirms no predicted one
    sqnr = metrics.sqnr(predicted, actual)
    if sqnr < max(metrics.sqnr(expected, actual), 0) + PREDICTS_DB:
        return None
    allowed = torch.tensor(suspect.mismatch.noise)
    if grid is None and predicted.is_floating_point():
        allowed = allowed + metrics.magnitudes(predicted) * roundoff(
            suspect.judge.narrowest(suspect.segment), KERNEL_ERROR
        )
    missed = metrics.difference(predicted, actual) > 2 * allowed
    return sqnr if missed.double().mean() <= MOST_MISPREDICTED else None


def _error_shape(mismatch: Mismatch) -> str:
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
