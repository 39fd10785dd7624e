"""The kinds of data file, by suffix. A folder is read in the first of `KINDS` that it holds."""

import re
from pathlib import PurePath

TENSORS = (".npy", ".npz", ".safetensors", ".pt", ".pth")
RAW = (".bin", ".raw")
# The last two cannot be read, but photographs must not be passed over in silence.
IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".heic", ".avif")
TEXT = (".txt", ".csv", ".tsv")

KINDS = (TENSORS, RAW, IMAGES, TEXT)
SUFFIX = "(?:" + "|".join(re.escape(suffix) for kind in KINDS for suffix in kind) + ")"
"""A pattern for any of them."""
IN_WORDS = f"images or as {', '.join(TENSORS + RAW + TEXT)}"


def of(path: PurePath) -> tuple[str, ...] | None:
    return next((kind for kind in KINDS if path.suffix.lower() in kind), None)
