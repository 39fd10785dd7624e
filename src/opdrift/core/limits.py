"""How large a model and its data may be; `bundle` has a bundle's own limits."""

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


def in_bytes(size: str | int) -> int:
    """A size as a user gives it, such as 105MB or 7.5GiB; from Python, also a number of bytes."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([KMGT])(i?)B?", str(size).strip(), re.IGNORECASE)
    if found:
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** (1 + "KMGT".index(found[2].upper()))) or size
    if type(size) is not int or size < 1:
        raise BadInput(f"{size} is no size; give one such as 300KB, 105MB or 7.5GiB.")
    return size
