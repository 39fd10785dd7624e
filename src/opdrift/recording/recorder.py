"""Watches a lowering through hooks, whoever wrote it."""

import logging
import operator
import sys
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase

from opdrift.errors import one_line
from opdrift.graph.ir import Graph
from opdrift.hooks import HookMoved, hooked
from opdrift.recording import labelling, observers, provenance, sites, snapshot
from opdrift.recording.data import Emitted, Interior, Partition, Recording, ScaleGroup, Site

Sighting = Callable[[bytes, Callable[[], Interior]], None]
"""Takes a partition's blob and a function that describes its interior. That function may fail."""
Watcher = Callable[[Sighting], AbstractContextManager[Any]]
"""A backend's hooks."""

EXPORT = "torch.export._trace:_export"
CONVERT = "torchao.quantization.pt2e.quantize_pt2e:_convert_to_reference_decomposed_fx"
TO_BACKEND = "executorch.exir:EdgeProgramManager.to_backend"
TO_EXECUTORCH = "executorch.exir:EdgeProgramManager.to_executorch"
EMIT_NODE = "executorch.exir.emit._emitter:_TopLevelEmitter.run_node"
REJECT = "executorch.exir.backend.utils:WhyNoPartitionReporter.report_reject"

_LOWERED_NAME = "opdrift_lowered"


@dataclass
class _Model:
    """An exported graph, and what has been made of it so far."""

    sites: dict[str, Site]
    exported: Graph
    prepared: Graph | None = None
    scale_groups: tuple[ScaleGroup | None, ...] = ()


@dataclass
class _Program:
    source: ExportedProgram
    graph: Graph
    model: _Model
    recording: Recording | None = None
    emitted: dict[str, Emitted] = field(default_factory=dict)


class Recorder:
    """Inside `with Recorder(watchers)`, every lowering from `torch.export` on leaves a recording."""

    def __init__(self, watchers: Iterable[Watcher] = ()) -> None:
        self._watchers = list(watchers)
        self._programs: dict[str, _Program] = {}
        self._interiors: list[tuple[bytes, Interior]] = []
        self._emitting: dict[str, _Program] = {}
        self._refusals: dict[str, str] = {}
        self._notes: list[str] = []
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        boundaries = "only partition boundaries were compared"
        hooks = [
            (provenance.following(), "fused operators are compared in larger segments"),
            (sites.whole_stacks(), "only lines of `forward` methods are named"),
            (hooked(EXPORT, self._on_export), "only programs that opdrift exports are recorded"),
            (hooked(CONVERT, self._on_convert), "the `prepare` stage counts as part of `quantize`"),
            (hooked(TO_BACKEND, self._on_to_backend), "operators split across partitions are not compared"),
            (hooked(TO_EXECUTORCH, self._on_to_executorch), "the .pte was not recorded"),
            (hooked(EMIT_NODE, self._on_emit_node), "a `runtime` fault cannot be located"),
            (hooked(REJECT, self._on_reject), "the partitioner's reasons are not known"),
            *((watcher(self._on_sighting), boundaries) for watcher in self._watchers),
        ]
        for hook, loss in hooks:
            try:
                self._hooks.enter_context(hook)
            except HookMoved as moved:
                self._notes.append(f"This release has no `{moved}`, so {loss}.")
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    @property
    def recordings(self) -> list[Recording]:
        notes = tuple(dict.fromkeys(self._notes))
        return [replace(p.recording, notes=notes) for p in self._programs.values() if p.recording is not None]

    def adopt(self, program: ExportedProgram) -> tuple[Graph, dict[str, Site]]:
        """Take note of an ATen program. Only one that was not exported under this recorder needs it."""
        known = next((known for known in self._programs.values() if known.source is program), None)
        known = known or self._register(program)
        return known.graph, known.model.sites

    def _register(self, program: ExportedProgram) -> _Program:
        parent = self._parent(program.graph)
        found: dict[str, Site] = {}
        if parent is None:
            calls = [n for n in program.graph.nodes if n.op == "call_function" and not provenance.converts(n)]
            for node in calls:
                provenance.set_origin(node, provenance.origin(node) or [node.name])
            plain = snapshot.of_program(program)
            found = {site.id: site for site in (sites.site(node, plain) for node in calls)}
        number = uuid.uuid4().hex[:8]
        graph = labelling.label(program, number)
        self._programs[number] = _Program(program, graph, parent.model if parent else _Model(found, graph))
        return self._programs[number]

    def note(self, text: str) -> None:
        self._notes.append(text)

    def _parent(self, graph: fx.Graph) -> _Program | None:
        return self._programs.get(labelling.lineage(graph) or "")

    def _on_export(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        program = original(*args, **kwargs)
        if not _inside_lowering():
            self.adopt(program)
        return program

    def _on_convert(self, original: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if parent := self._parent(module.graph):
            parent.model.prepared, parent.model.scale_groups = observers.prepared_graph(module)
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
        self._emitting = parents = self._settle(manager)
        self._record(manager, parents)
        for method in parents:
            for node in manager.exported_program(method).graph.nodes:
                provenance.write_tag(node, _LOWERED_NAME, [node.name])
        try:
            built = original(manager, *args, **kwargs)
        finally:
            self._emitting = {}
        for parent in parents.values():
            assert parent.recording is not None
            parent.recording = replace(parent.recording, pte=bytes(built.buffer), emitted=dict(parent.emitted))
        return built

    def _on_emit_node(self, original: Any, emitter: Any, node: fx.Node) -> Any:
        value = original(emitter, node)
        if (parent := self._emitting.get(emitter.name)) and getattr(value, "tensor", None) is not None:
            for name in provenance.read_tag(node, _LOWERED_NAME):
                parent.emitted[name] = Emitted(value.id, len(emitter.chain.instructions))
        return value

    def _on_sighting(self, blob: bytes, describe: Callable[[], Interior]) -> None:
        try:
            self._interiors.append((blob, interior := describe()))
            self._notes += interior.notes
        except Exception as error:  # the user's lowering must go on
            logging.getLogger(__name__).exception("Could not read a partition's interior")
            self._notes.append(f"A partition could not be read ({one_line(error)}), so only its boundary was compared.")

    def _settle(self, manager: Any) -> dict[str, _Program]:
        parents = {}
        for method in sorted(manager.methods):
            program = manager.exported_program(method)
            number = _lineage_through_delegates(program.graph_module)
            if number is not None and number in self._programs:
                parents[method] = parent = self._programs[number]
                if not _lowered_modules(program.graph_module):
                    labelling.settle(program, parent.graph, number)
        return parents

    def _record(self, manager: Any, parents: dict[str, _Program]) -> None:
        for method, parent in parents.items():
            modules = snapshot.Numbering()
            lowered = snapshot.of_program(manager.exported_program(method), modules)
            partitions = tuple(self._partition(index, module) for module, index in modules.items())
            model = parent.model
            prepared = None if parent.graph is model.exported else model.prepared
            parent.emitted = {}
            parent.recording = Recording(
                method, model.sites, model.exported, prepared, model.scale_groups, parent.graph, lowered, partitions
            )
            parent.recording = replace(parent.recording, refusals=self._refusals)

    def _partition(self, index: int, module: Any) -> Partition:
        graph = snapshot.of_program(module.original_module)
        return Partition(
            index=index,
            backend_id=module.backend_id,
            blob=bytes(module.processed_bytes),
            compile_specs=tuple((spec.key, bytes(spec.value)) for spec in module.compile_specs),
            named_data=module.named_data_store_output,
            graph=graph,
            inputs=tuple(node.spec for node in graph.inputs),
            outputs=tuple(graph.nodes[output.name].spec for output in graph.outputs),
            # Two partitions can have equal blobs, so only the very object tells them apart.
            interior=next((seen for blob, seen in self._interiors if blob is module.processed_bytes), None),
        )


def _lowered_modules(module: fx.GraphModule) -> list[Any]:
    return [child for child in module.children() if hasattr(child, "processed_bytes")]


def _lineage_through_delegates(module: fx.GraphModule) -> str | None:
    graphs = [module.graph, *(child.original_module.graph for child in _lowered_modules(module))]
    return next(filter(None, map(labelling.lineage, graphs)), None)


def _inside_lowering() -> bool:
    """Passes and partitioners export small patterns of their own, which are no part of the model."""
    frame: Any = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("call", "__call__") and isinstance(frame.f_locals.get("self"), PassBase):
            return True
        if code.co_name in ("to_edge_transform_and_lower", "to_backend", "prepare_pt2e", "convert_pt2e"):
            return True
        frame = frame.f_back
    return False
