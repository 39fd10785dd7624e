"""Checks side by side. A lane is a process without torch that, like the command itself, keeps one worker warm."""

import functools
import math
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from opdrift.core import children, machine, reads, worker
from opdrift.core.progress import quietly
from opdrift.core.worker import WorkerRequest
from opdrift.driver.sweep import cells
from opdrift.driver.sweep.cells import Cell, Lost

_MOST_BY_DEFAULT = 4


class Lanes:
    """One for each thread that asks. A lane ends with its thread."""

    def __init__(self) -> None:
        self._lanes: dict[int, worker.Worker] = {}
        self._lock = threading.Lock()
        self._closed = False

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self._lock:
            if self._closed:
                raise Lost("the sweep was interrupted")
            if threading.get_ident() not in self._lanes:
                self._lanes[threading.get_ident()] = worker.Worker(dict(os.environ))
            lane = self._lanes[threading.get_ident()]
        request = WorkerRequest(
            f"{function.__module__}:{function.__name__}", arguments, Path(os.devnull), Path.cwd(), {}
        )
        try:
            # The lane holds its own worker to the time limit.
            return lane.ask(request, math.inf, quietly).unwrapped()
        except (worker.WorkerFailed, OSError) as failure:
            with self._lock:
                if self._lanes.pop(threading.get_ident(), None):
                    lane.stop()
            raise Lost(failure.failure.reason if isinstance(failure, worker.WorkerFailed) else str(failure)) from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._lanes:
                self._lanes.popitem()[1].stop()


class Local:
    """Runs cells on this machine."""

    def __init__(self, jobs: int | None) -> None:
        self.slots = self.queue = jobs or min(machine.lowerings_at_once(), _MOST_BY_DEFAULT)
        self.installations = {cells.installation()}
        self._lanes, self._mark = Lanes(), functools.cache(reads.mark)
        self._owned = ExitStack()
        self._shared = self._owned.enter_context(children.scratch())

    def unchanged(self, marks: reads.Marks) -> bool:
        return all(self._mark(name) == mark for name, mark in marks.items())

    def check(self, cell: Cell, folder: Path) -> None:
        cell = replace(cell, job=cell.job.with_workspace(shared=self._shared))
        if threading.current_thread() is threading.main_thread():
            cells.check(cell, folder, quietly)
        else:
            self.call(cells.check, cell, folder)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._lanes.call(function, *arguments)

    def close(self) -> None:
        self._lanes.close()
        self._owned.close()
