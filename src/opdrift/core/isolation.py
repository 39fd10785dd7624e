"""Progress, and experiments in a fork of the worker: one that crashes or hangs costs only itself."""

import ctypes
import faulthandler
import gc
import math
import os
import pickle
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing import Pipe
from typing import Generic, TypeVar

from opdrift.core.errors import one_line
from opdrift.core.report import Stage

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1

Progress = Callable[[Stage, str], None]
"""Says what is about to be done. Each call gives the worker a new time limit."""


def quietly(stage: Stage, doing: str) -> None:
    """A `Progress` that tells no one."""


class Died(Exception):
    """The experiment raised, crashed or ran out of time. The message says which."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status
        """The exit status, if its process ended without an answer, as after a segmentation fault."""


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def cause_of_death(status: int) -> str:
    """Words for an exit status as subprocess gives it."""
    if status >= 0:
        return f"the process exited with status {status}"
    name = signal.Signals(-status).name
    return f"the process was killed by {name}" + (", often for lack of memory" if name == "SIGKILL" else "")


def isolated(experiment: Callable[[], T], seconds: float) -> T:
    with _silent() as prints_stack, closing(_Fork(experiment, prints_stack)) as fork:
        return fork.result(seconds)


def together(searches: Sequence[Callable[[], T]], at_once: int) -> list[T]:
    """The result of each, with several in forks at once. Each minds its own time limit.

    One whose fork fails, as for lack of memory, is run again in this process.
    """
    if min(at_once, len(searches)) <= 1:
        return [search() for search in searches]
    results: dict[int, T] = {}
    running: deque[tuple[int, _Fork[T]]] = deque()
    waiting = deque(enumerate(searches))
    with _silent() as prints_stack, ExitStack() as forks:
        while waiting or running:
            while waiting and len(running) < at_once:
                number, search = waiting.popleft()
                running.append((number, forks.enter_context(closing(_Fork(search, prints_stack)))))
            number, fork = running.popleft()
            with suppress(Died):
                results[number] = fork.result(math.inf)
    return [results[number] if number in results else search() for number, search in enumerate(searches)]


@contextmanager
def _silent() -> Iterator[bool]:
    """If the work hangs, the innermost process prints its stack. Two at once would garble each other's."""
    prints_stack = bool(faulthandler.unregister(signal.SIGUSR1))  # type: ignore[func-returns-value]
    try:
        yield prints_stack
    finally:
        if prints_stack:
            faulthandler.register(signal.SIGUSR1)


class _Fork(Generic[T]):
    def __init__(self, experiment: Callable[[], T], prints_stack: bool) -> None:
        self._receiver, sender = Pipe(duplex=False)
        self._status: int | None = None
        self._child = os.fork()
        if self._child == 0:
            try:
                if prints_stack:
                    faulthandler.register(signal.SIGUSR1)
                sender.send_bytes(_outcome(experiment))
            finally:
                os._exit(0)
        sender.close()

    def result(self, seconds: float) -> T:
        deadline, answer = time.monotonic() + seconds, None
        # A process that the child started may hold the pipe open after the child's death.
        while not self._receiver.poll(min(seconds, 1)) and not self._ended(os.WNOHANG):
            if time.monotonic() > deadline:
                raise Died(f"no answer came within {seconds:g} s")
        with suppress(EOFError):
            answer = self._receiver.recv_bytes() if self._receiver.poll() else None
        self.close()
        if answer is None:
            assert self._status is not None
            raise Died(cause_of_death(self._status), self._status)
        outcome: T | Died = pickle.loads(answer)
        if isinstance(outcome, Died):
            raise outcome
        return outcome

    def close(self) -> None:
        self._receiver.close()
        if self._status is None:
            os.kill(self._child, signal.SIGKILL)
            self._ended(0)

    def _ended(self, flags: int) -> bool:
        ended, status = os.waitpid(self._child, flags)
        self._status = os.waitstatus_to_exitcode(status) if ended else None
        return bool(ended)


def _outcome(experiment: Callable[[], object]) -> bytes:
    die_with_parent()
    gc.freeze()  # a collection would write to all of the parent's objects, and so copy their pages
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        return pickle.dumps(experiment())
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return pickle.dumps(Died(one_line(error)))
