"""The 95% confidence interval of a mean."""

import math

import numpy as np

from opdrift.bundle.gathered import Array

_MOST_BLOCKS = 32
FEWEST = 4
_STUDENT = {FEWEST: 3.18, 5: 2.78, 6: 2.57, 8: 2.36, 12: 2.20, 20: 2.09, 32: 2.04}
"""By the number of blocks, the half width in standard errors."""


def half_width(values: Array, block: int = 1) -> float | None:
    """It rests on the means of blocks of at least so many neighbours, which need not be independent.

    With blocks of one, the order of the values does not matter. None for too few values, and for blocks that are all
    alike, which is luck and not certainty.
    """
    if (count := len(values) if block == 1 else min(len(values) // block, _MOST_BLOCKS)) < FEWEST:
        return None
    means = [each.mean(dtype=np.float64) for each in np.array_split(values, count)]
    factor = next(each for blocks, each in reversed(_STUDENT.items()) if blocks <= count)
    with np.errstate(all="ignore"):
        found = factor * float(np.std(means, ddof=1)) / math.sqrt(count)
    return found if 0 < found < math.inf else None


def of_mean(
    values: Array, block: int = 1, least: float = -math.inf, most: float = math.inf
) -> tuple[float, float] | None:
    if (more := half_width(values, block)) is None:
        return None
    return max(float(values.mean()) - more, least), min(float(values.mean()) + more, most)
