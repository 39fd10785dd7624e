"""Finds the files of each sample under a path. Nothing here imports torch."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from opdrift import limits
from opdrift.errors import BadInput
from opdrift.inputs import input_list, kinds

Entry = Path | dict[str, Path]
"""A file that holds whole samples, or a file for each input."""

_LITTER = (".", "__MACOSX", "__pycache__", "~$")
_PROSE = re.compile(r"read_?me|licen[cs]e|notes?$|(.*[-_])?(labels?|classes|class_names|synsets?)$", re.IGNORECASE)


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `2` before `10`."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name.casefold())]


def entries(path: Path, inputs: Sequence[str]) -> list[tuple[Path, Entry]]:
    """What the path holds for a model with these inputs, in order, each with the place that messages name."""
    if not path.is_dir():
        listed = input_list.read(path) if kinds.of(path) in (kinds.TEXT, None) else None
        return [(path, path)] if listed is None else [(path, entry) for entry in listed]
    files = _files(path, inputs)
    lists = [file for file in files if file.parent == path and re.search(r"input_?list.*\.txt$", file.name.lower())]
    if lists and _kind(files) is not kinds.TENSORS:
        if len(lists) > 1:
            raise BadInput(f"{path}: holds {', '.join(file.name for file in lists)}. Give the list to read.")
        return entries(lists[0], inputs)
    found = list(_grouped(path, files, inputs)) if len(inputs) > 1 else _single(path, files, inputs)
    limits.require_samples(len(found), path)
    return found


def listing(folder: Path) -> list[Path]:
    """The data files and subfolders of a folder, in natural order."""
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(_LITTER)]
    except OSError as error:
        raise BadInput(f"{folder}: cannot be listed: {error.strerror}.") from None
    return sorted((p for p in paths if kinds.of(p) or p.is_dir()), key=lambda p: (natural(p.name), p.name))


def _files(folder: Path, inputs: Sequence[str], above: tuple[Path, ...] = ()) -> list[Path]:
    if folder.resolve() in above:
        raise BadInput(f"{folder}: is a link to a folder that holds it. Remove the link.")
    files = []
    for path in listing(folder):
        if path.is_dir():
            files += _files(path, inputs, (*above, folder.resolve()))
        elif path.stem in inputs or not (kinds.of(path) is kinds.TEXT and _PROSE.match(path.stem)):
            files.append(path)
    return files


def _kind(files: Sequence[Path]) -> tuple[str, ...] | None:
    held = {kinds.of(file) for file in files}
    return next((kind for kind in kinds.KINDS if kind in held), None)


def _of_one_kind(files: Sequence[Path]) -> list[Path]:
    """Without what accompanies the data: text twins, annotations, the photographs that raw files were made of."""
    kind = _kind(files)
    return [file for file in files if kinds.of(file) is kind]


def _single(top: Path, files: Sequence[Path], inputs: Sequence[str]) -> list[tuple[Path, Entry]]:
    files = _of_one_kind(files)
    # A sample's own folder may also hold its expected output.
    named = {file.parent for file in files if file.stem in inputs and file.parent != top}
    return [(file, file) for file in files if file.parent not in named or file.stem in inputs]


def _grouped(
    folder: Path, files: Sequence[Path], inputs: Sequence[str], top: bool = True
) -> Iterator[tuple[Path, Entry]]:
    children: dict[Path, list[Path]] = {}
    for file in files:
        children.setdefault(folder / file.relative_to(folder).parts[0], []).append(file)
    named = {name: [f for child, held in children.items() if child.stem == name for f in held] for name in inputs}
    if all(named.values()):
        columns = {name: _of_one_kind(held) for name, held in named.items()}
        if len({len(column) for column in columns.values()}) > 1:
            counts = ", ".join(f"{len(column)} of {name}" for name, column in columns.items())
            raise BadInput(f"{folder}: holds {counts}. Save equally many files for each input.")
        yield from ((folder, dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
        return
    wanted = set(_of_one_kind(files))
    own = [child for child in children if child in wanted]
    # Only archives and pickles can hold all inputs of a sample.
    apart = all(kinds.of(file) is not kinds.TENSORS or file.suffix.lower() == ".npy" for file in own)
    if own and len(own) == len(wanted) and (apart or (not top and len(own) == len(inputs))):
        yield folder, {file.stem: file for file in own}
        return
    for child, held in children.items():
        if child in wanted:
            yield child, child
        elif held != [child] and wanted.intersection(held):
            yield from _grouped(child, held, inputs, top=False)
