"""Notes, inside the worker, which files a result rests on, so that it is kept only while they are unchanged."""

import functools
import hashlib
import json
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

Mark = tuple[int, int]
"""A file's size and time of change. For a folder, a digest of those of its files."""
Marks = Mapping[str, Mark]

_PACKAGE = re.compile(r".*/(?:site|dist)-packages/[^/]+")
_SYSTEM = ("/proc/", "/sys/", "/dev/", f"{sysconfig.get_path('stdlib')}/")


def mark(path: str | Path) -> Mark | None:
    try:
        found = Path(path).stat()
    except (OSError, ValueError):
        return None
    if not Path(path).is_dir():
        return found.st_size, found.st_mtime_ns
    digest, count = hashlib.sha256(), 0
    for folder, children, names in os.walk(path):
        children[:] = sorted(child for child in children if child != "__pycache__")
        for name in sorted(names):
            with suppress(FileNotFoundError):  # a broken link
                status, count = os.stat(file := f"{folder}/{name}"), count + 1  # noqa: PTH116 (there are thousands)
                digest.update(f"{file} {status.st_size} {status.st_mtime_ns}".encode(errors="replace"))
    return count, int.from_bytes(digest.digest()[:6], "little")


first_mark = functools.cache(mark)
"""As of when this process first asked: it runs the code that it loaded then."""


def loaded() -> Marks:
    """Of the modules that this process has imported."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    units = {_unit(file) for file in files if isinstance(file, str)}
    return {unit: marked for unit in units if unit and (marked := first_mark(unit))}


@contextmanager
def noted(into: Path, known: Marks, own: Iterable[Path]) -> Iterator[None]:
    """Add to the file what this process and its forks open, for as long as they live. `own` are opdrift's folders."""
    ignored = tuple(f"{folder.absolute()}/" for folder in (Path(tempfile.gettempdir()), *own))
    seen, handle = set[str](), os.open(into, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(marks: Marks) -> None:
        os.write(handle, "".join(f"{json.dumps(pair)}\n" for pair in marks.items()).encode())

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int) and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            with suppress(OSError, ValueError, TypeError):
                if (unit := _unit(arguments[0])) and unit not in seen and not unit.startswith(ignored):
                    seen.add(unit)
                    if (_PACKAGE.match(unit) or Path(unit).is_file()) and (marked := first_mark(unit)):
                        note({unit: marked})

    note(known)
    sys.addaudithook(audit)
    yield
    note({unit: marked for unit, marked in loaded().items() if not unit.startswith(ignored)})


def read(file: Path) -> dict[str, Mark]:
    """What `noted` wrote. A file that is gone already was a temporary one."""
    pairs = reversed([json.loads(line) for line in file.read_text().splitlines()])
    return {name: (marked[0], marked[1]) for name, marked in pairs if Path(name).exists()}


def _unit(file: Any) -> str | None:
    """What stands for the file: itself, or the installed package that it lies in."""
    name = os.path.abspath(os.fsdecode(file))  # noqa: PTH100 (this runs for every file that is opened)
    if "__pycache__" in name:
        with suppress(ValueError):
            name = source_from_cache(name)
    if package := _PACKAGE.match(name):
        return None if package[0].endswith(("-info", "__pycache__")) else package[0]
    # Other programs keep their caches in hidden folders, and change them at any time.
    cached = "/." in name and not name.endswith((".py", ".so"))
    return None if cached or name.startswith(_SYSTEM) else name
