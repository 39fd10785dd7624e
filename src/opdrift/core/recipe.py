"""How a model is lowered and judged, as plain data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from opdrift.core.errors import BadInput

Change = Literal["cpu", "float", "16bit", "minmax", "histogram"]
"""Keep it off the backend; leave it unquantized; give its activations 16 bits; or calibrate its result so."""
AS_BUILT = "as built"
"""The precision of a .pte that opdrift did not make."""
AxisOrder = Literal["nchw", "nhwc", "input"]
RawDtype = Literal["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"]


@dataclass(frozen=True)
class Override:
    """Treat one operator of the exported graph, named by its id, unlike the others."""

    node: str
    change: Change


@dataclass(frozen=True)
class Reading:
    """How data files become tensors, where they do not say so themselves."""

    layout: AxisOrder | None = None
    """The order of the axes in the files. `input` is that of the model's input, whatever its axes mean."""
    raw_dtype: RawDtype | None = None
    resize: tuple[int, ...] = ()
    """For images: the length of the shorter side, or the height and width."""
    mean: tuple[float, ...] = ()
    """For images, on the scale of 0 to 1: one for all channels, or one for each. So is `std`."""
    std: tuple[float, ...] = ()

    @staticmethod
    def of(flags: Mapping[str, Any]) -> "Reading":
        """From a user's values, in which a single number needs no tuple."""
        known = vars(Reading())
        for unknown in sorted(flags.keys() - known.keys()):
            raise BadInput(f"{unknown!r} is no way of reading data. There are {', '.join(known)}.")
        listed = {name: [value] if isinstance(value, int | float) else value for name, value in flags.items()}
        try:
            reading = msgspec.convert(listed, Reading)
        except msgspec.ValidationError as error:
            raise BadInput(f"The data cannot be read so: {error}. `opdrift check --help` has the values.") from None
        if len(reading.resize) > 2 or min(reading.resize, default=1) < 1:
            raise BadInput("--resize takes the shorter side, as 256, or the height and width, as 224x224.")
        if not all(map(math.isfinite, reading.mean + reading.std)) or min(reading.std, default=1) <= 0:
            raise BadInput("--mean and --std take finite numbers, and --std only those above 0.")
        if max(reading.mean, default=0) > 1:
            raise BadInput("--mean and --std are for pixels between 0 and 1. Divide both by 255.")
        return reading


@dataclass(frozen=True)
class Recipe:
    """All that decides how a model is lowered. `recipe.json` holds one."""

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

    @property
    def quantizes(self) -> bool:
        return not self.precision.startswith(("fp", AS_BUILT))

    def nodes(self, change: Change) -> frozenset[str]:
        return frozenset(override.node for override in self.overrides if override.change == change)


@dataclass(frozen=True)
class Tolerances:
    """The user's limits. None leaves a limit to be derived."""

    min_sqnr: float = 20.0
    max_lsb: float | None = None
    rtol: float | None = None
