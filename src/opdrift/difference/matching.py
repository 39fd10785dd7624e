"""Pairs the operators of two checks by where they come from, never by their values.

Ids count operators of a kind, so one new layer renames all after it. Lines move with every edit above them.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import PureWindowsPath

from opdrift.report import NodeId, Operator

Key = Callable[[Operator], Hashable | None]


def node(operator: Operator) -> NodeId:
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


def pairs(before: Sequence[Operator], after: Sequence[Operator]) -> dict[NodeId, NodeId]:
    """For each operator that both checks have, its name in the second by its name in the first."""
    if [(node(o), o.op, o.module) for o in before] == [(node(o), o.op, o.module) for o in after]:
        return {node(operator): node(operator) for operator in before}
    found: dict[NodeId, NodeId] = {}
    for key in _KEYS:
        taken = set(found.values())
        theirs = _grouped([operator for operator in after if node(operator) not in taken], key)
        for shared, ours in _grouped([operator for operator in before if node(operator) not in found], key).items():
            others = theirs.get(shared, [])
            # A loop that got longer keeps its first rounds. Under a looser key, unequal numbers leave the pairs open.
            if len(ours) == len(others) or key is _KEYS[0]:
                found |= dict(zip(ours, others, strict=False))
    return found


def _grouped(operators: list[Operator], key: Key) -> dict[Hashable, list[NodeId]]:
    groups: dict[Hashable, list[NodeId]] = defaultdict(list)
    for operator in operators:
        if (value := key(operator)) is not None:
            groups[operator.method, value].append(node(operator))
    return groups
