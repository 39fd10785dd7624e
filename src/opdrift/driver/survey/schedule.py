"""The order of a survey's cases: every operator early, and most time for those that the backend takes."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from opdrift.bundle.survey_folder import SurveyCase
from opdrift.core.survey import CaseVerdict, Drawn, Planned

_BATCH = 24
_BATCH_BYTES = 20_000_000
# How many cases of other operators pass for each one of an operator that has only ever been refused or unsupported,
# or whose fault has shown often enough.
_REFUSED, _UNSUPPORTED, _KNOWN_FAULT = 4, 12, 3
_OFTEN = 4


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
        self._verdicts[name][verdict] += 1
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
            chosen.append(replace(planned, apart=self._may_fail(planned)))
        return chosen

    def _turn(self, name: str) -> float:
        seen, given = self._verdicts[name], self._given[name]
        if not given:
            return 1.5 * bool(self._waiting[name][0].drawn.lacking)
        if not seen:  # its first case is under way
            return given * _REFUSED
        if seen.keys() <= {"unsupported", "refused"}:
            return given * (_REFUSED if seen["refused"] else _UNSUPPORTED)
        return given * (_KNOWN_FAULT if seen["wrong"] + seen["unconfirmed"] + seen["crashed"] >= _OFTEN else 1)

    def _may_fail(self, planned: Planned) -> bool:
        """Finding one failure in a batch costs about as much as lowering five cases on their own."""
        seen = self._verdicts[planned.drawn.operator]
        return 5 * (seen["crashed"] + seen["unsupported"]) > seen.total() if seen else bool(planned.drawn.lacking)
