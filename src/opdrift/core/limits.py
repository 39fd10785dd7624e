"""How large a model and its data may be; `bundle` has a bundle's own limits."""

import math
import re

from opdrift.core.errors import BadInput

MAX_OPERATORS = 50_000
MAX_TENSOR_BYTES = 4 << 30
MAX_SAMPLES = 100_000
MAX_CALIBRATION_BYTES = 2_000_000_000
"""What is kept of a script's calibration calls, to quantize its model again."""
MAX_TEXT_BYTES = 256 << 20
MAX_PIXELS = 64_000_000


def require_samples(count: int, where: object) -> None:
    if count > MAX_SAMPLES:
        raise BadInput(f"{where}: holds more than {MAX_SAMPLES:,} samples, which is the limit. Give a part of them.")


def in_bytes(size: str | float) -> int:
    """A size as a user gives it, such as 105MB or 7.5GiB; from Python, also a number of bytes."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(i?)B?|B)", str(size).strip(), re.IGNORECASE)
    count = size if type(size) in (int, float) else None
    if found:
        count = float(found[1]) * (1024 if found[3] else 1000) ** "BKMGT".index((found[2] or "B").upper())
    if not isinstance(count, int | float) or not 1 <= count < math.inf:
        raise BadInput(f"{size} is no size; give one with its unit, such as 8000B, 300KB, 105MB or 7.5GiB.")
    return int(count)
