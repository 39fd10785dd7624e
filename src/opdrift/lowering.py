"""opdrift's own lowering: the steps that ExecuTorch's docs teach, under a recipe and a recorder."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift import overrides
from opdrift.backends.protocol import Backend, backend_for
from opdrift.errors import one_line
from opdrift.graph import extract
from opdrift.graph.ir import Graph, copied
from opdrift.graph.operators import name_of
from opdrift.graph.quantization import is_quantized
from opdrift.hooks import hooked, if_there
from opdrift.inputs.samples import Sample
from opdrift.recipe import Recipe
from opdrift.recording.data import History, Recording
from opdrift.recording.recorder import Recorder
from opdrift.recording.snapshot import bounds
from opdrift.worker.messages import Progress, quietly

SCAN_OPERATORS = "torch._export.utils:_materialize_cpp_cia_ops"


def lower(
    program: ExportedProgram,
    backend: Backend,
    calibration: Iterable[Sample],
    progress: Progress = quietly,
    for_pte: bool = False,
    sequence: bool = False,
    history: History | None = None,
) -> Recording:
    """Quantize, partition and emit the program. It is used up: passes change it in place.

    A failure to emit is only noted, unless the backend runs the .pte or the lowering is `for_pte`.
    A program that is quantized already stays as it is; `history` says what it was made of, if that is known.
    """
    with torch.no_grad(), _one_operator_scan(), Recorder([backend.watch]) as recorder:
        progress("backend", "reading the exported graph")
        graph, _ = recorder.adopt(program, history)
        if not is_quantized(graph) and (quantizer := backend.quantizer()) is not None:
            program = quantized(program, quantizer, calibration, progress, backend, sequence)
            recorder.adopt(program)
        progress("backend", "lowering")
        manager = backend.lower(program)
        if _unpacks_weights(manager.exported_program()):
            recorder.note("No kernel takes some of torchao's packed weights, so the .pte holds their values as floats.")
        progress("runtime" if backend.runs_pte else "backend", "writing the .pte")
        try:
            backend.to_executorch(manager)
        except Exception as error:
            if backend.runs_pte or for_pte:
                raise
            recorder.note(f"No .pte could be written: {one_line(error)}")
    (recording,) = recorder.recordings
    return replace(
        recording, refusals={**recording.refusals, **dict.fromkeys(backend.off_backend, "The recipe says so.")}
    )


def _unpacks_weights(edge: ExportedProgram) -> bool:
    """Fold what no delegate took of torchao's weight-only quantization, which ExecuTorch cannot emit."""
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

    targets = {node.target for node in edge.graph.nodes if node.op == "call_function"}
    others = {target for target in targets if name_of(target) != "torchao.dequantize_affine.default"}
    if others != targets:
        constant_prop_pass(edge, custom_skip_targets=others)
    return others != targets


def _one_operator_scan() -> AbstractContextManager[None]:
    """torch touches every registered operator some 200 times in a lowering, a third of a small model's time."""
    scanned: list[None] = []
    return if_there(hooked(SCAN_OPERATORS, lambda scan: None if scanned else scanned.append(scan())))


def lower_again(graph: Graph, sample: Sample, recipe: Recipe) -> tuple[Recording, Backend]:
    """Lower a graph from the start, calibrated on the one sample."""
    backend = backend_for(recipe)
    with torch.no_grad():
        program = torch.export.export(extract.to_module(graph), copied(sample))
    return lower(program, backend, [sample]), backend


def quantized(
    program: ExportedProgram,
    quantizer: Any,
    calibration: Iterable[Sample],
    progress: Progress = quietly,
    backend: Backend | None = None,
    sequence: bool = False,
) -> ExportedProgram:
    """In a sequence, each calibration sample starts from the buffers that the one before has left."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    progress("prepare", "preparing for quantization")
    module = program.module(check_guards=False)
    buffers = dict(module.named_buffers())
    prepared = prepare_pt2e(module, quantizer)
    if backend is not None:
        backend.before_calibration(prepared)
        overrides.apply(prepared, backend)
    reset = state_keeper({name: buffer for name, buffer in prepared.named_buffers() if name in buffers})
    for index, sample in enumerate(calibration):
        progress("quantize", f"calibrating on sample {index + 1}")
        args, kwargs = arguments(program, sample)
        prepared(*args, **kwargs)
        if not sequence:
            reset()
    reset()
    progress("quantize", "converting")
    args, kwargs = program.example_inputs
    return torch.export.export(convert_pt2e(prepared), args, kwargs, dynamic_shapes=_dynamic_shapes(program))


def arguments(program: ExportedProgram, sample: Sample) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A copy of the sample, nested as the model takes it."""
    args, kwargs = pytree.tree_unflatten(copied(list(sample)), program.call_spec.in_spec)
    return args, kwargs


def state_keeper(buffers: dict[str, torch.Tensor]) -> Callable[[], None]:
    """A function that gives the buffers their present values back."""
    initial = {name: buffer.clone() for name, buffer in buffers.items()}

    def reset() -> None:
        with torch.no_grad():
            for name, buffer in buffers.items():
                if not torch.equal(buffer, initial[name]):
                    buffer.copy_(initial[name])

    return reset


def _dynamic_shapes(program: ExportedProgram) -> Any:
    """The program's own dynamic axes and bounds, for exporting it again."""
    if not program.range_constraints:
        return None
    names = set(program.graph_signature.user_inputs)
    traced = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    examples = [value for value in pytree.tree_leaves(program.example_inputs) if isinstance(value, torch.Tensor)]
    shapes = torch.export.ShapesCollection()
    for example, fake in zip(examples, (value for value in traced if isinstance(value, torch.Tensor)), strict=True):
        sizes: list[Any] = list(fake.shape)
        axes = {axis: bounds(size) for axis, size in enumerate(sizes) if isinstance(size, torch.SymInt)}
        shapes[example] = {axis: torch.export.Dim.AUTO(min=low, max=high) for axis, (low, high) in axes.items()}
    return shapes
