"""Names the two tensors that a memory plan lets overlap while both are in use."""

from opdrift.diagnosis import blame, metrics
from opdrift.diagnosis.case import Fault, Mismatch
from opdrift.graph.ir import DELEGATE, GETITEM, Ref
from opdrift.recording import pte
from opdrift.recording.data import Recording


def overlap_fault(recording: Recording, index: int, mismatch: Mismatch, unshared_db: float) -> Fault:
    """For an output that is wrong, and right with memory reuse off."""
    deviation = metrics.distance(mismatch.expected, mismatch.actual)
    evidence = (f"The output keeps {deviation.sqnr_db:.1f} dB, and {unshared_db:.1f} dB with memory reuse off.",)
    summary, ids = "The fault vanishes with memory reuse off, though the plan shows no overlap.", []
    if pair := _overlap(recording):
        victim, writer = (_origin(recording, name) for name in pair)
        names = [origin[-1] if origin else name for origin, name in zip((victim, writer), pair, strict=True)]
        summary = f"The result of {names[1]} overwrites that of {names[0]}, which is still needed."
        ids = [*writer[-1:], *victim[-1:]]
    return Fault("runtime", tuple(ids), summary, deviation, index, mismatch, "aliasing", evidence)


def _overlap(recording: Recording) -> tuple[str, str] | None:
    assert recording.pte is not None
    graph = recording.lowered
    emitted = {name: place for name, place in recording.emitted.items() if name in graph.nodes}
    spans = pte.memory_spans(recording.pte, recording.method, emitted)

    def needed_until(name: str) -> float:
        readers = list(graph.readers[name])
        readers += [item for node in readers for item in graph.readers[node.name] if item.target == GETITEM]
        done = (emitted[reader.name].instructions for reader in readers if reader.name in emitted)
        return float("inf") if Ref(name) in graph.outputs else max(done, default=0)

    order = sorted(spans, key=lambda name: emitted[name].instructions)
    for position, writer in enumerate(order):
        for victim in order[:position]:
            distinct = emitted[victim].value_index != emitted[writer].value_index
            # An operator may work in place, so it takes a reader after the writer.
            if (
                distinct
                and spans[victim].overlaps(spans[writer])
                and needed_until(victim) > emitted[writer].instructions
            ):
                return victim, writer
    return None


def _origin(recording: Recording, name: str) -> tuple[str, ...]:
    graph, node = recording.lowered, recording.lowered.nodes[name]
    if node.target == GETITEM and (call := graph.nodes[node.reads[0]]).target == DELEGATE:
        inside = recording.partitions[graph.constants[call.reads[0]]].graph
        return blame.nearest_origin(inside, inside.outputs[node.args[1]].name)
    return blame.nearest_origin(graph, name) if node.is_call else ()
