"""The order of a survey's cases: every operator early, and most time for those that the backend takes."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from opdrift.bundle.survey_folder import SurveyCase
from opdrift.core.survey import CaseVerdict, Drawn, Neighbours, Planned

_BATCH = 24
_BATCH_BYTES = 20_000_000
# How many cases of other operators pass for each one of an operator that has only ever been refused or unsupported,
# or whose fault has shown often enough.
_REFUSED, _UNSUPPORTED, _KNOWN_FAULT = 4, 12, 3
_OFTEN = 4
_FAILING_SHARE = 0.4
"""Of the lowerings that several cases share. With more, the repetitions cost more than the sharing saves."""
_FAILURES: tuple[CaseVerdict, ...] = ("crashed", "unsupported")


class Schedule:
    def __init__(self, drawn: Sequence[Drawn], done: Iterable[SurveyCase], per_operator: int | None) -> None:
        self._alone: dict[tuple[str, int], CaseVerdict] = {}
        every: dict[str, list[Planned]] = defaultdict(list)
        for sample in drawn:
            every[sample.operator] += (Planned(sample, place) for place in sample.neighbours)
        # Results change the order of the cases, but never which there are.
        cases = {name: list(itertools.islice(self._in_turns(own), per_operator)) for name, own in every.items()}
        self.planned = {each.id: each for own in cases.values() for each in own}
        self._verdicts: dict[str, Counter[CaseVerdict]] = defaultdict(Counter)
        self._by_kind: dict[Neighbours | None, Counter[CaseVerdict]] = defaultdict(Counter)
        """Of operators that have not failed before: by neighbours, and None for first cases."""
        finished = {case.id: case.verdict for case in done if case.id in self.planned}
        self._given = Counter(self.planned[name].drawn.operator for name in finished)
        self._waiting = {name: deque(each for each in own if each.id not in finished) for name, own in cases.items()}
        for name, verdict in finished.items():
            self.note(self.planned[name], verdict)

    @property
    def left(self) -> int:
        return sum(map(len, self._waiting.values()))

    def note(self, planned: Planned, verdict: CaseVerdict) -> None:
        name = planned.drawn.operator
        seen = self._verdicts[name]
        if not (planned.drawn.lacking or _failures(seen)):
            self._by_kind[planned.neighbours if seen else None][verdict] += 1
        seen[verdict] += 1
        if planned.neighbours == "alone":
            self._alone[name, planned.drawn.number] = verdict
            self._waiting[name] = deque(self._in_turns(self._waiting[name]))

    def _in_turns(self, cases: Collection[Planned]) -> Iterator[Planned]:
        """Other arguments and other neighbours take turns. Neighbours go first to the samples that are right alone."""

        def promise(planned: Planned) -> int:
            verdict = self._alone.get((planned.drawn.operator, planned.drawn.number))
            # A partitioner may take with constants what it has refused without.
            unknown = verdict is None or (planned.neighbours, verdict) == ("constants", "refused")
            return 0 if verdict in ("right", "lossy") else 1 if unknown else 2

        alone = [each for each in cases if each.neighbours == "alone"]
        placed = sorted((each for each in cases if each.neighbours != "alone"), key=promise)
        soon, last = ([each for each in placed if (promise(each) == 2) == idle] for idle in (False, True))
        turns = itertools.zip_longest(*((soon, alone) if soon and promise(soon[0]) == 0 else (alone, soon)))
        return itertools.chain((each for pair in turns for each in pair if each), last)

    def batch(self) -> list[Planned]:
        chosen: list[Planned] = []
        while len(chosen) < _BATCH and sum(len(each.drawn.specimen) for each in chosen) < _BATCH_BYTES:
            if (name := min((n for n, own in self._waiting.items() if own), key=self._turn, default=None)) is None:
                break
            self._given[name] += 1
            planned = self._waiting[name].popleft()
            chosen.append(replace(planned, company=self._company(planned)))
        return chosen

    def _turn(self, name: str) -> float:
        seen, given, sample = self._verdicts[name], self._given[name], self._waiting[name][0].drawn
        if not seen:  # its first case may be under way
            rarity = _UNSUPPORTED if sample.lacking else _REFUSED if given else 1
        elif seen.keys() <= {"unsupported", "refused"}:
            # A partitioner may take other arguments.
            rarity = min(given + 1, _REFUSED) if seen["refused"] else _UNSUPPORTED
        else:
            rarity = _KNOWN_FAULT if seen["wrong"] + seen["unconfirmed"] + seen["crashed"] >= _OFTEN else 1
        return (given + 0.25) * rarity * sample.rarity

    def _company(self, planned: Planned) -> int:
        """By how often cases like it have failed so far."""
        own = self._verdicts[planned.drawn.operator]
        if planned.drawn.lacking and own.keys() <= set(_FAILURES):
            return 1
        like = self._by_kind[planned.neighbours if own else None]
        rate = max(_failures(own) / (own.total() + 1), (_failures(like) + 1) / (like.total() + 30))
        return max(1, min(_BATCH, int(_FAILING_SHARE / rate)))


def _failures(verdicts: Counter[CaseVerdict]) -> int:
    return sum(map(verdicts.__getitem__, _FAILURES))
