"""Reads a TOSA flatbuffer through its generated Python classes, and edits one by appending. It imports no torch.

Arm's native readers crash on a damaged file, so none is used. An edit only redirects an offset to new
bytes at the end, which leaves the graph and its weights exactly as they were.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
from tosa import OpLocation
from tosa.DType import DType
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

_OPERATOR_NAMES = {number: name for name, number in vars(Op).items() if name.isupper()}
# The vtable slots of TosaBasicBlock.outputs and TosaOperator.location.
_OUTPUTS_SLOT, _LOCATION_SLOT = 12, 14


class Damaged(Exception):
    """The bytes are not a whole TOSA flatbuffer. The message says in which way."""


@dataclass(frozen=True)
class TosaOperator:
    region: str
    """Empty for the main graph, else the body of a control-flow operator."""
    index: int
    """Its position in its block, constants included."""
    name: str
    number: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    location: str

    @property
    def computing(self) -> bool:
        return not self.name.startswith("CONST")

    @property
    def key(self) -> tuple[str, int]:
        return self.region, self.index


def main_block(flatbuffer: bytes) -> Any:
    return TosaGraph.GetRootAs(flatbuffer, 0).Regions(0).Blocks(0)


def output_names(flatbuffer: bytes) -> list[str]:
    block = main_block(flatbuffer)
    return [block.Outputs(index).decode() for index in range(block.OutputsLength())]


def tensors(flatbuffer: bytes) -> dict[str, tuple[list[int], str]]:
    """The main graph's, each with its shape and TOSA's name for its type."""
    block, kinds = main_block(flatbuffer), {number: name for name, number in vars(DType).items() if name.isupper()}
    tables = map(block.Tensors, range(block.TensorsLength()))
    return {t.Name().decode(): (list(map(t.Shape, range(t.ShapeLength()))), kinds[t.Type()]) for t in tables}


def operators(flatbuffer: bytes) -> list[TosaOperator]:
    """The operators of every region. Raises `Damaged`."""
    if flatbuffer[4:8] != b"TOSA":
        raise Damaged("it does not begin like a TOSA flatbuffer")
    try:
        version = TosaGraph.GetRootAs(flatbuffer, 0).Version()
        if version is None or version._Major() != 1:
            raise Damaged("it is not of TOSA 1.x")
        return [
            TosaOperator(
                region,
                index,
                _OPERATOR_NAMES.get(table.Op(), f"OPERATOR_{table.Op()}"),
                table.Op(),
                tuple(table.Inputs(i).decode() for i in range(table.InputsLength())),
                tuple(table.Outputs(i).decode() for i in range(table.OutputsLength())),
                _whole_text(location._tab) if (location := table.Location()) else "",
            )
            for region, index, table in _tables(flatbuffer)
        ]
    except (struct.error, IndexError, TypeError, ValueError, AttributeError, OverflowError):
        raise Damaged("it is cut off or damaged") from None


def with_outputs(flatbuffer: bytes, names: Sequence[str]) -> bytes:
    """The same graph with another list of outputs."""

    def vector(builder: Any) -> Any:
        strings = [builder.CreateString(name) for name in names]
        builder.StartVector(4, len(strings), 4)
        for string in reversed(strings):
            builder.PrependUOffsetTRelative(string)
        return builder.EndVector()

    patched = bytearray(flatbuffer)
    _redirect(patched, main_block(flatbuffer)._tab, _OUTPUTS_SLOT, vector)
    return bytes(patched)


def with_locations(flatbuffer: bytes, texts: Mapping[tuple[str, int], str]) -> bytes:
    """The same graph with these texts as the locations of the operators that have their keys."""

    def location(text: str) -> Callable[[Any], Any]:
        def build(builder: Any) -> Any:
            string = builder.CreateString(text)
            OpLocation.Start(builder)
            OpLocation.AddText(builder, string)
            return OpLocation.End(builder)

        return build

    patched = bytearray(flatbuffer)
    for region, index, table in _tables(flatbuffer):
        if (region, index) in texts:
            _redirect(patched, table._tab, _LOCATION_SLOT, location(texts[region, index]))
    return bytes(patched)


def _tables(flatbuffer: bytes) -> Iterator[tuple[str, int, Any]]:
    graph = TosaGraph.GetRootAs(flatbuffer, 0)
    if not graph.RegionsLength():
        raise Damaged("it holds no graph")
    for number in range(graph.RegionsLength()):
        name = _whole_text((region := graph.Regions(number))._tab)
        for block in map(region.Blocks, range(region.BlocksLength())):
            _whole_text(block._tab)  # the first block's name is written first, and so ends the file
            for index in range(block.OperatorsLength()):
                yield name if number else "", index, block.Operators(index)


def _whole_text(table: Any) -> str:
    """The string in a table's first field. The generated classes would return what is left of a cut one."""
    if not (offset := table.Offset(4)):
        return ""
    start = table.Vector(offset)
    if table.Bytes[start + table.VectorLen(offset)] != 0:
        raise ValueError("a string has no end")
    return str(table.String(table.Pos + offset).decode())


def _redirect(flatbuffer: bytearray, table: Any, slot: int, build: Callable[[Any], Any]) -> None:
    if not (offset := table.Offset(slot)):
        raise RuntimeError("this release of the TOSA serializer leaves out a field that opdrift fills in")
    builder = flatbuffers.Builder()
    builder.Finish(build(builder))
    appendix, field = builder.Output(), table.Pos + offset
    flatbuffer += bytes(-len(flatbuffer) % 8)
    struct.pack_into("<I", flatbuffer, field, len(flatbuffer) + struct.unpack_from("<I", appendix)[0] - field)
    flatbuffer += appendix
