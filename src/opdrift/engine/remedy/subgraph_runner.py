"""Lowers subgraphs through a lowerer, each in a process of its own."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from executorch.exir.backend.partitioner import Partitioner

from opdrift.core import targets
from opdrift.core.errors import chain_of, frames_of, one_line
from opdrift.core.failure import Failure
from opdrift.core.isolation import Died, isolated, together
from opdrift.core.job import Job
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.ladder import Ladder
from opdrift.engine.diagnose.passes import NamedPass, raising_pass
from opdrift.engine.execute.executor import SessionRequest
from opdrift.engine.execute.remote import Remote
from opdrift.engine.execute.trace import Tracer
from opdrift.engine.lower import lowering
from opdrift.engine.lower.lowerer import Lowerer, NotExported
from opdrift.engine.record import provenance, snapshot
from opdrift.engine.remedy.subgraph import Subgraph

T = TypeVar("T")

_warm: set[tuple[str, str]] = set()
"""The targets and precisions that this process, or the one that it is a fork of, has lowered for."""


@dataclass(frozen=True)
class Crash:
    reason: str
    hint: tuple[str, ...] = ()
    """The origin of the node that the message names, or else that the failing code was working on."""
    killed: bool = False
    """Whether it took the process with it."""
    ours: bool = False
    """Whether opdrift failed to make or run the piece, which says nothing about its operators."""
    inside: NamedPass | None = None
    unexported: bool = False
    """Whether `torch.export` refused the piece."""
    in_backend: bool = False
    """Whether a backend's own pass, quantizer, partitioner, compiler or delegate was running."""
    quantizing: bool = False
    raised: bool = False

    @staticmethod
    def of(error: BaseException) -> "Crash":
        frames = frames_of(error)
        quantizing = any(frame.f_code is lowering.quantized.__code__ for frame in frames)
        in_delegate = re.search(r"CALL_DELEGATE|Init failed for backend", str(chain_of(error)[-1])) is not None
        return Crash(
            one_line(error),
            provenance.at_work(error),
            ours=Failure.of(error).internal,
            inside=raising_pass(error),
            unexported=isinstance(error, NotExported),
            in_backend=quantizing or in_delegate or any(_is_backends(frame.f_locals) for frame in frames),
            quantizing=quantizing,
            raised=True,
        )

    @property
    def skeleton(self) -> str:
        """The first words of the message, less its names and numbers. The runtime's begin alike for every kernel."""
        kernel = re.findall(r"in operator (\S+):|kernel '(\S+)' not found", self.reason[:400])[
            :1
        ]  # as one_line cuts it
        return " ".join((*re.findall(r"\b[A-Za-z]{3,}\b", self.reason)[:6], *map("".join, kernel)))

    def like(self, other: "Crash") -> bool:
        """Whether both are the same failure. Only a vendor's message can tell."""
        return not (self.ours or other.ours) and ((self.killed and other.killed) or self.skeleton == other.skeleton)


def _is_backends(variables: Mapping[str, Any]) -> bool:
    """Of a frame. A compiler's `preprocess` is static, and so known by its argument."""
    own = variables.get("self")
    if isinstance(own, Tracer):
        return "partition" in variables
    compiles = "compile_specs" in variables and ("edge_program" in variables or "edge_programs" in variables)
    return compiles or isinstance(own, Partitioner) or type(own).__module__.startswith("executorch.backends.")


class SubgraphRunner:
    def __init__(self, lowerer: Lowerer, job: Job) -> None:
        self.lowerer, self.recipe, self._job = lowerer, lowerer.recipe, job
        self._tolerances, self.seconds = job.settings.tolerances, job.workspace.experiment_seconds

    @property
    def remote(self) -> Remote | None:
        return Remote.of_job(self._job) or Remote.of_backend(self.lowerer.backend)

    def with_defaults(self) -> "SubgraphRunner | None":
        """A runner that takes the target's defaults in place of the user's code; None if this one does."""
        own = self.lowerer.scripted and self.lowerer.faithful and self.recipe.target != targets.OTHER.name
        return SubgraphRunner(Lowerer(self.recipe), self._job) if own else None

    def warm_up(self) -> bool:
        """Try a trivial model, so that no fork has to import and set up again. False if that had been done."""
        key = (
            None if self.lowerer.scripted or self._job.workspace.runner else (self.recipe.target, self.recipe.precision)
        )
        if key in _warm:
            return False
        self.try_trivial()
        _warm.update([key] if key else [])
        return True

    def try_trivial(self) -> None:
        """In this process, so a failure is raised."""
        dtype = torch.float16 if targets.halves_model(self.recipe) else torch.float32
        sample = (torch.ones(1, 8, 4, 4, dtype=dtype),)
        graph = snapshot.of_program(torch.export.export(torch.nn.Conv2d(8, 8, 1, dtype=dtype), sample))
        if self._job.workspace.runner:  # a run on the user's device warms nothing here
            self.lowerer.piece(graph, sample)
        else:
            case = self.case(Subgraph(graph, sample))
            case.executor.run_plainly(case.recording, sample)
            with suppress(Exception):  # it only imports what watching needs
                if not case.executor.remote:
                    case.executor.open(SessionRequest(case.recording)).watched(0, sample)

    def crash(self, subgraph: Subgraph, dynamic: bool = False) -> Crash | None:
        """How a plain lowering and run of the subgraph fails, if it does."""
        return self.attempted(partial(self._run_plainly, subgraph, dynamic))

    def attempted(self, work: Callable[[], T]) -> T | Crash:
        def attempt() -> T | Crash:
            try:
                return work()
            except (Exception, SystemExit) as error:
                return Crash.of(error)

        try:
            return isolated(attempt, self.seconds)
        except Died as death:
            return Crash(str(death), killed=death.status is not None)

    def crashes(self, subgraphs: Sequence[Subgraph], begin: Callable[[], None]) -> list[Crash | None]:
        """`crash` of each, on the cores that are there. `begin` is called as each starts."""

        def crash(subgraph: Subgraph) -> Crash | None:
            begin()
            return self.crash(subgraph)

        return together([partial(crash, each) for each in subgraphs], self._job.workspace.side_by_side)

    def faults(self, subgraph: Subgraph) -> list[Fault]:
        """What a check of the subgraph finds; nothing if it fails."""

        def attempt() -> list[Fault]:
            ladder = Ladder.of_samples(self.case(subgraph))
            return [ladder.explained(fault) for fault in ladder.faults()]

        try:
            return isolated(attempt, self.seconds)
        except Died:
            return []

    def case(self, subgraph: Subgraph, dynamic: bool = False) -> Case:
        lowered = self.lowerer.piece(subgraph.graph, subgraph.sample, dynamic=dynamic)
        return Case.of_piece(lowered, subgraph.sample, self._tolerances, Remote.of_job(self._job))

    def _run_plainly(self, subgraph: Subgraph, dynamic: bool = False) -> None:
        case = self.case(subgraph, dynamic)
        case.executor.run_plainly(case.recording, subgraph.sample)
