"""Reads tensors from files, without running any code in them."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from opdrift.errors import BadInput, one_line

Array = torch.Tensor | np.ndarray[Any, Any]
"""A NumPy array may be mapped from its file, and has no memory layout worth keeping."""
Content = Array | list[Any] | dict[str, Any]


def _npz(path: Path) -> Content:
    with np.load(path, allow_pickle=False) as archive:
        return {name: archive[name] for name in archive.files}


def _pt(path: Path) -> Content:
    try:
        content: Content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it is damaged or holds more than tensors, and loading that could run code") from None
    return content


def _safetensors(path: Path) -> Content:
    # NumPy has no bfloat16.
    return {k: t if t.dtype == torch.bfloat16 else t.numpy() for k, t in safetensors.torch.load_file(path).items()}


READERS: dict[str, Callable[[Path], Content]] = {
    ".npy": lambda path: np.load(path, mmap_mode="r", allow_pickle=False),
    ".npz": _npz,
    ".safetensors": _safetensors,
    ".pt": _pt,
    ".pth": _pt,
}


def read(path: Path) -> Content:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise BadInput(f"{path}: not a kind of file that opdrift reads. Save the tensors as {', '.join(READERS)}.")
    try:
        return reader(path)
    except Exception as error:
        raise BadInput(f"{path}: cannot be read ({one_line(error)}). Save the plain tensors again.") from None
