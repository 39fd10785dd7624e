"""The order of a survey's cases: every operator early, and most time for those that the backend takes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from opdrift.bundle.survey_folder import SurveyCase
from opdrift.core.survey import CaseVerdict, Drawn, Neighbours, Planned
from opdrift.driver.survey.covering import PROMISE, Covering

_BATCH = 24
_BATCH_BYTES = 20_000_000
_RARER = 3
"""For an operator that has only ever been unsupported, or whose fault has shown often enough."""
_OFTEN = 4
_FAILING_SHARE = 0.4
"""Of the lowerings that several cases share. With more, the repetitions cost more than the sharing saves."""
_FAILURES: tuple[CaseVerdict, ...] = ("crashed", "unsupported")


class Schedule:
    def __init__(self, drawn: Sequence[Drawn], done: Iterable[SurveyCase], per_operator: int | None) -> None:
        every: dict[str, list[Planned]] = defaultdict(list)
        for sample in drawn:
            every[sample.operator] += (Planned(sample, place) for place in sample.neighbours)
        # Results change the order of the cases, but never which there are.
        self._own = {name: Covering(_first(cases, per_operator)) for name, cases in every.items() if cases}
        self.planned = {name: case for own in self._own.values() for name, case in own.waiting.items()}
        self._given = Counter[str]()
        self._verdicts: dict[str, Counter[CaseVerdict]] = defaultdict(Counter)
        self._by_kind: dict[Neighbours | None, Counter[CaseVerdict]] = defaultdict(Counter)
        """Of operators that have not failed before: by neighbours, and None for first cases."""
        for case in done:
            if planned := self.planned.get(case.id):
                self.note(self._taken(planned), case.verdict)

    @property
    def left(self) -> int:
        return sum(len(own.waiting) for own in self._own.values())

    def note(self, planned: Planned, verdict: CaseVerdict) -> None:
        name = planned.drawn.operator
        seen = self._verdicts[name]
        if not (planned.drawn.lacking or _failures(seen)):
            self._by_kind[planned.neighbours if seen else None][verdict] += 1
        seen[verdict] += 1
        self._own[name].note(planned, verdict)

    def batch(self) -> list[Planned]:
        chosen: list[Planned] = []
        # Neighbours that upset whichever operator they meet have one fault, and would hide the others.
        promise = {place: worth * _sound_share(self._by_kind[place]) for place, worth in PROMISE.items()}
        turn = partial(self._turn, promise=promise)
        while len(chosen) < _BATCH and sum(len(each.drawn.subgraph) for each in chosen) < _BATCH_BYTES:
            if (name := min((n for n, own in self._own.items() if own.waiting), key=turn, default=None)) is None:
                break
            planned = self._taken(self._own[name].best(promise)[1])
            chosen.append(replace(planned, company=self._company(planned)))
        return chosen

    def _taken(self, planned: Planned) -> Planned:
        self._given[planned.drawn.operator] += 1
        return self._own[planned.drawn.operator].take(planned)

    def _turn(self, name: str, promise: Mapping[Neighbours, float]) -> float:
        seen, (worth, _) = self._verdicts[name], self._own[name].best(promise)
        idle = seen["unsupported"] == seen.total() > 0
        known = _faulty(seen) >= _OFTEN
        return (self._given[name] + 0.25) * (_RARER if idle or known else 1) / worth

    def _company(self, planned: Planned) -> int:
        """By how often cases like it have failed so far."""
        own = self._verdicts[planned.drawn.operator]
        if planned.drawn.lacking and own.keys() <= set(_FAILURES):
            return 1
        like = self._by_kind[planned.neighbours if own else None]
        rate = max(_failures(own) / (own.total() + 1), (_failures(like) + 1) / (like.total() + 30))
        return max(1, min(_BATCH, int(_FAILING_SHARE / rate)))


def _first(cases: list[Planned], count: int | None) -> list[Planned]:
    if count is None or count >= len(cases):
        return cases
    order = Covering(cases)
    return [order.take(order.best()[1]) for _ in range(count)]


def _sound_share(verdicts: Counter[CaseVerdict]) -> float:
    sound = verdicts["right"] + verdicts["lossy"] + 3
    return sound / (sound + _faulty(verdicts))


def _faulty(verdicts: Counter[CaseVerdict]) -> int:
    return verdicts["wrong"] + verdicts["unconfirmed"] + verdicts["crashed"]


def _failures(verdicts: Counter[CaseVerdict]) -> int:
    return sum(map(verdicts.__getitem__, _FAILURES))
