"""Writes tensors and artifacts into the staged bundle as they arise, so that none stays in memory."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.export import ExportedProgram

from opdrift.bundle import gathered, trust
from opdrift.core import runner_failures
from opdrift.core.job import PROGRAM, Workspace, method_prefix, program_of
from opdrift.engine.diagnose.case import Mismatch
from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.graph.quantization import is_quantize
from opdrift.engine.load import archive


class Gatherer:
    """Leaves the tensors of NXP's test layout."""

    def __init__(self, bundle: Path, graph: Graph, samples: Iterable[Sample], calibration: Iterable[Sample]) -> None:
        """Calibration data is in PyTorch's order, and all else lies as in the memory of the exported graph."""
        self._bundle, self._output_specs = bundle, graph.output_specs
        self._orders = [node.spec.dim_order for node in graph.inputs if node.spec]
        reordered = any(list(order) != sorted(order) for order in self._orders)
        self.from_simulator = True
        """False where a vendor's runner gives the results."""
        sets = {gathered.CALIBRATION: calibration} | (
            {} if samples is calibration and not reordered else {gathered.TEST: samples}
        )
        for folder, data in sets.items():
            for index, sample in enumerate(data):
                self._inputs(folder, index, sample)

    def quantized_inputs(self, index: int, graph: Graph, values: Values) -> None:
        """`values` are those of the graph that the backend was given."""
        names = [node.name for node in graph.inputs]
        quantized = [next((r.name for r in graph.readers[name] if is_quantize(r.target)), name) for name in names]
        if quantized != names:
            self._inputs(gathered.QUANTIZED, index, [values[name] for name in quantized])

    def results(self, index: int, sample: Sample, cpu: Sequence[Any], npu: Sequence[Any]) -> None:
        pairs = [_alike(one, other) for one, other in zip(cpu, npu, strict=True) if one is not None]
        files = gathered.output_files(index, sum(isinstance(value, torch.Tensor) for value in sample), len(pairs))
        specs = (spec for spec, one in zip(self._output_specs, cpu, strict=True) if one is not None)
        orders = [spec.dim_order if spec else () for spec in specs]
        gathered.leave(self._bundle / gathered.CPU, files, [pair[0] for pair in pairs], orders)
        gathered.leave(self._bundle / gathered.NPU, files, [pair[1] for pair in pairs], orders)

    def _inputs(self, folder: str, index: int, sample: Sequence[Any]) -> None:
        arrays = [_array(value) for value in sample if isinstance(value, torch.Tensor)]
        orders = () if folder == gathered.CALIBRATION else self._orders
        gathered.leave(self._bundle / folder, gathered.input_files(index, len(arrays)), arrays, orders)


def _alike(cpu: Any, npu: Any) -> tuple[gathered.Array, gathered.Array]:
    """Both sides in one dtype: the reference of a half-precision model is computed in float32."""
    first, second = torch.as_tensor(cpu), torch.as_tensor(npu)
    dtype = torch.promote_types(first.dtype, second.dtype)
    return _array(first.to(dtype)), _array(second.to(dtype))


def _array(tensor: torch.Tensor) -> gathered.Array:
    return numpy_typed(torch.view_as_real(tensor) if tensor.is_complex() else tensor).numpy()


@dataclass(frozen=True)
class ArtifactWriter:
    folder: Path
    keep_all: bool = False
    gatherer: Gatherer | None = None
    prefix: str = ""
    keep_logits: bool = False

    @staticmethod
    def of(workspace: Workspace, position: int, method: str, gatherer: Gatherer | None = None) -> "ArtifactWriter":
        logits = workspace.keep_logits or workspace.keep_tensors
        return ArtifactWriter(
            workspace.folder, workspace.keep_tensors, gatherer, method_prefix(position, method), logits
        )

    def path(self, artifact: str) -> Path:
        return self.folder / "artifacts" / f"{self.prefix}{artifact}"

    def artifact(self, name: str, content: bytes) -> None:
        self._write(self.path(name), content)

    def log(self, folder: Path, sample: int) -> None:
        """Add the log that a device's run has left in the folder to the bundle's."""
        if (own := folder / Path(runner_failures.LOG).name).is_file():
            (self.folder / runner_failures.LOG).parent.mkdir(parents=True, exist_ok=True)
            with (self.folder / runner_failures.LOG).open("ab") as log:
                log.write(f"# {self.prefix}sample {sample}\n".encode() + own.read_bytes())

    def program(self, program: Path | ExportedProgram) -> None:
        """Keep the exported program. It is signed, since `reduce` and `fix` load it."""
        (file := self.path(Path(PROGRAM).name)).parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(program, Path):
            archive.save(program, file)
        elif not (file.exists() and file.samefile(program)):
            shutil.copyfile(program, file)
        trust.mark(self.folder, [program_of(self.prefix)])

    def tensors(self, group: str, values: Mapping[str, Any]) -> str:
        plain = {name: numpy_typed(v).clone() for name, v in values.items() if isinstance(v, torch.Tensor)}
        self._write(self._file(group), safetensors.torch.save(plain))
        return self.prefix + group

    def kept(self, group: str) -> dict[str, torch.Tensor]:
        return safetensors.torch.load(self._file(group).read_bytes())

    def mismatch(self, number: int, mismatch: Mismatch) -> str:
        inputs = {f"input.{name}": value for name, value in mismatch.inputs.items()}
        return self.tensors(f"finding-{number}", {"expected": mismatch.expected, "actual": mismatch.actual, **inputs})

    def _file(self, group: str) -> Path:
        return self.folder / "tensors" / f"{self.prefix}{group}.safetensors"

    def _write(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def numpy_typed(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, and in a dtype that NumPy has."""
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.float()
    return tensor.detach().contiguous()
