"""What differs between two surveys. Only a new fault makes the later one worse."""

from dataclasses import dataclass

from opdrift.bundle.survey_folder import Survey, SurveyCase, SurveyFault

_FAULTY = ("wrong", "crashed")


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


def between(before: Survey, after: Survey) -> SurveyChanges:
    then, now = _by_id(before), _by_id(after)
    earlier = {fault.id for fault in before.faults}
    new, known, gone, not_tried = (list[FaultChange]() for _ in range(4))
    for fault in (fault for fault in after.faults if fault.verdict in _FAULTY):
        tried = _tried(fault, then)
        if healthy := [case for case in tried if case.fault is None and case.verdict in ("right", "lossy", "refused")]:
            new.append(FaultChange(fault, f"The case {healthy[0].id} was {healthy[0].verdict} before."))
        elif fault.id in earlier or any(case.fault for case in tried):
            known.append(FaultChange(fault, ""))
        else:
            was = f"The case {tried[0].id} was {tried[0].verdict} before." if tried else None
            new.append(FaultChange(fault, was or "The earlier survey tried none of its cases."))
    later = {fault.id for fault in after.faults}
    for fault in (fault for fault in before.faults if fault.verdict in _FAULTY and fault.id not in later):
        tried = _tried(fault, now)
        if not tried:
            not_tried.append(FaultChange(fault, "The later survey tried none of its cases."))
        elif not any(case.fault for case in tried):
            verdicts = " or ".join(dict.fromkeys(case.verdict for case in tried))
            gone.append(FaultChange(fault, f"Of its {len(fault.cases)} case(s), {len(tried)} ran again: {verdicts}."))
    return SurveyChanges(tuple(new), tuple(known), tuple(gone), tuple(not_tried))


def _by_id(survey: Survey) -> dict[tuple[str, str, str], SurveyCase]:
    return {(case.target, case.precision, case.id): case for case in survey.cases}


def _tried(fault: SurveyFault, cases: dict[tuple[str, str, str], SurveyCase]) -> list[SurveyCase]:
    return [case for name in fault.cases if (case := cases.get((fault.target, fault.precision, name)))]
