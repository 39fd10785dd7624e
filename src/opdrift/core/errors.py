"""Errors that users are meant to read."""

import errno
import traceback
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opdrift.core.report import Report

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class BadInput(Exception):
    """The model, data, options or output folder cannot be used. The message says why and what to do."""


class ModelFileFails(BadInput):
    """Running the model file raised an exception."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what the work had found by then."""

    def __init__(self, report: "Report | None" = None) -> None:
        self.report = report
        self.bundles: dict[Path, Report] = {}
        """Those that were written of it. Their places are relative until their folder has its own."""

    @staticmethod
    def of(interrupt: KeyboardInterrupt) -> "Interrupted":
        """A plain Ctrl-C has found nothing."""
        return interrupt if isinstance(interrupt, Interrupted) else Interrupted()


class DeviceFailed(Exception):
    """The device is there, but the program does not run on it. That is a finding, and not bad input."""

    def __init__(self, summary: str, *evidence: str, cause: str | None = "crash") -> None:
        super().__init__(summary)
        self.evidence, self.cause = evidence, cause


class OutOfMemory(DeviceFailed):
    """A program with fewer probes may fit."""


class BackendFailed(RuntimeError):
    """A vendor's tool said no, or gave what it must not. Any other exception in opdrift's own code is opdrift's."""


def chain_of(error: BaseException) -> list[BaseException]:
    """The exception and what it was raised from, with the root cause last."""
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    return chain


def frames_of(error: BaseException) -> list[FrameType]:
    """Of the exception and of what it was raised from, the outermost first."""
    return [frame for each in chain_of(error) for frame, _ in traceback.walk_tb(each.__traceback__)]


def one_line(error: BaseException) -> str:
    """The type and first line of an exception's root cause, which vendor code tends to wrap."""
    error = chain_of(error)[-1]
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__
