"""How a model is lowered and judged, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

Placement = Literal["cpu"]


@dataclass(frozen=True)
class Override:
    """Treat one operator of the exported graph, named by its id, unlike the others."""

    node: str
    placement: Placement


@dataclass(frozen=True)
class Recipe:
    target: str
    precision: str
    calibration: str | None = None
    """Where the calibration data was read from; None when the samples calibrate."""
    overrides: tuple[Override, ...] = ()
    options: dict[str, str] = field(default_factory=dict)
    """Values of the options that the target declares."""

    def nodes(self, placement: Placement) -> frozenset[str]:
        return frozenset(override.node for override in self.overrides if override.placement == placement)


@dataclass(frozen=True)
class Tolerances:
    """The user's limits. None leaves a limit to be derived."""

    min_sqnr: float = 20.0
    max_lsb: float | None = None
    rtol: float | None = None
