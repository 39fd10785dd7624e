"""Compiles as Arm's AOT compiler does: its ways to name a model, its steps and its file names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram

from opdrift import lowering
from opdrift.backends.arm import internals
from opdrift.backends.arm.backend import EDGE_CONFIG, TosaBackend
from opdrift.backends.arm.compiled import compiled
from opdrift.backends.protocol import Backend, backend_for
from opdrift.errors import BadInput, one_line
from opdrift.inputs import model, tensor_files
from opdrift.inputs.samples import Sample, Samples
from opdrift.recording.data import Recording
from opdrift.worker.compile import Files, Flow
from opdrift.worker.subject import Subject

_MOST_CALIBRATION_FILES = 1000
# Arm's compiler gives these to every partition in turn, so they can be kept only where there is one.
_SHARED_NAMES = {
    ".debug.json": "debug.json",
    ".vela.npz": "output/out_vela.npz",
    ".vela-debug.xml": "output/out_debug.xml",
    ".vela-layers.csv": "output/out_per-layer.csv",
}


class Delegating(Flow):
    @contextmanager
    def loaded(self) -> Iterator[Subject]:
        self.progress("export", "loading the model")
        torch.manual_seed(0)
        backend = cast(TosaBackend, backend_for(self.job.subject.recipe))
        backend.as_upstream = True
        with self._eager() as eager:
            self.progress("export", "exporting")
            eager.module.eval().requires_grad_(False)
            program = eager.export()
            examples = Samples(program, None)
            yield Subject(program, eager, examples, examples, backend)

    def lowered(self, subject: Subject) -> Recording:
        backend, data = cast(TosaBackend, subject.backend), self.job.subject.recipe.calibration
        calibration = list(_calibration(subject.program, Path(data))) if data else subject.calibration
        steps = _Steps(backend, delegate=not isinstance(self, NotDelegating))
        recording = lowering.lower(subject.program, cast(Backend, steps), calibration, self.progress)
        # This comes after the recording, in which the CPU's own quantize kernels would pass for the model's.
        manager = internals.with_cortex_m_conversions(steps.manager) if backend.on_cortex_m else steps.manager
        pte = bytes(manager.to_executorch(ExecutorchBackendConfig(extract_delegate_segments=False)).buffer)
        return replace(recording, pte=pte)

    def named(self, recording: Recording, partitions: list[Files]) -> Files:
        named = {}
        for partition, files in zip(recording.partitions, partitions, strict=True):
            detail = compiled(partition)
            for suffix, content in files.items():
                if suffix == ".vgf":
                    name = f"output_{detail.tag}.tosa.vgf"
                elif len(partitions) == 1 and suffix in _SHARED_NAMES:
                    name = _SHARED_NAMES[suffix]
                else:
                    name = f"output_{detail.tag}_{detail.specification}{suffix}"
                named[name] = content
        return named

    def beside_program(self, suffix: str, backend: Backend) -> bool:
        return not self.job.intermediates and super().beside_program(suffix, backend)

    @contextmanager
    def _eager(self) -> Iterator[model.Eager]:
        path, example = self.job.subject.model, self.example()
        if path.suffix == ".py":
            with model.from_script(path, example) as eager:
                yield eager
            return
        try:
            module, inputs = (
                (torch.load(path, map_location="cpu", weights_only=False), None)
                if path.suffix in (".pt", ".pth")
                else internals.example_model(str(path))
            )
        except Exception as error:
            raise BadInput(
                f"{path}: cannot be loaded ({one_line(error)}). Give a .py file that defines ModelUnderTest, "
                "a whole module saved by torch.save, or the name of one of ExecuTorch's example models."
            ) from None
        yield model.eager(str(path), module, inputs if example is None else example)


class NotDelegating(Delegating):
    """Without --delegate, the target only decides how the model is quantized."""


class _Steps:
    """A backend that stops before the .pte, and delegates only if asked."""

    def __init__(self, backend: TosaBackend, delegate: bool) -> None:
        self._backend, self._delegate = backend, delegate
        self.manager: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def lower(self, program: ExportedProgram) -> Any:
        if self._delegate:
            return self._backend.lower(program)
        return to_edge_transform_and_lower(program, compile_config=EDGE_CONFIG).to_backend({})

    def to_executorch(self, manager: Any) -> None:
        self.manager = manager


def _calibration(program: ExportedProgram, path: Path) -> Iterator[Sample]:
    """One file, or the .pt and .pth files anywhere under a folder."""
    found = sorted(str(file) for file in path.rglob("*") if file.suffix.lower() in (".pt", ".pth") and file.is_file())
    for file in map(Path, found[:_MOST_CALIBRATION_FILES] or [str(path)]):
        content = tensor_files.read(file) if file.is_file() else None
        if isinstance(content, dict) and "pixel_values" in content:
            yield (content["pixel_values"],)
        else:
            samples = Samples(program, file)
            samples.count(calibrating=True)
            yield from samples
