"""An executor has one job: given calls, it returns a trace of each. Executors differ only in how much a trace shows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from opdrift.core.progress import Progress, quietly
from opdrift.core.report import MAX_SQNR, Gap
from opdrift.engine import startup
from opdrift.engine.execute.remote import Remote
from opdrift.engine.execute.simulators import Simulators
from opdrift.engine.execute.trace import Trace
from opdrift.engine.graph.ir import Sample
from opdrift.engine.record.data import Recording


@dataclass(frozen=True)
class SessionRequest:
    """What a session is opened for."""

    recording: Recording
    samples: Iterable[Sample] = ()
    wanted: Collection[str] | None = None
    """The values of the reference graph that traces are to hold; None for all."""
    on_runtime: Collection[str] | None = None
    """The same for the lowered graph."""
    verify: bool = False
    progress: Progress = quietly
    on_files: Callable[[int, Path], None] = lambda index, folder: None
    """Is shown the files that a device's run of a sample has left."""
    peers: dict[Any, Any] = field(default_factory=dict)
    """Shared by the sessions of one program's methods, so that they call one loaded .pte."""


class Watching:
    """Whether exposing the intermediate tensors changed a result."""

    def __init__(self) -> None:
        self.sqnr_db: float | None = None
        """Of a plain run's results against the watched run's; None until one was compared."""
        self.partition: int | None = None

    def saw(self, sqnr_db: float, partition: int | None = None) -> None:
        if self.sqnr_db is None or sqnr_db < self.sqnr_db:
            self.sqnr_db, self.partition = sqnr_db, partition

    @property
    def state(self) -> Literal["unchanged", "changed", "not-checked"]:
        if self.sqnr_db is None:
            return "not-checked"
        return "unchanged" if self.sqnr_db == MAX_SQNR else "changed"


class Session(ABC):
    """One method on an executor, from its first call to `close`."""

    def __init__(self, request: SessionRequest) -> None:
        self.request, self.watching = request, Watching()
        self.written_inputs: Sequence[Any] | None = None
        """Those that the shipped files gave back in the last call; None where that cannot be seen."""

    def trace(self, index: int, sample: Sample, fresh: bool) -> Trace:
        """Make one call. Unless it is `fresh`, the program's state is as the last call has left it."""
        watched = self.watched(index, sample)
        return replace(watched, shipped=self.shipped(index, sample, fresh))

    @abstractmethod
    def watched(self, index: int, sample: Sample) -> Trace:
        """The call with all in sight that can be. It leaves no state, since the sample ends with the buffers."""

    @abstractmethod
    def shipped(self, index: int, sample: Sample, fresh: bool) -> list[Any] | None:
        """The outputs of the files that ship; None if there are none."""

    @abstractmethod
    def on_runtime(self, trace: Trace, anyhow: bool = False) -> Mapping[str, torch.Tensor]:
        """The lowered graph's values as the runtime had them in the last call, if they are worth what they cost."""

    def unwatched(self, index: int, sample: Sample) -> Trace:
        """Only the outputs of a call from fresh state. It is asked only of an executor that `runs_unwatched`."""
        raise NotImplementedError

    def made_elsewhere(self, sample: Sample) -> None:
        """Count a call that a fork has made from fresh state as the last one. Only for an executor that `resumes`."""
        raise NotImplementedError

    def in_fork(self, cores: int) -> None:
        """This copy of the session is one of several, and has so many cores."""
        self.request = replace(self.request, progress=quietly)
        startup.runtime_threads(cores)

    def without_reuse(self) -> list[Any] | None:
        """The outputs of the last call, from a program that uses no memory twice; None if that cannot be run."""
        return None

    def notes(self) -> Sequence[str]:
        agreement = self.watching.sqnr_db
        if self.watching.state != "changed":
            return ()
        return (f"Exposing the intermediate tensors changed the result: a plain run agrees to {agreement:.1f} dB.",)

    def gaps(self) -> Sequence[Gap]:
        return ()

    def close(self) -> None:  # noqa: B027
        """Free the memory of the loaded program."""


@dataclass(frozen=True)
class Executor(ABC):
    name: str
    """As `Report.executed_on` has it."""
    simulators: Simulators

    resizes = True
    """Whether it can run further samples, of any declared size."""
    runs_pieces = True
    """Whether an experiment's lowering can run on it."""
    shows_state = True
    """Whether a watched call can start from given buffers. If not, only the outputs follow the calls."""
    shared = False
    """Whether it takes one experiment at a time."""
    resumes = False
    """Whether a session can go on from a watched call that a fork of it has made."""

    @abstractmethod
    def open(self, request: SessionRequest) -> Session: ...

    @abstractmethod
    def carries_state(self, recording: Recording) -> bool:
        """Whether a call can start from the buffers that the one before has left."""

    def runs_unwatched(self, recording: Recording) -> bool:
        return False

    @property
    def forks(self) -> bool:
        """Whether forks can make its calls. The user's runner is called in the user's own process."""
        return not (self.remote and self.remote.log)

    @property
    def remote(self) -> Remote | None:
        """The command that an experiment's lowering needs to run on it."""
        return None

    def run_plainly(self, recording: Recording, sample: Sample) -> None:  # noqa: B027
        """Run it as an application would, to see whether that fails."""
