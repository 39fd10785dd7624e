"""Notes the calls that build a QNN graph, and makes them again with other arguments for Qualcomm's compiler."""

import copy
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor as qnn
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext, get_current_qnn_manager
from executorch.exir.backend.compile_spec_schema import CompileSpec

from opdrift.backends.qnn import internals
from opdrift.engine.graph.quantization import Grid
from opdrift.engine.hooks import hooked
from opdrift.engine.protocol import Backend
from opdrift.engine.record import provenance
from opdrift.engine.record.data import Partition

from . import Editor, Operator, bias_offset

_TYPES = qnn.Qnn_TensorType_t

_BUILT = "executorch.backends.qualcomm.qnn_preprocess:_check_io_binding"


@dataclass(eq=False)
class _Tensor:
    """The arguments of a `TensorWrapper`."""

    name: str
    role: Any
    dtype: Any
    encoding: Any
    quantization: dict[str, Any]
    rank: int
    shape: Sequence[int]
    dynamic: Sequence[int]
    data: np.ndarray
    copies: bool


@dataclass
class _Call:
    """The arguments of a `PyQnnOpWrapper`, and what was added to it."""

    node: str
    package: str
    kind: str
    inputs: list[_Tensor] = field(default_factory=list)
    outputs: list[_Tensor] = field(default_factory=list)
    arrays: dict[str, list[Any]] = field(default_factory=dict)
    scalars: dict[str, list[Any]] = field(default_factory=dict)
    ids: tuple[str, ...] = ()


class QnnEditor(Editor):
    def __init__(self, partition: Partition, captured: dict[bytes, Any]) -> None:
        super().__init__(partition, captured)
        self._calls: list[_Call] = pickle.loads(captured[partition.blob])
        self.operators = list(map(self._operator, self._calls))
        # The HTP gives an activation its producer's accumulator, so a tensor between the two is only ever dumped.
        free = {"ElementWiseAdd", "LayerNorm", "Dequantize"}
        for call, operator in zip(self._calls, self.operators, strict=True):
            computes = operator.weight is not None or operator.name == "ElementWiseAdd"
            if operator.grid and computes and self.read_only_by(operator, free):
                operator.encode = lambda grid, call=call, operator=operator: _encode(call, operator, grid)

    @staticmethod
    @contextmanager
    def capturing(captured: dict[bytes, Any]) -> Iterator[None]:
        tensors: dict[Any, _Tensor] = {}
        graphs: list[Any] = []
        builds: list[bytes] = []

        def tensor(original: Any, *arguments: Any) -> Any:
            tensors[made := original(*arguments)] = _Tensor(*copy.deepcopy(arguments))
            return made

        def built(original: Any, program: Any, *args: Any) -> Any:
            graphs.append(program.graph)
            return original(program, *args)

        def build(original: Any, *args: Any, **kwargs: Any) -> Any:
            wrappers = original(*args, **kwargs)
            origins = {node.name: ids for node, ids in provenance.origins(graphs.pop()).items()}
            builds.append(pickle.dumps([replace(w.call, ids=origins.get(w.call.node, ())) for w in wrappers]))
            return wrappers

        def preprocess(original: Any, *args: Any, **kwargs: Any) -> Any:
            builds.clear()
            results = original(*args, **kwargs)
            captured.update(zip((bytes(result.processed_bytes) for result in results["forward"]), builds, strict=True))
            return results

        with (
            mock.patch.object(qnn, "PyQnnOpWrapper", _noting(tensors)),
            mock.patch.object(qnn, "TensorWrapper", lambda *a, real=qnn.TensorWrapper: tensor(real, *a)),
            hooked(_BUILT, built),
            hooked(internals.BUILD, build),
            hooked(internals.PREPROCESS_ALL, preprocess),
        ):
            yield

    def compiled(self) -> Partition:
        twin = self.healthy.interior.detail
        twin = replace(twin, blob=self._binary(twin.compile_specs, dumps=True))
        return self.described(twin, blob=self._binary(self.healthy.compile_specs, dumps=False))

    def read(self, backend: Backend, partition: Partition, inputs: Sequence[Any], tensor: str) -> torch.Tensor:
        return backend.open(partition, True)(inputs).tensors[tensor]

    def _binary(self, compile_specs: Sequence[tuple[str, bytes]], dumps: bool) -> bytes:
        made = {}
        for tensor in {tensor: None for call in self._calls for tensor in (*call.inputs, *call.outputs)}:
            shown = dumps and tensor.role == _TYPES.QNN_TENSOR_TYPE_NATIVE
            arguments = replace(tensor, role=_TYPES.QNN_TENSOR_TYPE_APP_READ) if shown else tensor
            made[tensor] = qnn.TensorWrapper(*vars(arguments).values())
        wrappers = [qnn.PyQnnOpWrapper(call.node, call.package, call.kind) for call in self._calls]
        for call, wrapper in zip(self._calls, wrappers, strict=True):
            wrapper.AddInputTensors([made[tensor] for tensor in call.inputs])
            wrapper.AddOutputTensors([made[tensor] for tensor in call.outputs])
            for name, arguments in call.arrays.items():
                wrapper.AddTensorParam(name, *arguments)
            for name, arguments in call.scalars.items():
                wrapper.AddScalarParam(name, *arguments)
        specs = [CompileSpec(*spec) for spec in compile_specs]
        with QnnManagerContext({"forward": specs}):
            manager = get_current_qnn_manager(specs)
            manager.InitContext(["forward"])
            binary = bytes(manager.Compile(["forward"], [[wrapper.GetOpWrapper() for wrapper in wrappers]]))
            manager.DestroyContext()
        if not binary:
            raise RuntimeError("QNN does not compile the edited graph")
        return binary

    def _operator(self, call: _Call) -> Operator:
        result, inputs = call.outputs[0], tuple(tensor.name for tensor in call.inputs)
        operator = Operator(call.kind, call.ids, inputs, result.name, tuple(result.shape))
        if "scale" in (encoding := result.quantization):
            operator.grid = Grid(encoding["scale"], -encoding["offset"], 0, 255)
        if call.kind in ("Conv2d", "FullyConnected"):
            weight = call.inputs[1]
            operator.weight = weight.data.transpose(3, 0, 1, 2) if call.kind == "Conv2d" else weight.data
            operator.bias = call.inputs[2].data if len(call.inputs) > 2 else None
            if operator.grid:
                operator.multiplier = weight.quantization["scale_offset"]["scale"]
                bias_scales = call.inputs[2].quantization["scale_offset"]["scale"]
                operator.offset = bias_offset(operator.bias, bias_scales, operator.grid)
        if call.kind == "Transpose":
            operator.permutation = call.arrays["perm"][3]
        if "pad_amount" in call.arrays and (pad := call.arrays["pad_amount"][3])[:, 0].all():
            operator.shift_padding = lambda axis: np.copyto(pad[axis], pad[axis] + (-1, 1), "unsafe")
        if call.kind in ("Relu", "Gelu"):
            operator.drop_activation = lambda: setattr(call, "kind", "Convert" if operator.grid else "Reshape")
        return operator


def _encode(call: _Call, operator: Operator, grid: Grid) -> None:
    operator.grid = grid
    call.outputs[0].quantization |= {"scale": grid.scale, "offset": -grid.zero_point}


def _noting(tensors: dict[Any, _Tensor]) -> type:
    class Noting(qnn.PyQnnOpWrapper):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.call = _Call(*arguments)

        def AddInputTensors(self, added: Sequence[Any]) -> None:
            self.call.inputs = [tensors[tensor] for tensor in added]
            super().AddInputTensors(added)

        def AddOutputTensors(self, added: Sequence[Any]) -> None:
            self.call.outputs = [tensors[tensor] for tensor in added]
            super().AddOutputTensors(added)

        def AddTensorParam(self, name: str, *arguments: Any) -> None:
            self.call.arrays[name] = copy.deepcopy(list(arguments))
            super().AddTensorParam(name, *arguments)

        def AddScalarParam(self, name: str, *arguments: Any) -> None:
            self.call.scalars[name] = list(arguments)
            super().AddScalarParam(name, *arguments)

    return Noting
