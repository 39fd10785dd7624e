"""Edits the Neutron IR, a TFLite model, through LiteRT's schema classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite

from opdrift.backends.neutron import internals
from opdrift.engine.graph.quantization import Grid
from opdrift.engine.hooks import hooked
from opdrift.engine.record import provenance
from opdrift.engine.record.data import Partition

from . import Editor, Operator, bias_offset

_NAMES = {number: name for name, number in vars(tflite.BuiltinOperator).items() if name.isupper()}
_DTYPES = {tflite.TensorType.INT8: np.int8, tflite.TensorType.INT32: np.int32}


class NeutronEditor(Editor):
    def __init__(self, partition: Partition, captured: dict[bytes, Any]) -> None:
        super().__init__(partition, captured)
        content = partition.interior.detail.flatbuffer
        self._model = tflite.ModelT.InitFromPackedBuf(bytearray(content), 0)
        self._graph = self._model.subgraphs[0]
        self.operators = [self._operator(*pair) for pair in zip(self._graph.operators, captured[content], strict=True)]
        for operator in self.operators:
            # A convolution's bias is on the scale of its input, so a new scale there would be a second fault.
            if operator.name in ("CONV_2D", "ADD") and self.read_only_by(operator, {"ADD", "RELU"}):
                operator.encode = lambda grid, operator=operator: self._encode(operator, grid)

    @staticmethod
    @contextmanager
    def capturing(captured: dict[bytes, Any]) -> Iterator[None]:
        latest: list[Any] = []

        def append(original: Any, nodes: Any, context: Any) -> Any:
            latest[:] = next(iter(nodes)).graph, context.tflite_builder
            return original(nodes, context)

        def converted(ir: Any) -> None:
            graph, builder = latest
            origins = provenance.origins(graph)
            by_handle = {n.meta.get("debug_handle"): ids for n, ids in origins.items() if not provenance.converts(n)}
            handles = [getattr(own, "tmp_edge_debug_handle", None) for own in builder.get_operators().vector]
            captured[ir.flatbuffer] = [() if handle is None else by_handle.get(handle, ()) for handle in handles]

        internals.make_importable()
        with hooked(internals.APPEND_TENSORS, append), internals.converting(converted):
            yield

    def compiled(self) -> Partition:
        builder = flatbuffers.Builder(len(self.healthy.blob))
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        return self.described(replace(self.healthy.interior.detail, flatbuffer=bytes(builder.Output())))

    def _operator(self, own: Any, ids: tuple[str, ...]) -> Operator:
        name, result = _NAMES[self._model.operatorCodes[own.opcodeIndex].builtinCode], self._tensor(own.outputs[0])
        operator = Operator(name, ids, tuple(map(str, own.inputs)), str(own.outputs[0]), tuple(result.shape))
        operator.grid = Grid(float(result.quantization.scale[0]), int(result.quantization.zeroPoint[0]), -128, 127)
        if name == "CONV_2D":
            operator.weight, operator.bias = map(self._constant, own.inputs[1:3])
            operator.multiplier = self._tensor(own.inputs[1]).quantization.scale
            operator.offset = bias_offset(operator.bias, self._tensor(own.inputs[2]).quantization.scale, operator.grid)
        if name in ("PAD", "PADV2") and (pad := self._constant(own.inputs[1]))[1:3, 0].all():
            operator.shift_padding = lambda axis: np.add.at(pad[1 + axis], [0, 1], [-1, 1])
        return operator

    def _encode(self, operator: Operator, grid: Grid) -> None:
        operator.grid = grid
        encoding = self._tensor(int(operator.output)).quantization
        encoding.scale, encoding.zeroPoint = [grid.scale], [grid.zero_point]

    def _tensor(self, index: int) -> Any:
        return self._graph.tensors[index]

    def _constant(self, index: int) -> np.ndarray:
        tensor = self._tensor(index)
        return self._model.buffers[tensor.buffer].data.view(_DTYPES[tensor.type]).reshape(tensor.shape)
