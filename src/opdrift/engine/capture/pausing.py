"""Keeps a copy of the script's process waiting before a call, so that a fix can be tried in the script itself.

For each attempt the copy forks, and the fork goes on with the script until its lowering is done.
"""

import fcntl
import os
import pickle
import random
import select
import signal
import stat
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opdrift.core.capture_folder import Captured
from opdrift.core.isolation import die_with_parent
from opdrift.engine.capture.history import Chains
from opdrift.engine.capture.sparing import spare_files
from opdrift.engine.lower.pasting import Snippet
from opdrift.engine.record.data import ScriptCall

_REQUEST, _ENDED, LOG = "request.pickle", "ended", "script.log"
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Trial:
    captured: Captured
    """Where its lowering goes."""
    snippet: Snippet
    last: int
    """The number of the call that ended the script's own lowering."""
    failed: bool
    """Whether that call failed, so that the script may now get further."""
    seconds: float

    def ends_with(self, call: ScriptCall) -> bool:
        return call.number >= self.last and (call.kind == "emit" or not self.failed)


def first_to_change(calls: Sequence[ScriptCall]) -> ScriptCall | None:
    """The first call before which a fix may have lines to run."""
    return next((call for call in calls if call.kind in ("prepare", "lower")), None)


def is_first_to_change(chains: Chains) -> bool:
    """Whether the last call is that one. A fix covers one method."""
    return len(chains) == 1 and all(first_to_change(calls) is calls[-1] for calls in chains.values())


def attempt(pipe: Path, trial: Trial) -> None:
    """From the worker: have the waiting process try a fix, and return when that is over."""
    (folder := trial.captured.folder).mkdir()
    (folder / _REQUEST).write_bytes(pickle.dumps(trial))
    with suppress(OSError), os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as requests:
        requests.write(os.fsencode(folder) + b"\0")
        # This reports an error once the waiting process is gone. Until then, that process minds the time.
        (gone := select.poll()).register(requests, select.POLLERR)
        while not ((folder / _ENDED).exists() or gone.poll(_POLL_SECONDS * 1000)):
            pass


def pause(pipe: Path, lifeline: int) -> Trial | None:
    """Returns None at once, and later, in a fork, once for each trial.

    The waiting process ends when the other end of the pipe `lifeline` is closed.
    """
    os.mkfifo(pipe)
    requests, drawn, offsets = os.open(pipe, os.O_RDWR), random.getstate(), _offsets()
    if child := os.fork():
        os.close(requests)
        os.waitpid(child, 0)
        return None
    try:
        if not os.fork():  # the script must not find a child that it did not start
            _silence(keep=requests)
            if trial := _serve(requests, lifeline):
                os.close(requests)
                _take_up(trial, drawn, offsets)
                return trial
    except BaseException:
        traceback.print_exc()
    os._exit(0)  # nothing but a trial may return into the user's code


def _take_up(trial: Trial, drawn: Any, offsets: dict[int, int]) -> None:
    for descriptor in (1, 2):
        os.dup2(os.open(trial.captured.folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    die_with_parent()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    random.setstate(drawn)
    for descriptor, offset in offsets.items():
        os.lseek(descriptor, offset, os.SEEK_SET)
    spare_files(trial.captured.folder)


def _serve(requests: int, lifeline: int) -> Trial | None:
    while lifeline not in select.select([requests, lifeline], [], [])[0]:
        folder = Path(os.fsdecode(os.read(requests, 1 << 16).split(b"\0")[-2]))
        trial: Trial = pickle.loads((folder / _REQUEST).read_bytes())
        if not (child := os.fork()):
            return trial
        deadline = time.monotonic() + trial.seconds
        while not os.waitpid(child, os.WNOHANG)[0]:
            if select.select([lifeline], [], [], _POLL_SECONDS)[0] or time.monotonic() > deadline:
                os.kill(child, signal.SIGKILL)
        (folder / _ENDED).touch()
    return None


def _open_files() -> dict[int, tuple[bool, bool]]:
    """For each descriptor: whether it is a regular file, and whether it is open for writing."""
    found = {}
    for descriptor in (int(entry.name) for entry in Path("/dev/fd").iterdir()):
        with suppress(OSError):
            writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            found[descriptor] = stat.S_ISREG(os.fstat(descriptor).st_mode), writes
    return found


def _offsets() -> dict[int, int]:
    """A fork shares its place in each open file with the script, which reads on."""
    return {fd: os.lseek(fd, 0, os.SEEK_CUR) for fd, (regular, writes) in _open_files().items() if regular > writes}


def _silence(keep: int) -> None:
    """Let go of the script's terminal, logs, pipes and connections."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor, (_, writes) in _open_files().items():
        if (writes or descriptor == 0) and descriptor not in (keep, nowhere):
            os.dup2(nowhere, descriptor)
