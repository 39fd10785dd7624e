"""What the standard library has from Python 3.11 on."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

SAFE_PATH = "import sys; sys.path[:] = filter(None, sys.path)"
"""For `python -c`, in place of `-P`: a file in the working directory must not shadow a package."""


@contextmanager
def chdir(folder: str | Path) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def file_digest(stream: IO[bytes], digest: Any) -> str:
    while chunk := stream.read(1 << 20):
        digest.update(chunk)
    return str(digest.hexdigest())


def add_note(error: BaseException, note: str) -> None:
    vars(error).setdefault("__notes__", []).append(note)


@contextmanager
def no_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
