"""Causes by experiment: a hypothesis is stated only if it predicts the backend's wrong tensor.

To add one, write a function from a `Suspect` to its `Hypothesis` objects and list it in `_FAMILIES`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from opdrift.diagnosis import metrics
from opdrift.diagnosis.case import Fault
from opdrift.diagnosis.causes import arguments, numbers, structure
from opdrift.diagnosis.causes.error_shape import describe
from opdrift.diagnosis.causes.suspect import Hypothesis, Suspect
from opdrift.diagnosis.tolerance import Judge
from opdrift.render.words import decibels

# Where several predict the same tensor, the one that assumes least comes first.
_FAMILIES: tuple[Callable[[Suspect], Iterable[Hypothesis]], ...] = (
    numbers.overflow,
    arguments.ignored,
    structure.left_out,
    arguments.sibling_modes,
    arguments.other_axes,
    structure.other_layouts,
    structure.lost_state,
    numbers.wrong_parameters,
)
# A prediction must be this much closer to the wrong tensor than the right result is.
_CLOSER_DB = 10.0
_MOST_MISSED = 0.002


def explained(fault: Fault, judge: Judge) -> Fault:
    """The fault with its cause and the evidence for it, or else with a description of the error."""
    if fault.mismatch is None or fault.mismatch.segment is None:
        return fault
    suspect = Suspect(judge, fault.mismatch, fault.mismatch.segment, fault.ids)
    confirmed = [
        (hypothesis, sqnr)
        for family in _FAMILIES
        for hypothesis in family(suspect)
        if (sqnr := _agreement(suspect, hypothesis)) is not None
    ]
    if not confirmed:
        unknown = () if fault.cause else (f"No hypothesis predicts the wrong tensor. {describe(fault.mismatch)}",)
        return replace(fault, evidence=(*unknown, *fault.evidence))
    best, sqnr = confirmed[0]
    evidence = [f"Computed {best.claim}: that predicts the wrong tensor within rounding ({decibels(sqnr)})."]
    if other := next((hypothesis for hypothesis, _ in confirmed if hypothesis.cause != best.cause), None):
        evidence.append(f"On this data it is also what results {other.claim}.")
    ids = tuple(sorted(fault.ids, key=lambda name: name not in best.origin))
    # That the operators are right apart was measured, and no prediction overrules it.
    return replace(fault, ids=ids, cause=fault.cause or best.cause, evidence=(*evidence, *fault.evidence))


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
    sqnr = metrics.sqnr(predicted, actual)
    if sqnr < max(metrics.sqnr(expected, actual), 0) + _CLOSER_DB:
        return None
    missed = metrics.difference(predicted, actual) > 2 * suspect.judge.allowance(suspect.segment, predicted)
    return sqnr if missed.double().mean() <= _MOST_MISSED else None
