"""Errors that are small at each element and still too one-sided, or too many, for rounding."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from opdrift.core.report import Deviation, Statistic, Unit
from opdrift.core.thresholds import TYPICAL_SHARE
from opdrift.engine.diagnose.output_parts import outliers
from opdrift.engine.graph import metrics
from opdrift.engine.graph.quantization import Grid

_STATISTICS: tuple[Statistic, ...] = ("bias", "scale", "total")


@dataclass(frozen=True)
class ErrorSums:
    """Sums over elements, in units of what rounding explains at each. Those of several samples add up."""

    unit: Unit = "relative"
    sums: tuple[float, ...] = (0.0,) * 12
    """For each statistic: the error, what steady rounding explains, the square of what chance does, and one unit."""

    @staticmethod
    def of(exact: Tensor, actual: Tensor, allowed: Tensor, steady: Tensor, grid: Grid | None) -> "ErrorSums":
        chosen = metrics.some_places(exact.numel())
        columns = torch.stack([t.expand(exact.shape).take(chosen).double() for t in (exact, actual, allowed, steady)])
        kept = columns.numpy()
        # A clamp or a mask hides the error, and elements of one value tell no more than one of them does.
        shown = np.isfinite(kept).all(0) & (kept[0] != 0)
        if grid:
            shown &= np.abs(kept[0] - sum(grid.range) / 2) < (grid.high - grid.low - 1) * grid.scale / 2
        elif (far := outliers(columns[0])) is not None:
            shown &= ~far.numpy()
        kept = kept[:, shown]
        right, seen, floor, least = kept[:, np.unique(kept[0] + kept[1] * math.pi, return_index=True)[1]]
        size = grid.scale if grid else np.abs(right).sum() / max(len(right), 1)
        error, least, value, unit = (seen - right) / floor, least / floor, right / floor, size / floor
        bias = error.sum(), least.sum(), len(error), unit.sum()
        scale = error @ value, least @ np.abs(value), value @ value, value @ value
        total = error @ error, least @ least + len(error) * TYPICAL_SHARE**2, len(error) * TYPICAL_SHARE**2, unit @ unit
        return ErrorSums("LSB" if grid else "relative", tuple(map(float, (*bias, *scale, *total))))

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(other.unit, tuple(a + b for a, b in zip(self.sums, other.sums, strict=True)))

    @property
    def doubtful(self) -> float:
        """By how much a statistic passes its least size, if one does. More such samples would make that a finding."""
        shares = (abs(self.sums[n]) / self.sums[n + 1] for n in range(0, len(self.sums), 4) if self.sums[n + 1])
        return max((share for share in shares if share > 1), default=0)

    def deviation(self, sqnr_db: float) -> Deviation | None:
        """The first statistic that neither steady rounding nor chance explains."""
        for number, statistic in enumerate(_STATISTICS):
            error, least, chance, unit = self.sums[4 * number : 4 * number + 4]
            limit = least + math.sqrt(chance) + 1 if statistic == "total" else max(least, math.sqrt(chance))
            if abs(error) > limit:
                found, limit = ((each / unit) ** (0.5 if statistic == "total" else 1) for each in (abs(error), limit))
                named = "relative" if statistic == "scale" else self.unit
                return Deviation(named, metrics.finite(found), sqnr_db, metrics.finite(limit), statistic)
        return None
