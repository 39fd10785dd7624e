"""From nodes of a later graph to the exported operators that they were made of."""

from collections.abc import Iterable, Mapping

from opdrift.diagnosis.case import Fault
from opdrift.diagnosis.replay import Replay
from opdrift.graph import operators
from opdrift.graph.ir import Graph
from opdrift.recording.data import Recording
from opdrift.report import Deviation, Stage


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


def to_blame(recording: Recording, ids: Iterable[str]) -> tuple[str, ...]:
    """The computing operators among these, the one with the most arithmetic first."""
    known = [name for name in ids if name in recording.sites]
    chosen = [name for name in known if recording.sites[name].computing] or known
    graph = recording.exported
    weight: Mapping[str, tuple[bool, bool, int]] = {
        origin: (node.name in graph.varying, not operators.is_move(node.target), operators.terms(node, graph))
        for node in graph.calls
        for origin in node.origin
        if origin in chosen
    }
    return tuple(sorted(chosen, key=lambda name: weight.get(name, (False, False, 0)), reverse=True))


def faults_of(replay: Replay, stage: Stage, recording: Recording) -> list[Fault]:
    faults = []
    for outcome in replay.outcomes:
        if outcome.mismatch is not None:
            ids = origins(replay.graph, outcome.segment.nodes) or nearest_origin(replay.graph, outcome.segment.end)
            summary = off_by(outcome.deviation, outcome.as_a_whole)
            faults.append(
                Fault(stage, to_blame(recording, ids), summary, outcome.deviation, outcome.sample, outcome.mismatch)
            )
    return faults


def off_by(deviation: Deviation, as_a_whole: bool = False) -> str:
    error, tolerance = deviation.error, deviation.tolerance or 0
    if error is None:
        return "Gives NaN or infinity where the reference, on the same inputs, is finite."
    if deviation.unit == "relative":
        amount = f"{100 * error:.3g}% in scale" if as_a_whole else f"up to {100 * error:.3g}%"
        return f"Off by {amount} on its own inputs (rounding explains {100 * tolerance:.2g}%)."
    unit = " LSB" if deviation.unit == "LSB" else ""
    return f"Off by up to {error:g}{unit} on its own inputs (rounding explains {tolerance:g})."


def distinct(faults: Iterable[Fault]) -> list[Fault]:
    """One fault for each stage and set of operators, the worst first."""
    kept: dict[object, Fault] = {}
    for fault in sorted(faults, key=lambda fault: fault.deviation.sqnr_db if fault.deviation else 0):
        kept.setdefault((fault.stage, frozenset(fault.ids), fault.source), fault)
    return list(kept.values())
