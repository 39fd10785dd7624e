"""Lowers specimens through a lowerer, each in a process of its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from opdrift.core import targets
from opdrift.core.errors import one_line
from opdrift.core.failure import Failure
from opdrift.core.isolation import Died, isolated, together
from opdrift.core.job import Job
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.ladder import Ladder
from opdrift.engine.diagnose.passes import NamedPass, raising_pass
from opdrift.engine.execute.board import Remote
from opdrift.engine.execute.trace import run_plainly
from opdrift.engine.lower.lowerer import Lowerer
from opdrift.engine.record import provenance, snapshot
from opdrift.engine.remedy.specimen import Specimen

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

    def like(self, other: "Crash") -> bool:
        """Whether both are the same failure. Only a vendor's message can tell, less its names and numbers."""
        if self.ours or other.ours:
            return False
        return (self.killed and other.killed) or _skeleton(self.reason) == _skeleton(other.reason)


def _skeleton(reason: str) -> str:
    return " ".join(re.findall(r"\b[A-Za-z]{3,}\b", reason)[:6])


class Lab:
    def __init__(self, lowerer: Lowerer, job: Job) -> None:
        self.lowerer, self.recipe, self._job = lowerer, lowerer.recipe, job
        self._tolerances, self.seconds = job.settings.tolerances, job.workspace.experiment_seconds

    @property
    def remote(self) -> Remote | None:
        return Remote.of_job(self._job) or Remote.of_backend(self.lowerer.backend)

    def with_defaults(self) -> "Lab | None":
        """A lab that takes the target's defaults in place of the user's code; None if this one does."""
        own = self.lowerer.scripted and self.lowerer.faithful and self.recipe.target != targets.OTHER.name
        return Lab(Lowerer(self.recipe), self._job) if own else None

    def warm_up(self) -> None:
        """Lower and run a trivial model in this process, so that no fork has to import and set up again."""
        own = self.lowerer.scripted or self._job.workspace.runner
        if not own and (self.recipe.target, self.recipe.precision) in _warm:
            return
        dtype = torch.float16 if targets.halves_model(self.recipe) else torch.float32
        sample = (torch.ones(1, 8, 4, 4, dtype=dtype),)
        graph = snapshot.of_program(torch.export.export(torch.nn.Conv2d(8, 8, 1, dtype=dtype), sample))
        if self._job.workspace.runner:  # a run on the user's device warms nothing here
            self.lowerer.piece(graph, sample)
        else:
            self._run_plainly(Specimen(graph, sample))
        if not own:
            _warm.add((self.recipe.target, self.recipe.precision))

    def crash(self, specimen: Specimen, dynamic: bool = False) -> Crash | None:
        """How a plain lowering and run of the specimen fails, if it does."""

        def attempt() -> Crash | None:
            try:
                self._run_plainly(specimen, dynamic)
            except (Exception, SystemExit) as error:
                hint, ours = provenance.at_work(error), Failure.of(error).internal
                return Crash(one_line(error), hint, ours=ours, inside=raising_pass(error))
            return None

        try:
            return isolated(attempt, self.seconds)
        except Died as death:
            return Crash(str(death), killed=death.status is not None)

    def crashes(self, specimens: Sequence[Specimen]) -> list[Crash | None]:
        """`crash` of each, on the cores that are there."""
        return together([partial(self.crash, each) for each in specimens], self._job.workspace.side_by_side)

    def faults(self, specimen: Specimen) -> list[Fault]:
        """What a check of the specimen finds; nothing if it fails."""

        def attempt() -> list[Fault]:
            ladder = Ladder(self._case(specimen))
            return [ladder.explained(fault) for fault in ladder.faults()]

        try:
            return isolated(attempt, self.seconds)
        except Died:
            return []

    def _case(self, specimen: Specimen, dynamic: bool = False) -> Case:
        lowered = self.lowerer.piece(specimen.graph, specimen.sample, dynamic=dynamic)
        return Case.of_piece(lowered, specimen.sample, self._tolerances, Remote.of_job(self._job))

    def _run_plainly(self, specimen: Specimen, dynamic: bool = False) -> None:
        case = self._case(specimen, dynamic)
        run_plainly(case.recording, case.executor, specimen.sample)
