"""How large a model and its data may be; `bundle` has a bundle's own limits."""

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
