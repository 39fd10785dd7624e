"""What a survey hands to a worker, and what it gets back."""

from dataclasses import dataclass
from typing import Literal, get_args

Neighbours = Literal[
    "alone",
    "conv-and-relu",
    "large",
    "constants",
    "channels-last",
    "after-conv",
    "read-twice",
    "before-clamp",
    "before-relu",
]
NEIGHBOURS: tuple[Neighbours, ...] = get_args(Neighbours)

CaseVerdict = Literal["right", "wrong", "crashed", "refused", "unsupported", "lossy", "unconfirmed"]
VERDICTS: tuple[CaseVerdict, ...] = get_args(CaseVerdict)


@dataclass(frozen=True)
class Drawn:
    """One sample of one operator."""

    operator: str
    number: int
    """Its place among the operator's samples, which a seed does not change. Those that opdrift adds come last."""
    call: str
    arguments: dict[str, str]
    """Each as text. A tensor is given by its rank, and by its dtype if that is no float."""
    neighbours: tuple[Neighbours, ...]
    """Those that may fit it."""
    rarity: float
    """A sample with twice as much counts half in the choice of the next case."""
    lacking: tuple[str, ...]
    """What it decomposes into that ExecuTorch seems not to have."""
    subgraph: bytes
    """Pickled, since only a worker has torch."""
    model: str | None = None
    """If it was cut from a model, a digest of that model and its inputs."""


@dataclass(frozen=True)
class Catalogue:
    operators: tuple[str, ...]
    """All that OpInfo or the model has, also those that were not chosen or have no sample that can be compared."""
    samples: list[Drawn]


@dataclass(frozen=True)
class Planned:
    drawn: Drawn
    neighbours: Neighbours
    company: int = 1
    """How many cases may share its lowering."""

    @property
    def id(self) -> str:
        return f"{self.drawn.operator}/{self.drawn.number}/{self.neighbours}"


@dataclass(frozen=True)
class Symptom:
    """Cases with equal symptoms count as one fault."""

    op: str
    """Empty where the operator does not matter."""
    needs: Neighbours
    """`alone` if the sample shows it without neighbours too."""
    sign: str
    """The stage and cause of a wrong result, or the pass and first words of a failure."""


def is_of_any_operator(needs: Neighbours, overflows: bool) -> bool:
    """A backend that misreads an input's layout does so for whatever operator comes first.

    Nor does it matter in which operator large values outgrow the backend's type.
    """
    return needs == "channels-last" or (needs == "large" and overflows)


@dataclass(frozen=True)
class Trial:
    verdict: CaseVerdict
    message: str = ""
    op: str = ""
    """The ATen operator to blame."""
    symptom: Symptom | None = None
