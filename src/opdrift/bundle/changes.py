"""What changed from one check of a model to another, and whether that is a regression.

Operators are paired by where they come from, never by their values. Ids count operators of a kind, so one new layer
renames all after it, and lines move with every edit above them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Literal

from opdrift.bundle import figures
from opdrift.bundle.figures import Allowed, FigureChange
from opdrift.bundle.status import Level, OperatorStatus, statuses
from opdrift.core import words
from opdrift.core.report import STAGES, Deviation, Finding, NodeId, Operator, Report, gaps
from opdrift.core.thresholds import ABOUT_EQUAL_DB, ROUNDING_DB, ROUNDING_ERROR

DEFAULT_MAX_DROP = ABOUT_EQUAL_DB

Fate = Literal["new", "worse", "revealed", "kept", "unchecked", "gone"]
FATES: tuple[Fate, ...] = ("new", "worse", "revealed", "kept", "unchecked", "gone")

Key = Callable[[Operator], Hashable | None]


class Unrelated(Exception):
    """The checks are not of one model. The message says how that shows."""


@dataclass(frozen=True)
class FindingChange:
    fate: Fate
    """`revealed`: the first check stopped before it could see it. `unchecked`: the second did not look there."""
    before: Finding | None
    after: Finding | None


@dataclass(frozen=True)
class OperatorChange:
    before: Operator
    after: Operator


@dataclass(frozen=True)
class OutputChange:
    index: int
    before_sqnr_db: float
    after_sqnr_db: float


@dataclass(frozen=True)
class Difference:
    regressions: tuple[str, ...]
    """A sentence for each reason to fail."""
    findings: tuple[FindingChange, ...]
    outputs: tuple[OutputChange, ...]
    operators: tuple[OperatorChange, ...]
    """Those whose local error changed, the gravest first."""
    matched: int
    notes: tuple[str, ...]
    measures: tuple[FigureChange, ...] = ()
    costs: tuple[FigureChange, ...] = ()


def between(before: Report, after: Report, allowed: Allowed = Allowed()) -> Difference:  # noqa: B008
    """Without `max_drop`, outputs are judged only where target and precision are the same."""
    max_drop, measures = allowed.max_drop, tuple(figures.measures(before, after))
    ours, theirs = ({status.node: status for status in statuses(report)} for report in (before, after))
    pairs = _pairs(before, after, ours, theirs)
    matched = [
        (ours[_node(o)], theirs[pairs[_node(o)]]) for o in before.operators if _node(o) in pairs and after.operators
    ]
    _require_one_model(before, after, len(matched))
    limit = DEFAULT_MAX_DROP if max_drop is None else max_drop
    alike = (before.recipe.target, before.recipe.precision) == (after.recipe.target, after.recipe.precision)
    judged = alike or max_drop is not None
    unseen = {name for name, other in pairs.items() if theirs[other].level is Level.UNSEEN}
    findings = sorted(
        _findings(before, after, pairs, unseen, limit if judged else math.inf), key=lambda c: FATES.index(c.fate)
    )
    outputs = [OutputChange(a.index, a.sqnr_db, b.sqnr_db) for a, b in zip(before.outputs, after.outputs, strict=False)]
    dropped = [output for output in outputs if _drop(output.before_sqnr_db, output.after_sqnr_db) > limit]
    if max_drop is None and any(each.name == words.KL and each.allowed for each in measures):
        dropped = [output for output in dropped if output is not outputs[0]]  # the decibels of logits say little
    costs = tuple(figures.costs(before, after, allowed))
    changed = sorted((pair for pair in matched if _changed(*pair)), key=lambda pair: _gravity(*pair), reverse=True)
    notes = list(_notes(before, after, matched))
    if dropped and not judged:
        notes.append("Across targets or precisions a lower SQNR is no regression, unless --max-drop is given.")
    unjudged = (each for each in measures if each.allowed is None and each.before != each.after)
    if names := ", ".join(each.name for each in unjudged if each.name != words.KL_TAIL):
        notes.append(f"Not judged: {names}. That takes at least 4 samples, and for your own measure a goal.")
    if unknown := figures.unknown_costs(before, after, allowed):
        notes.append(f"A limit was not applied, since A or B does not know its {' or '.join(unknown)}.")
    worse = (figures.in_words(each) for each in (*measures, *costs) if each.worse)
    return Difference(
        regressions=(*_regressions(before, after, findings, dropped if judged else []), *worse),
        findings=tuple(findings),
        outputs=tuple(outputs),
        operators=tuple(OperatorChange(a.operator, b.operator) for a, b in changed),
        matched=len(matched),
        notes=tuple(notes),
        measures=measures,
        costs=costs,
    )


def _pairs(
    before: Report, after: Report, ours: Mapping[NodeId, OperatorStatus], theirs: Mapping[NodeId, OperatorStatus]
) -> dict[NodeId, NodeId]:
    pairs = _paired(before.operators, after.operators) if before.operators and after.operators else {}
    # The operators that only a finding names, as after a crash, have no neighbours to be counted among.
    taken = set(pairs.values())
    left = [status.operator for name, status in ours.items() if name not in pairs and status.findings]
    right = [status.operator for name, status in theirs.items() if name not in taken and status.findings]
    return pairs | _paired(left, right)


def _require_one_model(before: Report, after: Report, matched: int) -> None:
    sizes = len(before.operators), len(after.operators)
    if all(sizes):
        if 2 * matched <= max(sizes) and not (matched == min(sizes) and _stem(before) == _stem(after)):
            raise Unrelated(f"they share {matched} of their {sizes[0]} and {sizes[1]} operators")
    elif _stem(before) != _stem(after) and _files(before).isdisjoint(_files(after)):
        raise Unrelated(f"{before.model} and {after.model} have neither a name nor a listed operator in common")


def _stem(report: Report) -> str:
    return PureWindowsPath(report.model).stem


def _files(report: Report) -> set[str]:
    sources = [*(o.source for o in report.operators), *(source for f in report.findings for source in f.source)]
    return {PureWindowsPath(source.file).name for source in sources if source}


def _findings(
    before: Report, after: Report, pairs: Mapping[NodeId, NodeId], unseen: set[NodeId], limit: float
) -> Iterator[FindingChange]:
    met: set[int] = set()
    for finding in after.findings:
        # One finding on a segment may come back as one for each of its operators, or the other way round.
        same = [n for n, old in enumerate(before.findings) if _same(old, finding, pairs)]
        met.update(same)
        if not same:
            yield FindingChange("revealed" if _stopped_short(before, after, finding) else "new", None, finding)
            continue
        old = before.findings[same[0]]
        drop = _drop(old.deviation.sqnr_db, finding.deviation.sqnr_db) if old.deviation and finding.deviation else 0
        yield FindingChange("worse" if drop > limit else "kept", old, finding)
    for old in (finding for number, finding in enumerate(before.findings) if number not in met):
        if _is_failure(before, old):
            looked = bool(after.outputs)
        else:
            hidden = old.stage == "backend" and not unseen.isdisjoint(old.all_nodes)
            looked = old.stage not in after.not_checked and not hidden
        yield FindingChange("gone" if looked else "unchecked", old, None)


def _same(old: Finding, new: Finding, pairs: Mapping[NodeId, NodeId]) -> bool:
    if old.stage != new.stage or (old.cause == "crash") != (new.cause == "crash"):
        return False
    if old.nodes or new.nodes:
        return any(pairs.get(name) in new.all_nodes for name in old.all_nodes)
    places = [{(source.function, source.text or source.line) for source in f.source} for f in (old, new)]
    return places[0] == places[1]


def _is_failure(report: Report, finding: Finding) -> bool:
    return report.verdict == "error" and finding.deviation is None


def _stopped_short(before: Report, after: Report, finding: Finding) -> bool:
    """Whether the first check ended too early to meet this finding of the second."""
    if before.outputs or not before.findings:
        return False
    if _is_failure(after, finding):
        return STAGES.index(finding.stage) > max(STAGES.index(old.stage) for old in before.findings)
    return finding.stage in before.not_checked


def _drop(before_db: float, after_db: float) -> float:
    return min(before_db, ROUNDING_DB) - min(after_db, ROUNDING_DB)


def _changed(before: OperatorStatus, after: OperatorStatus) -> bool:
    old, new = before.operator.local, after.operator.local
    if old is None or new is None:
        return old is not new
    if _wrong(old) != _wrong(new) or (old.error is None) != (new.error is None):
        return True
    if old.error is None or new.error is None:
        return False
    if old.unit != new.unit:
        return abs(_drop(old.sqnr_db, new.sqnr_db)) > DEFAULT_MAX_DROP
    least, most = sorted((old.error, new.error))
    return most > max(2 * least, ROUNDING_ERROR) if old.unit == "relative" else most > least


def _wrong(local: Deviation) -> bool:
    return local.error is None or (local.tolerance is not None and local.error > local.tolerance)


def _gravity(before: OperatorStatus, after: OperatorStatus) -> tuple[Level, float]:
    old, new = before.operator.local, after.operator.local
    return max(before.level, after.level), abs(_drop(old.sqnr_db, new.sqnr_db)) if old and new else 0


def _regressions(
    before: Report, after: Report, findings: list[FindingChange], dropped: list[OutputChange]
) -> Iterator[str]:
    if before.outputs and not after.outputs:
        yield "the check no longer runs to its end"
    elif (before.complete or before.outputs) and len(gaps(after)) > len(gaps(before)):
        state = "no longer complete" if before.complete else "less complete"
        yield f"the check is {state}: {' and '.join(gap.reason for gap in gaps(after))}"
    if after.outputs and (lost := [name for name in figures.taken(before) if name not in figures.taken(after)]):
        yield f"{' and '.join(lost)} is no longer measured"
    if new := sum(change.fate == "new" for change in findings):
        yield words.counted(new, "new finding")
    if worse := sum(change.fate == "worse" for change in findings):
        yield f"{words.counted(worse, 'finding')} got worse"
    for output in dropped:
        was, now = words.decibels(output.before_sqnr_db), words.decibels(output.after_sqnr_db)
        yield f"output {output.index} fell from {was} to {now}"


def _notes(before: Report, after: Report, matched: list[tuple[OperatorStatus, OperatorStatus]]) -> Iterator[str]:
    """What makes the two checks less than comparable."""
    only = len(before.operators) - len(matched), len(after.operators) - len(matched)
    if matched and any(only):
        yield f"The models are not quite the same: {words.counted(only[0], 'operator')} only in A, {only[1]} only in B."
    yield from () if before.complete else words.incomplete(gaps(after), "Like A, B")
    if lost := sum(a.operator.compared and not b.operator.compared for a, b in matched):
        yield f"B did not compare {words.counted(lost, 'operator')} that A compared."
    if after.outputs and (stages := [stage for stage in after.not_checked if stage not in before.not_checked]):
        yield f"Stages that A checked and B did not: {', '.join(stages)}."
    if before.outputs and after.outputs and len(before.outputs) != len(after.outputs):
        yield f"A has {words.counted(len(before.outputs), 'output')} and B {len(after.outputs)}, paired in order."
    if before.samples and after.samples and before.samples != after.samples:
        yield f"A ran {words.counted(before.samples, 'sample')} and B {after.samples}."
    elif before.data and after.data and before.data != after.data:
        yield "A and B had different samples or text, so any change may be the data's."
    if before.tolerances != after.tolerances:
        yield "The checks were given different tolerances."


def _node(operator: Operator) -> NodeId:
    return NodeId(operator.method, operator.id)


def _code(operator: Operator) -> Hashable | None:
    source = operator.source
    return (operator.op, source.function, source.text) if source and source.text else None


def _place(operator: Operator) -> Hashable | None:
    source = operator.source
    return (operator.op, operator.module, PureWindowsPath(source.file).name, source.line) if source else None


def _function(operator: Operator) -> Hashable | None:
    """Every model has a top module with a `forward`, so there the file must be the same too."""
    file = PureWindowsPath(operator.source.file).name if operator.source and not operator.module else ""
    return operator.op, operator.module, file


# From the surest to the loosest: as written, with a renamed module, with an edited line, with a moved and edited one.
_KEYS: tuple[Key, ...] = (lambda o: _code(o) and (_code(o), o.module), _code, _place, _function)


def _paired(before: Sequence[Operator], after: Sequence[Operator]) -> dict[NodeId, NodeId]:
    """For each operator that both checks have, its name in the second by its name in the first."""
    if [(_node(o), o.op, o.module) for o in before] == [(_node(o), o.op, o.module) for o in after]:
        return {_node(operator): _node(operator) for operator in before}
    found: dict[NodeId, NodeId] = {}
    for key in _KEYS:
        taken = set(found.values())
        theirs = _grouped([operator for operator in after if _node(operator) not in taken], key)
        for shared, ours in _grouped([operator for operator in before if _node(operator) not in found], key).items():
            others = theirs.get(shared, [])
            # A loop that got longer keeps its first rounds. Under a looser key, unequal numbers leave the pairs open.
            if len(ours) == len(others) or key is _KEYS[0]:
                found |= dict(zip(ours, others, strict=False))
    return found


def _grouped(operators: list[Operator], key: Key) -> dict[Hashable, list[NodeId]]:
    groups: dict[Hashable, list[NodeId]] = defaultdict(list)
    for operator in operators:
        if (value := key(operator)) is not None:
            groups[operator.method, value].append(_node(operator))
    return groups
