"""opdrift's own lowering: the steps that ExecuTorch's docs teach, under a recipe and a recorder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift import overrides
from opdrift.backends.protocol import Backend, backend_for
from opdrift.errors import one_line
from opdrift.graph import extract
from opdrift.graph.ir import Graph, mapped
from opdrift.hooks import HookMoved, hooked
from opdrift.inputs.samples import Sample
from opdrift.recipe import Recipe
from opdrift.recording.data import Recording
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
) -> Recording:
    """Quantize, partition and emit the program. It is used up: passes change it in place.

    A failure to emit is only noted, unless the backend runs the .pte or the lowering is `for_pte`.
    """
    with torch.no_grad(), _one_operator_scan(), Recorder([backend.watch]) as recorder:
        recorder.adopt(program)
        if (quantizer := backend.quantizer()) is not None:
            program = _quantized(program, backend, quantizer, calibration, progress)
            recorder.adopt(program)
        progress("backend", "lowering")
        manager = backend.lower(program)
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


@contextmanager
def _one_operator_scan() -> Iterator[None]:
    """torch touches every registered operator some 200 times in a lowering, a third of a small model's time."""
    scanned: list[None] = []
    with ExitStack() as hooks:
        with suppress(HookMoved):
            hooks.enter_context(hooked(SCAN_OPERATORS, lambda scan: None if scanned else scanned.append(scan())))
        yield


def lower_again(graph: Graph, sample: Sample, recipe: Recipe) -> tuple[Recording, Backend]:
    """Lower a graph from the start, calibrated on the one sample."""
    backend = backend_for(recipe)
    with torch.no_grad():
        program = torch.export.export(extract.to_module(graph), mapped(sample, _copied))
    return lower(program, backend, [sample]), backend


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _quantized(
    program: ExportedProgram, backend: Backend, quantizer: Any, calibration: Iterable[Sample], progress: Progress
) -> ExportedProgram:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    progress("prepare", "preparing for quantization")
    module = program.module(check_guards=False)
    buffers = dict(module.named_buffers())
    prepared = prepare_pt2e(module, quantizer)
    backend.before_calibration(prepared)
    overrides.apply(prepared, backend)
    reset = state_keeper({name: buffer for name, buffer in prepared.named_buffers() if name in buffers})
    for index, sample in enumerate(calibration):
        progress("quantize", f"calibrating on sample {index + 1}")
        args, kwargs = arguments(program, sample)
        prepared(*args, **kwargs)
        reset()
    progress("quantize", "converting")
    args, kwargs = program.example_inputs
    return torch.export.export(convert_pt2e(prepared), args, kwargs, dynamic_shapes=_dynamic_shapes(program))


def arguments(program: ExportedProgram, sample: Sample) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A copy of the sample, nested as the model takes it."""
    copies = mapped(list(sample), _copied)
    args, kwargs = pytree.tree_unflatten(copies, program.call_spec.in_spec)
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
