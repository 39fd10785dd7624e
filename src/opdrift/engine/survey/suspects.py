"""Where a run of many cases has failed. That only tells which to try apart, so it may be a guess."""

import re

from opdrift.core.errors import chain_of, frames_of
from opdrift.engine.execute.trace import Tracer
from opdrift.engine.graph.ir import DELEGATE, Node
from opdrift.engine.record.data import Recording


def of_run(error: BaseException, recording: Recording) -> tuple[str, ...]:
    """The ids of the exported operators that were running, or that have no kernel. A delegate gives all of its own."""
    lowered, found = recording.lowered, list[str]()
    for node in _being_traced(error) or _named_by_runtime(str(chain_of(error)[-1]), recording):
        inside = recording.partitions[lowered.constants[node.reads[0]]].graph.calls if node.target == DELEGATE else ()
        found += (name for each in inside or [node] for name in each.origin)
    return tuple(dict.fromkeys(found))


def _being_traced(error: BaseException) -> list[Node]:
    return [frame.f_locals["node"] for frame in frames_of(error) if frame.f_code is Tracer.call.__code__][:1]


def _named_by_runtime(message: str, recording: Recording) -> list[Node]:
    calls, emitted = recording.lowered.calls, recording.emitted
    if failed := re.search(r"failed at instruction (?:\d+:)?(\d+)", message):
        later = [node for node in calls if node.name in emitted and emitted[node.name].instructions > int(failed[1])]
        return sorted(later, key=lambda node: emitted[node.name].instructions)[:1]
    missing = re.findall(r"kernel '(\w+)::(\w+)\S*' not found", message)
    return [node for node in calls if tuple(node.target.split(".")[:2]) in missing]
