"""What the benchmark keeps of each run. It imports no torch."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

CUMULATIVE = "cumulative error"
STEADY_BIAS = "steady bias"


@dataclass(frozen=True)
class Injected:
    kind: str
    what: str
    operators: tuple[str, ...]
    """The id of the exported operator whose translation was broken. A transposition can stand for several."""
    backend_operator: str
    size: float
    """How far the faulty backend's output of that operator lies from the healthy backend's."""
    unit: str
    """`LSB`, or `%` of the healthy tensor's largest magnitude outside a mask."""

    @property
    def counts(self) -> bool:
        return self.size >= (0.5 if self.unit == "%" else 1 if self.kind == STEADY_BIAS else 2)


@dataclass(frozen=True)
class Row:
    """One line of a layer-by-layer comparison."""

    operators: tuple[str, ...]
    errors: dict[str, float]
    """By measure. Larger is worse."""


@dataclass(frozen=True)
class Accusation:
    stage: str
    operators: tuple[str, ...]
    summary: str


@dataclass(frozen=True)
class Run:
    configuration: str
    fault: Injected | None
    findings: tuple[Accusation, ...] = ()
    tables: dict[str, tuple[Row, ...]] = field(default_factory=dict)
    """By the tool that made them."""


def write(file: Path, runs: list[Run]) -> None:
    unfinished = file.with_suffix(".part")
    unfinished.write_bytes(msgspec.json.Encoder().encode_lines(runs))
    unfinished.replace(file)


def read(file: Path) -> list[Run]:
    return msgspec.json.Decoder(Run).decode_lines(file.read_bytes())
