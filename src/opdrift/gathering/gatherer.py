"""The worker's part of gathering: it leaves each tensor on disk as soon as it exists."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from opdrift.gathering import layout
from opdrift.graph.interpreter import Values
from opdrift.graph.ir import Graph
from opdrift.graph.quantization import is_quantize
from opdrift.inputs.samples import Sample


class Gatherer:
    def __init__(self, bundle: Path, samples: Iterable[Sample], calibration: Iterable[Sample]) -> None:
        self._bundle = bundle
        sets = {layout.CALIBRATION: calibration} | ({} if samples is calibration else {layout.TEST: samples})
        for folder, data in sets.items():
            for index, sample in enumerate(data):
                self._inputs(folder, index, sample)

    def add(self, index: int, graph: Graph, values: Values, cpu: Sequence[Any], npu: Sequence[Any]) -> None:
        """Take a sample's results. `values` are those of the graph that the backend was given."""
        names = [node.name for node in graph.inputs]
        quantized = [next((r.name for r in graph.readers[name] if is_quantize(r.target)), name) for name in names]
        if quantized != names:
            self._inputs(layout.QUANTIZED, index, [values[name] for name in quantized])
        pairs = [_alike(one, other) for one, other in zip(cpu, npu, strict=True) if one is not None]
        files = layout.output_files(index, sum(isinstance(values[n], torch.Tensor) for n in names), len(pairs))
        layout.leave(self._bundle / layout.CPU, files, [pair[0] for pair in pairs])
        layout.leave(self._bundle / layout.NPU, files, [pair[1] for pair in pairs])

    def _inputs(self, folder: str, index: int, sample: Sequence[Any]) -> None:
        arrays = [_array(value) for value in sample if isinstance(value, torch.Tensor)]
        layout.leave(self._bundle / folder, layout.input_files(index, len(arrays)), arrays)


def _alike(cpu: Any, npu: Any) -> tuple[layout.Array, layout.Array]:
    """Both sides in one dtype: the reference of a half-precision model is computed in float32."""
    first, second = torch.as_tensor(cpu), torch.as_tensor(npu)
    dtype = torch.promote_types(first.dtype, second.dtype)
    return _array(first.to(dtype)), _array(second.to(dtype))


def _array(tensor: torch.Tensor) -> layout.Array:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.float()
    return tensor.detach().contiguous().numpy()
