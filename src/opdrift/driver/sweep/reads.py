"""Notes, inside the worker, which of the project's files a check opens. A model can compute their names."""

import functools
import os
import sys
from contextlib import suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from opdrift.core.isolation import Progress
from opdrift.core.job import Job

Mark = tuple[int, int]
"""A file's size and time of change."""

_opened: list[dict[str, Mark | None]] = []
_roots: list[str] = []


def mark(file: str | Path) -> Mark | None:
    try:
        found = Path(file).stat()
    except (OSError, ValueError):
        return None
    return found.st_size, found.st_mtime_ns


def start(job: Job, progress: Progress) -> None:
    _hook()
    _roots[:] = [os.path.join(folder, "") for folder in (Path.cwd(), job.subject.model.parent)]  # noqa: PTH118
    _opened[:] = [{}]


def collect(job: Job, progress: Progress) -> dict[str, Mark] | None:
    """None in a worker that was not there from the start."""
    if not _opened:
        return None
    # An earlier check may have imported what this one uses.
    for module in list(sys.modules.values()):
        with suppress(AttributeError, KeyError, TypeError):
            _note(object.__getattribute__(module, "__dict__")["__file__"])  # a lazy module must not wake
    return {name: marked for name, marked in _opened.pop().items() if marked and Path(name).is_file()}


@functools.cache
def _hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if (
        event == "open"
        and _opened
        and not isinstance(arguments[0], int)
        and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
    ):
        with suppress(OSError, ValueError, TypeError):
            _note(arguments[0])


def _note(file: Any) -> None:
    name = os.path.abspath(os.fsdecode(file))  # noqa: PTH100 (this runs for every file that is opened)
    if "__pycache__" in name:
        with suppress(ValueError):
            name = source_from_cache(name)
    if "site-packages" in name or name.startswith(("/proc/", "/sys/", "/dev/")) or name in _opened[0]:
        return
    # Hidden folders hold caches, and the staged bundle.
    if any(name.startswith(root) and f"{os.sep}." not in name[len(root) - 1 :] for root in _roots):
        _opened[0][name] = mark(name)
