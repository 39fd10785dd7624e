"""What passes between the command and its worker. Nothing here needs torch to be unpickled."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opdrift.report import Stage

Progress = Callable[[Stage, str], None]
"""Says what is about to be done. Each call gives the worker a new time limit."""


def quietly(stage: Stage, doing: str) -> None:
    """A `Progress` that tells no one."""


@dataclass(frozen=True)
class Request:
    function: str
    """As `module:name`. It is called with the job and a `Progress`."""
    job: Any
    log: Path
    directory: Path
    variables: dict[str, str | None]
    """What changed in the caller's environment since the last request; None for a variable that is gone."""


@dataclass(frozen=True)
class Step:
    stage: Stage
    doing: str


@dataclass(frozen=True)
class Result:
    value: Any = None
    error: Exception | None = None
    """A `BadInput` or an `OSError` to raise in the caller."""
    failure: str | None = None
    """Any other exception, in a line. Its traceback is in the log."""
