"""Probing programs: a .pte whose further outputs are its intermediate tensors, so any runner can carry them back."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from opdrift.core.board import Exchange, Port
from opdrift.core.errors import BadInput
from opdrift.core.words import size
from opdrift.engine.execute import encoding, pte_file
from opdrift.engine.execute.encoding import RawOutput
from opdrift.engine.graph.ir import DELEGATE, GETITEM, Graph, Node, delegate_calls
from opdrift.engine.protocol import Backend, Dump, Run
from opdrift.engine.record import pte
from opdrift.engine.record.data import Partition, Recording


@dataclass(frozen=True)
class Probe:
    name: str
    """Of the lowered graph's node or, inside a partition, of the backend's tensor."""
    partition: int | None
    nbytes: int
    needed: bool = False
    """Whether it is a delegate's result, without which nothing after it can be replayed."""


@dataclass(frozen=True)
class Probed:
    """What one run of a program gave."""

    outputs: list[torch.Tensor | None]
    """The .pte's own."""
    tensors: Mapping[Probe, torch.Tensor]
    resolution: float


@dataclass(frozen=True)
class ProbingProgram:
    """Its outputs are the model's, then one for each probe, and then a stamp. Without probes it is the plain .pte."""

    probes: tuple[Probe, ...]
    exchange: Exchange
    stamp: tuple[int, ...] = ()

    def read(self, buffers: Sequence[RawOutput | None], where: str) -> Probed:
        tensors = [_decoded(buffer, port, where) for buffer, port in zip(buffers, self.exchange.outputs, strict=False)]
        if self.stamp and ((last := tensors.pop()) is None or tuple(last.tolist()) != self.stamp):
            raise BadInput(f"{where}: comes from another build of the model. Run the very .pte that opdrift gave.")
        own = len(tensors) - len(self.probes)
        found = {probe: t for probe, t in zip(self.probes, tensors[own:], strict=True) if t is not None}
        return Probed(tensors[:own], found, max((each.resolution for each in buffers if each), default=0))


def _decoded(buffer: RawOutput | None, port: Port, where: str) -> torch.Tensor | None:
    if buffer is None or port.shape is None:
        return None
    if (tensor := encoding.decoded(buffer, port, port.shape)) is None:
        raise BadInput(
            f"{where}: {buffer.file.name if buffer.file else 'an output'} has {len(buffer.data):,} bytes, "
            f"and should be {port}. It is cut short, or comes from another program. "
            "If the device lacks room, lower --probe-bytes."
        )
    return tensor


def results_of(graph: Graph, call: Node) -> dict[int, str]:
    """The nodes that take a delegate call's results, by their positions."""
    return {reader.args[1]: reader.name for reader in graph.readers[call.name] if reader.target == GETITEM}


class Prober:
    """Makes the probing programs of one recording."""

    def __init__(self, recording: Recording, backend_of: Callable[[Partition], Backend]) -> None:
        if recording.pte is None:
            raise BadInput("This lowering yields no .pte, so no device can run it. Choose the device's own target.")
        if len(recording.always_called) < len(recording.partitions):
            raise BadInput(
                "The model has a delegate in a branch or loop, where no probe can be. Check that part alone."
            )
        self._recording, self._pte, self._backend_of = recording, recording.pte, backend_of
        graph = recording.lowered
        self._calls = {graph.constants[node.reads[0]]: node for node in delegate_calls(graph)}

    def groups(self, most_bytes: int | None) -> tuple[list[tuple[Probe, ...]], list[Probe]]:
        """The probes of each program, and those that are too large for any.

        The user's limit is on all of a program's, and takes the place of the backend's on those inside a delegate.
        """
        groups, too_large, room = list[list[Probe]](), [], dict[int | None, tuple[float, float]]()
        for partition in self._recording.partitions:
            own_bytes, count = self._backend_of(partition).probe_room(partition)
            room[partition.index] = math.inf if most_bytes else own_bytes, count

        def fits(probes: Sequence[Probe]) -> bool:
            inside = [probe.nbytes for probe in probes if probe.partition == probes[-1].partition]
            own_bytes, count = room.get(probes[-1].partition, (math.inf, math.inf))
            whole = sum(probe.nbytes for probe in probes) if most_bytes else 0
            return whole <= (most_bytes or 0) and sum(inside) <= own_bytes and len(inside) <= count

        for probe in self._all():
            if groups and fits([*groups[-1], probe]):
                groups[-1].append(probe)
            elif fits([probe]):
                groups.append([probe])
            elif probe.needed:
                raise BadInput(
                    f"--probe-bytes {most_bytes} has no room for a delegate's result of {size(probe.nbytes)}. "
                    f"Allow {probe.nbytes} or more, or use smaller inputs."
                )
            else:
                too_large.append(probe)
        return list(map(tuple, groups)), too_large

    def built(self, probes: Sequence[Probe]) -> tuple[ProbingProgram, bytes]:
        recording, content, stamp = self._recording, self._pte, tuple[int, ...]()
        outside = [probe for probe in probes if probe.partition is None]
        ordered, delegates = list(outside), []
        for index in dict.fromkeys(probe.partition for probe in probes if probe.partition is not None):
            own, partition = [probe for probe in probes if probe.partition == index], recording.partitions[index]
            exposed = self._backend_of(partition).exposed(partition, [probe.name for probe in own])
            result = next(iter(results_of(recording.lowered, self._calls[index]).values()))
            delegates.append((recording.emitted[result].value_index, exposed, [probe.name for probe in own]))
            ordered += own
        if probes:
            digest = hashlib.sha256(self._pte + repr(ordered).encode()).digest()
            stamp = int.from_bytes(digest[:3], "little"), int.from_bytes(digest[3:6], "little")
            values = [recording.emitted[probe.name] for probe in outside]
            content = pte.probing(self._pte, recording, values, delegates, stamp)
        return ProbingProgram(tuple(ordered), pte_file.exchange_of(content, recording.method), stamp), content

    def _all(self) -> list[Probe]:
        """In running order."""
        recording, graph, found = self._recording, self._recording.lowered, list[Probe]()
        results = {name for call in self._calls.values() for name in results_of(graph, call).values()}
        kept = pte.keepable(self._pte, recording).intersection(graph.varying).difference(graph.state)
        for node in graph.nodes.values():
            if node.target == DELEGATE:
                partition = recording.partitions[graph.constants[node.reads[0]]]
                specs = self._backend_of(partition).probes(partition) if results_of(graph, node) else {}
                found += (Probe(name, partition.index, spec.nbytes) for name, spec in specs.items())
            elif node.spec and node.name in recording.emitted and (node.name in results or node.name in kept):
                found.append(Probe(node.name, None, node.spec.nbytes, node.name in results))
        return found


def as_run(recording: Recording, tensors: Mapping[Probe, torch.Tensor], resolution: float) -> Run:
    graph = recording.lowered
    values = {probe.name: tensor for probe, tensor in tensors.items() if probe.partition is None}
    dumps = {}
    for call in delegate_calls(graph):
        index, results = graph.constants[call.reads[0]], results_of(graph, call)
        outputs = [
            values.get(results.get(n, ""), torch.empty(0)) for n in range(len(recording.partitions[index].outputs))
        ]
        # Nothing says what a float inside a delegate was before it was printed.
        inside = {p.name: t for p, t in tensors.items() if p.partition == index}
        dumps[index] = Dump(outputs, {n: t for n, t in inside.items() if not (resolution and t.is_floating_point())})
    computed = {name: tensor for name, tensor in values.items() if graph.nodes[name].is_call}
    return Run(values=computed, dumps=dumps, resolution=resolution)
