"""Samples as consecutive calls. Mutable buffers become inputs, so each step is judged like any other sample."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opdrift.graph.interpreter import Interpreter, Values
from opdrift.graph.ir import INPUT, Graph, Node
from opdrift.inputs.samples import Sample
from opdrift.recording.data import Recording


def obstacle(recording: Recording) -> str | None:
    """Why the buffers cannot be followed from call to call; None if they can."""
    buffers = _buffers(recording.exported)
    for graph in (recording.exported, recording.reference, recording.lowered):
        found = _buffers(graph)
        for path, node in buffers.items():
            if path not in found or found[path].name not in graph.updates or found[path].spec != node.spec:
                return f"the lowering hides or changes the buffer {path}"
    return None


def with_state_as_inputs(recording: Recording, samples: Iterable[Sample]) -> tuple[Recording, Iterable[Sample]]:
    """The recording's graphs take their buffers after their inputs, and each sample ends with PyTorch's."""
    buffers = _buffers(recording.exported)
    initial = tuple(recording.exported.constants[node.name] for node in buffers.values())
    exported = _lifted(recording.exported, buffers)
    reference = exported if recording.reference is recording.exported else _lifted(recording.reference, buffers)
    prepared, lowered = recording.prepared and _lifted(recording.prepared, buffers), _lifted(recording.lowered, buffers)
    lifted = replace(recording, exported=exported, prepared=prepared, reference=reference, lowered=lowered)
    return lifted, _Calls(exported, samples, initial)


def _buffers(graph: Graph) -> dict[str, Node]:
    return {path: graph.nodes[name] for name, path in graph.paths.items()}


def _lifted(graph: Graph, buffers: dict[str, Node]) -> Graph:
    own = _buffers(graph)
    state = [replace(own.get(path, Node(f"{path}.unread", INPUT)), target=INPUT) for path in buffers]
    first = {node.name: node for node in (*graph.inputs, *state)}
    nodes = first | {name: node for name, node in graph.nodes.items() if name not in first}
    constants = {name: value for name, value in graph.constants.items() if name not in first}
    return replace(graph, nodes=nodes, constants=constants, state=tuple(node.name for node in state))


class Carried:
    """One side's buffers between calls. For a graph that takes none as inputs, it changes nothing."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.names = [name for name in graph.state if graph.nodes[name].target == INPUT]
        self.buffers: tuple[Any, ...] = ()

    def own(self, sample: Sequence[Any]) -> Sample:
        """The sample as the model itself takes it."""
        return tuple(sample[: len(sample) - len(self.names)])

    def given(self, sample: Sample) -> Sample:
        """The sample with this side's buffers."""
        return self.own(sample) + self.buffers if self.buffers else sample

    def keep(self, values: Values) -> None:
        self.buffers = tuple(values[self._graph.updates[name]] for name in self.names)


@dataclass(frozen=True)
class _Calls:
    graph: Graph
    samples: Iterable[Sample]
    initial: tuple[Any, ...]

    def __iter__(self) -> Iterator[Sample]:
        carried = Carried(self.graph)
        for sample in self.samples:
            yield (whole := carried.given(sample + self.initial))
            carried.keep(Interpreter(self.graph).run(whole, wanted=()))
