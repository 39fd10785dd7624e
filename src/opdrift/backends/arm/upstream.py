"""Compiles as Arm's AOT compiler does: its ways to name a model, its steps and its file names."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram

from opdrift.backend import Backend, BadInput, Compiler
from opdrift.backend.cli import one_line
from opdrift.backend.hints import Partition, Recording, Sample
from opdrift.backends.arm import internals
from opdrift.backends.arm.backend import EDGE_CONFIG, TosaBackend
from opdrift.backends.arm.interior import compiled

_MOST_CALIBRATION_FILES = 1000
# Arm's compiler gives these to every partition in turn, so they can be kept only where there is one.
_SHARED_NAMES = {
    ".debug.json": "debug.json",
    ".vela.npz": "output/out_vela.npz",
    ".vela-debug.xml": "output/out_debug.xml",
    ".vela-layers.csv": "output/out_per-layer.csv",
}


class Delegating(Compiler):
    delegates = True

    def __init__(self, backend: TosaBackend) -> None:
        backend.as_upstream = True
        self._steps = _Steps(backend, self.delegates)
        super().__init__(cast(Backend, self._steps))

    def model(self, path: Path) -> tuple[torch.nn.Module, Any] | None:
        if path.suffix == ".py":
            return None
        try:
            if path.suffix in (".pt", ".pth"):
                return torch.load(path, map_location="cpu", weights_only=False), None
            return internals.example_model(str(path))
        except Exception as error:
            raise BadInput(
                f"{path}: cannot be loaded ({one_line(error)}). Give a .py file that defines ModelUnderTest, "
                "a whole module saved by torch.save, or the name of one of ExecuTorch's example models."
            ) from None

    def before_export(self, module: torch.nn.Module) -> None:
        module.eval().requires_grad_(False)

    def calibration(self, path: Path) -> Iterator[Path | Sample]:
        """One file, or the .pt and .pth files anywhere under a folder."""
        found = sorted(str(f) for f in path.rglob("*") if f.suffix.lower() in (".pt", ".pth") and f.is_file())
        for file in map(Path, found[:_MOST_CALIBRATION_FILES] or [str(path)]):
            content = None
            with suppress(Exception):  # opdrift's own reader then says what is wrong with the file
                content = torch.load(file, map_location="cpu", weights_only=True)
            yield (content["pixel_values"],) if isinstance(content, dict) and "pixel_values" in content else file

    def pte(self, recording: Recording) -> bytes:
        # This comes after the recording, in which the CPU's own quantize kernels would pass for the model's.
        steps = self._steps
        manager = internals.with_cortex_m_conversions(steps.manager) if steps.on_cortex_m else steps.manager
        return bytes(manager.to_executorch(ExecutorchBackendConfig(extract_delegate_segments=False)).buffer)

    def file_name(self, recording: Recording, partition: Partition, suffix: str) -> str:
        detail = compiled(partition)
        if suffix == ".vgf":
            return f"output_{detail.tag}.tosa.vgf"
        if len(recording.partitions) == 1 and suffix in _SHARED_NAMES:
            return _SHARED_NAMES[suffix]
        return f"output_{detail.tag}_{detail.specification}{suffix}"

    def delivers(self, intermediates: bool) -> bool:
        return not intermediates


class NotDelegating(Delegating):
    """Without --delegate, the target only decides how the model is quantized."""

    delegates = False


class _Steps:
    """A backend that stops before the .pte, and delegates only if asked."""

    def __init__(self, backend: TosaBackend, delegate: bool) -> None:
        self._backend, self._delegate = backend, delegate
        self.manager: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        if self._delegate:
            return self._backend.lower(programs)
        return to_edge_transform_and_lower(programs, compile_config=EDGE_CONFIG).to_backend({})

    def to_executorch(self, manager: Any) -> None:
        self.manager = manager
