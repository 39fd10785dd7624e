"""From nodes of a later graph to the exported operators that they were made of, and from repeated faults to one."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from opdrift.core.report import Stage
from opdrift.core.words import off_by
from opdrift.engine.diagnose.case import Fault
from opdrift.engine.diagnose.replay import Replay
from opdrift.engine.graph import metrics, operators, sums
from opdrift.engine.graph.ir import Graph, Node, Ref, mapped
from opdrift.engine.record.data import Recording

_MOST_TESTED = 8


def origins(graph: Graph, names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(origin for name in names for origin in graph.nodes[name].origin))


def nearest_origin(graph: Graph, name: str) -> tuple[str, ...]:
    """The operator that made a value or, for an input or a constant, the first that reads it."""
    node = graph.nodes[name]
    while not node.origin and node.reads:
        node = graph.nodes[node.reads[0]]
    while not node.origin and graph.readers[node.name]:
        node = graph.readers[node.name][0]
    return node.origin


def maker(recording: Recording, graph: Graph, name: str) -> str | None:
    """The operator that computed a value's numbers, and not a reshape or an idle dropout that only handed them on."""
    node = graph.nodes[name]
    while node.reads and not any(recording.sites[n].computing for n in node.origin if n in recording.sites):
        node = graph.nodes[node.reads[0]]
    return next(iter(to_blame(recording, node.origin or nearest_origin(graph, name))), None)


def to_blame(recording: Recording, ids: Iterable[str]) -> tuple[str, ...]:
    """The computing operators among these, the one with the most arithmetic first."""
    known = [name for name in ids if name in recording.sites]
    chosen = [name for name in known if recording.sites[name].computing] or known
    graph = recording.exported
    weight: Mapping[str, tuple[bool, bool, int, bool]] = {
        origin: (
            node.name in graph.varying,
            not operators.is_move(node.target),
            sums.terms(node, graph),
            _adds_up(node),
        )
        for node in graph.calls
        for origin in node.origin
        if origin in chosen
    }
    return tuple(sorted(chosen, key=lambda name: weight.get(name, (False, False, 0, False)), reverse=True))


def _adds_up(node: Node) -> bool:
    return operators.kind(node.target) in ("reduce", "softmax", "norm") and "batch" not in node.target


def faults_of(replay: Replay, stage: Stage, recording: Recording) -> list[Fault]:
    faults = []
    for outcome in replay.outcomes:
        if outcome.mismatch is not None:
            ids = origins(replay.graph, outcome.segment.nodes) or nearest_origin(replay.graph, outcome.segment.end)
            mismatch, spec = outcome.mismatch, replay.graph.nodes[outcome.segment.end].spec
            summary, cause = off_by(outcome.deviation), None
            if found := outcome.deviation.error is None and metrics.unlike(mismatch.expected, mismatch.actual, spec):
                summary, cause = (
                    f"Gives {found.actual} where the reference, on the same inputs, {found.expected}.",
                    found.cause,
                )
            faults.append(
                Fault(stage, to_blame(recording, ids), summary, outcome.deviation, outcome.sample, mismatch, cause)
            )
    return faults


def undefined(replay: Replay, recording: Recording) -> list[str]:
    """The operators whose result is NaN in places in the reference, in running order."""
    segments = sorted(replay.undefined, key=lambda segment: replay.graph.position[segment.end])
    first = (name for each in segments for name in to_blame(recording, origins(replay.graph, each.nodes))[:1])
    return list(dict.fromkeys(first))


def distinct(faults: Iterable[Fault]) -> list[Fault]:
    """One fault for each stage and set of operators, the most harmful first."""
    kept: dict[object, Fault] = {}
    for fault in sorted(faults, key=_kept_db):
        kept.setdefault((fault.stage, frozenset(fault.ids), fault.source), fault)
    return list(kept.values())


def _kept_db(fault: Fault) -> tuple[float, float]:
    own = fault.deviation.sqnr_db if fault.deviation else 0
    return own if fault.alone_db is None else fault.alone_db, own


def merged(recording: Recording, faults: list[Fault]) -> list[Fault]:
    """The faults, worst first, with each repetition moved into the `others` of the worst of its kind."""
    calls = {name: node for node in recording.exported.calls for name in node.origin}

    def call(name: str) -> object:
        site, node = recording.sites[name], calls.get(name)
        # The same line can be wrong in two ways, if it is given other arguments.
        literals = mapped((node.args, dict(node.kwargs)), lambda a: None if isinstance(a, Ref) else a) if node else ()
        return site.op, site.source, re.sub(r"\d+", "", site.module), repr(literals)

    kinds: dict[object, list[Fault]] = {}
    for number, fault in enumerate(faults):
        traced = fault.ids and all(name in recording.sites and recording.sites[name].source for name in fault.ids)
        kinds.setdefault((fault.stage, fault.cause, *map(call, fault.ids)) if traced else number, []).append(fault)
    return [_joined(*same) for same in kinds.values()]


def _joined(worst: Fault, *others: Fault) -> Fault:
    step = min((fault.step for fault in (worst, *others) if fault.step is not None), default=None)
    group = tuple(dict.fromkeys(name for fault in (worst, *others) for name in fault.group))
    return replace(worst, others=others, step=step, group=group)


def by_cause(recording: Recording, fault: Fault, explained: Callable[[Fault], Fault]) -> list[Fault]:
    """The fault with its cause. A repetition that turns out to have another is a fault of its own."""
    worst = explained(fault)
    if fault.cause is not None:  # it was part of the key, or narrowing found it
        return [worst]
    tested = [explained(other) for other in fault.others[:_MOST_TESTED]]
    alike = (*(other for other in tested if other.cause == worst.cause), *fault.others[_MOST_TESTED:])
    return [replace(worst, others=alike), *merged(recording, [other for other in tested if other.cause != worst.cause])]


def narrowed_alike(before: Fault, after: Fault) -> Fault:
    """Narrowing drops or reorders a fault's operators. Its repetitions follow."""
    if not after.others or not set(after.ids) <= set(before.ids):
        return after
    kept = [before.ids.index(name) for name in after.ids]
    return replace(after, others=tuple(replace(o, ids=tuple(o.ids[n] for n in kept)) for o in before.others))


def maker_of(recording: Recording, value: str) -> tuple[str, ...]:
    """The one operator to name for a value of the exported graph."""
    return to_blame(recording, nearest_origin(recording.exported, value))[:1]
