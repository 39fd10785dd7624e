"""Progress, and experiments in a fork of the worker: one that crashes or hangs costs only itself."""

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import TypeVar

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
    receiver, sender = Pipe(duplex=False)
    child = os.fork()
    if child == 0:
        try:
            sender.send_bytes(_outcome(experiment))
        finally:
            os._exit(0)
    sender.close()
    # If the work hangs, the innermost process prints its stack. Two at once would garble each other's.
    prints_stack = faulthandler.unregister(signal.SIGUSR1)  # type: ignore[func-returns-value]
    deadline, ended, answer = time.monotonic() + seconds, (0, 0), None
    try:
        # A process that the child started may hold the pipe open after the child's death.
        while not receiver.poll(min(seconds, 1)) and not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                raise Died(f"no answer came within {seconds:g} s")
        with suppress(EOFError):
            answer = receiver.recv_bytes() if receiver.poll() else None
    finally:
        receiver.close()
        if prints_stack:
            faulthandler.register(signal.SIGUSR1)
        if not ended[0]:
            os.kill(child, signal.SIGKILL)
            ended = os.waitpid(child, 0)
    if answer is None:
        status = os.waitstatus_to_exitcode(ended[1])
        raise Died(cause_of_death(status), status)
    outcome: T | Died = pickle.loads(answer)
    if isinstance(outcome, Died):
        raise outcome
    return outcome


def _outcome(experiment: Callable[[], object]) -> bytes:
    die_with_parent()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        return pickle.dumps(experiment())
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return pickle.dumps(Died(one_line(error)))
