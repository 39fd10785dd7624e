"""What `opdrift dump` is asked for, and the index that it writes beside the tensors. No torch here."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import msgspec

from opdrift import staging
from opdrift.errors import BadInput
from opdrift.recipe import Recipe
from opdrift.report import Source

INDEX = "index.json"
Format = Literal["safetensors", "npy", "txt"]


@dataclass(frozen=True)
class Selection:
    """An empty filter lets everything pass."""

    modules: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    samples: frozenset[int] = frozenset()
    raw: bool = False
    format: Format = "safetensors"

    def admits(self, module: str, op: str) -> bool:
        paths = [".".join(module.split(".")[:end]) for end in range(1, module.count(".") + 2)]
        short = op.split(".")[1] if "." in op else op
        names = [op, op.rpartition(".")[0], short, short.removesuffix("_")]
        return _matches(paths, self.modules) and _matches(names, self.operators)


def _matches(names: list[str], patterns: tuple[str, ...]) -> bool:
    return not patterns or any(name == p or fnmatchcase(name, p) for name in names for p in patterns)


@dataclass(frozen=True)
class Entry:
    name: str
    """The key in a safetensors file, or the stem of the tensor's own file."""
    node: str | None
    """The id of the exported operator that made it; None for the model's inputs and outputs."""
    op: str
    module: str
    source: Source | None
    shape: tuple[int, ...]
    dtype: str
    """As the target hands it over."""
    scale: float | None
    zero_point: int | None
    partition: int | None = None
    backend_name: str | None = None
    doubtful: bool = False
    """Whether replay shows that a pass changed what the tensor means."""


@dataclass(frozen=True)
class Index:
    format: int
    model: str
    recipe: Recipe
    executed_on: str
    samples: tuple[int, ...]
    tensors: tuple[Entry, ...]
    without_tensor: tuple[str, ...]
    """The chosen operators whose results the target does not show, mostly because it fused them."""
    versions: dict[str, str]
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()


def seal(folder: Path, index: Index) -> Index:
    index = replace(index, files=tuple(sorted(staging.files(folder) | {INDEX})))
    (folder / INDEX).write_bytes(msgspec.json.format(msgspec.json.encode(index)) + b"\n")
    return index


def _files(folder: Path) -> tuple[str, ...]:
    try:
        return msgspec.json.decode((folder / INDEX).read_bytes(), type=Index).files
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BadInput(f"{folder}: is not a dump.") from None


KIND = staging.Kind("a dump", _files)
