"""Runs cells on a Dask cluster, whose workers have opdrift but none of the user's files."""

import atexit
import functools
import logging
import threading
import time
import uuid
import warnings
from concurrent.futures import CancelledError
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from opdrift.backends.target import install_command
from opdrift.errors import BadInput, one_line
from opdrift.sweeping import cells, parcels
from opdrift.sweeping.cells import Cell, Lost
from opdrift.sweeping.lanes import Lanes

_CONNECT_SECONDS = 10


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
        try:
            self._client = distributed.Client(address, timeout=min(_CONNECT_SECONDS, patience), set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise BadInput(
                f"--scheduler {address}: cannot be reached ({one_line(error)}). "
                "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
            ) from None
        try:
            self.installations = self._installations()
            self.slots: int = jobs or max(1, sum(self._client.nthreads().values()))
        except BaseException:
            self.close()
            raise

    def _installations(self) -> set[str]:
        try:
            self._client.wait_for_workers(1, timeout=self._patience)
        except TimeoutError:
            raise BadInput(f"--scheduler {self._address}: has no worker. Start one with `dask worker`.") from None
        wanted, found = metadata.version("opdrift"), set()
        for worker, answer in self._client.run(_describe, on_error="return").items():
            if isinstance(answer, OSError):  # it has just died
                continue
            if isinstance(answer, Exception) or answer[0] != wanted:
                has = one_line(answer) if isinstance(answer, Exception) else f"it has {answer[0]}"
                raise BadInput(f"The Dask worker {worker} needs opdrift {wanted} ({has}). Install that there.")
            found.add(answer[1])
        return found

    def check(self, cell: Cell, folder: Path) -> None:
        parcel = parcels.packed(cell)
        try:
            future = self._client.submit(_check, parcel, key=f"opdrift-{uuid.uuid4().hex}")
            try:
                zipped = self._awaited(future)
            finally:
                future.release()
        except (BadInput, Lost):
            raise
        except (Exception, CancelledError) as error:
            raise Lost(f"the cluster gave no result ({one_line(error)})") from None
        parcels.receive(zipped, folder)

    def _awaited(self, future: Any) -> bytes:
        """When a worker dies, the scheduler gives its task to another."""
        staffed = time.monotonic()
        while not self._closed.wait(0.2):
            if future.done():
                with suppress(TimeoutError):  # the worker died before it handed the result over
                    return bytes(future.result(timeout=self._patience))
            if self._client.nthreads():
                staffed = time.monotonic()
            elif time.monotonic() > staffed + self._patience:
                self._patience = 0  # the other cells need not wait as long again
                raise Lost("the cluster has no worker left")
        raise Lost("the sweep was interrupted")

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._client.close()


def _describe() -> tuple[str, str]:
    return metadata.version("opdrift"), cells.installation()


@functools.cache
def _lanes() -> Lanes:
    lanes = Lanes()
    atexit.register(lanes.close)
    return lanes


def _check(parcel: parcels.Parcel) -> Any:
    """On a Dask worker, whose own process is left as it is: no torch, and no change of directory."""
    return _lanes().call(f"{parcels.__name__}:check", parcel)
