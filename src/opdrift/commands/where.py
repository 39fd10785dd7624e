"""Say what a source line or module became, or which line a TOSA operator, tensor or NPU command comes from."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from rich.text import Text

from opdrift.backends.arm import listing, queries
from opdrift.backends.arm.listing import Traced
from opdrift.backends.arm.queries import Match
from opdrift.errors import BadInput
from opdrift.render import terminal, words
from opdrift.render.terminal import line


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="a bundle, an --intermediates folder or a .tosa file")
    parser.add_argument(
        "query",
        metavar="QUERY",
        help="model.py:15, a module path, an operator's id, a TOSA operator (TABLE, or tosa:12 by its index), "
        "a tensor name, or a command-stream offset (offset:456, 0x1c8)",
    )
    parser.add_argument("--json", action="store_true", help="print a list of objects")


def run(arguments: argparse.Namespace) -> int:
    found = listing.load(arguments.path)
    try:
        matches = queries.search(found, arguments.query)
    except BadInput as error:
        raise BadInput(" ".join((f"{arguments.path}: {error}", *found.notes))) from None
    if arguments.json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode([_plain(m) for m in matches])) + b"\n")
    else:
        out = terminal.console()
        for text in (text for match in matches for text in _lines(match)):
            out.print(text)
    for note in found.notes:
        terminal.console(stderr=True).print(line(("Note: ", "yellow"), note))
    return 0


def _lines(match: Match) -> Iterator[Text]:
    exported, row = match.exported, match.row
    if exported is None:
        yield line(("untraced", "yellow"), "   no record leads from it to a line")
    else:
        source, module = exported.source, exported.module and f"in {exported.module}"
        yield line((words.place(source) or "no line", "cyan"), "   ", source.text if source else "")
        yield line("   ", ("  ".join(filter(None, (exported.node_name, exported.operator_name, module))), "bold"))
        if len(exported.stack) > 1:
            yield line("   called from ", ", ".join(map(words.place, reversed(exported.stack[:-1]))))
    for traced in match.tosa:
        yield from _tosa_lines(traced, exported.node_name if exported else "")
    if row and row.partitions and not match.tosa:
        yield line(f"   {words.runs_on(row)}  ", ", ".join(row.became) or "no operator of its own")
    if row and row.on_cpu:
        yield line(
            "   in part" if row.partitions else "  ", " on the CPU", f": {row.cpu_reason}" * bool(row.cpu_reason)
        )
    elif row and not row.partitions and not match.tosa:
        yield line("   in no partition")
    if match.remark:
        yield line("   ", match.remark)


def _tosa_lines(traced: Traced, node: str) -> Iterator[Text]:
    made_of = (traced.exported, *traced.exported.fused) if traced.exported else ()
    others = ", ".join(f"{e.node_name} ({words.place(e.source)})" for e in made_of if e.node_name != node)
    operator = f"tosa:{traced.index}  {traced.name}  {', '.join(traced.outputs)}" if traced.name else "no TOSA operator"
    parts = (traced.partition, traced.region, operator, others and f"fused with {others}")
    yield line("   ", "  ".join(filter(None, parts)))
    for operation in traced.npu:
        offsets = ", ".join(f"{offset} ({offset:#x})" for offset in operation.offsets)
        where = f"offset {offsets}" if offsets else "no command"
        yield line(f"      {where}  {operation.name}  {operation.cycles:,} cycles, {operation.sram_bytes:,} B of SRAM")


def _plain(match: Match) -> dict[str, Any]:
    exported, row = match.exported, match.row
    fields = ("partition", "region", "index", "name", "outputs", "npu")
    return {
        "node": (exported and exported.node_name) or None,
        "op": exported and exported.operator_name,
        "module": exported and exported.module,
        "source": exported and exported.source,
        "stack": exported.stack if exported else (),
        "tosa": [{name: getattr(traced, name) for name in fields} for traced in match.tosa],
        "became": row.became if row else [traced.name for traced in match.tosa if traced.name],
        "on_cpu": bool(row and row.on_cpu),
        "cpu_reason": row and row.cpu_reason,
    }
