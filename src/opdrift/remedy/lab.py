"""Lowers specimens under a recipe, each in a process of its own."""

import re
import traceback
from dataclasses import dataclass

import torch
from torch import fx

from opdrift import backends
from opdrift.diagnosis.case import Case, Fault
from opdrift.diagnosis.ladder import Ladder
from opdrift.diagnosis.trace import Tracer
from opdrift.errors import one_line
from opdrift.lowering import lower_again
from opdrift.recipe import Recipe, Tolerances
from opdrift.recording import provenance, pte, snapshot
from opdrift.remedy.specimen import Specimen
from opdrift.worker.isolation import Died, isolated


@dataclass(frozen=True)
class Crash:
    reason: str
    hint: tuple[str, ...] = ()
    """The origin of the node that the failing code was working on."""

    @property
    def killed(self) -> bool:
        return self.reason.startswith("the process")

    def like(self, other: "Crash") -> bool:
        """Whether both are the same failure. Names and numbers differ from graph to graph."""
        return (self.killed and other.killed) or _skeleton(self.reason) == _skeleton(other.reason)


def _skeleton(reason: str) -> str:
    return " ".join(re.findall(r"\b[A-Za-z]{3,}\b", reason)[:6])


class Lab:
    def __init__(self, recipe: Recipe, tolerances: Tolerances, timeout: float) -> None:
        self.recipe, self.tolerances, self.timeout = recipe, tolerances, timeout

    def warm_up(self) -> None:
        """Lower and run a trivial model in this process, so that no fork has to import and set up again."""
        dtype = torch.float16 if backends.halves_model(self.recipe) else torch.float32
        sample = (torch.ones(1, 8, 4, 4, dtype=dtype),)
        graph = snapshot.of_program(torch.export.export(torch.nn.Conv2d(8, 8, 1, dtype=dtype), sample))
        self._run_plainly(Specimen(graph, sample))

    def crash(self, specimen: Specimen) -> Crash | None:
        """How a plain lowering and run of the specimen fails, if it does."""

        def attempt() -> Crash | None:
            try:
                self._run_plainly(specimen)
            except (Exception, SystemExit) as error:
                return Crash(one_line(error), _hint(error))
            return None

        try:
            return isolated(attempt, self.timeout)
        except Died as death:
            return Crash(str(death))

    def faults(self, specimen: Specimen) -> list[Fault]:
        """What a check of the specimen finds; nothing if it fails."""

        def attempt() -> list[Fault]:
            recording, backend = lower_again(specimen.graph, specimen.sample, self.recipe)
            ladder = Ladder(Case(recording, backend, [specimen.sample], self.tolerances))
            return [ladder.explained(fault) for fault in ladder.faults()]

        try:
            return isolated(attempt, self.timeout)
        except Died:
            return []

    def _run_plainly(self, specimen: Specimen) -> None:
        recording, backend = lower_again(specimen.graph, specimen.sample, self.recipe)
        if backend.runs_pte and recording.pte is not None:
            pte.Method(recording.pte)(specimen.sample)
        else:
            Tracer(recording, backend, watched=False).run(specimen.sample)


def _hint(error: BaseException) -> tuple[str, ...]:
    while error.__cause__ is not None:
        error = error.__cause__
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            if isinstance(value, fx.Node) and (origin := provenance.origin(value)):
                return origin
    return ()
