"""Reads the outputs that Arm's executor runner prints on its serial line, where it can write no file."""

import base64
import binascii
import re
from array import array
from dataclasses import dataclass, field
from pathlib import Path

from opdrift.core.errors import BadInput

RESOLUTION = 1e-6
"""The runner prints a float with six decimals."""
MOST_BYTES = 1 << 30

_SIGN = re.compile(rb"Output\[\d+\](\[\d+\]: \(|: Not Tensor)|base64 -d >etdump\.bin")
_ENTRY = re.compile(
    rb"Output\[(?P<output>\d+)\]\[(?P<index>\d+)\]: \((?P<kind>int|float|char|bool)\) (?P<value>[-+\w.]*)"
    rb'|echo "(?P<encoded>[^"]*)" \| base64 -d >(?P<file>etdump|debug_buffer)\.bin'
)
_ERROR = re.compile(rb"\b[EF] \[executorch:[^\r\n]*")
_DTYPES = {b"float": "float32", b"int": "int32", b"char": "int8", b"bool": "bool"}
_FLOAT = re.compile(rb"-?(\d+\.\d{6}|nan|inf)", re.IGNORECASE)
_AGAIN = "Capture it again, with flow control or a lower baud rate if characters get lost."


@dataclass
class Printed:
    dtype: str
    values: "array[float]" = field(default_factory=lambda: array("d"))
    """In the order in which they lie in memory."""


@dataclass
class LoggedRun:
    """One inference."""

    printed: dict[int, Printed] = field(default_factory=dict)
    """By the program's number for the output."""
    etdump: bytes = b""
    debug_buffer: bytes = b""


def is_log(file: Path) -> bool:
    return file.stat().st_size <= MOST_BYTES and _SIGN.search(_content(file)) is not None


def runs(file: Path) -> list[LoggedRun]:
    """A log may hold several, one after the other."""
    content, found = _content(file), list[LoggedRun]()

    def damaged(entry: re.Match[bytes], what: str) -> BadInput:
        line = content.count(b"\n", 0, entry.start()) + 1
        return BadInput(f"{file}, line {line}: {what}. {_AGAIN}")

    entries = list(_ENTRY.finditer(content))
    # A terminal that was attached in the middle of one run may have caught all of the next.
    first = min((int(entry["output"]) for entry in entries if entry["output"]), default=-1)
    start = next((n for n, e in enumerate(entries) if e["index"] == b"0" and int(e["output"]) == first), 0)
    for entry in entries[start:]:
        output, index = int(entry["output"] or -1), int(entry["index"] or -1)
        if not found or found[-1].etdump or (index == 0 and output <= max(found[-1].printed, default=-1)):
            found.append(LoggedRun())
        if entry["file"]:
            try:
                decoded = base64.b64decode(b"".join(entry["encoded"].split()), validate=True)
            except binascii.Error:
                raise damaged(entry, f"the base64 text of {entry['file'].decode()}.bin is damaged") from None
            setattr(found[-1], entry["file"].decode(), decoded)
            continue
        printed = found[-1].printed.setdefault(output, Printed(_DTYPES[entry["kind"]]))
        if index != len(printed.values):
            raise damaged(entry, f"Output[{output}][{len(printed.values)}] should come here, and not [{index}]")
        if (value := _number(entry["kind"], entry["value"])) is None or (
            entry.end() == len(content) and entry["kind"] in (b"int", b"char")
        ):
            raise damaged(entry, f"the value of Output[{output}][{index}] is cut short or damaged")
        printed.values.append(value)
    return found


def errors(file: Path) -> list[str]:
    """The first lines in which the runner says that it failed."""
    return [line.decode(errors="replace").strip()[:200] for line in _ERROR.findall(_content(file))[:3]]


def _number(kind: bytes, text: bytes) -> float | None:
    if kind == b"bool":
        return {b"true": 1, b"false": 0}.get(text)
    return float(text) if (_FLOAT if kind == b"float" else re.compile(rb"-?\d+")).fullmatch(text) else None


def _content(file: Path) -> bytes:
    """All that counts is ASCII. A serial line adds zero bytes as it starts, and so does saving in UTF-16."""
    try:
        return file.read_bytes().replace(b"\0", b"")
    except OSError as error:
        raise BadInput(f"{file}: cannot be read: {error.strerror}. Check its permissions.") from None
