"""What differs between two surveys. Only a new fault makes the later one worse."""

from dataclasses import dataclass

from opdrift.bundle.survey_folder import Survey, SurveyCase, SurveyFault

_FINE = ("right", "lossy", "refused")


@dataclass(frozen=True)
class FaultChange:
    fault: SurveyFault
    evidence: str


@dataclass(frozen=True)
class SurveyChanges:
    new: tuple[FaultChange, ...]
    known: tuple[FaultChange, ...]
    gone: tuple[FaultChange, ...]
    not_tried: tuple[FaultChange, ...]
    """Faults of the earlier survey on which the later one says nothing."""
    broken: tuple[SurveyCase, ...]
    """Cases that were right, and now fail outside the backend."""

    @property
    def worse(self) -> bool:
        return bool(self.new or self.broken)


def between(before: Survey, after: Survey) -> SurveyChanges:
    pairs = _pairs(before, after)
    earlier, later = ({fault.id for fault in survey.faults} for survey in (before, after))
    new, known, gone, not_tried = (list[FaultChange]() for _ in range(4))
    for fault in after.faults:
        tried = [old for old, case in pairs if case.fault == fault.id]
        if fine := [case for case in tried if case.verdict in _FINE]:
            new.append(FaultChange(fault, f"The case {fine[0].id} was {fine[0].verdict} before."))
        # A vendor's message may have changed, or a cause may have been found.
        elif fault.id in earlier or any(
            c.fault and (c.verdict == "crashed") == (fault.verdict == "crashed") for c in tried
        ):
            known.append(FaultChange(fault, ""))
        else:
            was = f"The case {tried[0].id} was {tried[0].verdict} before." if tried else None
            new.append(FaultChange(fault, was or "The earlier survey tried none of its cases."))
    for fault in (fault for fault in before.faults if fault.id not in later):
        tried = [case for old, case in pairs if old.fault == fault.id]
        verdicts = " or ".join(dict.fromkeys(case.verdict for case in tried))
        change = FaultChange(fault, f"Its cases are now {verdicts}." if tried else "None of its cases was tried again.")
        if not any(case.fault for case in tried):
            (gone if tried and all(case.verdict in _FINE for case in tried) else not_tried).append(change)
    broken = (case for old, case in pairs if (old.verdict, case.verdict) == ("right", "unsupported"))
    return SurveyChanges(tuple(new), tuple(known), tuple(gone), tuple(not_tried), tuple(broken))


def _pairs(before: Survey, after: Survey) -> list[tuple[SurveyCase, SurveyCase]]:
    """The cases that both have judged by the same tolerances, on the same call and values."""
    limits = {column.key: column.tolerances for column in before.columns}
    alike = {c.key for c in after.columns if limits.get(c.key) == c.tolerances and before.seed == after.seed}
    then = {(case.target, case.precision, case.id, case.call): case for case in before.cases}
    found = ((then.get((case.target, case.precision, case.id, case.call)), case) for case in after.cases)
    return [(old, case) for old, case in found if old and (case.target, case.precision) in alike]
