"""The inputs that a script calls its graphs on: kept as files with their strides, and read back as samples."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from opdrift.engine.execute.trace import sample_from_target
from opdrift.engine.graph.ir import Sample, TensorSpec, as_bytes
from opdrift.engine.record.data import Recording

_LEFT_OUT = "left-out.txt"


class SampleWriter:
    """Keeps the first calls, and the first in each other layout."""

    def __init__(self, folder: Path, most: int) -> None:
        self._folder, self._most = folder, most
        self._kept = self._left_out = 0
        self._layouts: set[object] = set()

    def add(self, leaves: Sequence[Any]) -> None:
        layout = tuple(value.dim_order() for value in leaves if isinstance(value, torch.Tensor))
        if self._kept >= self._most and layout in self._layouts:
            self._left_out += 1
            (self._folder / _LEFT_OUT).write_text(str(self._left_out))
            return
        self._layouts.add(layout)
        self._folder.mkdir(parents=True, exist_ok=True)
        torch.save(tuple(map(_detached, leaves)), self._folder / f"{self._kept:08}.pt")
        self._kept += 1


def _detached(value: Any) -> Any:
    # A copy keeps the order of memory, and leaves the rest of a sliced batch behind.
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value


class ScriptSamples:
    """What one method was calibrated and run on, and then its example. Each pass reads them anew."""

    def __init__(self, recording: Recording, example: Sample, calls: Path, runs: Path, sequence: bool) -> None:
        self._recording, self._example, self._calls = recording, example, calls
        self._files: list[Path] = []
        # Calibration and the runtime each have buffers of their own, so their calls are not one sequence.
        folders = [runs if runs.exists() else calls] if sequence else [calls, runs]
        self.left_out = sum(int((f / _LEFT_OUT).read_text()) for f in folders if (f / _LEFT_OUT).exists())
        self.unfit = 0
        own, digests = digest(example), set()
        for file in (file for folder in folders for file in sorted(folder.glob("*.pt"))):
            if (sample := self._read(file)) is None or (sequence and self.unfit):
                self.unfit += 1
            # A run on the example says no more about the data than exporting with it does.
            elif sequence or (digest(sample) not in digests and (digest(sample) != own or file.parent == calls)):
                digests.add(digest(sample))
                self._files.append(file)
        self.calibrated = any(file.parent == calls for file in self._files)
        self._with_example = not (digests and sequence) and own not in digests
        self.stand_ins = frozenset([len(self._files)] if self._files and self._with_example else [])

    def __iter__(self) -> Iterator[Sample]:
        yield from filter(None, map(self._read, self._files))
        if self._with_example:
            yield self._example

    def calibration(self) -> Iterator[Sample]:
        """The calls that calibrated the quantizer."""
        return filter(None, map(self._read, sorted(self._calls.glob("*.pt"))))

    def _read(self, file: Path) -> Sample | None:
        """None for a call that the lowered method does not take."""
        leaves, inputs = torch.load(file, weights_only=True), self._recording.reference.inputs
        if len(leaves) != len(inputs):
            return None
        sample = []
        for value, node, example in zip(
            sample_from_target(self._recording, leaves), inputs, self._example, strict=True
        ):
            if node.spec is None:
                if isinstance(value, torch.Tensor) or value != example:
                    return None
            elif (value := _fitted(value, node.spec)) is None:
                return None
            sample.append(value)
        return tuple(sample)


def _fitted(value: Any, spec: TensorSpec) -> torch.Tensor | None:
    if not isinstance(value, torch.Tensor) or value.dtype != spec.dtype:
        return None
    # Scripts calibrate in larger batches than they deploy.
    first = value[: spec.shape[0]] if value.dim() and spec.shape else value
    return first if spec.admits(tuple(first.shape)) else None


def digest(sample: Sample) -> bytes:
    hashed = hashlib.sha256()
    for value in (value for value in sample if isinstance(value, torch.Tensor)):
        hashed.update(repr((value.shape, value.dim_order())).encode())
        hashed.update(as_bytes(value).numpy().data)
    return hashed.digest()
