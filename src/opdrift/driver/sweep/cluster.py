"""Runs cells on a Dask cluster, whose workers have opdrift but none of the user's files: a parcel carries those."""

import asyncio
import atexit
import functools
import hashlib
import io
import logging
import math
import pickle
import tempfile
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import msgspec

from opdrift import bundle
from opdrift.core import reads
from opdrift.core.backports import chdir
from opdrift.core.errors import BadInput, ModelFileFails, one_line
from opdrift.core.progress import Progress
from opdrift.core.report import Report
from opdrift.core.targets import install_command
from opdrift.driver import finishing, packing
from opdrift.driver.sweep import cells
from opdrift.driver.sweep.cells import Cell, Lost
from opdrift.driver.sweep.lanes import Lanes

MAX_BYTES = 2 << 30
"""A parcel passes through the memory of the client, the scheduler and a worker."""

_QUEUE = 256
"""An adaptive cluster grows only with the work that waits. Each waiting call takes a thread here."""
_POLL_SECONDS = 0.5
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Parcel:
    cell: Cell
    directory: Path
    """The client's working directory."""
    files: bytes
    """A zip, with each file under its absolute path, so that relative paths between them hold."""


def size_of(cell: Cell) -> int:
    sizes = {file: (reads.mark(file) or (0,))[0] for file in cell.files}
    if (total := sum(sizes.values())) > MAX_BYTES:
        raise BadInput(
            f"{cell.job.subject}: needs {total:,} bytes of files, most of all {max(sizes, key=sizes.__getitem__)}; "
            f"the limit for a cluster is {MAX_BYTES >> 30} GiB. Use fewer samples, or sweep it locally."
        )
    return total


def packed(cell: Cell) -> Parcel:
    buffer = io.BytesIO()
    try:
        with ZipFile(buffer, "w", strict_timestamps=False) as archive:
            for file in cell.files:
                archive.write(file)
    except OSError as error:
        raise BadInput(f"{error.filename}: cannot be sent to the cluster: {error.strerror}.") from None
    return Parcel(replace(cell, files=()), Path.cwd(), buffer.getvalue())


def check_parcel(parcel: Parcel, progress: Progress) -> bytes:
    """In a lane of the cluster: check the cell in a copy of the client's files, and return the zipped bundle."""
    with tempfile.TemporaryDirectory(prefix="opdrift-") as temporary:
        root, folder = Path(temporary).resolve() / "client", Path(temporary) / "bundle"
        with ZipFile(io.BytesIO(parcel.files)) as archive:
            archive.extractall(root)
        directory = _moved(parcel.directory, root)
        directory.mkdir(parents=True, exist_ok=True)
        folder.mkdir()
        try:
            with chdir(directory):
                report = cells.examine(_in_copy(parcel.cell, root), folder, progress, copies=root)
        except BadInput as error:
            hint = " If it needs a file that was not sent, add --include." * isinstance(error, ModelFileFails)
            raise BadInput(str(error).replace(str(root), "") + hint) from None
        # The report is read where the files have their own names.
        text = bundle.encode(report).replace(msgspec.json.encode(str(root)).strip(b'"'), b"")
        finishing.finish(folder, msgspec.json.decode(text, type=Report))
        return zipped(folder)


def zipped(folder: Path) -> bytes:
    """A bundle as `receive` takes it."""
    packing.pack(folder, packing.beside(folder))
    return packing.beside(folder).read_bytes()


def receive(content: bytes, folder: Path) -> None:
    with tempfile.NamedTemporaryFile(prefix="opdrift-", suffix=".zip") as file:
        file.write(content)
        file.flush()
        packing.unpack(Path(file.name), folder)


def _in_copy(cell: Cell, root: Path) -> Cell:
    job, subject = cell.job, cell.job.subject
    inputs, calibration = (_moved(path, root) if path else None for path in (subject.inputs, subject.calibration))
    options = {n: str(_moved(Path(v), root)) if Path(v).is_absolute() else v for n, v in job.recipe.options.items()}
    job = job.with_subject(model=_moved(subject.model, root), inputs=inputs, calibration=calibration)
    return replace(cell, job=job.with_settings(recipe=replace(job.recipe, options=options)))


def _moved(path: Path, root: Path) -> Path:
    return root / path.relative_to(path.anchor)


class Cluster:
    def __init__(self, address: str, jobs: int | None, patience: float) -> None:
        """`patience` is how long the cluster may be without any worker."""
        try:
            import distributed
        except ImportError:
            raise BadInput(f"--scheduler needs Dask. Install it with: {install_command('dask')}") from None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        # Data that is scattered dies with its worker. In the task, the scheduler keeps it for the retry.
        warnings.filterwarnings("ignore", "Sending large graph")
        self._address, self._patience, self._closed = address, patience, threading.Event()
        self._jobs, self._name, self._lock = jobs, uuid.uuid4().hex, threading.Lock()
        self._threads, self._counted_at, self._staffed_at = 0, -math.inf, time.monotonic()
        self._parcels: list[int] = []
        """The sizes of those that are under way."""
        self._marks: dict[str, set[reads.Mark | None]] = {}
        try:
            self._client = distributed.Client(address, timeout=min(_CONNECT_SECONDS, patience), set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise BadInput(
                f"--scheduler {address}: cannot be reached ({one_line(error)}). "
                "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
            ) from None
        try:
            self.installations = self._installations()
            self.queue: int = jobs or max(_QUEUE, self.slots)
        except BaseException:
            self.close()
            raise

    def _installations(self) -> set[str]:
        demand = self._client.submit(int, pure=False)  # an adaptive cluster has no worker until it has work
        try:
            self._client.wait_for_workers(1, timeout=self._patience)
        except (TimeoutError, asyncio.TimeoutError):
            raise BadInput(
                f"--scheduler {self._address}: got no worker within {self._patience:g} s. "
                "Start one with `dask worker`, or wait longer with --timeout."
            ) from None
        wanted, found = metadata.version("opdrift"), set()
        for worker, answer in self._client.run(_describe, on_error="return").items():
            if isinstance(answer, OSError):  # it has just died
                continue
            if isinstance(answer, Exception) or answer[0] != wanted:
                has = one_line(answer) if isinstance(answer, Exception) else f"it has {answer[0]}"
                raise BadInput(f"The Dask worker {worker} needs opdrift {wanted} ({has}). Install that there.")
            found.add(answer[1])
        demand.release()
        return found

    @property
    def slots(self) -> int:
        """One more than can run, so that an adaptive cluster sees work waiting."""
        return self._jobs or self._threads_now() + 1

    def _threads_now(self) -> int:
        with self._lock:
            if (now := time.monotonic()) > self._counted_at + _POLL_SECONDS:
                self._threads, self._counted_at = sum(self._client.nthreads().values()), now
                self._staffed_at = now if self._threads else self._staffed_at
            return self._threads

    def unchanged(self, marks: reads.Marks) -> bool:
        """On some worker."""
        if unknown := [name for name in marks if name not in self._marks]:
            answers = self._client.run(_marks_of, unknown, on_error="ignore").values()
            self._marks |= {name: {answer[name] for answer in answers} for name in unknown}
        return all(mark in self._marks[name] for name, mark in marks.items())

    def check(self, cell: Cell, folder: Path) -> None:
        with self._room_for(size_of(cell)):
            receive(self.call(check_parcel, packed(cell)), folder)

    @contextmanager
    def _room_for(self, size: int) -> Iterator[None]:
        """Large parcels wait here, and not in the scheduler's memory."""
        while True:
            slots = self.slots
            with self._lock:
                if len(self._parcels) < slots or sum(self._parcels) + size <= MAX_BYTES:
                    self._parcels.append(size)
                    break
            self._pause()
        try:
            yield
        finally:
            self._parcels.remove(size)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            token = f"{self._name}-{hashlib.sha256(pickle.dumps((function, arguments))).hexdigest()}"
            # In a partial, Dask does not look into the arguments for tasks of its own.
            task = functools.partial(_in_lane, token, function, *arguments)
            future = self._client.submit(task, key=f"opdrift-{uuid.uuid4().hex}")
            try:
                return self._awaited(future)
            finally:
                future.release()
        except (BadInput, Lost):
            raise
        except (Exception, CancelledError) as error:
            raise Lost(f"the cluster gave no result ({one_line(error)})") from None

    def _awaited(self, future: Any) -> Any:
        """When a worker dies, the scheduler gives its task to another."""
        while True:
            self._pause()
            if future.done():
                with suppress(TimeoutError, asyncio.TimeoutError):  # the worker died before it handed the result over
                    return future.result(timeout=self._patience)
            if not self._threads_now() and time.monotonic() > self._staffed_at + self._patience:
                raise Lost("the cluster has no worker left")

    def _pause(self) -> None:
        if self._closed.wait(0.2):
            raise Lost("the sweep was interrupted")

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._client.close()


def _describe() -> tuple[str, str]:
    return metadata.version("opdrift"), cells.installation()


def _marks_of(names: Sequence[str]) -> dict[str, reads.Mark | None]:
    return {name: reads.mark(name) for name in names}


@functools.cache
def _lanes() -> Lanes:
    lanes = Lanes()
    atexit.register(lanes.close)
    return lanes


def _in_lane(token: str, function: Callable[..., Any], *arguments: object) -> Any:
    """On a Dask worker, whose own process is left as it is: no torch, and no change of directory.

    Dask repeats a task whose worker died, and so does opdrift. The scheduler keeps one count of the deaths for both.
    """
    import distributed

    client, key = distributed.get_client(), ["opdrift-unfinished", token]
    if (deaths := client.get_metadata(key, 0)) >= cells.ATTEMPTS:
        raise Lost(f"{deaths} workers died while they ran it")
    client.set_metadata(key, deaths + 1)
    try:
        return _lanes().call(function, *arguments)
    finally:
        client.set_metadata(key, deaths)
