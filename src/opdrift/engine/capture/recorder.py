"""Records in the user's own process. Whatever goes wrong here, their code goes on as it would without it."""

import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from executorch.exir.backend.backend_details import BackendDetails
from torch import fx
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from typing_extensions import Self

from opdrift.core import capture_folder, limits, targets
from opdrift.core.capture_folder import Captured
from opdrift.core.errors import one_line
from opdrift.core.job import Job
from opdrift.core.recipe import Recipe
from opdrift.engine.capture import runtime_hooks
from opdrift.engine.capture.calls import SampleWriter
from opdrift.engine.capture.changes import Changes
from opdrift.engine.capture.eager_model import EagerModel
from opdrift.engine.capture.lowering_writer import LoweringInfo, LoweringWriter
from opdrift.engine.capture.untagging import UNTAGGING
from opdrift.engine.capture.weight_files import WeightFiles
from opdrift.engine.diagnose.stages.memory import is_unlike
from opdrift.engine.graph.operators import name_of
from opdrift.engine.hooks import family, hooked, hooked_everywhere, if_there
from opdrift.engine.load import archive
from opdrift.engine.protocol import backend_for
from opdrift.engine.record import provenance, sites
from opdrift.engine.record.programs import AtenProgram
from opdrift.engine.record.recorder import Lowering, Recorder, Watcher, inside_lowering
from opdrift.engine.record.snapshot import DELEGATE_CALL

GRAPH_CALL = "torch.fx.graph_module:_WrappedCall.__call__"
SWITCHES = {
    "prepare_qat_pt2e": "torchao.quantization.pt2e.quantize_pt2e:prepare_qat_pt2e",
    "move_exported_model_to_eval": "torchao.quantization.pt2e.export_utils:_move_exported_model_to_eval",
    "move_exported_model_to_train": "torchao.quantization.pt2e.export_utils:_move_exported_model_to_train",
}

_COMPOSED = "opdrift_composed"
_UNSEEN = (
    "it was not followed from its export. If it holds modules that were lowered before, "
    "lower the whole model with `to_edge_transform_and_lower` instead."
)


class _InThread(threading.local):
    """A script may call its graphs from several threads."""

    busy = in_graph = False


class ScriptRecorder(Recorder):
    def __init__(self, root: Path, most_samples: int | None, sequence: bool | None) -> None:
        """`most_samples` is the user's limit on the calls that are kept."""
        super().__init__(for_device=capture_folder.has_runner(root))
        self._root, self._process, self.programs.in_eval = root, os.getpid(), True
        self._most_calls = capture_folder.most_samples(most_samples, bool(sequence))
        self._most_runs = most_samples or limits.MAX_SAMPLES
        self._changes = Changes(self._quietly)
        self._module: EagerModel | None = None
        """The one that is being exported."""
        self._usual_stacks: dict[str, str] = {}
        self._outbox = LoweringWriter(root, self.programs)
        self._weight_files = WeightFiles(self._outbox.written)
        self._lasting_notes = 0
        self._thread, self._writing = _InThread(), threading.Lock()
        self._keepers: dict[Path, SampleWriter] = {}
        self._digests: dict[Lowering, str] = {}
        self._making = LoweringInfo({})
        """Of the call that is being made."""
        self._makings: dict[Lowering, LoweringInfo] = {}

    def __enter__(self) -> Self:
        super().__enter__()
        self._enter(self._hooks, hooked(GRAPH_CALL, self._on_graph_call), "calibration data was not recorded")
        for path, wrapper in UNTAGGING.items():
            self._hooks.enter_context(if_there(hooked(path, wrapper)))
        watchers = self._outbox.kernels, self._changes, self._weight_files
        for hook in (runtime_hooks.watching(self._on_run), *(each.watching() for each in watchers)):
            self._hooks.enter_context(hook)
        for name, path in SWITCHES.items():
            self._hooks.enter_context(if_there(hooked_everywhere(path, partial(self._on_switch, name))))
        self._lasting_notes = len(self._notes)
        return self

    def finish(self, job: Job, decode: int | None) -> None:
        """Once the hooks are gone: hand over the lowerings that got no .pte, and compare each model with its graph."""
        self._hand_over(self.lowerings)
        with self._quietly("Reading the script's .ptd files"):
            self._weight_files.read_back()
        with self._quietly("Comparing the model with its graph"):
            self._outbox.compare_originals(job, decode)

    def _hand_over(self, lowerings: Sequence[Lowering], place: Captured | None = None) -> None:
        for lowering in (each for each in lowerings if each not in self._outbox.written):
            with self._quietly("Handing a lowering over"):
                recordings = [self.noted(recording) for recording in lowering.recordings.values()]
                self._outbox.write(lowering, recordings, self._makings[lowering], place)
            del self._notes[self._lasting_notes :]

    @contextmanager
    def _quietly(self, doing: str) -> Iterator[None]:
        busy, self._thread.busy = self._thread.busy, True
        try:
            yield
        except Exception as error:
            logging.getLogger(__name__).debug(doing, exc_info=True)
            print(f"opdrift: {doing} failed ({one_line(error)}). The script goes on.", file=sys.stderr)
            self.note(f"{doing} failed ({one_line(error)}).")
        finally:
            self._thread.busy = busy

    @property
    def _listening(self) -> bool:
        return not self._thread.busy and os.getpid() == self._process

    def _whole_stacks(self) -> AbstractContextManager[Any]:
        return sites.whole_stacks(self._usual_stacks)

    def _on_export(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if not inside_lowering() and isinstance(module, torch.nn.Module) and not isinstance(module, fx.GraphModule):
            with self._quietly("Keeping the model as it is exported"):
                self._module = EagerModel(module, self._changes.made)
        return super()._on_export(original, module, *args, **kwargs)

    def _on_switch(self, name: str, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        noting = ExitStack()
        if self._listening and isinstance(model, fx.GraphModule) and not inside_lowering():
            with self._quietly(f"Following {name}"):
                noting.enter_context(self.programs.switching(name, model))
        result = original(model, *args, **kwargs)
        with self._quietly(f"Following {name}"):
            noting.close()
        return result

    def _exported(self, program: ExportedProgram, module: Any) -> None:
        if any(map(_is_delegate, program.graph.nodes)):
            for node in program.graph.nodes:
                provenance.write_tag(node, _COMPOSED, ["yes"])
            return
        with self._quietly("Recording an exported program"):
            wraps = module is not None and not isinstance(module, fx.GraphModule)
            known = self.programs.add(program, wraps=wraps)
            if known.root == known.number:
                if wraps and self._module:
                    self._outbox.originals[known.root], self._module = self._module, None
                with suppress(*archive.UNSAVABLE):  # the report says so
                    archive.save(program, capture_folder.program(self._root, known.root))
        for node in (n for m in program.graph_module.modules() if isinstance(m, fx.GraphModule) for n in m.graph.nodes):
            if node.meta.get("stack_trace") in self._usual_stacks:
                node.meta["stack_trace"] = self._usual_stacks[node.meta["stack_trace"]]

    def _on_convert(self, original: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        with self._quietly("Reading the calibrated scales"):
            self.programs.converting(module)
            self._outbox.converting(self.programs.parent(module.graph))
        return original(module, *args, **kwargs)

    def _on_to_backend(self, original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as hooks:
            with self._quietly("Watching the backend"):
                self._watch(hooks, _watchers())
            return super()._on_to_backend(original, manager, *args, **kwargs)

    def _settle(self, manager: Any, labels: bool = True) -> dict[str, AtenProgram]:
        nodes = (node for method in manager.methods for node in manager.exported_program(method).graph.nodes)
        if not any(provenance.read_tag(node, _COMPOSED) for node in nodes):
            with self._quietly("Following a model into its lowering"):
                return super()._settle(manager, labels)
        return {}

    def _record(self, manager: Any, parents: dict[str, AtenProgram]) -> Lowering:
        before = list(self.lowerings)
        with self._quietly("Recording a lowering"):
            lowering = super()._record(manager, parents)
            self._makings[lowering] = self._making
            self._outbox.lowered(lowering, [each for each in before if each not in self.lowerings])
            return lowering
        return Lowering({}, {})

    def _on_to_executorch(self, original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        built = super()._on_to_executorch(original, manager, *args, **kwargs)
        # The script may yet die, say in its own run of the .pte.
        if fresh := [each for each in self.lowerings if each.emitted and each not in self._outbox.written]:
            self._hand_over(fresh)
        elif manager.methods:
            self._outbox.refuse(_UNSEEN)
        return built

    def _on_graph_call(self, original: Any, call: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        # The graphs that a graph calls, as its partitions and branches, have other inputs than the model.
        if self._thread.in_graph or not self._listening or torch.compiler.is_compiling():
            return original(call, module, *args, **kwargs)
        leaves = _leaves(module, args, kwargs)
        real = _are_real(leaves) and any(isinstance(value, torch.Tensor) for value in leaves)
        if real and (program := self.programs.parent(module.graph)) and not inside_lowering():
            self._called(module, program, leaves)
        self._thread.in_graph = True
        try:
            return original(call, module, *args, **kwargs)
        finally:
            self._thread.in_graph = False

    def _called(self, module: fx.GraphModule, program: AtenProgram, leaves: Sequence[Any]) -> None:
        self._keep(capture_folder.calls(self._root, program.root), self._most_calls, leaves, id(module))

    def _on_run(self, load: runtime_hooks.Load, apart: bool, method: str, inputs: Sequence[Any]) -> None:
        """The run counts for each lowering that made this very .pte.

        If none did, it counts for the last that takes these inputs, in their layout if there is one.
        """
        leaves, makers, takers = pytree.tree_leaves(inputs), [], []
        written = {lowering: captured for lowering, captured in self._outbox.written.items() if captured.number}
        for lowering, captured in written.items() if self._listening and _are_real(leaves) else ():
            if method not in lowering.recordings:
                continue
            nodes = lowering.recordings[method].lowered.inputs
            pairs = [(v, node.spec) for v, node in zip(leaves, nodes, strict=False) if isinstance(v, torch.Tensor)]
            if len(nodes) == len(leaves) and all(
                s and s.admits(tuple(v.shape)) and s.dtype == v.dtype for v, s in pairs
            ):
                takers.append(
                    (not any(is_unlike(value, spec) for value, spec in pairs), captured.number, captured.runs)
                )
                makers += [lowering] if load.digest and load.digest == self._digest(lowering) else []
        if load.data is not None:
            makers = list(self._weight_files.loaded(tuple(makers), load.data))
        for place in [written[each].runs for each in makers] or ([max(takers)[2]] if takers else []):
            self._keep(place, self._most_runs, leaves, load.number, method, apart)

    def _digest(self, lowering: Lowering) -> str:
        if lowering not in self._digests:
            self._digests[lowering] = runtime_hooks.digest_of(next(iter(lowering.recordings.values())).pte or b"")
        return self._digests[lowering]

    def _keep(self, place: Path, most: int, leaves: Sequence[Any], *more: Any) -> None:
        with self._quietly("Keeping a sample"), self._writing:
            self._keepers.setdefault(place, SampleWriter(place, most)).add(leaves, *more)


def _is_delegate(node: fx.Node) -> bool:
    return node.op == "call_function" and name_of(node.target) == DELEGATE_CALL


def _leaves(module: fx.GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Keywords count in the order in which they were exported."""
    spec = getattr(module, "_in_spec", None)
    names = spec.child(1).context if kwargs and spec is not None and spec.num_children == 2 else kwargs
    leaves: list[Any] = pytree.tree_leaves((args, [kwargs[name] for name in names if name in kwargs]))
    return leaves


def _are_real(leaves: Sequence[Any]) -> bool:
    tensors = [value for value in leaves if isinstance(value, torch.Tensor)]
    plain = all(value is None or isinstance(value, torch.Tensor | int | float | str) for value in leaves)
    return plain and not any(is_fake(tensor) or tensor.is_meta for tensor in tensors)


def _watchers() -> Iterator[Watcher]:
    """Those of the backends that the script has imported."""
    for kind in family(BackendDetails):
        target = targets.for_delegate(kind.__name__)
        if target is not targets.OTHER and target.obstacle(running=False) is None:
            yield backend_for(Recipe(target.name, target.precisions[0])).watch
