"""On which side a fault lies, in words: the lowering, the .pte, or the board."""

from collections.abc import Sequence
from dataclasses import dataclass

from opdrift.board.trial import Trial
from opdrift.diagnosis import device_stage
from opdrift.render.words import decibels

ON_HOST = "this machine's run of the same .pte"
_CARRIER = "the board's runtime, drivers or hardware, or the code that moves the data"


@dataclass(frozen=True)
class Figures:
    """The SQNRs of one output on one sample. A witness is this machine's run of the .pte, or the simulation."""

    sample: int
    overall: float
    """The board against PyTorch."""
    own: dict[str, float]
    """The board against each witness."""
    theirs: dict[str, float]
    """Each witness against PyTorch."""


class Sides:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._limit = trial, trial.job.tolerances.min_sqnr
        self.board = "the board" if trial.places else "the .pte"
        self.simulation = trial.simulation and f"the simulation on the {trial.simulation}"

    def of(self, worst: Figures, explained: bool) -> tuple[str, ...]:
        """What the witnesses say of an output that is wrong."""
        agrees = {name for name, own in worst.own.items() if own >= self._limit}
        right = {name for name, theirs in worst.theirs.items() if theirs >= self._limit} - agrees
        said = [f"Against PyTorch, {name}: {decibels(theirs)}." for name, theirs in worst.theirs.items()]
        if self.simulation in agrees:
            said.append(f"The simulation gives much the same as {self.board}, so small errors add up.")
        elif ON_HOST in right:
            said.append(f"The .pte is right here, so the fault lies on the board's side: in {_CARRIER}.")
        elif (ON_HOST in agrees or not self._trial.places) and self.simulation in right:
            said.append(
                "The .pte is wrong on this machine, and opdrift's own lowering is right. So the fault lies in how the "
                ".pte was built: its weights, calibration, passes or backend. `opdrift run` checks an export script."
            )
        elif ON_HOST in agrees:
            said.append("The .pte gives the same here, so the fault lies in the .pte, not on the board's side.")
        elif self.simulation in right:
            before = "the backend's compiler" if self._trial.own_pte else "how the board's program was built"
            said.append(device_stage.arises_after("the simulation", f"{before}, {_CARRIER}"))
        elif said:
            said.append("That is wrong too, but in another way, so there may be two faults.")
        if not self.simulation and not explained and ON_HOST not in right:
            said.append("No stage is ruled out. With --target, opdrift checks each operator on a simulator.")
        if self._trial.places and not self._trial.ran and not explained and not agrees:
            said.append("This assumes that the board ran on these very samples. --write-inputs gives them as files.")
        return tuple(said)

    def note(self, rows: Sequence[Figures]) -> str:
        overall = min(row.overall for row in rows)
        own = {name: min(row.own[name] for row in rows) for name in rows[0].own}
        against = "".join(f"; against {name}: {decibels(sqnr)}" for name, sqnr in own.items())
        note = f"The outputs of {self.board} against PyTorch: {decibels(overall)}{against}."
        if self.simulation and min(row.theirs[self.simulation] for row in rows) < self._limit:
            if overall >= self._limit:
                return f"{note} {device_stage.not_shared(self.board, 'the simulation')}"
            if own[self.simulation] >= self._limit:
                return f"{note} So {self.board} shares the simulation's error, which arises before it runs."
        return note
