"""How each operator came out of a check, in the terms that the page, the overlay, the tables and `diff` share."""

from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum

from opdrift.core.report import NodeId, Operator, Report


class Level(IntEnum):
    """In the order in which they deserve a look."""

    EXACT = 0
    SMALL = 1
    """At most half of the tolerance."""
    WITHIN = 2
    UNSEEN = 3
    BEYOND = 4
    """In a segment that is wrong, but not itself to blame."""
    BLAMED = 5


@dataclass(frozen=True)
class OperatorStatus:
    operator: Operator
    level: Level
    findings: tuple[int, ...]
    """The numbers of the findings that blame it, from 1."""

    @property
    def node(self) -> NodeId:
        return NodeId(self.operator.method, self.operator.id)

    @property
    def label(self) -> str:
        if self.findings:
            return f"finding {', '.join(map(str, self.findings))}"
        if self.level is Level.BEYOND:
            return "in a wrong segment"
        if self.level is Level.UNSEEN:
            size = self.operator.segment_size
            return f"not compared (segment of {size})" if self.operator.local and size > 1 else "not compared"
        return "exact" if self.level is Level.EXACT else "within tolerance"


def statuses(report: Report) -> list[OperatorStatus]:
    """The report's operators in running order, then any other that a finding blames, such as a reshape."""
    blamed: dict[NodeId, list[int]] = defaultdict(list)
    operators = {NodeId(operator.method, operator.id): operator for operator in report.operators}
    for number, finding in enumerate(report.findings, 1):
        for position, node in enumerate(finding.all_nodes):
            blamed[node].append(number)
            # A finding describes only its first operator.
            source = finding.source[0] if finding.source and position == 0 else None
            op, module = (finding.op or "", finding.module) if position == 0 else ("", "")
            operators.setdefault(node, Operator(node.method, node.id, op, module, source))
    return [
        OperatorStatus(operator, Level.BLAMED if node in blamed else _level(operator), tuple(blamed.get(node, ())))
        for node, operator in operators.items()
    ]


def _level(operator: Operator) -> Level:
    local = operator.local
    if local is None:
        return Level.UNSEEN
    if local.error is None or (local.tolerance is not None and local.error > local.tolerance):
        return Level.BEYOND
    if not operator.compared:
        return Level.UNSEEN
    if local.error == 0:
        return Level.EXACT
    return Level.SMALL if 2 * local.error <= (local.tolerance or 0) else Level.WITHIN
