"""A survey's results, and the changes between two: in a terminal, and as index.html."""

from collections import Counter
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from rich.console import Console

from opdrift.bundle.survey_changes import SurveyChanges
from opdrift.bundle.survey_folder import Column, Survey, SurveyCase, SurveyFault
from opdrift.core.survey import VERDICTS, CaseVerdict, Neighbours
from opdrift.core.words import counted
from opdrift.render import html
from opdrift.render.terminal import line

MEANINGS: dict[CaseVerdict, str] = {
    "right": "right",
    "wrong": "wrong",
    "crashed": "crashed",
    "refused": "refused by the partitioner",
    "unsupported": "unsupported by ExecuTorch",
    "lossy": "lost to quantization",
    "unconfirmed": "unconfirmed",
}
_PLACES: dict[Neighbours, str] = {
    "alone": "",
    "after-conv": "after a convolution",
    "conv-and-relu": "between a convolution and a ReLU",
    "before-relu": "before a ReLU",
    "before-clamp": "before a clamp",
    "large": "on large values",
    "constants": "with constant operands",
    "channels-last": "on a channels-last input",
    "read-twice": "with its result read twice",
}
_WORST_FIRST: tuple[CaseVerdict, ...] = ("wrong", "crashed", "unconfirmed", "lossy", "right", "refused", "unsupported")
_STYLES = {"wrong": "bold red", "crashed": "bold yellow"}


def title(fault: SurveyFault) -> str:
    others = len({name.partition("/")[0] for name in fault.cases}) - 1
    return " ".join(filter(None, (fault.op, f"and {others} more" * (others > 0), _PLACES[fault.needs])))


def tally(survey: Survey, column: Column) -> str:
    counts = survey.counts(column)
    names = {case.operator for case in survey.cases if (case.target, case.precision) == column.key}
    parts = ", ".join(f"{counts[verdict]:,} {MEANINGS[verdict]}" for verdict in VERDICTS if counts[verdict])
    left = f" {column.left:,} more were not tried; run the survey again to go on." * bool(column.left)
    left = f" The survey was interrupted.{left}" if column.interrupted else left
    return f"{counted(counts.total(), 'case')} of {counted(len(names), 'operator')}{': ' * bool(parts)}{parts}.{left}"


def _ordered(faults: Iterable[SurveyFault]) -> list[SurveyFault]:
    return sorted(
        faults, key=lambda fault: (_WORST_FIRST.index(fault.verdict), fault.target, fault.precision, fault.op)
    )


def _details(fault: SurveyFault, folder: str) -> Iterator[str]:
    yield fault.summary + (f" Cause: {fault.cause}." if fault.cause and fault.verdict != "crashed" else "")
    yield fault.trigger
    yield f"Reproducer: {folder}/{fault.reproducer}" if fault.reproducer else fault.no_reproducer or ""


def _show_fault(out: Console, fault: SurveyFault, details: Iterable[str]) -> None:
    verdict = fault.verdict.upper(), _STYLES.get(fault.verdict, "bold")
    out.print(line(verdict, f"  {fault.target} {fault.precision}  ", (title(fault), "bold")))
    for text in filter(None, details):
        out.print(line(f"   {text}"))


def show(out: Console, survey: Survey, folder: str, page: str) -> None:
    for fault in _ordered(survey.faults):
        _show_fault(out, fault, _details(fault, folder))
    if survey.faults:
        out.print()
    for column in survey.columns:
        out.print(line((f"{column.target} {column.precision}: ", "bold"), tally(survey, column)))
    out.print(line(f"Page: {folder}/{page}"))


def show_changes(out: Console, changes: SurveyChanges, folder: str) -> None:
    """`folder` is that of the later survey."""
    for heading, listed in (("New", changes.new), ("Gone", changes.gone), ("Not judged again", changes.not_tried)):
        if listed:
            out.print(line((f"{heading}:", "bold")))
        for change in listed:
            more = _details(change.fault, folder) if listed is changes.new else ()
            _show_fault(out, change.fault, (change.evidence, *more))
    for case in changes.broken:
        out.print(
            line(("BROKEN", "bold red"), f"  {case.target} {case.precision}  {case.id} was right: {case.message}")
        )
    counts = f"{len(changes.known)} known, {len(changes.gone)} gone, {len(changes.not_tried)} not judged again"
    out.print(line((f"{counted(len(changes.new), 'new fault')}; {counts}.", "bold red" if changes.worse else "")))


def _counts(results: Iterable[SurveyCase | SurveyFault]) -> dict[CaseVerdict, int]:
    seen = Counter(result.verdict for result in results)
    return {verdict: seen[verdict] for verdict in _WORST_FIRST if seen[verdict]}


def _rank(results: Iterable[SurveyCase | SurveyFault]) -> str:
    """The numbers by which the page sorts a cell: how many are wrong, then how many crashed, and so on."""
    counts = _counts(results)
    return " ".join(str(counts.get(verdict, 0)) for verdict in _WORST_FIRST)


def page(survey: Survey) -> bytes:
    from opdrift.render.html import document  # most commands never need Jinja

    cells: dict[str, dict[tuple[str, str], list[SurveyCase]]] = {operator: {} for operator in survey.operators}
    for case in survey.cases:
        cells.setdefault(case.operator, {}).setdefault((case.target, case.precision), []).append(case)
    by_id = {(case.target, case.precision, case.id): case for case in survey.cases}
    targets = (" ".join(column.key) for column in survey.columns)
    text = document.fill(
        "survey.html",
        ["results"],
        survey=survey,
        faults=_ordered(survey.faults),
        # After --ops, hundreds of untried operators would bury the few that were asked for.
        cells=sorted(cells.items(), key=lambda pair: (not pair[1], pair[0].casefold())),
        untried=sum(not columns for columns in cells.values()),
        cases_of=lambda fault: [by_id[k] for n in fault.cases if (k := (fault.target, fault.precision, n)) in by_id],
        targets={target: target for target in targets},
        verdicts=dict(MEANINGS.items(), untried="untried"),
        fault_verdicts={verdict: MEANINGS[verdict] for verdict in _counts(survey.faults)},
        counts=_counts,
        rank=_rank,
        tally=tally,
        title=title,
        counted=counted,
        places=_PLACES,
        link=quote,
        report=html.FILE,
    )
    return text.encode(errors="backslashreplace")
