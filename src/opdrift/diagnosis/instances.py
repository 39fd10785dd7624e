"""One fault that repeats, say in every layer, is one finding."""

import re
from collections.abc import Callable
from dataclasses import replace

from opdrift.diagnosis.case import Fault
from opdrift.graph.ir import Ref, mapped
from opdrift.recording.data import Recording

_MOST_TESTED = 8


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
