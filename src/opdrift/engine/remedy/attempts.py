"""The attempts of a search for a fix: each is a whole check under a recipe, or a simulation of one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from opdrift.core.recipe import Recipe
from opdrift.core.report import Attempt, Price, Report
from opdrift.core.words import counted, size, title
from opdrift.engine.remedy.prices import changes, price


@dataclass(frozen=True)
class CheckedRecipe:
    """A whole check under a recipe."""

    report: Report | None
    files: tuple[Path, ...] = ()
    """The program that it checked."""
    lines: str = ""
    failure: str = ""
    """Why it has no report."""

    @property
    def size(self) -> int | None:
        return sum(file.stat().st_size for file in self.files) or (self.report.size_bytes if self.report else None)


Check = Callable[[Recipe], CheckedRecipe]


class Log:
    """Every attempt goes through here, so that the report can list them all."""

    def __init__(self, first: CheckedRecipe, check: Check, max_size: int | None, shrinks: bool) -> None:
        """`shrinks` says whether the search chooses the widths of weights."""
        assert first.report is not None
        self._report, self._check, self.max_size = first.report, check, max_size
        self._rows: list[tuple[Recipe, Attempt]] = []
        self._trials, self._shrinks = [first], shrinks

    @property
    def lowered(self) -> list[Recipe]:
        return [recipe for recipe, attempt in self._rows if attempt.lowered]

    def check(self, recipe: Recipe) -> Report | None:
        self._trials.append(trial := self._check(recipe))
        own = price(trial.report) if trial.report else Price(None, 1, None, None, None)
        self._add(recipe, True, own, self._shortfall(trial))
        return trial.report

    def trial_of(self, report: Report) -> CheckedRecipe:
        return next(trial for trial in self._trials if trial.report is report)

    def excess(self, report: Report) -> int:
        """The bytes by which its files are too large."""
        return max(0, (self.trial_of(report).size or 0) - self.max_size) if self.max_size else 0

    def fit(self, report: Report) -> int:
        """Higher for a build that fits. If none does, a search that shrinks shows how small it can get."""
        return -self.excess(report) if self._shrinks else -bool(self.excess(report))

    def simulated(self, results: Iterable[tuple[Recipe, Price]]) -> None:
        known = [recipe for recipe, attempt in self._rows if not attempt.lowered]
        for recipe, own in results:
            if recipe not in known:
                self._add(recipe, False, own)

    def attempts(self, chosen: Recipe | None) -> tuple[Attempt, ...]:
        return tuple(replace(attempt, chosen=attempt.lowered and recipe == chosen) for recipe, attempt in self._rows)

    def _add(self, recipe: Recipe, lowered: bool, own: Price, shortfall: str = "") -> None:
        done = tuple(changes(self._report.recipe, recipe, self._report, 1))
        self._rows.append((recipe, Attempt(done, lowered, own, shortfall=shortfall)))

    def _shortfall(self, trial: CheckedRecipe) -> str:
        if trial.report is None:
            return f"It fails: {trial.failure.rstrip('.')}."
        if excess := self.excess(trial.report):
            return f"Its files are {size(excess)} too large."
        if trial.report.findings:
            first, count = trial.report.findings[0], counted(len(trial.report.findings), "finding")
            return f"It leaves {count}, first {first.stage}, {' '.join(title(first).split())}. {first.summary}"
        return "No .pte can be written with it." if trial.report.no_pte else ""
