"""Edits a TOSA flatbuffer in place, through views of its constants and attributes."""

import importlib
from dataclasses import replace
from typing import Any

import numpy as np
from tosa.DType import DType

from opdrift.backends.arm import flatbuffer
from opdrift.engine.graph.quantization import Grid
from opdrift.engine.record.data import Partition

from . import Editor, Operator

_DTYPES = {DType.INT8: np.int8, DType.INT16: np.int16, DType.INT32: np.int32, DType.FP32: np.float32}
# TOSA's tensors have no scales, and sizes are counted in steps.
_STEPS = Grid(1.0, 0, -128, 127)
_PADDED = {"CONV2D": "Conv2d", "MAX_POOL2D": "MaxPool2d"}


class TosaEditor(Editor):
    def __init__(self, partition: Partition, captured: dict[bytes, Any]) -> None:
        super().__init__(partition, captured)
        self._bytes = bytearray(partition.blob)
        self._block = flatbuffer.main_block(self._bytes)
        self._tensors = {t.Name().decode(): t for t in map(self._block.Tensors, range(self._block.TensorsLength()))}
        emissions = partition.interior.detail.emissions
        self._reads = [name for emission in emissions for name in emission.operator.inputs]
        self.operators = [self._operator(emission.operator, emission.origin) for emission in emissions]

    def compiled(self) -> Partition:
        blob = bytes(self._bytes)
        return self.described(replace(self.healthy.interior.detail, tosa=blob), blob=blob)

    def _operator(self, own: flatbuffer.TosaOperator, ids: tuple[str, ...]) -> Operator:
        result = self._tensors[own.outputs[0]]
        shape = tuple(map(result.Shape, range(result.ShapeLength())))
        operator = Operator(own.name, ids, own.inputs, own.outputs[0], shape)
        operator.grid = _STEPS if result.Type() == DType.INT8 else None
        operator.accumulates = result.Type() in (DType.INT16, DType.INT32)
        if own.name == "CONV2D":
            operator.weight, operator.bias = map(self._constant, own.inputs[1:3])
        if own.name == "RESCALE":
            operator.multiplier = self._constant(own.inputs[1])
            if operator.grid and (zero_point := self._constant(own.inputs[4])) is not None:
                operator.offset = lambda steps: zero_point.fill(_moved(int(zero_point[0]), steps))
        if own.name == "TRANSPOSE":
            operator.permutation = self._attribute(own, "Transpose").PermsAsNumpy()
        if own.name in _PADDED and (pad := self._attribute(own, _PADDED[own.name]).PadAsNumpy())[::2].all():
            operator.shift_padding = lambda axis: np.add.at(pad, [2 * axis, 2 * axis + 1], [-1, 1])
        if own.name == "CLAMP":
            low = self._attribute(own, "Clamp").MinValAsNumpy().view(_DTYPES[result.Type()])
            operator.drop_activation = lambda: low[:1].fill(-128 if operator.grid else np.finfo(np.float32).min)
        if own.name == "TABLE" and operator.grid and (table := self._constant(own.inputs[1])) is not None:
            operator.drop_activation = lambda: np.copyto(table, np.arange(-128, 128, dtype=np.int8))
        return operator

    def _constant(self, name: str) -> np.ndarray | None:
        """None for one that is computed, or that two operators share."""
        tensor = self._tensors[name]
        if not tensor.DataLength() or self._reads.count(name) > 1:
            return None
        shape = tensor.ShapeAsNumpy()
        return tensor.DataAsNumpy().view(_DTYPES[tensor.Type()])[: shape.prod()].reshape(shape)

    def _attribute(self, own: flatbuffer.TosaOperator, kind: str) -> Any:
        table = self._block.Operators(own.index).Attribute()
        attribute = getattr(importlib.import_module(f"tosa.{kind}Attribute"), f"{kind}Attribute")()
        attribute.Init(table.Bytes, table.Pos)
        return attribute


def _moved(zero_point: int, steps: int) -> int:
    return zero_point + steps if -128 <= zero_point + steps <= 127 else zero_point - steps
