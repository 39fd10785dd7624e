"""Scores opdrift, and the rules that users apply to a layer-by-layer table, on the same runs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .results import Row, Run

MOST_NAMED = 4
"""An answer that names more operators has not located one."""


@dataclass(frozen=True)
class Score:
    located: int = 0
    faults: int = 0
    alarms: int = 0
    healthy: int = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


Answer = tuple[str, ...] | None
"""The operators that are blamed first. None is a clean verdict."""
Rule = Callable[[Sequence[Row], str], list[tuple[float, Answer]]]
"""From a table and a measure to candidates. The answer is the first whose figure passes the threshold."""


def first_finding(run: Run) -> Answer:
    return run.findings[0].operators if run.findings else None


def locates(answer: Answer, run: Run) -> bool:
    return bool(answer and run.fault and len(answer) <= MOST_NAMED and set(answer) & set(run.fault.operators))


def score(runs: Sequence[Run], answer: Callable[[Run], Answer] = first_finding) -> Score:
    faulty, healthy = [run for run in runs if run.fault], [run for run in runs if not run.fault]
    located = sum(locates(answer(run), run) for run in faulty)
    return Score(located, len(faulty), sum(answer(run) is not None for run in healthy), len(healthy))


def first_past(rows: Sequence[Row], measure: str) -> list[tuple[float, Answer]]:
    return [(row.errors[measure], row.operators) for row in rows]


def largest_jump(rows: Sequence[Row], measure: str) -> list[tuple[float, Answer]]:
    errors = [row.errors[measure] for row in rows]
    # The first row jumps from no error, which for a negated SQNR or similarity is the table's least.
    jumps = [after - before for before, after in itertools.pairwise([min(0, *errors), *errors])] if rows else []
    return [max(zip(jumps, (row.operators for row in rows), strict=True))] if rows else []


RULES: dict[str, Rule] = {"first past a threshold": first_past, "largest jump": largest_jump}


def at_best(runs: Sequence[Run], table: str, rule: Rule) -> Score:
    """With the measure and threshold that are right most often, chosen in hindsight for each configuration."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.configuration].append(run)
    return sum((_best(group, table, rule) for group in groups.values()), Score())


def _best(runs: Sequence[Run], table: str, rule: Rule) -> Score:
    scores = []
    for measure in sorted({measure for run in runs for row in run.tables[table] for measure in row.errors}):
        candidates = {id(run): rule(run.tables[table], measure) for run in runs}
        for threshold in {-math.inf, *(figure for each in candidates.values() for figure, _ in each)}:
            answers = {key: next((a for f, a in each if f > threshold), None) for key, each in candidates.items()}
            scores.append(score(runs, lambda run, answers=answers: answers[id(run)]))
    return max(scores, key=lambda s: (s.located - s.alarms, -s.alarms))
