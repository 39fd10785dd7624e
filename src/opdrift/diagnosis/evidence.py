"""Writes tensors and artifacts into the staged bundle as they arise, so that none stays in memory."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import safetensors.torch
import torch

from opdrift.diagnosis.case import Mismatch
from opdrift.gathering.gatherer import Gatherer


class Evidence:
    def __init__(self, folder: Path, keep_all: bool = False, gatherer: Gatherer | None = None) -> None:
        self._prefix = ""
        self.folder = folder
        self.keep_all = keep_all
        self.gatherer = gatherer

    def for_method(self, position: int, method: str) -> "Evidence":
        """The files of each method but the first begin with its name."""
        evidence = copy.copy(self)
        evidence._prefix = f"{quote(method, safe='')}-" if position else ""
        return evidence

    def artifact(self, name: str, content: bytes) -> str:
        """Write it, and return its path in the bundle."""
        self._write(self.folder / (path := f"artifacts/{self._prefix}{name}"), content)
        return path

    def tensors(self, group: str, values: Mapping[str, Any]) -> str:
        group = self._prefix + group
        plain = {name: _plain(value) for name, value in values.items() if isinstance(value, torch.Tensor)}
        self._write(self.folder / "tensors" / f"{group}.safetensors", safetensors.torch.save(plain))
        return group

    def mismatch(self, number: int, mismatch: Mismatch) -> str:
        inputs = {f"input.{name}": value for name, value in mismatch.inputs.items()}
        return self.tensors(f"finding-{number}", {"expected": mismatch.expected, "actual": mismatch.actual, **inputs})

    def _write(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """A dense copy in a dtype that NumPy has."""
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.float()
    return tensor.detach().clone(memory_format=torch.contiguous_format)
