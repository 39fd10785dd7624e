"""A sequence's SQNR by step and layer, as a grid that fits a page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from opdrift.core import words
from opdrift.core.report import MAX_SQNR, Step

_MOST_COLUMNS, _MOST_LAYERS = 40, 200
# The shades span this much above the worst cell, so that they tell the cells apart in float and in int8 alike.
_SHADED_DB = 30


@dataclass(frozen=True)
class HeatCell:
    text: str = ""
    title: str = ""
    heat: float = 0.0
    """From 0 for the best to 1 for the worst."""
    low: bool = False
    """Whether it is under the user's limit."""


@dataclass(frozen=True)
class HeatMap:
    headings: list[str]
    layers: list[tuple[str, list[HeatCell]]]
    totals: list[tuple[str, list[HeatCell]]]
    pooled: int
    """How many steps a column has."""
    left_out: int


def grid(steps: Sequence[Step], min_sqnr: float | None) -> HeatMap:
    pooled = -(-len(steps) // _MOST_COLUMNS)
    columns = [steps[start : start + pooled] for start in range(0, len(steps), pooled)]
    names = list(dict.fromkeys(name for step in steps for name in step.layers))
    figures = (figure for step in steps for figure in (step.sqnr_db, *step.layers.values()))
    worst = min((figure for figure in figures if figure > -MAX_SQNR), default=0)

    def cell(column: Sequence[Step], sqnr_of: Callable[[Step], float | None]) -> HeatCell:
        known = [(sqnr, step.index) for step in column if (sqnr := sqnr_of(step)) is not None]
        if not known:
            return HeatCell()
        sqnr, index = min(known)
        text = "=" if sqnr >= MAX_SQNR else "NaN" if sqnr <= -MAX_SQNR else str(round(sqnr))
        heat = min(1.0, max(0.0, 1 - (sqnr - worst) / _SHADED_DB))
        return HeatCell(
            text, f"step {index}: {words.decibels(sqnr)}", round(heat, 2), min_sqnr is not None and sqnr < min_sqnr
        )

    def row(sqnr_of: Callable[[Step], float | None]) -> list[HeatCell]:
        return [cell(column, sqnr_of) for column in columns]

    totals = [("the worst output", row(lambda step: step.sqnr_db))]
    if any(step.buffer for step in steps):
        totals.append(("the worst buffer", row(lambda step: step.buffer_sqnr_db)))
    if any(step.tokens for step in steps):
        totals.append(("the same token", list(map(_token, columns))))
    return HeatMap(
        [str(column[0].index) for column in columns],
        [(name, row(partial(_of_layer, name))) for name in names[:_MOST_LAYERS]],
        totals,
        pooled,
        len(names[_MOST_LAYERS:]),
    )


def _of_layer(name: str, step: Step) -> float | None:
    return step.layers.get(name)


def _token(column: Sequence[Step]) -> HeatCell:
    wrong = next((step for step in column if step.tokens and step.tokens[0] != step.tokens[1]), None)
    return HeatCell("no" if wrong else "yes", words.step(wrong or column[0]), low=wrong is not None)
