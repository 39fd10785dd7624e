"""opdrift's own lowering: the steps that ExecuTorch's docs teach, under a recipe and a recorder."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from operator import length_hint
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from opdrift.core.errors import BadInput, one_line
from opdrift.core.progress import Pace, Progress, quietly
from opdrift.core.report import Stage
from opdrift.engine.graph.ir import Sample
from opdrift.engine.graph.operators import name_of
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.hooks import hooked, if_there
from opdrift.engine.load.model import arguments
from opdrift.engine.lower import edits, stored_weights
from opdrift.engine.lower.calibration import Arguments, Calibration
from opdrift.engine.lower.memory_order import make_contiguous
from opdrift.engine.lower.substitutes import substitute
from opdrift.engine.protocol import Backend, Choice
from opdrift.engine.record import provenance
from opdrift.engine.record.data import History, Recording
from opdrift.engine.record.recorder import Recorder
from opdrift.engine.record.snapshot import exported_like

_UNPACKED = "No kernel takes some of torchao's packed weights, so the .pte holds their values as floats."
_SAID_SO = "The recipe says so."
SCAN_OPERATORS = "torch._export.utils:_materialize_cpp_cia_ops"


def lower(
    methods: Mapping[str, tuple[ExportedProgram, Iterable[Sample]]],
    backend: Backend,
    progress: Progress = quietly,
    for_pte: bool = False,
    sequence: bool = False,
    history: History | None = None,
    until: Stage = "runtime",
    quantizer: Callable[[], Any] | None = None,
    for_device: bool = True,
) -> dict[str, Recording]:
    """Quantize each program on its data, partition them, and emit one .pte. Passes use the programs up.

    A failure to emit is only noted, unless the backend runs the .pte or the lowering is `for_pte`.
    A program that is quantized already stays as it is; `history` says what it was made of, if that is known.
    `until` ends the work after the stage `quantize`, or before the .pte for the stage `backend`.
    `quantizer` makes one of the user's, in place of the backend's. `for_device` is the recorder's.
    """
    programs, no_pte = {}, False
    with torch.no_grad(), one_operator_scan(), Recorder([backend.watch], for_device) as recorder:
        for method, (program, calibration) in methods.items():
            progress("backend", "reading the exported graph")
            graph, _ = recorder.adopt(program, history)
            if backend.recipe.nodes("apart") and not backend.lines_for(Choice("apart")):
                raise BadInput(
                    f"The target {backend.recipe.target} has no partitioner's option for `apart`. Use `cpu`."
                )
            if (own := _for_method(backend, method)) is not backend:
                provenance.set_method(program.graph, method)
            if own.recipe.weights:
                substitute(program.graph_module, own.recipe.nodes("rewrite"))
                program = stored_weights.applied(program, own.recipe.weights)
            elif not is_quantized(graph):
                substitute(program.graph_module, own.recipe.nodes("rewrite"))
                if (chosen := (quantizer or own.quantizer)()) is not None:
                    program = quantized(program, chosen, calibration, progress, own, sequence)
                    recorder.adopt(program)
            make_contiguous(program, own.recipe.nodes("contiguous"))
            programs[method] = program
        if until == "quantize":
            return {method: recorder.unlowered(method, program) for method, program in programs.items()}
        progress("backend", "lowering")
        manager = backend.lower(programs)
        for method in methods:
            if _unpacks_weights(manager.exported_program(method)):
                recorder.note(_UNPACKED)
        progress("runtime" if backend.runs_pte else "backend", "writing the .pte")
        try:
            if until == "runtime":
                backend.to_executorch(manager)
        except Exception as error:
            if backend.runs_pte or for_pte:
                raise
            no_pte = True
            recorder.note(f"No .pte could be written: {one_line(error)}")
    refused = {method: _for_method(backend, method).off_backend for method in methods}
    return {
        r.method: replace(r, refusals={**r.refusals, **dict.fromkeys(refused[r.method], _SAID_SO)}, no_pte=no_pte)
        for r in recorder.recordings
    }


def _for_method(backend: Backend, method: str) -> Backend:
    if not backend.recipe.methods:
        return backend
    (own := copy.copy(backend)).recipe = backend.recipe.of_methods(method)
    return own


def _unpacks_weights(edge: ExportedProgram) -> bool:
    """Fold what no delegate took of torchao's weight-only quantization, which ExecuTorch cannot emit."""
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

    targets = {node.target for node in edge.graph.nodes if node.op == "call_function"}
    others = {target for target in targets if name_of(target) != "torchao.dequantize_affine.default"}
    if others != targets:
        constant_prop_pass(edge, custom_skip_targets=others)
    return others != targets


def one_operator_scan() -> AbstractContextManager[None]:
    """torch touches every registered operator some 200 times in a lowering, a third of a small model's time."""
    scanned: list[None] = []
    return if_there(hooked(SCAN_OPERATORS, lambda scan: None if scanned else scanned.append(scan())))


def quantized(
    program: ExportedProgram,
    quantizer: Any,
    calibration: Iterable[Sample],
    progress: Progress = quietly,
    backend: Backend | None = None,
    sequence: bool = False,
) -> ExportedProgram:
    """In a sequence, each calibration sample starts from the buffers that the one before has left."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    module = calibrated(
        program.module(check_guards=False), program, quantizer, calibration, progress, backend, sequence
    )
    progress("quantize", "converting")
    return exported_like(convert_pt2e(module, fold_quantize=backend is None or backend.folds_weights), program)


def calibrated(
    module: fx.GraphModule,
    program: ExportedProgram,
    quantizer: Any,
    calibration: Iterable[Sample],
    progress: Progress = quietly,
    backend: Backend | None = None,
    sequence: bool = False,
) -> fx.GraphModule:
    """Prepare a module that was made of the program, and run it on the data."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    progress("prepare", "preparing for quantization")
    _name_as_in_the_model(module)
    buffers = dict(module.named_buffers())
    prepared: fx.GraphModule = prepare_pt2e(module, quantizer)
    if backend is not None:
        backend.before_calibration(prepared)
    calibrate(prepared, Calibration.of(prepared, buffers, _Calls(program, calibration), sequence), progress, backend)
    return prepared


@dataclass(frozen=True)
class _Calls:
    """The samples as a module's arguments. Like them, it can be read more than once."""

    program: ExportedProgram
    samples: Iterable[Sample]

    def __iter__(self) -> Iterator[Arguments]:
        return (arguments(self.program, sample) for sample in self.samples)

    def __length_hint__(self) -> int:
        return length_hint(self.samples)


def calibrate(prepared: fx.GraphModule, calls: Calibration, progress: Progress, backend: Backend | None) -> None:
    """Run the prepared graph on the data, between the edits of the backend's recipe."""
    if backend is not None:
        edits.apply("calibrate", prepared, backend, calls)
    for index, (args, kwargs) in enumerate(
        Pace(progress, "quantize", "calibrating", length_hint(calls.calls)).over(calls)
    ):
        progress("quantize", f"calibrating on sample {index}")
        prepared(*args, **kwargs)
    if backend is not None:
        progress("quantize", "tuning the weights")
        edits.apply("convert", prepared, backend, calls)
    calls.reset()


def _name_as_in_the_model(module: fx.GraphModule) -> None:
    """A quantizer may have settings for single nodes, and exporting a piece has numbered its nodes anew."""
    names = {node: (*provenance.origin(node), node.name)[0] for node in module.graph.nodes}
    if len(set(names.values())) == len(names) and all(name.isidentifier() for name in names.values()):
        for node, name in names.items():
            node.name = name
        module.graph._graph_namespace._used_names.update(names.values())
        module.recompile()
