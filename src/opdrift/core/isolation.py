"""Work in forks of the worker: one that crashes or hangs costs only itself, and several use the other cores."""

import copyreg
import ctypes
import faulthandler
import gc
import io
import itertools
import math
import os
import pickle
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from multiprocessing import Pipe
from typing import Any, Generic, TypeVar

from opdrift.core import machine
from opdrift.core.children import cause_of_death
from opdrift.core.errors import one_line

T = TypeVar("T")
Item = TypeVar("Item")

_PR_SET_PDEATHSIG = 1


class Died(Exception):
    """The experiment raised, crashed or ran out of time. The message says which."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status
        """The exit status, if its process ended without an answer, as after a segmentation fault."""


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def isolated(experiment: Callable[[], T], seconds: float) -> T:
    with _silent() as prints_stack, closing(_Fork(experiment, prints_stack)) as fork:
        return fork.given().result(seconds)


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
                running.append((number, forks.enter_context(closing(_Fork(search, prints_stack))).given()))
            number, fork = running.popleft()
            with suppress(Died), closing(fork):
                results[number] = fork.result(math.inf)
    return [results[number] if number in results else search() for number, search in enumerate(searches)]


def mapped(
    function: Callable[[Item], T], items: Iterable[Item], forks: int, begin: Callable[[int], None] | None = None
) -> Generator[tuple[Item, T | Died], None, None]:
    """Each item with its result, in order, from so many forks; with none, from this process.

    Each fork keeps to its share of the cores, since a simulator's idle threads spin on all that they may use.
    It first calls `begin` with the number of those cores.
    """
    if not forks:
        yield from ((item, function(item)) for item in items)
        return

    def start(lane: int) -> None:
        if sys.platform == "linux" and len(cores := sorted(os.sched_getaffinity(0))) >= forks:
            os.sched_setaffinity(0, cores[lane::forks])
        if begin:
            begin(share)

    share, waiting = max(1, machine.cores() // forks), iter(items)
    running: deque[tuple[int, _Fork[T], Item]] = deque()
    with ExitStack() as started:

        def give(lane: int, fork: _Fork[T] | None) -> None:
            for item in itertools.islice(waiting, 1):
                fork = fork or started.enter_context(closing(_Fork(function, False, partial(start, lane))))
                running.append((lane, fork.given(item), item))

        for lane in range(forks):
            give(lane, None)
        while running:
            lane, fork, item = running.popleft()
            try:
                result: T | Died = fork.result(math.inf)
            except Died as death:
                result = death
                fork.close()
            give(lane, None if isinstance(result, Died) else fork)
            yield item, result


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
    """Calls a function with each set of arguments that it is given, until it is closed."""

    def __init__(self, function: Callable[..., T], prints_stack: bool, begin: Callable[[], None] | None = None) -> None:
        self._pipe, theirs = Pipe()
        self._status: int | None = None
        self._child = os.fork()
        if self._child == 0:
            try:
                self._pipe.close()
                if prints_stack:
                    faulthandler.register(signal.SIGUSR1)
                _begin_fork()
                if begin:
                    begin()
                while True:
                    theirs.send_bytes(_outcome(partial(function, *pickle.loads(theirs.recv_bytes()))))
            finally:
                os._exit(0)
        theirs.close()

    def given(self, *arguments: Any) -> "_Fork[T]":
        with suppress(ConnectionError):  # `result` says how it died
            self._pipe.send_bytes(pickled(arguments))
        return self

    def result(self, seconds: float) -> T:
        deadline, answer = time.monotonic() + seconds, None
        # A process that the child started may hold the pipe open after the child's death.
        while not self._pipe.poll(min(seconds, 1)) and not self._ended(os.WNOHANG):
            if time.monotonic() > deadline:
                raise Died(f"no answer came within {seconds:g} s")
        with suppress(EOFError, ConnectionError):
            answer = self._pipe.recv_bytes() if self._pipe.poll() else None
        if answer is None:
            self.close()
            assert self._status is not None
            raise Died(cause_of_death(self._status), self._status)
        outcome: T | Died = pickle.loads(answer)
        if isinstance(outcome, Died):
            raise outcome
        return outcome

    def close(self) -> None:
        self._pipe.close()
        if self._status is None:
            os.kill(self._child, signal.SIGKILL)
            self._ended(0)

    def _ended(self, flags: int) -> bool:
        ended, status = os.waitpid(self._child, flags)
        self._status = os.waitstatus_to_exitcode(status) if ended else None
        return bool(ended)


def pickled(value: object) -> bytes:
    """Torch's own way takes longer than a small model does to run, and keeps all of a tensor for a slice of it."""
    pickler = pickle.Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    if torch := sys.modules.get("torch"):
        pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _tensor_parts}
    pickler.dump(value)
    return stream.getvalue()


def _tensor_parts(tensor: Any) -> Any:
    with suppress(TypeError, RuntimeError):  # NumPy takes only plain tensors, and lacks some dtypes
        if tensor.is_contiguous():
            return _tensor, (tensor.numpy(), tensor.stride())
    own = tensor.clone() if tensor.nbytes < tensor.untyped_storage().nbytes() else tensor
    return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _tensor(array: Any, strides: tuple[int, ...]) -> Any:
    return sys.modules["torch"].tensor(array).as_strided(array.shape, strides)


def _begin_fork() -> None:
    die_with_parent()
    gc.freeze()  # a collection would write to all of the parent's objects, and so copy their pages
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork


def _outcome(experiment: Callable[[], object]) -> bytes:
    try:
        return pickled(experiment())
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return pickle.dumps(Died(one_line(error)))
