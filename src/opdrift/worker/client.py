"""Starts a worker, keeps it warm, and turns its death into an exception."""

import atexit
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from opdrift.worker.isolation import cause_of_death
from opdrift.worker.messages import Progress, Request, Result, Step, quietly

DEFAULT_TIMEOUT = 900.0
_READ_AT_START = ("PYTHON", "LD_", "DYLD_", "OMP_", "VK_")


class WorkerFailed(Exception):
    """The job raised, crashed or hung."""

    def __init__(self, step: Step, reason: str, timed_out: bool = False) -> None:
        super().__init__(f"Failed while {step.doing}: {reason}")
        self.step = step
        self.reason = reason
        self.timed_out = timed_out


class Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.connection, theirs = Pipe()
        # Vendor code leaves temporary files behind when it is killed.
        self._scratch = tempfile.mkdtemp(prefix="opdrift-worker-")
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "opdrift.worker", str(theirs.fileno())],
            env={"OMP_WAIT_POLICY": "PASSIVE", **environment, "TMPDIR": self._scratch},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()

    def changes(self, wanted: Mapping[str, str]) -> dict[str, str | None]:
        return {n: wanted.get(n) for n in {*wanted, *self.environment} if wanted.get(n) != self.environment.get(n)}

    def suits(self, wanted: Mapping[str, str], from_start: Mapping[str, str]) -> bool:
        """Whether it is alive, and differs in no variable that is read only as a process starts."""
        late = any(name in from_start or name.startswith(_READ_AT_START) for name in self.changes(wanted))
        return not late and self.process.poll() is None

    def ask(self, request: Request, timeout: float, progress: Progress) -> Result:
        step = Step("export", "starting")
        try:
            self.connection.send(request)
            while self._answered(timeout):
                message = self.connection.recv()
                if isinstance(message, Result):
                    if message.failure is not None:
                        raise WorkerFailed(step, message.failure)
                    return message
                step = message
                progress(step.stage, step.doing)
        except (EOFError, ConnectionError):
            raise WorkerFailed(step, cause_of_death(self.process.wait())) from None
        self.process.send_signal(signal.SIGUSR1)
        time.sleep(0.2)
        raise WorkerFailed(step, f"no progress for {timeout:g} s. Allow more with --timeout.", timed_out=True)

    def _answered(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self.connection.poll(min(timeout, 1)):
            if self.process.poll() is not None:
                raise EOFError  # a child of the dead worker still holds the connection open
            if time.monotonic() > deadline:
                return False
        return True

    def stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


_lock = threading.Lock()
_warm: list[Worker] = []


def call(
    function: str,
    job: Any,
    *,
    log: Path,
    environment: Mapping[str, str],
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress = quietly,
) -> Any:
    """Run `function(job, progress)` in a worker that has the environment, with its output in the log."""
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()
    wanted = {name: value for name, value in os.environ.items() if name != "TMPDIR"} | dict(environment)
    with _lock:
        if _warm and not _warm[0].suits(wanted, environment):
            stop()
        if not _warm:
            _warm.append(Worker(wanted))
        request = Request(function, job, log.resolve(), Path.cwd(), _warm[0].changes(wanted))
        _warm[0].environment = wanted
        try:
            result = _warm[0].ask(request, timeout, progress)
        except BaseException:
            # After a failure, vendor code may have left the process in any state.
            stop()
            raise
    if result.error is not None:
        raise result.error
    return result.value


@atexit.register
def stop() -> None:
    while _warm:
        _warm.pop().stop()
