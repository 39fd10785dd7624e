"""Finds which of a runner's files holds which output of which sample."""

import filecmp
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opdrift.bundle.data import serial_log
from opdrift.bundle.data.discovery import natural
from opdrift.bundle.data.serial_log import LoggedRun
from opdrift.core.board import Exchange
from opdrift.core.errors import BadInput
from opdrift.core.words import counted

SUFFIXES = (".bin", ".raw", ".npy")
# What runners leave beside their outputs.
_STRAY = re.compile(
    r"\.|__MACOSX|input|etdump|(debug_output|debug_buffer|i\d+|(.*_)?etrecord)\.bin$|.*_input_\d+_\d+\.raw$",
    re.IGNORECASE,
)
_LOGS = re.compile(r"(\.(log|txt|out|cap|\d+))?", re.IGNORECASE)
# As ExecuTorch's runners name outputs.
_USUAL = re.compile(r"out-\d+\.bin|output_\d+_\d+\.raw|\d{4}\.bin")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


@dataclass(frozen=True)
class OutputFile:
    file: Path
    row: int | None = None
    """For a .npy that stacks all samples: this one's number."""
    run: LoggedRun | None = None
    """For a serial log: this sample's part of it."""


OutputFiles = dict[int, OutputFile]
"""One sample's files, by the number of the output."""


def listed(path: Path) -> list[Path]:
    """The files that may be outputs, or else the serial logs, in natural order."""
    if not path.exists():
        raise BadInput(f"{path}: no such file or folder of outputs. Check the path.")
    if path.is_file():
        return [path]
    own = [
        file
        for file in path.rglob("*")
        if file.is_file()
        and not (_STRAY.match(file.name) or any(map(_is_stray_folder, file.relative_to(path).parent.parts)))
    ]
    raw = [file for file in own if file.suffix.lower() in SUFFIXES]
    usual = [file for file in raw if _USUAL.fullmatch(file.name)]
    files = usual or list(filter(is_log, own)) or [file for file in raw if not _is_input(file)]
    return sorted(files, key=lambda file: [natural(part) for part in file.parts])


def is_log(file: Path) -> bool:
    return bool(_LOGS.fullmatch(file.suffix)) and serial_log.is_log(file)


def too_few(files: Sequence[Path], exchange: Exchange) -> bool:
    """For one sample. A serial log can hold all outputs."""
    return len(files) < len(exchange.written) and not any(map(is_log, files))


def _is_input(file: Path) -> bool:
    """Arm's scripts leave each input under its own name, and a copy of it as `i0.bin`."""
    return any(filecmp.cmp(file, copy, shallow=False) for copy in file.parent.glob("i[0-9]*.bin"))


def locate(path: Path, exchange: Exchange, samples: int) -> list[OutputFiles]:
    """The files of each sample."""
    files, written = listed(path), exchange.written
    if files and all(map(is_log, files)):
        return _logged(path, files, written, samples)
    if path.is_file() and path.suffix.lower() in (".log", ".txt"):
        if errors := serial_log.errors(path):
            raise BadInput(f"{path}: has no outputs, since the run failed: {' | '.join(errors)}. Mend that first.")
        raise BadInput(
            f"{path}: has no line like `Output[0][0]: (float) 0.5`, and no ETDump. Capture the log to its end, from "
            "a runner whose ET_LOG_DUMP_OUTPUT was not turned off. Name a raw file .bin."
        )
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


def _logged(path: Path, logs: Sequence[Path], written: list[int], samples: int) -> list[OutputFiles]:
    runs = [OutputFile(log, run=run) for log in logs for run in serial_log.runs(log)]
    if samples == 1 and all(each.run == runs[0].run for each in runs):  # a board that was reset
        runs = runs[:1]
    if len(runs) != samples:
        raise BadInput(
            f"{path}: holds the outputs of {counted(len(runs), 'run')} for {counted(samples, 'sample')}. "
            "Give the samples that were run as --inputs, and a log of one run for each, in their order."
        )
    return [dict.fromkeys(written, run) for run in runs]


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
