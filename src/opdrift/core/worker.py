"""The worker: a warm process for torch and vendor code, whose crash or hang becomes an exception in its caller.

It runs each job in a fork of itself, so nothing that one model imports or sets reaches the next.
"""

import atexit
import faulthandler
import gc
import math
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from opdrift.core import children, machine
from opdrift.core.backports import SAFE_PATH
from opdrift.core.children import cause_of_death
from opdrift.core.errors import NO_ROOM, BadInput, DeviceFailed, Interrupted
from opdrift.core.failure import Failure
from opdrift.core.isolation import Died, die_with_parent, isolated
from opdrift.core.progress import Progress, Remark, quietly
from opdrift.core.report import Report, Stage

_READ_AT_START = ("PYTHON", "LD_", "DYLD_", "OMP_", "VK_")
_WEIGHING_SECONDS = 0.1
# Idle threads sleep. Torch asks for huge pages, since page faults were half of the time that large tensors took.
_DEFAULTS = {"OMP_WAIT_POLICY": "PASSIVE", "THP_MEM_ALLOC_ENABLE": "1"}


_lock = threading.Lock()


@dataclass(frozen=True)
class WorkerRequest:
    function: str
    """As `module:name`. It is called with the arguments and a `Progress`."""
    arguments: tuple[Any, ...]
    log: Path
    directory: Path
    variables: dict[str, str | None]
    """What changed in the caller's environment since the last request; None for a variable that is gone."""
    warm_up: str | None = None
    """Another such function. It runs in the worker itself, and `function` then runs in a fork."""


@dataclass(frozen=True)
class Activity:
    stage: Stage
    doing: str


@dataclass(frozen=True)
class _Errand:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class _SoFar:
    report: Report


@dataclass(frozen=True)
class Answer:
    value: Any = None
    error: Exception | None = None
    """An exception to raise at the other end as it is."""
    failure: Failure | None = None
    """Any other exception, or a crash. Its traceback is in the log."""

    def unwrapped(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class WorkerFailed(Exception):
    """The work raised, crashed or hung."""

    log: Path | None = None
    """Where the log was saved, by a command that writes no bundle."""

    def __init__(self, activity: Activity, failure: Failure) -> None:
        who = "opdrift itself failed" if failure.internal else "Failed"
        super().__init__(f"{who} while {activity.doing}: {failure.reason}")
        self.stage, self.failure = activity.stage, failure


class OverLimit(Exception):
    """The worker took more memory than it may, and was stopped."""

    def __init__(self, activity: Activity) -> None:
        self.activity = activity


class Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.connection, theirs = Pipe()
        # Vendor code leaves temporary files behind when it is killed.
        self._owned = ExitStack()
        scratch = self._owned.enter_context(children.scratch())
        code = f"{SAFE_PATH}; from opdrift.core.worker import serve; serve()"
        self.process = self._owned.enter_context(
            children.started(
                [sys.executable, "-u", "-c", code, str(theirs.fileno())],
                env={**_DEFAULTS, **environment, "TMPDIR": str(scratch)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        )
        theirs.close()

    def changes(self, wanted: Mapping[str, str]) -> dict[str, str | None]:
        return {n: wanted.get(n) for n in {*wanted, *self.environment} if wanted.get(n) != self.environment.get(n)}

    def suits(self, wanted: Mapping[str, str], from_start: Mapping[str, str]) -> bool:
        """Whether it is alive, and differs in no variable that is read only as a process starts."""
        late = any(name in from_start or name.startswith(_READ_AT_START) for name in self.changes(wanted))
        return not late and self.process.poll() is None

    def ask(self, request: WorkerRequest, timeout: float, progress: Progress, max_memory: int | None = None) -> Answer:
        activity, so_far = Activity("export", "starting"), None
        try:
            self.connection.send(request)
            while self._answered(timeout, max_memory, activity):
                match self.connection.recv():
                    case Answer(failure=Failure() as failure):
                        return Answer(error=WorkerFailed(activity, failure))
                    case Answer() as answer:
                        return answer
                    case _Errand(function, arguments):
                        try:
                            self.connection.send(Answer(function(*arguments)))
                        except DeviceFailed as error:
                            self.connection.send(Answer(error=error))
                    case _SoFar(report):
                        so_far = report
                    case Activity(stage, Remark() as remark):
                        progress(stage, remark)
                    case activity:
                        progress(activity.stage, activity.doing)
        except KeyboardInterrupt:
            raise Interrupted(so_far) from None
        except (EOFError, ConnectionError):
            raise WorkerFailed(activity, _death(self.process.wait())) from None
        os.killpg(self.process.pid, signal.SIGUSR1)
        time.sleep(0.2)
        reason = f"no progress for {timeout:g} s. Allow more with --timeout."
        raise WorkerFailed(activity, Failure(reason, timed_out=True))

    def _answered(self, timeout: float, max_memory: int | None, activity: Activity) -> bool:
        deadline = time.monotonic() + timeout
        while not self.connection.poll(min(timeout, _WEIGHING_SECONDS if max_memory else 1)):
            if max_memory and machine.resident_bytes(self.process.pid, max_memory) > max_memory:
                raise OverLimit(activity)
            if self.process.poll() is not None:
                raise EOFError  # a child of the dead worker still holds the connection open
            if time.monotonic() > deadline:
                return False
        return True

    def stop(self) -> None:
        children.kill_tree(self.process.pid)
        self.connection.close()
        self._owned.close()


_warm: list[Worker] = []
"""The one that was used last comes last."""
most_warm = 1
"""Some targets cannot share a worker. A caller that keeps changing between them can trade memory for start-ups."""


def call(
    function: str,
    *arguments: Any,
    log: Path,
    environment: Mapping[str, str],
    timeout: float,
    progress: Progress = quietly,
    warm_up: str | None = None,
    max_memory: int | None = None,
) -> Any:
    """Run `function(*arguments, progress)` in a worker that has the environment, with its output in the log."""
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()
    wanted = {name: value for name, value in os.environ.items() if name != "TMPDIR"} | dict(environment)
    with _lock:
        suited = (each for each in _warm if each.suits(wanted, environment))
        if own := min(suited, key=lambda each: len(each.changes(wanted)), default=None):
            _warm.remove(own)
        while len(_warm) >= most_warm:
            _warm.pop(0).stop()
        _warm.append(own := own or Worker(wanted))
        request = WorkerRequest(function, arguments, log.resolve(), Path.cwd(), own.changes(wanted), warm_up)
        own.environment = wanted
        try:
            result = own.ask(request, timeout, progress, max_memory)
        except BaseException:
            _warm.pop().stop()
            raise
    return result.unwrapped()


@atexit.register
def stop() -> None:
    while _warm:
        _warm.pop().stop()


_callers: list[Connection] = []


def in_caller(function: Callable[..., Any], *arguments: Any) -> Any:
    """From the worker: run a function in the user's own process, with its environment and its Ctrl-C."""
    _callers[0].send(_Errand(function, arguments))
    return _callers[0].recv().unwrapped()


def so_far(report: Report) -> None:
    """From the worker: what to keep if the user interrupts the work."""
    for caller in _callers:
        caller.send(_SoFar(report))


def serve() -> None:
    """The worker's main function. It answers requests until the caller closes the connection."""
    _callers.append(connection := Connection(int(sys.argv[1])))
    die_with_parent()
    # Importing and tracing make millions of long-lived objects, which the collector would walk again and again.
    gc.set_threshold(100_000, 50, 100)
    faulthandler.enable()
    # The caller asks for the stack of a worker that it is about to kill.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    faulthandler.register(signal.SIGUSR1)
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)  # unloading torch takes a second, and vendor libraries crash in it
        connection.send(_guarded(partial(_answer, request, connection)))


def _answer(request: WorkerRequest, connection: Connection) -> Answer:
    def called(function: str) -> Answer:
        arguments = (*request.arguments, lambda stage, doing: connection.send(Activity(stage, doing)))
        return Answer(pkgutil.resolve_name(function)(*arguments))

    os.chdir(request.directory)
    for name, value in request.variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    with request.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if request.warm_up is None:
        return called(request.function)
    called(request.warm_up)
    try:
        return isolated(partial(_guarded, partial(called, request.function)), math.inf)
    except Died as death:
        return Answer(failure=Failure(str(death), internal=True) if death.status is None else _death(death.status))


def _guarded(work: Callable[[], Answer]) -> Answer:
    try:
        return work()
    except BadInput as error:
        return Answer(error=error)
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return Answer(error=OSError(error.errno, error.strerror))
        traceback.print_exc()
        return Answer(failure=Failure.of(error))


def _death(status: int) -> Failure:
    return Failure(cause_of_death(status), killed=status == -signal.SIGKILL)
