"""Qualcomm's `input_list.txt`: a line for each sample, with a file for each input, as `path` or `name:=path`."""

import re
from pathlib import Path, PureWindowsPath

from opdrift import limits
from opdrift.errors import BadInput
from opdrift.inputs import kinds, text

# A path ends with its suffix, so it may have spaces.
_ITEM = re.compile(rf"""["']?(?:([^\s"']+?)\s*:=\s*)?["']?((?:(?!:=).)+?{kinds.SUFFIX})["']?(?:[\s,;]+|$)""", re.I)


def read(path: Path) -> list[dict[str, Path]] | None:
    """None for a file that lists no files."""
    if kinds.of(path) is None and path.suffix.lower() not in (".list", ".lst"):
        return None
    # Lines with # and % name the outputs that Qualcomm's runners save.
    lines = [(number, line.strip()) for number, line in text.lines(path) if not line.lstrip().startswith("%")]
    # A table's title may name a file, but then numbers follow.
    if not lines or not any(":=" in line or re.search(kinds.SUFFIX, line, re.I) for _, line in (lines[0], lines[-1])):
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
