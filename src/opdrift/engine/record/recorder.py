"""Watches a lowering through hooks, whoever wrote it."""

import logging
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir.tensor import get_scalar_type
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase
from typing_extensions import Self

from opdrift.core import targets
from opdrift.core.errors import one_line
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Graph, Ref, delegate_calls
from opdrift.engine.hooks import HookMoved, hooked
from opdrift.engine.record import labelling, opaque_delegates, provenance, pte, sites, snapshot
from opdrift.engine.record.data import Emitted, History, Interior, OnCompiled, Partition, Recording, Site
from opdrift.engine.record.interception import EXPORT, TO_BACKEND, TO_EXECUTORCH
from opdrift.engine.record.programs import AtenProgram, AtenPrograms

Watcher = Callable[[OnCompiled], AbstractContextManager[Any]]
"""A backend's hooks."""

CONVERT = "torchao.quantization.pt2e.quantize_pt2e:_convert_to_reference_decomposed_fx"
EMIT_NODE = "executorch.exir.emit._emitter:_TopLevelEmitter.run_node"
REJECT = "executorch.exir.backend.utils:WhyNoPartitionReporter.report_reject"

_LOWERED_NAME = "opdrift_lowered"
_NO_TENSOR = -1
_QUANTIZERS = "/torchao/quantization/pt2e/"


@dataclass(eq=False)
class Lowering:
    """One program on its way to a .pte. Both dictionaries go by the names of its methods."""

    programs: dict[str, AtenProgram]
    recordings: dict[str, Recording]
    emitted: bool = False

    def leads_to(self, later: "Lowering") -> bool:
        blobs = [{id(p.blob) for r in each.recordings.values() for p in r.partitions} for each in (self, later)]
        return not self.emitted and self.programs == later.programs and blobs[0] <= blobs[1]


class Recorder:
    """Inside `with Recorder(watchers)`, every lowering from `torch.export` on leaves a recording."""

    def __init__(self, watchers: Iterable[Watcher] = (), for_device: bool = True) -> None:
        """Without `for_device`, only this machine will run what is lowered."""
        self._watchers, self._for_device = list(watchers), for_device
        self.programs = AtenPrograms()
        self.lowerings: list[Lowering] = []
        self._interiors: list[tuple[bytes, Interior]] = []
        self._emitting: dict[str, dict[str, Emitted]] = {}
        self._refusals: dict[str, str] = {}
        self._notes: list[str] = []
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        hooks = [
            (provenance.following(), "fused operators are compared in larger segments"),
            (self._whole_stacks(), "only lines of `forward` methods are named"),
            (hooked(EXPORT, self._on_export), "only programs that opdrift exports are recorded"),
            (hooked(CONVERT, self._on_convert), "the `prepare` stage counts as part of `quantize`"),
            (hooked(TO_BACKEND, self._on_to_backend), "operators split across partitions are not compared"),
            (hooked(TO_EXECUTORCH, self._on_to_executorch), "the .pte was not recorded"),
            (hooked(EMIT_NODE, self._on_emit_node), "a `runtime` fault cannot be located"),
            (hooked(REJECT, self._on_reject), "the partitioner's reasons are not known"),
        ]
        for hook, loss in hooks:
            self._enter(self._hooks, hook, loss)
        self._watch(self._hooks, self._watchers)
        _ACTIVE.append(self)
        self._hooks.callback(_ACTIVE.remove, self)
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    @property
    def recordings(self) -> list[Recording]:
        return [self.noted(recording) for each in self.lowerings for recording in each.recordings.values()]

    def noted(self, recording: Recording) -> Recording:
        own = (note for partition in recording.partitions if partition.interior for note in partition.interior.notes)
        return replace(recording, notes=tuple(dict.fromkeys((*self._notes, *own))))

    def adopt(self, program: ExportedProgram, history: History | None = None) -> tuple[Graph, Mapping[str, Site]]:
        """Take note of an ATen program. Only one that was not exported under this recorder needs it."""
        known = self.programs.add(program, history)
        return known.graph, known.history.sites

    def unlowered(self, method: str, program: ExportedProgram) -> Recording:
        """The recording of an ATen program that no backend has seen."""
        return self.recording_of(method, self.programs.add(program))

    def recording_of(self, method: str, known: AtenProgram) -> Recording:
        return self.noted(_recording(method, known, known.graph, ()))

    def note(self, text: str) -> None:
        self._notes.append(text)

    def _enter(self, hooks: ExitStack, hook: AbstractContextManager[Any], loss: str) -> None:
        try:
            hooks.enter_context(hook)
        except HookMoved as moved:
            self._notes.append(f"This release has moved or changed `{moved}`, so {loss}.")

    def _watch(self, hooks: ExitStack, watchers: Iterable[Watcher]) -> None:
        for watcher in watchers:
            self._enter(hooks, watcher(self._on_compiled), "only partition boundaries were compared")

    def _whole_stacks(self) -> AbstractContextManager[Any]:
        return sites.whole_stacks()

    def _on_export(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        program = original(module, *args, **kwargs)
        if not inside_lowering():
            self._exported(program, module)
        return program

    def _exported(self, program: ExportedProgram, module: Any) -> None:
        self.programs.add(program, wraps=not isinstance(module, fx.GraphModule))

    def _on_convert(self, original: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        self.programs.converting(module)
        return original(module, *args, **kwargs)

    def _on_to_backend(self, original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        parents = self._settle(manager)
        self._refusals = {}
        lowered = original(manager, *args, **kwargs)
        self._record(lowered, parents)
        return lowered

    def _on_reject(self, original: Any, reporter: Any, node: fx.Node, reason: str) -> Any:
        # What unpacks a rejected operator's results is rejected first, for a reason that only follows from it.
        for name in provenance.origin(node) if node.target is not operator.getitem else ():
            self._refusals.setdefault(name, " ".join(str(reason).split()))
        return original(reporter, node, reason)

    def _on_to_executorch(self, original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        lowering = self._record(manager, self._settle(manager))
        emitted: dict[str, dict[str, Emitted]] = {method: {} for method in lowering.programs}
        self._emitting = emitted
        for method in emitted:
            for node in manager.exported_program(method).graph.nodes:
                provenance.write_tag(node, _LOWERED_NAME, [node.name])
        try:
            built = original(manager, *args, **kwargs)
        finally:
            self._emitting = {}
        content, config = bytes(built.buffer), next(iter((*args, *kwargs.values())), None)
        data = tuple((name.removesuffix(".ptd"), bytes(cord)) for name, cord in (built._tensor_data or {}).items())
        shares = getattr(getattr(config, "memory_planning_pass", None), "share_mutable_buffers", False)
        for method, recording in lowering.recordings.items():
            places = _with_writes(recording.lowered, emitted[method])
            lowering.recordings[method] = as_emitted(
                replace(recording, pte=content, data=data, shares_buffers=shares, emitted=places)
            )
        lowering.emitted = True
        return built

    def _on_emit_node(self, original: Any, emitter: Any, node: fx.Node) -> Any:
        value = original(emitter, node)
        if emitter.name in self._emitting:
            done, tensor = len(emitter.chain.instructions), getattr(value, "tensor", None)
            for name in provenance.read_tag(node, _LOWERED_NAME):
                if tensor is None:
                    self._emitting[emitter.name].setdefault(name, Emitted(_NO_TENSOR, done))
                else:
                    self._emitting[emitter.name][name] = Emitted(value.id, done, get_scalar_type(tensor.scalar_type))
        return value

    def _on_compiled(self, blob: bytes, describe: Callable[[], Interior]) -> None:
        try:
            self._interiors.append((blob, describe()))
        except Exception as error:  # the user's lowering must go on
            logging.getLogger(__name__).exception("Could not read a partition's interior")
            self._notes.append(f"A partition could not be read ({one_line(error)}), so only its boundary was compared.")

    def _settle(self, manager: Any, labels: bool = True) -> dict[str, AtenProgram]:
        """The program that each method was made of. With `labels`, its values are marked for the partitioner."""
        parents = {}
        for method in sorted(manager.methods):
            program = manager.exported_program(method)
            number = _lineage_through_delegates(program.graph_module) or self.programs.idle_parent(program)
            if number is not None and number in self.programs.by_number:
                parents[method] = parent = self.programs.by_number[number]
                if labels and not _lowered_modules(program.graph_module):
                    labelling.settle(program, parent.graph, number)
        return parents

    def _record(self, manager: Any, parents: dict[str, AtenProgram]) -> Lowering:
        lowering = Lowering(parents, {})
        for method, parent in parents.items():
            modules = snapshot.Numbering()
            lowered = snapshot.of_program(manager.exported_program(method), modules)
            partitions = tuple(self._partition(method, index, module) for module, index in modules.items())
            recording = _recording(method, parent, lowered, partitions)
            lowering.recordings[method] = replace(recording, refusals=self._refusals)
        if parents:
            self.lowerings = [*(each for each in self.lowerings if not each.leads_to(lowering)), lowering]
        return lowering

    def _needs_twin(self, delegate: str) -> bool:
        """Compiling twice is worth it only if something can run the result."""
        return targets.for_delegate(delegate).opaque and (self._for_device or pte.has_backend(delegate))

    def _partition(self, method: str, index: int, module: Any) -> Partition:
        if self._needs_twin(module.backend_id) and not any(
            blob is module.processed_bytes for blob, _ in self._interiors
        ):
            self._on_compiled(module.processed_bytes, lambda: opaque_delegates.interior_of(module))
        # Two partitions can have equal blobs, so only the very object tells them apart.
        seen = (found for blob, found in self._interiors if blob is module.processed_bytes)
        graph = snapshot.of_program(module.original_module)
        return Partition(
            index=index,
            backend_id=module.backend_id,
            blob=bytes(module.processed_bytes),
            compile_specs=tuple((spec.key, bytes(spec.value)) for spec in module.compile_specs),
            named_data=module.named_data_store_output,
            graph=graph,
            inputs=tuple(node.spec for node in graph.inputs),
            outputs=tuple(graph.output_specs),
            interior=next((interior for interior in seen if interior.method in (None, method)), None),
            method=method,
        )


_ACTIVE: list[Recorder] = []


def announce(program: ExportedProgram) -> None:
    """Tell whoever is recording of a program that was made of another, and not by `torch.export`."""
    for recorder in _ACTIVE:
        recorder.adopt(program)


def _recording(method: str, parent: AtenProgram, lowered: Graph, partitions: tuple[Partition, ...]) -> Recording:
    history = parent.history
    assert history.exported is not None
    graphs = history.exported, history.prepared, history.scale_groups, parent.graph, lowered
    return Recording(method, history.sites, *graphs, partitions, rewrites=history.rewrites)


def _lowered_modules(module: fx.GraphModule) -> list[Any]:
    return [child for child in module.children() if hasattr(child, "processed_bytes")]


def _lineage_through_delegates(module: fx.GraphModule) -> str | None:
    graphs = [module.graph, *(child.original_module.graph for child in _lowered_modules(module))]
    return next(filter(None, map(labelling.lineage, graphs)), None)


def inside_lowering() -> bool:
    """Passes and partitioners export small patterns of their own, which are no part of the model."""
    frame: Any = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("call", "__call__") and isinstance(frame.f_locals.get("self"), PassBase):
            return True
        # ExecuTorch's LLM exporter has methods of these names too, in which it exports the model.
        lowers = code.co_name in ("to_edge_transform_and_lower", "to_backend") and "/exir/" in code.co_filename
        if lowers or _QUANTIZERS in code.co_filename:
            return True
        frame = frame.f_back
    return False


def _with_writes(graph: Graph, emitted: dict[str, Emitted]) -> dict[str, Emitted]:
    """In a .pte, a custom operator's new value for an argument is that very argument, once the operator has run."""
    for call in (node for node in graph.calls if node.target.startswith("higher_order.auto_functionalized")):
        bases = [ref.name for ref in call.kwargs.get("_all_bases", ())]
        first = max(len(operators.schema(call.args[0].target).returns), 1)
        for reader in (reader for reader in graph.readers[call.name] if reader.args[1] >= first):
            if (place := emitted.pop(reader.name, None)) and bases and call.name in emitted:
                emitted.setdefault(bases[reader.args[1] - first], place)
                emitted[reader.name] = replace(place, instructions=emitted[call.name].instructions)
        emitted.pop(call.name, None)
    return {name: place for name, place in emitted.items() if place.value_index != _NO_TENSOR}


def as_emitted(recording: Recording) -> Recording:
    """The recording with the .pte's types. Qualcomm's lowering makes inputs and outputs integers only at the end."""
    graph = recording.lowered
    changed = {
        name: replace(node, spec=replace(node.spec, dtype=place.dtype))
        for name, place in recording.emitted.items()
        if (node := graph.nodes.get(name)) and node.spec and node.spec.dtype.is_floating_point
        if place.dtype and not place.dtype.is_floating_point
    }
    if not changed:
        return recording
    partitions = list(recording.partitions)
    for call in delegate_calls(graph):
        partition = partitions[graph.constants[call.reads[0]]]
        inputs, outputs = list(partition.inputs), list(partition.outputs)
        for position, argument in enumerate(call.args[1:]):
            if isinstance(argument, Ref) and argument.name in changed:
                inputs[position] = changed[argument.name].spec
        for reader in (reader for reader in graph.readers[call.name] if reader.name in changed):
            outputs[reader.args[1]] = changed[reader.name].spec
        partitions[partition.index] = replace(partition, inputs=tuple(inputs), outputs=tuple(outputs))
    return replace(recording, lowered=replace(graph, nodes={**graph.nodes, **changed}), partitions=tuple(partitions))
