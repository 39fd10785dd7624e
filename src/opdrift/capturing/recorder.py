"""Records in the user's own process. Whatever goes wrong here, their code goes on as it would without it."""

import json
import logging
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
from executorch.exir.backend.backend_details import BackendDetails
from torch import fx
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift import backends
from opdrift.backends.protocol import backend_for
from opdrift.capturing import describing, folder, runs
from opdrift.capturing.calls import Keeper, ScriptSamples
from opdrift.capturing.original import Original
from opdrift.diagnosis.strides import is_unlike
from opdrift.errors import one_line
from opdrift.hooks import hooked, if_there
from opdrift.inputs import archive, extent
from opdrift.inputs.samples import Signature
from opdrift.recipe import Recipe
from opdrift.recording import provenance, sites
from opdrift.recording.recorder import Lowering, Recorder, Watcher, inside_lowering

GRAPH_CALL = "torch.fx.graph_module:_WrappedCall.__call__"
AS_MODULE = "torch.export:ExportedProgram.module"
DECOMPOSE = "torch.export:ExportedProgram.run_decompositions"
SAVE_NODE = "torch._export.serde.serialize:GraphModuleSerializer.serialize_metadata"
RECORD_NODE = "executorch.exir.serde.export_serialize:GraphModuleSerializer.serialize_metadata"

_TO_EDGE = ("to_edge", "_gen_edge_manager_for_partitioners")


class ScriptRecorder(Recorder):
    def __init__(self, root: Path, most_samples: int) -> None:
        super().__init__()
        self._root, self._most, self._process = root, most_samples, os.getpid()
        self._usual_stacks: dict[str, str] = {}
        self._originals: dict[str, Original] = {}
        self._keepers: dict[Path, Keeper] = {}
        self._written: dict[Lowering, folder.Captured] = {}
        self._busy = False

    def __enter__(self) -> Self:
        super().__enter__()
        self._enter(self._hooks, hooked(GRAPH_CALL, self._on_graph_call), "calibration data was not recorded")
        self._hooks.enter_context(runs.watching(self._on_run))
        optional: dict[str, Any] = {AS_MODULE: self._on_module, DECOMPOSE: self._on_decompose}
        for path, wrapper in (optional | {SAVE_NODE: _untagged, RECORD_NODE: _untagged}).items():
            self._hooks.enter_context(if_there(hooked(path, wrapper)))
        return self

    def finish(self, sequence: bool) -> None:
        """Once the hooks are gone: write the lowerings that got no .pte, and compare each model with its graph."""
        for lowering in self.lowerings:
            with self._quietly("Handing the lowering over"):
                captured = self._written.get(lowering) or self._write(lowering)
                for position, (method, program) in enumerate(lowering.programs.items()):
                    if original := self._originals.get(program.root):
                        folders = [folder.calls(self._root, program.root), captured.runs(position)]
                        example = Signature.of(program.source).example
                        samples = ScriptSamples(lowering.recordings[method], example, folders, sequence)
                        result = original.compared(self.programs.by_number[program.root], samples)
                        captured.export_result(position).write_bytes(pickle.dumps(result))

    @contextmanager
    def _quietly(self, doing: str) -> Iterator[None]:
        busy, self._busy = self._busy, True
        try:
            yield
        except Exception as error:
            logging.getLogger(__name__).debug(doing, exc_info=True)
            print(f"opdrift: {doing} failed ({one_line(error)}). The script goes on.", file=sys.stderr)
            self.note(f"{doing} failed ({one_line(error)}).")
        finally:
            self._busy = busy

    @property
    def _listening(self) -> bool:
        return not self._busy and os.getpid() == self._process

    def _whole_stacks(self) -> AbstractContextManager[Any]:
        return sites.whole_stacks(self._usual_stacks)

    def _exported(self, program: ExportedProgram, module: Any) -> None:
        with self._quietly("Recording an exported program"):
            wraps = module is not None and not isinstance(module, fx.GraphModule)
            known = self.programs.add(program, wraps=wraps)
            if known.root == known.number:
                if wraps:
                    self._originals[known.root] = Original(module)
                with suppress(*archive.UNSAVABLE):  # the report says so
                    folder.program(self._root, known.root).write_bytes(archive.archived(program))
        for node in (n for m in program.graph_module.modules() if isinstance(m, fx.GraphModule) for n in m.graph.nodes):
            if node.meta.get("stack_trace") in self._usual_stacks:
                node.meta["stack_trace"] = self._usual_stacks[node.meta["stack_trace"]]

    def _on_module(self, original: Any, program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        """A program may have been loaded from a file, or exported before the recording began."""
        if self._listening and self.programs.parent(program.graph) is None and not inside_lowering():
            self._exported(program, None)
        return original(program, *args, **kwargs)

    def _on_decompose(self, original: Any, program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_code.co_name
        if self._listening and caller in _TO_EDGE and self.programs.parent(program.graph) is None:
            self._exported(program, None)
        return original(program, *args, **kwargs)

    def _on_convert(self, original: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        with self._quietly("Reading the calibrated scales"):
            self.programs.converting(module)
        return original(module, *args, **kwargs)

    def _on_to_backend(self, original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as hooks:
            with self._quietly("Watching the backend"):
                self._watch(hooks, _watchers())
            return super()._on_to_backend(original, manager, *args, **kwargs)

    def _record(self, manager: Any, parents: Any) -> Lowering:
        with self._quietly("Recording a lowering"):
            return super()._record(manager, parents)
        return Lowering({}, {})

    def _on_to_executorch(self, original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        built = super()._on_to_executorch(original, manager, *args, **kwargs)
        # The script may yet die, say in its own run of the .pte.
        for lowering in (each for each in self.lowerings if each.emitted and each not in self._written):
            with self._quietly("Handing the lowering over"):
                self._write(lowering)
        return built

    def _write(self, lowering: Lowering) -> folder.Captured:
        self._written[lowering] = captured = folder.Captured(self._root, len(self._written) + 1)
        for program in lowering.programs.values():
            extent.require_within_limits("the model", program.source, self._most)
        recordings = [self.noted(recording) for recording in lowering.recordings.values()]
        signatures = [Signature.of(program.source) for program in lowering.programs.values()]
        captured.folder.mkdir()
        torch.save((recordings, signatures), captured.recordings, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        captured.finish(describing.manifest(recordings, {m: p.root for m, p in lowering.programs.items()}))
        return captured

    def _on_graph_call(self, original: Any, call: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if self._listening and not torch.compiler.is_compiling():
            leaves = _leaves(module, args, kwargs)
            if _are_real(leaves) and (program := self.programs.parent(module.graph)) and not inside_lowering():
                self._keep(folder.calls(self._root, program.root), leaves)
        return original(call, module, *args, **kwargs)

    def _on_run(self, method: str, inputs: Sequence[Any]) -> None:
        """The run counts for the last lowering that takes these inputs, in their layout if there is one."""
        leaves, takers = pytree.tree_leaves(inputs), []
        for lowering, captured in self._written.items() if self._listening and _are_real(leaves) else ():
            nodes = lowering.recordings[method].lowered.inputs if method in lowering.recordings else ()
            pairs = [(v, node.spec) for v, node in zip(leaves, nodes, strict=False) if isinstance(v, torch.Tensor)]
            if len(nodes) == len(leaves) and all(
                s and s.admits(tuple(v.shape)) and s.dtype == v.dtype for v, s in pairs
            ):
                alike = not any(is_unlike(value, spec) for value, spec in pairs)
                takers.append((alike, captured.number, captured.runs(list(lowering.recordings).index(method))))
        if takers:
            self._keep(max(takers)[2], leaves)

    def _keep(self, place: Path, leaves: Sequence[Any]) -> None:
        with self._quietly("Keeping a sample"):
            self._keepers.setdefault(place, Keeper(place, self._most)).add(leaves)


def _leaves(module: fx.GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Keywords count in the order in which they were exported."""
    spec = getattr(module, "_in_spec", None)
    names = spec.child(1).context if kwargs and spec is not None and spec.num_children == 2 else kwargs
    leaves: list[Any] = pytree.tree_leaves((args, [kwargs[name] for name in names if name in kwargs]))
    return leaves


def _are_real(leaves: Sequence[Any]) -> bool:
    tensors = [value for value in leaves if isinstance(value, torch.Tensor)]
    plain = all(value is None or isinstance(value, torch.Tensor | int | float | str) for value in leaves)
    return bool(tensors) and plain and not any(is_fake(tensor) or tensor.is_meta for tensor in tensors)


def _watchers() -> Iterator[Watcher]:
    """Those of the backends that the script has imported."""
    for kind in _family(BackendDetails):
        target = backends.for_delegate(kind.__name__)
        if target is not backends.OTHER and target.obstacle(running=False) is None:
            yield backend_for(Recipe(target.name, target.precisions[0])).watch


def _family(kind: Any) -> list[Any]:
    return [member for child in kind.__subclasses__() for member in (child, *_family(child))]


def _untagged(original: Any, serializer: Any, node: fx.Node) -> Any:
    """A program that the script saves has none of opdrift's tags."""
    fields = original(serializer, node)
    if "custom" in fields:
        custom = provenance.without_tags(node.meta["custom"])
        fields = {
            key: json.dumps(custom) if key == "custom" else v for key, v in fields.items() if custom or key != "custom"
        }
    return fields
