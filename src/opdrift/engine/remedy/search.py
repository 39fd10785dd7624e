"""Finds the fewest operators on which a test still holds, within a budget of time."""

import time
from collections.abc import Callable, Sequence

from opdrift.engine.remedy.subgraph import Subgraph, SubgraphSource

_GROWTHS = (False, True, False, True)


class Budget:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self.ran_out = False

    def extend(self, seconds: float) -> None:
        self._end += seconds

    def allows_more(self) -> bool:
        """Whether to start another experiment. One that has started may finish."""
        self.ran_out = time.monotonic() >= self._end
        return not self.ran_out


class Search:
    """Every attempt goes through one cached gate, which also minds the budget."""

    def __init__(self, model: SubgraphSource, test: Callable[[Subgraph], bool], budget: Budget) -> None:
        self._model, self._test, self._budget = model, test, budget
        self._tried: dict[frozenset[str], bool] = {}

    def shows(self, ids: Sequence[str]) -> bool:
        key = frozenset(ids)
        if ids and key not in self._tried and self._budget.allows_more():
            self._tried[key] = self._test(self._model.cut(ids))
        return self._tried.get(key, False)

    def near(self, seeds: Sequence[str]) -> list[str] | None:
        """The fewest operators that show it, among the seeds and their neighbours."""
        ids = list(seeds)
        for after in _GROWTHS:
            if self.shows(ids):
                break
            ids = self._model.around(ids, after)
        return self.fewest(ids, keep=seeds[:1]) if self.shows(ids) else None

    def last_needed(self) -> str:
        """The operator that ends the shortest beginning of the model that shows it. The whole model must."""
        ids = self._model.ids
        low, high = 0, len(ids)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.shows(ids[:middle]) else (middle, high)
        return ids[high - 1]

    def fewest(self, ids: Sequence[str], keep: Sequence[str] = ()) -> list[str]:
        """Drop runs of operators, long ones first, while the test holds."""
        ids, length = list(ids), max(len(ids) // 2, 1)
        while length:
            start = 0
            while start < len(ids):
                rest = [name for n, name in enumerate(ids) if not start <= n < start + length or name in keep]
                if len(rest) < len(ids) and self.shows(rest):
                    ids = rest
                else:
                    start += length
            length //= 2
        return ids
