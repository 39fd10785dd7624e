"""How a model is lowered and judged, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

Change = Literal["cpu", "float", "16bit", "minmax", "histogram"]
"""Keep it off the backend; leave it unquantized; give its activations 16 bits; or calibrate its result so."""


@dataclass(frozen=True)
class Override:
    """Treat one operator of the exported graph, named by its id, unlike the others."""

    node: str
    change: Change


@dataclass(frozen=True)
class Reading:
    """How data files become tensors, where they do not say so themselves."""

    layout: Literal["nchw", "nhwc", "input"] | None = None
    """The order of the axes in the files. `input` is that of the model's input, whatever its axes mean."""
    raw_dtype: str | None = None
    resize: tuple[int, ...] = ()
    """For images: the length of the shorter side, or the height and width."""
    mean: tuple[float, ...] = ()
    """For images, on the scale of 0 to 1: one for all channels, or one for each. So is `std`."""
    std: tuple[float, ...] = ()


@dataclass(frozen=True)
class Recipe:
    target: str
    precision: str
    calibration: str | None = None
    """Where the calibration data was read from; None when the samples calibrate."""
    overrides: tuple[Override, ...] = ()
    options: dict[str, str] = field(default_factory=dict)
    """Values of the options that the target declares."""
    initialize_state: bool = False
    """Whether the .pte holds the initial values of mutable buffers. By default ExecuTorch leaves them out."""
    reading: Reading = Reading()

    def nodes(self, change: Change) -> frozenset[str]:
        return frozenset(override.node for override in self.overrides if override.change == change)


@dataclass(frozen=True)
class Tolerances:
    """The user's limits. None leaves a limit to be derived."""

    min_sqnr: float = 20.0
    max_lsb: float | None = None
    rtol: float | None = None
