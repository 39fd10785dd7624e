"""Runs the lowered graph on the host, with each delegate on its executor, and reads the reference's values from it.

A lowering may take and give integers where the model has floats, so samples and outputs are converted on the way.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from opdrift.engine.execute.simulators import Simulators
from opdrift.engine.graph import spilling
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import DELEGATE, GETITEM, Graph, Node, Ref, Sample, TensorSpec, delegate_calls
from opdrift.engine.graph.quantization import (
    Grid,
    before_conversions,
    grid_after,
    grid_of,
    is_dequantize,
    is_quantize,
    is_quantized,
)
from opdrift.engine.protocol import Dump, Run, Runner
from opdrift.engine.record.data import Partition, Recording

_LARGE = 8_000_000
"""The bytes from which a tensor is freed as soon as nothing needs it."""


@dataclass(frozen=True)
class StoredValue:
    """A value as the target stores it, in PyTorch's layout."""

    raw: torch.Tensor
    grid: Grid | None = None
    beside: tuple[TensorSpec, ...] = ()
    """Inside a delegate: the inputs of that delegate that are not contiguous."""

    @property
    def value(self) -> torch.Tensor:
        return self.grid.dequantize(self.raw) if self.grid else self.raw


@dataclass(frozen=True)
class Trace:
    outputs: list[Any]
    """Of the watched run."""
    readings: Mapping[str, StoredValue]
    """By the name of the reference graph's node."""
    lowered: Values
    """The lowered graph's values, except the large ones that hold no value of the reference."""
    on_device: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The values of the lowered graph that a device recorded."""
    shipped: list[Any] | None = None
    """The outputs of the files that ship, unwatched; None if those were not run."""

    @property
    def observed(self) -> dict[str, torch.Tensor]:
        readings = spilling.store.releasing(self.readings.items())
        return {name: spilling.store.kept(each.value) if each.grid else each.raw for name, each in readings}


class Tracer(Interpreter):
    def __init__(
        self,
        recording: Recording,
        simulators: Simulators,
        watched: bool = True,
        wanted: Collection[str] | None = None,
        remembered: Collection[Partition] = (),
    ) -> None:
        """With `wanted`, a trace holds only those values of the reference graph."""
        super().__init__(recording.lowered)
        self._wanted = wanted
        self._recording, self._simulators, self._watched = recording, simulators, watched
        self._runners: dict[int, Runner] = {}
        self._dumps: dict[int, Dump] = {}
        self._last: dict[int, tuple[Sequence[Any], list[Any]] | None] = {each.index: None for each in remembered}

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target != DELEGATE:
            return super().call(node, args, kwargs)
        return self.delegate(self._recording.partitions[args[0]], args[1:])

    def delegate(self, partition: Partition, given: Sequence[Any]) -> list[Any]:
        if partition.index not in self._runners:
            idle = self._wanted is not None and not (partition.interior and partition.interior.taps)
            backend = self._simulators.backend_of(partition)
            self._runners[partition.index] = backend.open(partition, self._watched and not idle)
        inputs = [spec.laid_out(value) if spec else value for value, spec in zip(given, partition.inputs, strict=True)]
        dump = self._runners[partition.index](inputs)
        if dump.tensors and self._watched:
            waiting = {name: spilling.store.kept(tensor) for name, tensor in dump.tensors.items()}
            self._dumps[partition.index] = replace(dump, outputs=(), tensors=waiting)
        # A loaded delegate holds a second copy of all that passes through it.
        passing = sum(t.nbytes for t in (*inputs, *dump.outputs, *dump.tensors.values()) if isinstance(t, torch.Tensor))
        if passing > _LARGE + len(partition.blob) and self._simulators.stays_loaded and not partition.graph.state:
            del self._runners[partition.index]
        if partition.index in self._last:
            self._last[partition.index] = inputs, list(dump.outputs)
        return list(dump.outputs)

    def recalled(self, partition: Partition, inputs: Sequence[Any]) -> list[Any] | None:
        """The outputs of a remembered partition, if its last run had these very inputs."""
        last = self._last.get(partition.index)
        return last[1] if last and all(map(_is_same, last[0], inputs)) else None

    def branch(self, graph: Graph) -> Interpreter:
        body = Tracer(self._recording, self._simulators, self._watched)
        body.graph, body._runners, body._last = graph, self._runners, self._last
        return body

    def trace(self, sample: Sample) -> Trace:
        self._dumps = {}
        values = self.run(to_target(self._recording, sample), self.kept)
        reference = self._recording.reference
        readings: dict[str, StoredValue] = {}
        outputs = from_target(self._recording, self.outputs(values))
        candidates = [*self._inside(), *self._outside(values)]
        if not all(map(_is_like, reference.output_specs, outputs)):
            # What had to be reshaped or cast may be where that began, so it must not pass for right.
            wrong = {name for name, read in self._outside(values) if not _is_like(_spec(reference, name), read.value)}
            candidates = [(name, read) for name, read in candidates if name not in wrong]
        for name, candidate in candidates:
            reading = _fitted(reference, name, candidate) if name in reference.nodes else None
            # The quantized form is the one that the next operator reads.
            if reading and (name not in readings or reading.grid or not readings[name].grid):
                readings[name] = reading
        for output, value in zip(reference.outputs, outputs, strict=True):
            if isinstance(output, Ref) and isinstance(value, torch.Tensor):
                readings[output.name] = StoredValue(value)
        # The buffers are results too. A lowering leaves no operator for the copy that writes one.
        written = {self.graph.paths.get(name): values.get(update) for name, update in self.graph.updates.items()}
        for name, update in reference.updates.items():
            value, wanted = written.get(reference.paths.get(name)), self._wanted is None or update in self._wanted
            if wanted and isinstance(value, torch.Tensor) and _is_like(_spec(reference, update), value):
                readings.setdefault(update, StoredValue(value))
        self._dumps = {}
        return Trace(outputs, readings, values)

    @cached_property
    def kept(self) -> Collection[str]:
        """The values of the lowered graph that a trace keeps."""
        small = (node.name for node in self.graph.calls if not self._is_large(node)) if self._wanted is None else ()
        return {*small, *(name for name, _, _ in self._holders)}

    def _is_large(self, node: Node) -> bool:
        parts = (node, *(reader for reader in self.graph.readers[node.name] if reader.target == GETITEM))
        return any(part.spec and part.spec.nbytes > _LARGE for part in parts)

    def _inside(self) -> Iterator[tuple[str, StoredValue]]:
        for index, dump in self._dumps.items():
            partition = self._recording.partitions[index]
            # Where the order inside is in doubt, a value that leaves a delegate is read as its receiver got it.
            leaving = self._leaving if partition.ordered_otherwise else ()
            for tap in partition.interior.taps if partition.interior else ():
                if tap.value not in leaving and (raw := dump.tensors.get(tap.tensor)) is not None:
                    raw = tap.layout.apply(raw) if tap.layout else raw
                    yield tap.value, StoredValue(raw, tap.grid, partition.ordered_otherwise)

    @cached_property
    def _leaving(self) -> set[str]:
        """The values of the reference graph that a delegate gives out."""
        results = {reader.name for call in delegate_calls(self.graph) for reader in self.graph.readers[call.name]}
        return {value for name, value, _ in self._holders if name in results}

    def _outside(self, values: Values) -> Iterator[tuple[str, StoredValue]]:
        for name, value, grid in self._holders:
            if isinstance(values[name], torch.Tensor):
                yield value, StoredValue(values[name], grid)

    @cached_property
    def _holders(self) -> list[tuple[str, str, Grid | None]]:
        """The results of CPU operators, and what crosses the boundaries of partitions, with the values they hold."""
        found = []
        for node in self.graph.nodes.values():
            if is_dequantize(node.target):
                continue
            graph, inner = self.graph, node
            if node.target == GETITEM and (call := self.graph.nodes[node.reads[0]]).target == DELEGATE:
                graph = self._recording.partitions[self.graph.constants[call.reads[0]]].graph
                inner = graph.nodes[graph.outputs[node.args[1]].name]
            source = before_conversions(graph, inner.name)
            if is_quantize(inner.target) and inner.reads[0] != source.name:
                continue  # a second quantization, on a grid that only some readers see
            grid = grid_of(inner) if is_quantize(inner.target) else None
            if grid or not is_quantize(inner.target):
                found += [(node.name, name, grid) for name in source.holds]
        return [holder for holder in found if self._wanted is None or holder[1] in self._wanted]


def _is_same(one: Any, other: Any) -> bool:
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else bool(one == other)


def _spec(graph: Graph, name: str) -> TensorSpec | None:
    return graph.nodes[name].spec if name in graph.nodes else None


def _is_like(spec: TensorSpec | None, value: Any) -> bool:
    return (
        spec is None or not isinstance(value, torch.Tensor) or (value.dtype == spec.dtype and spec.admits(value.shape))
    )


def _fitted(reference: Graph, name: str, reading: StoredValue) -> StoredValue | None:
    """The reading as the reference's value, or None if its shape or dtype shows that it is something else."""
    spec, raw = reference.nodes[name].spec, reading.raw
    if spec is None:
        return None
    if not spec.admits(tuple(raw.shape)):
        if spec.dynamic or [size for size in raw.shape if size != 1] != [size for size in spec.shape if size != 1]:
            return None
        raw = raw.reshape(spec.shape)
    if not spec.dtype.is_floating_point:
        return None if raw.is_floating_point() or reading.grid else replace(reading, raw=raw.to(spec.dtype))
    grid = grid_after(reference, name)
    if raw.is_floating_point():
        return replace(reading, raw=raw.to(spec.dtype), grid=None)
    if grid is None or (reading.grid is None and raw.dtype.itemsize * 8 != grid.bits):
        return None
    return replace(reading, raw=raw, grid=reading.grid or grid)


def to_target(recording: Recording, sample: Sample) -> Sample:
    """The sample as the lowered model takes it."""
    converted = list(sample)
    for index, (value, node) in enumerate(zip(sample, recording.lowered.inputs, strict=False)):
        if _is_float(value) and node.spec and not node.spec.dtype.is_floating_point:
            grid = _grid(recording.reference, recording.reference.inputs[index].name)
            converted[index] = grid.quantize(value).to(node.spec.dtype)
    return tuple(converted)


def sample_from_target(recording: Recording, sample: Sample) -> Sample:
    """A sample that the lowered model was run on, as the model itself takes it."""
    return tuple(_floats(recording.reference, [Ref(node.name) for node in recording.reference.inputs], sample))


def from_target(recording: Recording, outputs: Sequence[Any]) -> list[Any]:
    """The lowered model's outputs as the model gives them."""
    return _floats(recording.reference, recording.reference.outputs, outputs)


def _floats(reference: Graph, places: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    converted = list(values)
    for index, (place, value) in enumerate(zip(places, values, strict=False)):
        spec = reference.nodes[place.name].spec if isinstance(place, Ref) else None
        integers = isinstance(value, torch.Tensor) and not value.is_floating_point()
        # Without quantization, integers in a float's place are a fault, which the comparison reports.
        if spec and spec.dtype.is_floating_point and integers and is_quantized(reference):
            converted[index] = _grid(reference, place.name).dequantize(value).to(spec.dtype)
    return converted


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _grid(reference: Graph, name: str) -> Grid:
    if (grid := grid_after(reference, name)) is None:
        raise ValueError(f"the lowered model has integers for {name}, but the quantized graph has no one scale for it")
    return grid


class RecordedTracer(Tracer):
    """Goes on from the device's own values, so that each delegate is judged on the inputs that it really had."""

    def __init__(self, recording: Recording, simulators: Simulators, run: Run) -> None:
        super().__init__(recording, simulators)
        self._run, self._run_values = run, dict(run.values)

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target != DELEGATE:
            return super().call(node, args, kwargs)
        self._dumps[args[0]] = self._run.dumps[args[0]]
        return list(self._run.dumps[args[0]].outputs)

    def keep(self, node: Node, value: Any) -> Any:
        seen, step = self._run.values.get(node.name), self._run.resolution
        if seen is not None and step and _is_float(seen) and _is_float(value) and seen.shape == value.shape:
            # Of the values that print as the device's did, the nearest to this machine's.
            seen = self._run_values[node.name] = value.clamp(seen - step, seen + step)
        return value if seen is None else seen

    def branch(self, graph: Graph) -> Interpreter:
        body = RecordedTracer(self._recording, self._simulators, replace(self._run, values={}))
        body.graph = graph
        return body

    def trace(self, sample: Sample) -> Trace:
        return replace(super().trace(sample), on_device=self._run_values)
