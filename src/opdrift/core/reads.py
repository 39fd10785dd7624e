"""Notes, inside the worker, which of the project's files a check opens. A model can compute their names."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

import msgspec

Mark = tuple[int, int]
"""A file's size and time of change."""


def mark(file: str | Path) -> Mark | None:
    try:
        found = Path(file).stat()
    except (OSError, ValueError):
        return None
    return found.st_size, found.st_mtime_ns


@contextmanager
def noted(model: Path, into: Path) -> Iterator[None]:
    """Write the marks of what was opened as JSON, unless the work fails. The hook lasts as long as the process."""
    roots = [os.path.join(folder, "") for folder in (Path.cwd(), model.parent)]  # noqa: PTH118
    opened: dict[str, Mark | None] = {}

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int) and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            with suppress(OSError, ValueError, TypeError):
                if (name := _project_file(arguments[0], roots)) and name not in opened:
                    opened[name] = mark(name)

    sys.addaudithook(audit)
    yield
    into.write_bytes(
        msgspec.json.encode({name: marked for name, marked in list(opened.items()) if marked and Path(name).is_file()})
    )


def _project_file(file: Any, roots: list[str]) -> str | None:
    name = os.path.abspath(os.fsdecode(file))  # noqa: PTH100 (this runs for every file that is opened)
    if "__pycache__" in name:
        with suppress(ValueError):
            name = source_from_cache(name)
    if "site-packages" in name or name.startswith(("/proc/", "/sys/", "/dev/")):
        return None
    # Hidden folders hold caches, and the staged bundle.
    visible = any(name.startswith(root) and f"{os.sep}." not in name[len(root) - 1 :] for root in roots)
    return name if visible else None
