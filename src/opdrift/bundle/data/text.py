"""Numbers in text files: tables as spreadsheets save them, and tensors as Python prints them."""

import csv
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opdrift.core import limits
from opdrift.core.errors import BadInput

Numbers = NDArray[Any]
Line = tuple[int, str]
Row = tuple[int, list[str]]

_SEPARATORS = "\t;|,"
_SPELLINGS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{ZERO WIDTH NO-BREAK SPACE}": None})
_WORDS = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[-+]?(?:[.,]?\d[\d.,]*(?:e[-+]?\d+)?|nan|inf|infinity)|true|false", re.IGNORECASE)
_MISSING = re.compile(r"#.*|n/?a|null|none|[-?]+", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_PRINTED = re.compile(r"\s*(\w+\()?[\[{]\s*($|[-+.\d\[{]|nan|inf|true|false)", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    rows: Sequence[Numbers]
    shape: tuple[int, ...] | None = None
    """Where brackets give it three axes or more."""

    @property
    def values(self) -> Numbers:
        return np.concatenate(self.rows)


def lines(path: Path) -> list[Line]:
    """The lines that are neither empty nor comments, with their numbers."""
    try:
        if (size := path.stat().st_size) > limits.MAX_TEXT_BYTES:
            limit = limits.MAX_TEXT_BYTES >> 20
            raise BadInput(f"{path}: holds {size:,} bytes; the limit for text is {limit} MiB. Save it as .npy.")
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}.") from None
    decoded = content.decode(json.detect_encoding(content), errors="replace").translate(_SPELLINGS)
    # A spreadsheet's errors, such as #N/A, are no comments.
    empty = re.compile(rf"\s*```|\s*#(?!N/A|DIV/|VALUE!|NUM!|REF!|NAME\?)|[\s\"\x1a{_SEPARATORS}]*$")
    return [(number, line) for number, line in enumerate(decoded.splitlines(), 1) if not empty.match(line)]


def read(path: Path) -> Table:
    found = lines(path)
    if not found:
        raise BadInput(f"{path}: holds no numbers. Remove the file, or save the tensor in it.")
    start = next((n for n, (_, line) in enumerate(found) if _PRINTED.match(line) or _NUMBER.match(line.lstrip())), 0)
    return _printed(path, found[start:]) if _PRINTED.match(found[start][1]) else _table(path, found)


def _table(path: Path, found: Sequence[Line]) -> Table:
    # The last line is data, whatever stands above it.
    outside_quotes = re.sub(r'"[^"]*"', "0", found[-1][1])
    separator = next((mark for mark in _SEPARATORS if mark in outside_quotes.strip()), None)
    rows = [(number, _cells(path, number, line, separator)) for number, line in found]
    width = len(rows[-1][1])
    start = next((n for n, (_, cells) in enumerate(rows) if not _is_title(cells, width)), None)
    if start is None:
        raise BadInput(f"{path}, line {rows[-1][0]}: {found[-1][1]!r:.60} is no row of numbers. Save only numbers.")
    titled = start > 0 and len(rows[start - 1][1]) == width
    start += not titled and separator is not None and _numbers_the_columns(path, rows[start:])
    above, rows = rows[start - 1][1] if start else [], rows[start:]
    # pandas writes its index under an empty title, and sheets have empty margins.
    indexed = len(above) == width > 1 and above[0] in ("", "Unnamed: 0") and all(above[1:])
    margin = 1 if indexed else min(next(n for n, cell in enumerate(cells) if cell) for _, cells in rows)
    rows = [(number, cells[margin:]) for number, cells in rows]
    if any("," in cell for _, cells in rows for cell in cells):
        rows = _with_points(path, rows)
    elif separator == ";":
        _refuse_grouping_points(path, rows)
    return Table([_numbers(path, number, cells) for number, cells in rows])


def _cells(path: Path, number: int, line: str, separator: str | None) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator else line.split()
    except csv.Error as error:
        raise BadInput(f"{path}, line {number}: cannot be split ({error}). Use one separator throughout.") from None
    cells = [cell.strip().strip("\"'") for cell in cells]
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells if any(cells) else ['""']


def _is_title(cells: Sequence[str], width: int) -> bool:
    """A row of data with a slip in it is none: leaving it out would lose a sample in silence."""
    filled = [cell for cell in cells if cell]
    if re.match(r"[-+.]*\d\S*$", filled[0]) or _NUMBER.fullmatch(filled[0]) or _MISSING.fullmatch(filled[0]):
        return False
    words = filled[0].replace(",", " ").split()
    if words and all(map(_NUMBER.fullmatch, words)):
        return False
    names = [cell for cell in filled if not _NUMBER.fullmatch(cell)]
    numbers = len(filled) - len(names)
    return len(cells) != width or not numbers or len(set(names)) > numbers


def _numbers_the_columns(path: Path, rows: Sequence[Row]) -> bool:
    """Whether the first row is 0, 1, 2, ..., as pandas titles columns that have no names."""
    (number, first), others = rows[0], [cells for _, cells in rows[1:]]
    titles = first[1:] if first[0] == "" else first
    if len(first) < 2 or titles != [str(n) for n in range(len(titles))] or all(cells == first for cells in others):
        return False
    if (first[0] == "" and others[0][0]) or any(re.search(r"[.,]", cell) for cells in others for cell in cells):
        return True
    raise BadInput(
        f"{path}, line {number}: 0, 1, ... may be the columns' titles or data. Remove the line if it holds titles, "
        "or else put a row of names above it."
    )


def _with_points(path: Path, rows: Sequence[Row]) -> list[Row]:
    """Decimal commas as points, once it is certain that they do not group thousands."""
    commas = [(number, cell) for number, cells in rows for cell in cells if "," in cell]
    if all(_GROUPED.fullmatch(cell) for _, cell in commas) or any("." in cell for _, cells in rows for cell in cells):
        raise BadInput(
            f"{path}, line {commas[0][0]}: the comma in {commas[0][1]!r:.60} may mark decimals, thousands or columns. "
            "Save numbers with a decimal point, no grouping and one separator."
        )
    return [(n, [c.replace(",", ".") if _NUMBER.fullmatch(c) else c for c in cells]) for n, cells in rows]


def _refuse_grouping_points(path: Path, rows: Sequence[Row]) -> None:
    """Where semicolons part the columns, 1.234 usually means 1234."""
    points = [(number, cell) for number, cells in rows for cell in cells if "." in cell]
    if points and all(_GROUPED.fullmatch(cell.replace(".", ",")) for _, cell in points):
        raise BadInput(
            f"{path}, line {points[0][0]}: the point in {points[0][1]!r:.60} may mark decimals or thousands. "
            "Save the file with commas between the columns, and no grouping."
        )


def _printed(path: Path, found: Sequence[Line]) -> Table:
    rows: list[Numbers] = []
    sizes: dict[int, set[int]] = {}
    counts, row = [0], list[Numbers]()
    for number, line in found:
        for part in re.split(r"([][{}])", re.sub(r"^\s*\w+\(|(,\s*\w+=.*)?\)\s*$", "", line)):
            if part in ("[", "{"):
                counts[-1] += 1
                counts.append(0)
            elif part in ("]", "}") and len(counts) > 1:
                sizes.setdefault(len(counts), set()).add(counts.pop())
                rows += [np.concatenate(row)] if row else []
                row = []
            elif cells := re.findall(r"[^\s,;]+", part):
                row.append(_numbers(path, number, cells))
                counts[-1] += len(cells)
    if len(counts) > 1 or row or not rows:
        raise BadInput(f"{path}: its brackets do not enclose its numbers, so it may be cut short. Save it again.")
    shape = (counts[0],) * (counts[0] > 1) + tuple(max(sizes[depth]) for depth in sorted(sizes))
    if len(shape) > 2 and (np.prod(shape) != sum(map(len, rows))):
        raise BadInput(f"{path}: its brackets hold rows of different lengths. Save one tensor, or a stack of them.")
    return Table(rows, shape if len(shape) > 2 else None)


def _numbers(path: Path, number: int, cells: Sequence[str]) -> Numbers:
    """Integers stay integers: a float cannot hold every one of 64 bits."""
    for dtype in (np.int64, np.float64):
        try:
            values: Numbers = np.array(cells, dtype=dtype)
        except (ValueError, OverflowError):
            continue
        for column in np.flatnonzero(np.isinf(values)):
            if "inf" not in cells[column].lower():
                raise BadInput(f"{path}, line {number}: {cells[column]!r:.60} is too large for any float. Correct it.")
        return values
    if all(cell.lower() in _WORDS for cell in cells):
        return np.array([_WORDS[cell.lower()] for cell in cells], dtype=np.int64)
    column, cell = next((n, cell) for n, cell in enumerate(cells, 1) if not _is_number(cell))
    if cell == "...":
        raise BadInput(f"{path}, line {number}: '...' stands for values that printing left out. Save all of them.")
    what = f"{cell!r:.60} is not a number" if cell else "is empty"
    raise BadInput(f"{path}, line {number}, value {column}: {what}. Save plain numbers, with one separator.")


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
