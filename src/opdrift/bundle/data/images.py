"""Turns an image file into a model's input."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from opdrift.bundle.data.flat import Form
from opdrift.bundle.data.text import Numbers
from opdrift.core import limits
from opdrift.core.backports import no_warnings
from opdrift.core.errors import BadInput
from opdrift.core.recipe import Reading

# Pillow goes by content, and hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read(path: Path, form: Form, dtype: str, reading: Reading) -> Numbers:
    """One image, without the batch axis, with its channels where the input has them."""
    rank = len(form.shape)
    channel = next((axis for axis in (rank - 3, rank - 1) if rank in (3, 4) and form.shape[axis] in _MODES), None)
    if channel is None or not (dtype == "uint8" or "float" in dtype):
        raise BadInput(
            f"{path}: is an image, but {form.name} is not: that takes floats or uint8, with a height, a width "
            "and 1, 3 or 4 channels. Save the tensors that the model takes."
        )
    channels, axes = form.shape[channel], [axis for axis in range(rank - 3, rank) if axis != channel]
    image = _resized(_decoded(path, _MODES[channels]), reading.resize, path)
    window = []
    for axis, size in zip(axes, (image.height, image.width), strict=True):
        wanted = min(size, form.shape[axis]) if axis in form.dynamic else form.shape[axis]
        if size < wanted or (size > wanted and not reading.resize):
            height, width = (form.shape[axis] for axis in axes)
            raise BadInput(
                f"{path}: is {image.height} high and {image.width} wide{' after --resize' * bool(reading.resize)}, "
                f"which does not fit {form.name}. Give --resize {max(height, width)} or more to scale the shorter "
                f"side and cut out the centre, or --resize {height}x{width} to stretch."
            )
        start = round((size - wanted) / 2)
        window.append(slice(start, start + wanted))
    pixels = np.atleast_3d(np.asarray(image, np.float32)[tuple(window)])
    if pixels.shape[2] < channels:  # grey of 16 bits
        pixels = np.dstack([pixels] * 3 + [np.full_like(pixels, 255)] * (channels - 3))
    values = _normalized(pixels, dtype, reading, path)
    return values if channel == rank - 1 else np.moveaxis(values, -1, 0)


def _decoded(path: Path, mode: str) -> Image.Image:
    """Upright, on the scale of 0 to 255."""
    try:
        with no_warnings(), Image.open(path, formats=_FORMATS) as stored:
            _require_size(stored.width, stored.height, path)
            image = ImageOps.exif_transpose(stored) or stored
            # Pillow's own conversion would clip 16 bits at 255.
            if image.mode.startswith("I;16") or (image.mode == "I" and stored.format in ("PNG", "PPM")):
                return Image.fromarray(np.asarray(image, np.float32) / 257)
            if image.mode in ("I", "F"):
                raise BadInput(f"{path}: has 32 bits a pixel, whose range is unknown. Save it as .npy.")
            return image.convert(mode)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"{path}: cannot be read as an image ({error}). Save it as PNG or JPEG.") from None


def _resized(image: Image.Image, size: tuple[int, ...], path: Path) -> Image.Image:
    if not size:
        return image
    height, width = size if len(size) == 2 else (size[0] * side // min(image.size) for side in image.size[::-1])
    _require_size(width, height, path)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _require_size(width: int, height: int, path: Path) -> None:
    if width * height > limits.MAX_PIXELS:
        raise BadInput(f"{path}: {height} by {width} pixels are past the limit of {limits.MAX_PIXELS:,}. Cut it down.")


def _normalized(pixels: Numbers, dtype: str, reading: Reading, path: Path) -> Numbers:
    if dtype == "uint8":
        if reading.mean or reading.std:
            raise BadInput(
                f"{path}: the model takes uint8 pixels, which are not normalized. Leave --mean and --std out."
            )
        return pixels.round().astype(np.uint8)
    if not (reading.mean and reading.std):
        raise BadInput(
            f"{path}: is an image, and its normalization is not known. Give --mean and --std: `--mean 0 --std 1` "
            "keeps pixels between 0 and 1, and ImageNet's are `--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225`."
        )
    if {len(reading.mean), len(reading.std)} - {1, pixels.shape[2]}:
        raise BadInput(
            f"{path}: the model takes {pixels.shape[2]} channel(s). Give --mean and --std one value, or one for each."
        )
    values: Numbers = (pixels / 255 - np.array(reading.mean, np.float32)) / np.array(reading.std, np.float32)
    return values.astype(np.float64) if dtype == "float64" else values
