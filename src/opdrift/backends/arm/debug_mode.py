"""Writes debug mode's files. They are made from the finished flatbuffer, so the .pte is the same without them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from opdrift.backend.hints import Site
from opdrift.backends.arm import flatbuffer, records, vela
from opdrift.backends.arm.interior import Emission, TosaDetail
from opdrift.backends.arm.records import Exported, Record


def files(compiled: TosaDetail, sites: Mapping[str, Site], embedded: bool) -> dict[str, bytes]:
    """By suffix."""
    made = {e.operator.key: _record(number, e, sites) for number, e in enumerate(compiled.emissions)}
    if embedded:
        texts = {key: json.dumps(_plain(record, without="tosa_info")) for key, record in made.items()}
        written = {".tosa": flatbuffer.with_locations(compiled.tosa, texts)}
    else:
        written = {records.JSON: _json([_plain(record) for record in made.values()])}
    if database := compiled.vela_files.get(vela.DATABASE):
        rows = [
            _npu_row(o, made.get(("", -1 if o.tosa_index is None else o.tosa_index))) for o in vela.operations(database)
        ]
        written |= {vela.DATABASE: database, ".npu.json": _json(rows)}
    return written


def _record(number: int, emission: Emission, sites: Mapping[str, Site]) -> Record:
    operator, torch_info = emission.operator, dict(emission.torch_info)
    tosa_info = {
        "node_name": operator.outputs[0] if operator.outputs else "",
        "operator_name": f"Op.{operator.name}",
        "operator_id": operator.number,
    }
    known = [Exported(s.id, s.op, s.module, s.stack) for name in emission.origin if (s := sites.get(name))]
    exported = replace(known[0], fused=tuple(known[1:])) if known else None
    stack = records.users_stack(torch_info)
    # Readers of Arm's fields are to find the inherited source too.
    if exported and exported.stack and stack[-1:] != exported.stack[-1:]:
        frames = [(f'File "{s.file}", line {s.line}, in {s.function}', f"    {s.text}") for s in exported.stack]
        torch_info["stack_trace"] = [line for frame in frames for line in frame]
    if exported and exported.module and records.module_path(torch_info) != exported.module:
        torch_info["nn_module_stack"] = {exported.module: (exported.module, "")}
    source = exported.source if exported else None
    return Record(number, dict(emission.aten_info), tosa_info, torch_info, exported, source)


def _npu_row(operation: vela.Operation, record: Record | None) -> dict[str, Any]:
    exported = record and record.exported_info
    return {
        **msgspec.to_builtins(operation),
        "tosa_operator": record and record.tosa_info["operator_name"].removeprefix("Op."),
        "node": exported and exported.node_name,
        "module": exported and exported.module,
        "source": msgspec.to_builtins(record and record.source_info),
    }


def _plain(record: Record, without: str = "") -> dict[str, Any]:
    return {key: value for key, value in msgspec.to_builtins(record, enc_hook=str).items() if key != without}


def _json(content: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content)) + b"\n"
