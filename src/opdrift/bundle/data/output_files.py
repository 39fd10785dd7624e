"""Finds which of a runner's files holds which output of which sample."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opdrift.bundle.data.discovery import natural
from opdrift.core.board import Exchange
from opdrift.core.errors import BadInput
from opdrift.core.words import counted

SUFFIXES = (".bin", ".raw", ".npy")
# What runners leave beside their outputs.
_STRAY = re.compile(r"\.|__MACOSX|input|debug_output\.bin$|etdump", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


@dataclass(frozen=True)
class OutputFile:
    file: Path
    row: int | None = None
    """For a .npy that stacks all samples: this one's number."""


OutputFiles = dict[int, OutputFile]
"""One sample's files, by the number of the output."""


def listed(path: Path) -> list[Path]:
    """The files that may be outputs, in natural order."""
    if not path.exists():
        raise BadInput(f"{path}: no such file or folder of outputs. Check the path.")
    if path.is_file():
        return [path]
    files = [
        file
        for file in path.rglob("*")
        if file.suffix.lower() in SUFFIXES
        and file.is_file()
        and not (_STRAY.match(file.name) or any(map(_is_stray_folder, file.relative_to(path).parent.parts)))
    ]
    return sorted(files, key=lambda file: [natural(part) for part in file.parts])


def locate(path: Path, exchange: Exchange, samples: int) -> list[OutputFiles]:
    """The files of each sample."""
    files, written = listed(path), exchange.written
    counts = {len(written), len(written) + exchange.leading}
    if samples > 1 and len(files) == len(written) and all(_rows(file) == samples for file in files):
        stacks = _paired(files, written)
        return [{number: OutputFile(place.file, row) for number, place in stacks.items()} for row in range(samples)]
    groups = _grouped(files, samples)
    if not written or len(groups) != samples or any(len(group) not in counts for group in groups):
        names = ", ".join(file.relative_to(path).as_posix() for file in files[:4]) + ", ..." * (len(files) > 4)
        found = f"{counted(len(files), 'file')}{f' ({names})' if path.is_dir() else ''}" if files else "no file"
        raise BadInput(
            f"{path}: holds {found} for {counted(samples, 'sample')} with {counted(len(written), 'output')}. "
            f"Give the samples that were run as --inputs, and a {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file for "
            "each output of each, as <sample>/<output>.bin or output_<sample>_<output>.raw."
        )
    return [_paired(group[-len(written) :], written) for group in groups]


def _grouped(files: list[Path], samples: int) -> list[list[Path]]:
    if samples == 1:
        # Two samples of one output must not pass for one sample of two.
        keys = {(file.parent, _sample_key(file)) for file in files}
        if len(keys) == 1 or len({_pattern(file) for file in files}) > 1:
            return [files]
    if len({file.parent for file in files}) > 1:
        return [list(group) for _, group in itertools.groupby(files, key=lambda file: file.parent)]
    if len({_pattern(file) for file in files}) > 1:  # named freely, so only their number can tell
        return [[file] for file in files]
    groups = [list(group) for _, group in itertools.groupby(files, key=_sample_key)]
    # With one number in their names, files count either samples or outputs.
    return [[file] for file in files] if len(groups) == 1 and samples > 1 else groups


def _paired(files: Sequence[Path], written: list[int]) -> OutputFiles:
    if len({_pattern(file) for file in files}) > 1:
        raise BadInput(
            f"{files[0].parent}: the names {', '.join(file.name for file in files)} do not say which output each "
            "holds. Number them in the model's order, as out-0.bin, out-1.bin."
        )
    return {number: OutputFile(file) for number, file in zip(written, files, strict=True)}


def _rows(file: Path) -> int | None:
    import numpy as np

    try:
        return len(np.load(file, mmap_mode="r", allow_pickle=False)) if file.suffix.lower() == ".npy" else None
    except (OSError, ValueError, EOFError, TypeError):
        return None


def _is_stray_folder(name: str) -> bool:
    # A sample's folder can be named after its input file.
    return name.startswith((".", "__MACOSX")) or name == "inputs"


def _sample_key(file: Path) -> str:
    return _LAST_NUMBER.sub("", file.name)


def _pattern(file: Path) -> str:
    return re.sub(r"\d+", "0", file.name.casefold())
