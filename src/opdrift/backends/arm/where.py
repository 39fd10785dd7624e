"""`opdrift where`: what a source line became, and which line a TOSA operator, tensor or NPU command comes from."""

import argparse
import difflib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from opdrift.backend import BadInput
from opdrift.backend.cli import Operator, Source, say
from opdrift.backends.arm import vela
from opdrift.backends.arm.listing import Listing, Traced, load
from opdrift.backends.arm.records import Exported

_NUMBER = re.compile(r"(?:(?P<kind>tosa|offset):)?(?:(?P<hex>0x[0-9a-f]{1,16})|(?P<decimal>[0-9]{1,18}))", re.I)
_LINE = re.compile(r"(?P<file>.+):(?P<line>[0-9]{1,18})")


@dataclass
class Match:
    """An exported operator, and as much of what it became as the query asks for."""

    exported: Exported | None
    """None for what is untraced."""
    tosa: list[Traced] = field(default_factory=list)
    row: Operator | None = None
    remark: str = ""


def search(listing: Listing, query: str) -> list[Match]:
    """Raises `BadInput`, with the nearest queries that do match, if this one does not."""
    query = query.strip()
    if number := _NUMBER.fullmatch(query):
        value = int(number["hex"], 16) if number["hex"] else int(number["decimal"])
        # The layers of a bare Sequential are modules named by numbers.
        layers = _from_source(listing, lambda exported: _is_in(exported.module, query))
        kind = (number["kind"] or ("offset" if number["hex"] or listing.npu else "tosa")).lower()
        return layers or (_at_offset(listing, value) if kind == "offset" else _at_index(listing, value))
    if line := _LINE.fullmatch(query):
        return _at_line(listing, line["file"], int(line["line"]))
    return _named(listing, query)


def _at_line(listing: Listing, file: str, line: int) -> list[Match]:
    parts = _parts(file)
    frames = {frame for exported in _exported(listing) for frame in exported.stack}
    in_file = {frame for frame in frames if _parts(frame.file)[-len(parts) :] == parts}
    # The files may have been on another machine.
    in_file = in_file or {frame for frame in frames if _parts(frame.file)[-1:] == parts[-1:]}
    wanted = {frame for frame in in_file if frame.line == line}
    if wanted:
        return _from_source(listing, lambda exported: not wanted.isdisjoint(exported.stack))
    names = sorted({_parts(frame.file)[-1] for frame in frames if _parts(frame.file)})
    nearest = difflib.get_close_matches(PurePosixPath(*parts).name, names, n=1, cutoff=0)
    near = in_file or {frame for frame in frames if list(_parts(frame.file)[-1:]) == nearest}
    places = map(_file_and_line, sorted(near, key=lambda frame: (abs(frame.line - line), frame.line)))
    raise _no_match(f"No operator comes from {file}:{line}.", places)


def _named(listing: Listing, name: str) -> list[Match]:
    def is_named(exported: Exported) -> bool:
        op = exported.operator_name
        return name in (exported.node_name, op, op.rpartition(".")[0]) or _is_in(exported.module, name)

    matches = name and (
        _from_source(listing, is_named)
        or _grouped(traced for traced in listing.traced if name in traced.outputs)
        or _grouped(traced for traced in listing.traced if name in traced.operands)
        or _grouped(t for t in listing.traced if t.name == name.upper().removeprefix("OP.").removeprefix("TOSA."))
        or _grouped(traced for traced in listing.traced if any(name == operation.name for operation in traced.npu))
        or [Match(_of_row(row), row=row) for row in listing.operators if name in row.became]
    )
    if matches:
        return matches
    known = {text for e in _exported(listing) for text in (e.node_name, e.operator_name, e.module)}
    known |= {text for traced in listing.traced for text in (traced.name, *traced.outputs)}
    known |= {text for row in listing.operators for text in row.became}
    known |= {_file_and_line(exported.source) for exported in _exported(listing) if exported.source}
    nearest = difflib.get_close_matches(name, sorted(filter(None, known)), cutoff=0)
    raise _no_match(f"No module, operator or tensor is named {name!r}.", nearest)


def _at_index(listing: Listing, index: int) -> list[Match]:
    if matches := _grouped(traced for traced in listing.traced if traced.index == index):
        return matches
    near = sorted(listing.traced, key=lambda traced: abs(traced.index - index))
    raise _no_match(f"No computing TOSA operator has the index {index}.", (f"tosa:{traced.index}" for traced in near))


def _at_offset(listing: Listing, offset: int) -> list[Match]:
    """Each partition has a stream of its own. In it, an operation's settings come before the command that starts it."""
    if not listing.npu:
        raise BadInput("There is no Ethos-U command stream here. Compile for an Ethos-U target in debug mode.")
    matches = []
    for partition, operations in listing.npu.items():
        start = min((at for operation in operations for at in operation.offsets if at + 4 > offset), default=None)
        remark = "" if start == offset else f"Offset {offset} is among the commands that lead up to the one at {start}."
        for operation in (operation for operation in operations if start in operation.offsets):
            owner = _owner(listing, partition, operation)
            matches.append(Match(owner.exported, [replace(owner, npu=(operation,))], remark=remark))
    if matches:
        return sorted(matches, key=lambda match: bool(match.remark))
    last = (max(o.offsets) for operations in listing.npu.values() for o in reversed(operations) if o.offsets)
    raise _no_match(f"No operation starts at or after offset {offset}.", (f"offset:{at}" for at in sorted(last)[::-1]))


def _owner(listing: Listing, partition: str, operation: vela.Operation) -> Traced:
    owners = (traced for traced in listing.traced if traced.partition == partition and operation in traced.npu)
    return next(owners, Traced(partition, "", -1, "", (), (), None))


def _from_source(listing: Listing, wanted: Callable[[Exported], bool]) -> list[Match]:
    matches = {_of_row(row): Match(_of_row(row), row=row) for row in listing.operators if wanted(_of_row(row))}
    for traced in listing.traced:
        for exported in filter(wanted, _made_of(traced)):
            matches.setdefault(exported, Match(exported)).tosa.append(traced)
    return list(matches.values())


def _grouped(found: Iterable[Traced]) -> list[Match]:
    matches: dict[Exported | None, Match] = {}
    for traced in found:
        matches.setdefault(traced.exported, Match(traced.exported)).tosa.append(traced)
    return list(matches.values())


def _exported(listing: Listing) -> Iterator[Exported]:
    yield from map(_of_row, listing.operators)
    for traced in listing.traced:
        yield from _made_of(traced)


def _made_of(traced: Traced) -> tuple[Exported, ...]:
    return (replace(traced.exported, fused=()), *traced.exported.fused) if traced.exported else ()


def _of_row(row: Operator) -> Exported:
    return Exported(row.id, row.op, row.module, row.stack)


def _is_in(module: str, path: str) -> bool:
    return f"{module}.".startswith(f"{path}.")


def _parts(file: str) -> tuple[str, ...]:
    return PurePosixPath(file.replace("\\", "/")).parts


def _file_and_line(source: Source | None) -> str:
    return f"{PurePosixPath(*_parts(source.file)).name}:{source.line}" if source else ""


def _no_match(problem: str, nearest: Iterable[str]) -> BadInput:
    offers = list(dict.fromkeys(nearest))[:3]
    return BadInput(f"{problem} The nearest: {', '.join(offers)}." if offers else problem)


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
    """Say what a source line or module became, or which line a TOSA operator, tensor or NPU command comes from."""
    found = load(arguments.path)
    try:
        matches = search(found, arguments.query)
    except BadInput as error:
        raise BadInput(" ".join((f"{arguments.path}: {error}", *found.notes))) from None
    if arguments.json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode([_plain(m) for m in matches])) + b"\n")
    else:
        for match in matches:
            _show(match)
    for note in found.notes:
        say(("Note: ", "yellow"), note, stderr=True)
    return 0


def _show(match: Match) -> None:
    exported, row = match.exported, match.row
    if exported is None:
        say(("untraced", "yellow"), "   no record leads from it to a line")
    else:
        source, module = exported.source, exported.module and f"in {exported.module}"
        say((_file_and_line(source) or "no line", "cyan"), "   ", source.text if source else "")
        say("   ", ("  ".join(filter(None, (exported.node_name, exported.operator_name, module))), "bold"))
        if len(exported.stack) > 1:
            say("   called from ", ", ".join(map(_file_and_line, reversed(exported.stack[:-1]))))
    for traced in match.tosa:
        _show_tosa(traced, exported.node_name if exported else "")
    if row and row.partitions and not match.tosa:
        say(
            f"   {', '.join(f'partition {index}' for index in row.partitions)}  ",
            ", ".join(row.became) or "the backend names no operator for it",
        )
    if row and row.on_cpu:
        say("   in part" if row.partitions else "  ", " on the CPU", f": {row.cpu_reason}" * bool(row.cpu_reason))
    elif row and not row.partitions and not match.tosa:
        say("   in no partition")
    if match.remark:
        say("   ", match.remark)


def _show_tosa(traced: Traced, node: str) -> None:
    made_of = (traced.exported, *traced.exported.fused) if traced.exported else ()
    others = ", ".join(f"{e.node_name} ({_file_and_line(e.source)})" for e in made_of if e.node_name != node)
    operator = f"tosa:{traced.index}  {traced.name}  {', '.join(traced.outputs)}" if traced.name else "no TOSA operator"
    parts = (traced.partition, traced.region, operator, others and f"fused with {others}")
    say("   ", "  ".join(filter(None, parts)))
    for operation in traced.npu:
        offsets = ", ".join(f"{offset} ({offset:#x})" for offset in operation.offsets)
        where = f"offset {offsets}" if offsets else "no command"
        say(f"      {where}  {operation.name}  {operation.cycles:,} cycles, {operation.sram_bytes:,} B of SRAM")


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
