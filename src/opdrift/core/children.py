"""The one way to start a program. It ends with the process that started it, even if that is killed.

Each process that needs one has a guard: this file, run as a program. The guard hears of children and scratch folders
through a pipe. When that closes, its owner is gone, and it removes those that are left.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Words = Sequence[str | os.PathLike[str]]


def cause_of_death(status: int) -> str:
    """Words for an exit status as subprocess gives it."""
    if status >= 0:
        return f"the process exited with status {status}"
    name = signal.Signals(-status).name
    return f"the process was killed by {name}" + (", often for lack of memory" if name == "SIGKILL" else "")


class _Guard:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def minding(self, entry: int | str) -> Iterator[None]:
        self._tell(True, entry)
        try:
            yield
        finally:
            self._tell(False, entry)

    def _tell(self, minded: bool, entry: int | str) -> None:
        with self._lock, suppress(BrokenPipeError):  # someone has killed the guard itself
            self._process = self._process or subprocess.Popen(
                [sys.executable, __file__],
                bufsize=0,
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert self._process.stdin is not None
            self._process.stdin.write(f"{json.dumps([minded, entry])}\n".encode())

    def leave(self) -> None:
        """In a fork, which must not keep the pipe open, and gets a guard of its own."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
        self._lock, self._process = threading.Lock(), None


_guard = _Guard()
os.register_at_fork(after_in_child=_guard.leave)


@contextmanager
def started(words: Words, **options: Any) -> Iterator["subprocess.Popen[Any]"]:
    """As `subprocess.Popen`. If the child outlasts the block, it is killed, with all that it has started."""
    with subprocess.Popen(words, **options) as process, _guard.minding(process.pid):
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process.pid)


def run(words: Words, timeout: float | None = None, **options: Any) -> "subprocess.CompletedProcess[str]":
    """Run a program without input to its end, and return what it printed."""
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started(words, **pipes | options, text=True, errors="replace") as process:
        printed = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(words, process.returncode, *printed)


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder that does not outlast this process either."""
    folder = tempfile.mkdtemp(prefix="opdrift-")
    with _guard.minding(folder):
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def kill_tree(top: int) -> None:
    """The process, all below it, and the group that it leads, which also has those whose parent has ended."""
    import psutil

    with suppress(psutil.Error):
        (process := psutil.Process(top)).suspend()
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.Error):
                each.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(top, signal.SIGKILL)


def _stand_guard() -> None:
    entries = dict[int | str, bool]()
    for minded, entry in map(json.loads, sys.stdin):
        entries[entry] = minded
    left = [entry for entry, minded in entries.items() if minded]
    for child in (entry for entry in left if isinstance(entry, int)):
        kill_tree(child)
    for folder in (entry for entry in left if isinstance(entry, str)):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _stand_guard()
