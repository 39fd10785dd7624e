"""Class numbers for the samples, from a file or from the folders that they lie in."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from opdrift.bundle.data import discovery, text
from opdrift.bundle.data.text import Line, Numbers
from opdrift.core.errors import BadInput, one_line

_NAME = re.compile(rf"""(?:^|[\t,;|"]) *([^\t,;|"]+?{discovery.SUFFIX})(?=[\s,;|"]|$)""", re.IGNORECASE)
_CLASS = re.compile(r"\+?\d{1,9}(\.0{1,2}|(\.\d+)?e\+?0?\d)?", re.IGNORECASE)


def read(source: Path | Iterable[Any], samples: Path | None) -> Numbers:
    """One label for each prediction, in the order of the samples."""
    where = source if isinstance(source, Path) else "labels"
    values = _of_path(source, samples) if isinstance(source, Path) else _given(source)
    whole = values.dtype.kind in "iub" or (values.dtype.kind == "f" and np.isfinite(values).all())
    if not (values.size and whole and (values >= 0).all() and (values % 1 == 0).all()):
        raise BadInput(f"{where}: holds something other than class numbers. Give whole numbers, counted from 0.")
    files = _files(samples)
    # An image may have several predictions, and a sample several images.
    uneven = files and values.size % len(files) and len(files) % values.size
    if uneven and all(discovery.kind_of(file) is discovery.IMAGES for file in files):
        raise BadInput(f"{where}: holds {values.size} labels for {len(files)} images. Give one for each.")
    return values.astype(np.int64).reshape(-1)


def _given(labels: Iterable[Any]) -> Numbers:
    try:
        return np.concatenate([np.asarray(label).reshape(-1) for label in labels] or [np.empty(0)])
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadInput(f"labels: cannot be read ({one_line(error)}). Give class numbers, or a file of them.") from None


def _of_path(path: Path, samples: Path | None) -> Numbers:
    if not path.exists():
        raise BadInput(f"{path}: no such file of labels. Check the path.")
    if path.is_dir():
        return _of_folders(path, samples)
    if path.suffix.lower() == ".npy":
        try:
            return np.asarray(np.load(path, allow_pickle=False))
        except (OSError, ValueError, EOFError) as error:
            raise BadInput(f"{path}: cannot be read ({one_line(error)}). Save the plain numbers again.") from None
    if discovery.kind_of(path) not in (discovery.TEXT, None):
        raise BadInput(f"{path}: not a kind of file that labels are read from. Save them as text or .npy.")
    lines = text.lines(path)
    if any(_NAME.search(line) for _, line in lines[-2:]):
        return _by_name(path, lines, _files(samples))
    table = text.read(path)
    values = table.values
    if len(table.rows) > 2 and {len(row) for row in table.rows} == {2} and (np.diff(values[::2]) == 1).all():
        raise BadInput(f"{path}: its first column seems to number the rows. Save only the labels.")
    return values


def _of_folders(folder: Path, samples: Path | None) -> Numbers:
    """As torchvision's ImageFolder numbers them: by name, so that `10` comes before `2`."""
    names = sorted(path.name for path in discovery.listing(folder) if path.is_dir())
    classes = {name: number for number, name in enumerate(names)}
    files = _files(samples)
    found = [next((classes[part] for part in reversed(file.parent.parts) if part in classes), None) for file in files]
    if not files or None in found:
        raise BadInput(
            f"{folder}: gives labels only to samples that lie in folders named like its subfolders. "
            "Give such a folder as --inputs, or the labels as a file."
        )
    return np.array(found)


def _by_name(path: Path, lines: Sequence[Line], files: Sequence[Path]) -> Numbers:
    """Lines of a file's name and its class, in any order."""
    labels: dict[tuple[str, ...], int] = {}
    for number, line in lines:
        name = _NAME.search(line)
        others = re.split(r"""[\s,;|"]+""", line.replace(name[1], " ", 1)) if name else []
        numbers = [cell for cell in others if re.match(r"[-+]?\d", cell)]
        if not (labels or name):
            continue  # a title
        if not name or len(numbers) != 1 or not _CLASS.fullmatch(numbers[0]) or float(numbers[0]) % 1:
            raise BadInput(
                f"{path}, line {number}: {line!r:.80} is not a file's name and one class number. Correct it."
            )
        label = int(float(numbers[0]))
        if labels.setdefault(PureWindowsPath(name[1]).parts, label) != label:
            raise BadInput(f"{path}, line {number}: gives {name[1]} a second class. Remove one of the lines.")
    if not files:
        raise BadInput(f"{path}: names files, but the samples are not files. Give their folder as --inputs.")
    found = []
    for file in files:
        parts = file.absolute().parts
        tail = next((parts[start:] for start in range(len(parts)) if parts[start:] in labels), None)
        if tail is None:
            raise BadInput(f"{path}: has no line for {file}. Add one, or remove the file.")
        found.append(tail)
    if len(set(found)) < len(set(files)):
        raise BadInput(f"{path}: one of its names fits several samples. Give each with its folder.")
    return np.array([labels[tail] for tail in found])


def _files(samples: Path | None) -> list[Path]:
    """The first file of each sample."""
    entries = discovery.entries(samples, ()) if samples and samples.exists() else []
    return [next(iter(entry.values())) if isinstance(entry, dict) else entry for _, entry in entries]
