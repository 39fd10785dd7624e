"""Edits XNNPACK's graph and its named weights, and serializes them again."""

import copy
import hashlib
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import serialize_xnnpack_binary

from opdrift.backends.xnnpack import internals
from opdrift.engine.graph.ir import TensorSpec
from opdrift.engine.graph.quantization import Grid
from opdrift.engine.hooks import hooked
from opdrift.engine.protocol import Backend
from opdrift.engine.record import provenance, pte
from opdrift.engine.record.data import Partition

from . import Editor, Operator, bias_offset

_DTYPES = {"fp32": "float32", "fp16": "float16", "qint8": "int8", "qcint8": "int8", "qcint32": "int32"}
_EXTERNAL_OUTPUT = 2


class XnnpackEditor(Editor):
    def __init__(self, partition: Partition, captured: dict[bytes, Any]) -> None:
        super().__init__(partition, captured)
        self._graph, origins = pickle.loads(captured[partition.blob])
        self._constants: dict[int, np.ndarray] = {}
        self.operators = [self._operator(node, origins) for node in self._graph.xnodes]
        for operator in self.operators:
            # A convolution's bias is on the scale of its input, so a new scale there would be a second fault.
            if operator.grid and self.read_only_by(operator, {"Add", "Convert"}) and operator.multiplier is not None:
                operator.encode = lambda grid, operator=operator: self._encode(operator, grid)

    @staticmethod
    @contextmanager
    def capturing(captured: dict[bytes, Any]) -> Iterator[None]:
        latest: list[dict[Any, int]] = []

        def define(original: Any, visitor: Any, node: Any, graph: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
            latest[:] = [ids]
            return original(visitor, node, graph, ids, *args, **kwargs)

        def serialize(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            ids = latest[0]
            origins = provenance.origins(next(iter(ids)).graph)
            makers = {ids[node]: origin for node, origin in reversed(origins.items()) if node in ids}
            captured[blob := original(graph, *args, **kwargs)] = pickle.dumps((graph, makers))
            return blob

        with hooked(internals.DEFINE_TENSOR, define), hooked(internals.SERIALIZE, serialize):
            yield

    def compiled(self) -> Partition:
        store = self.healthy.named_data
        for index, array in self._constants.items():
            entry, content = self._graph.constant_data[index], array.tobytes()
            if content != self._stored(index):
                # The runtime may cache packed weights by their name.
                key = hashlib.sha256(content).hexdigest()
                added = {key: replace(store.pte_data[entry.named_key], buffer_index=len(store.buffers))}
                store = replace(store, buffers=[*store.buffers, content], pte_data=store.pte_data | added)
                entry.named_key = key
        exposed = self.healthy.interior.detail
        watched = replace(exposed, blob=self._serialized(list(exposed.outputs)))
        return self.described(watched, blob=self._serialized([]), named_data=store)

    def read(self, backend: Backend, partition: Partition, inputs: Sequence[Any], tensor: str) -> torch.Tensor:
        value = self._value(int(tensor))
        if value.flags & _EXTERNAL_OUTPUT:
            return backend.open(partition, False)(inputs).outputs[value.external_id - len(inputs)]
        spec = TensorSpec(tuple(value.dims), getattr(torch, _dtype(value)), tuple(range(len(value.dims))))
        return pte.LoadedMethod(pte.pte_of(partition, self._serialized([tensor]), [spec]))(inputs)[-1]

    def _serialized(self, further_outputs: Sequence[str]) -> bytes:
        graph = copy.deepcopy(self._graph)
        for name in further_outputs:
            value = _plain(graph.xvalues[int(name)].xvalue_union)
            value.flags, value.external_id = _EXTERNAL_OUTPUT, graph.num_externs
            graph.num_externs += 1
            graph.output_ids.append(value.id_out)
        return serialize_xnnpack_binary(graph, bytearray())

    def _operator(self, node: Any, origins: dict[int, tuple[str, ...]]) -> Operator:
        own = node.xnode_union
        inputs = tuple(str(value) for field, value in vars(own).items() if field.startswith("input"))
        name, shape = type(own).__name__.removeprefix("XNN"), tuple(self._value(own.output_id).dims)
        operator = Operator(name, origins.get(own.output_id, ()), inputs, str(own.output_id), shape)
        if encoding := self._encoding(own.output_id):
            operator.grid = Grid(encoding.scale, encoding.zero_point, -128, 127)
        if name in ("Conv2d", "FullyConnected"):
            operator.weight, operator.bias = self._constant(own.filter_id), self._constant(own.bias_id)
            if operator.grid:
                operator.multiplier = self._buffer(self._encoding(own.filter_id).scale_buffer_idx, "float32")
                bias_scales = operator.multiplier * self._encoding(own.input1_id).scale
                operator.offset = bias_offset(operator.bias, bias_scales, operator.grid)
        if name == "StaticTranspose":
            operator.permutation = own.perm
        if getattr(own, "padding_top", 0) and own.padding_left:
            operator.shift_padding = lambda axis: _shift_padding(own, axis)
        if node.output_min_max:
            operator.drop_activation = lambda: setattr(node, "output_min_max", None)
        if name == "Gelu":
            copier = schema.XNNCopy(own.input_id, own.output_id, own.flags)
            operator.drop_activation = lambda: setattr(node, "xnode_union", copier)
        return operator

    def _encode(self, operator: Operator, grid: Grid) -> None:
        operator.grid = grid
        self._graph.xvalues[int(operator.output)].xvalue_union.quant_params = schema.PerTensorQuant(
            grid.scale, grid.zero_point
        )

    def _value(self, index: int) -> Any:
        return _plain(self._graph.xvalues[index].xvalue_union)

    def _encoding(self, index: int) -> Any:
        return getattr(self._graph.xvalues[index].xvalue_union, "quant_params", None)

    def _constant(self, index: int) -> np.ndarray:
        value = self._value(index)
        return self._buffer(value.constant_buffer_idx, _dtype(value)).reshape(value.dims)

    def _buffer(self, index: int, dtype: str) -> np.ndarray:
        self._constants[index] = np.frombuffer(self._stored(index), dtype).copy()
        return self._constants[index]

    def _stored(self, index: int) -> bytes:
        store = self.healthy.named_data
        return bytes(store.buffers[store.pte_data[self._graph.constant_data[index].named_key].buffer_index])


def _plain(union: Any) -> Any:
    return getattr(union, "tensor_value", union)


def _dtype(value: Any) -> str:
    return _DTYPES[value.datatype.name.removeprefix("xnn_datatype_")]


def _shift_padding(own: Any, axis: int) -> None:
    start, end = (("padding_top", "padding_bottom"), ("padding_left", "padding_right"))[axis]
    vars(own)[start] -= 1
    vars(own)[end] += 1
