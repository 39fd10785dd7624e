"""Finds the files of each sample: in folders, or through Qualcomm's `input_list.txt`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath, PureWindowsPath

from opdrift.bundle.data import text
from opdrift.core import limits
from opdrift.core.errors import BadInput

# The kinds of data file, by suffix. A folder is read in the first of `KINDS` that it holds.
TENSORS = (".npy", ".npz", ".safetensors", ".pt", ".pth")
RAW = (".bin", ".raw")
# The last two cannot be read, but photographs must not be passed over in silence.
IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".heic", ".avif")
TEXT = (".txt", ".csv", ".tsv")

KINDS = (TENSORS, RAW, IMAGES, TEXT)
SUFFIX = "(?:" + "|".join(re.escape(suffix) for kind in KINDS for suffix in kind) + ")"
"""A pattern for any of them."""
IN_WORDS = f"images or as {', '.join(TENSORS + RAW + TEXT)}"

SampleFiles = Path | dict[str, Path]
"""A file that holds whole samples, or a file for each input."""

_LITTER = (".", "__MACOSX", "__pycache__", "~$")
_PROSE = re.compile(r"read_?me|licen[cs]e|notes?$|(.*[-_])?(labels?|classes|class_names|synsets?)$", re.IGNORECASE)

# A path ends with its suffix, so it may have spaces.
_ITEM = re.compile(rf"""["']?(?:([^\s"']+?)\s*:=\s*)?["']?((?:(?!:=).)+?{SUFFIX})["']?(?:[\s,;]+|$)""", re.I)


def kind_of(path: PurePath) -> tuple[str, ...] | None:
    return next((kind for kind in KINDS if path.suffix.lower() in kind), None)


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `2` before `10`."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name.casefold())]


def entries(path: Path, inputs: Sequence[str]) -> list[tuple[Path, SampleFiles]]:
    """What the path holds for a model with these inputs, in order, each with the place that messages name."""
    if not path.is_dir():
        listed = read_input_list(path) if kind_of(path) in (TEXT, None) else None
        return [(path, path)] if listed is None else [(path, entry) for entry in listed]
    files = _files(path, inputs)
    lists = [file for file in files if file.parent == path and re.search(r"input_?list.*\.txt$", file.name.lower())]
    if lists and _kind(files) is not TENSORS:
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
    return sorted((p for p in paths if kind_of(p) or p.is_dir()), key=lambda p: (natural(p.name), p.name))


def _files(folder: Path, inputs: Sequence[str], above: tuple[Path, ...] = ()) -> list[Path]:
    if folder.resolve() in above:
        raise BadInput(f"{folder}: is a link to a folder that holds it. Remove the link.")
    files = []
    for path in listing(folder):
        if path.is_dir():
            files += _files(path, inputs, (*above, folder.resolve()))
        elif path.stem in inputs or not (kind_of(path) is TEXT and _PROSE.match(path.stem)):
            files.append(path)
    return files


def _kind(files: Sequence[Path]) -> tuple[str, ...] | None:
    held = {kind_of(file) for file in files}
    return next((kind for kind in KINDS if kind in held), None)


def _of_one_kind(files: Sequence[Path]) -> list[Path]:
    """Without what accompanies the data: text twins, annotations, the photographs that raw files were made of."""
    kind = _kind(files)
    return [file for file in files if kind_of(file) is kind]


def _single(top: Path, files: Sequence[Path], inputs: Sequence[str]) -> list[tuple[Path, SampleFiles]]:
    files = _of_one_kind(files)
    # A sample's own folder may also hold its expected output.
    named = {file.parent for file in files if file.stem in inputs and file.parent != top}
    return [(file, file) for file in files if file.parent not in named or file.stem in inputs]


def _grouped(
    folder: Path, files: Sequence[Path], inputs: Sequence[str], top: bool = True
) -> Iterator[tuple[Path, SampleFiles]]:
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
    apart = all(kind_of(file) is not TENSORS or file.suffix.lower() == ".npy" for file in own)
    if own and len(own) == len(wanted) and (apart or (not top and len(own) == len(inputs))):
        yield folder, {file.stem: file for file in own}
        return
    for child, held in children.items():
        if child in wanted:
            yield child, child
        elif held != [child] and wanted.intersection(held):
            yield from _grouped(child, held, inputs, top=False)


def read_input_list(path: Path) -> list[dict[str, Path]] | None:
    """A line for each sample, with a file for each input, as `path` or `name:=path`. None if it lists no files."""
    if kind_of(path) is None and path.suffix.lower() not in (".list", ".lst"):
        return None
    # Lines with # and % name the outputs that Qualcomm's runners save.
    lines = [(number, line.strip()) for number, line in text.lines(path) if not line.lstrip().startswith("%")]
    # A table's title may name a file, but then numbers follow.
    if not lines or not any(":=" in line or re.search(SUFFIX, line, re.I) for _, line in (lines[0], lines[-1])):
        return None
    if re.match(r"[-+\s\d.,;\"\[\]eE|]+$", lines[-1][1]):
        return None
    limits.require_samples(len(lines), path)
    origins: dict[Path, str] = {}
    return [_sample(path, f"{path}, line {number}", line, origins) for number, line in lines]


def _sample(path: Path, where: str, line: str, origins: dict[Path, str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    while line:
        item = _ITEM.match(line)
        if item is None:
            raise BadInput(
                f"{where}: {line!r:.60} is no data file. List only files, as `path` or `name:=path`, and begin "
                "any other line with #."
            )
        name, file = item[1] or f"file {len(files)}", _found(path, where, item[2])
        if name in files:
            raise BadInput(f"{where}: names the input {name} twice. Give one file for each input.")
        if PureWindowsPath(item[2]).anchor and origins.setdefault(file, item[2]) != item[2]:
            raise BadInput(f"{where}: {item[2]} and {origins[file]} would both be {file} here. Use relative paths.")
        files[name], line = file, line[item.end() :]
    return files


def _found(path: Path, where: str, name: str) -> Path:
    """The runners take paths from where they are started, and an absolute one is often the device's."""
    written = PureWindowsPath(name)  # it knows both separators
    if written.anchor:
        places = [Path(name), *(path.parent.joinpath(*written.parts[n:]) for n in range(1, len(written.parts)))]
    else:
        places = [base.joinpath(*written.parts) for base in (path.parent, path.absolute().parent.parent, Path())]
    for place in places:
        try:
            if place.is_file():
                return place
        except OSError:  # a folder that is closed to this user, or too long a name
            continue
    raise BadInput(f"{where}: there is no file {name!r:.200}. Give its path from the list's folder.")
