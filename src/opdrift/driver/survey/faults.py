"""One target's results, with its cases grouped by fault."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from opdrift.bundle.survey_folder import FAULTS, Column, Survey, SurveyCase, SurveyFault
from opdrift.core.report import FAILURES, Finding, Report
from opdrift.core.survey import NEIGHBOURS, Planned, Trial, is_of_any_operator
from opdrift.core.words import counted

_MOST_CHECKED = 2
"""Of a fault's cases, until one gives a reproducer."""
_WAITING = "It has not been checked yet. Run the survey again to go on."


class Results:
    def __init__(self, column: Column, earlier: Survey) -> None:
        self.column = column
        self.cases = {case.id: case for case in earlier.cases if (case.target, case.precision) == column.key}
        self.faults = {fault.id: fault for fault in earlier.faults if (fault.target, fault.precision) == column.key}

    def add(self, planned: Planned, trial: Trial) -> None:
        drawn, name = planned.drawn, None
        if symptom := trial.symptom:
            digest = hashlib.sha256(repr((trial.verdict, symptom.op, symptom.needs, symptom.sign)).encode())
            label = re.sub(r"^aten\.|\.default$", "", symptom.op) or "any"
            name = re.sub(r"[^\w.-]", "_", "-".join((*self.column.key, label, digest.hexdigest()[:8])))
            # A wrong result counts only once its reproducer has shown it without opdrift.
            verdict = "unconfirmed" if trial.verdict == "wrong" else trial.verdict
            fresh = SurveyFault(name, *self.column.key, verdict, trial.op, symptom.needs, trial.message)
            fault = self.faults.get(name, replace(fresh, no_reproducer=_WAITING))
            self.faults[name] = replace(fault, cases=(*fault.cases, planned.id))
        self.cases[planned.id] = SurveyCase(
            planned.id,
            drawn.operator,
            *self.column.key,
            trial.verdict,
            planned.neighbours,
            drawn.call,
            drawn.arguments,
            trial.message,
            name,
        )

    def unchecked(self, fault: SurveyFault) -> list[str]:
        """The cases that may yet give the fault a reproducer, the plainest first."""
        if fault.reproducer or len(fault.checked) >= _MOST_CHECKED:
            return []
        names = (name for name in fault.cases if name not in fault.checked and name in self.cases)
        return sorted(names, key=lambda name: NEIGHBOURS.index(self.cases[name].neighbours))

    def checked(self, name: str, case: str, report: Report | str) -> None:
        """Takes the report of `check --reduce` on one of the fault's cases, or the reason for none."""
        fault = replace(self.faults[name], checked=(*self.faults[name].checked, case))
        if isinstance(report, str):
            self.faults[name] = replace(fault, no_reproducer=report)
            return
        crashed, bundle = fault.verdict == "crashed", f"{FAULTS}/{name}"
        own = {row.id for row in report.operators if row.op == fault.op}

        def fits(finding: Finding) -> bool:
            """A fault that any operator brings on has cases without its first operator."""
            anywhere = is_of_any_operator(fault.needs, finding.cause == "overflow")
            return finding.stage != "quantize" and (any(node.id in own for node in finding.nodes) if own else anywhere)

        wrong = filter(fits, report.findings)
        alike = [f for f in (report.findings if crashed else wrong) if (f.cause in FAILURES) == crashed]
        if (finding := next((f for f in alike if f.reproducer), alike[0] if alike else None)) is None:
            self.faults[name] = replace(fault, bundle=bundle, no_reproducer="A check of the case does not find it.")
            return
        script = finding.reproducer and f"{bundle}/{finding.reproducer}"
        self.faults[name] = replace(
            fault,
            verdict="wrong" if script and not crashed else fault.verdict,
            op=fault.op if own else finding.op or fault.op,
            summary=finding.summary,
            cause=finding.cause,
            faulty_pass=finding.faulty_pass,
            bundle=bundle,
            reproducer=script,
            bug_report=script and script.removesuffix(".py") + ".md",
            no_reproducer=None if script else f"There is no reproducer: {finding.no_reproducer}.",
        )

    def into(self, survey: Survey) -> Survey:
        """The survey with these results in place of the target's earlier ones."""
        key = self.column.key
        faults = [replace(fault, trigger=self._trigger(fault)) for fault in self.faults.values()]
        cases = map(self._judged, self.cases.values())
        return replace(
            survey,
            columns=tuple(({column.key: column for column in survey.columns} | {key: self.column}).values()),
            faults=(*(each for each in survey.faults if (each.target, each.precision) != key), *faults),
            cases=(*(each for each in survey.cases if (each.target, each.precision) != key), *cases),
        )

    def _judged(self, case: SurveyCase) -> SurveyCase:
        """A case has its fault's verdict, unless its own check has failed to show the wrong result."""
        if (fault := self.faults.get(case.fault or "")) is None:
            return case
        failed = fault.verdict == "wrong" and case.id in fault.checked[:-1]
        return replace(case, verdict="unconfirmed" if failed else fault.verdict)

    def _trigger(self, fault: SurveyFault) -> str:
        own = [self.cases[name] for name in fault.cases if name in self.cases]
        names = {case.operator for case in own}
        right = [case for case in self.cases.values() if case.operator in names and case.verdict == "right"]
        right = [case for case in right if case.neighbours == fault.needs]
        return trigger(own, right) if own else ""


def trigger(faulty: Sequence[SurveyCase], right: Sequence[SurveyCase]) -> str:
    """What tells the faulty cases from the right ones of the same operators."""
    count = f"its {counted(len(faulty), 'case')}"
    if not right:
        return f"No comparable case is right, so no argument can be told from {count}."
    beside = f"the {counted(len(right), 'right case')}"
    telling = {}
    for name in faulty[0].arguments:
        bad, good = (_values(cases, name) for cases in (faulty, right))
        if len(good) == 1 and not bad.keys() & good.keys() and len(bad) > 1:
            telling[name] = f"{name} is not {next(iter(good))}"
        elif len(bad) == 1 and not bad.keys() & good.keys():
            telling[name] = f"{name} is {next(iter(bad))}"
    if telling:
        return f"In {count}, and in none of {beside}: {'; '.join(telling.values())}."
    shared = {name: value for name, value in faulty[0].arguments.items() if len(_values(faulty, name)) == 1}
    shared = {name: value for name, value in shared.items() if len(_values([*faulty, *right], name)) > 1}
    alike = sum(shared.items() <= case.arguments.items() for case in right)
    if not shared:
        return f"No argument tells {count} from {beside}."
    values = " and ".join(f"{name} is {value}" for name, value in shared.items())
    return f"In {count}, and in {alike or 'none'} of {beside}: {values}."


def _values(cases: Iterable[SurveyCase], name: str) -> dict[str, None]:
    return dict.fromkeys(case.arguments.get(name, "left out") for case in cases)
