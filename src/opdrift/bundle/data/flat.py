"""Gives a shape to files that have none: raw bytes and tables."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opdrift.bundle.data.text import Numbers, Table
from opdrift.core.errors import BadInput

_TWIN = re.compile(rb"Flattened tensor shape:.*\nOriginal tensor shape:\[([\d, ]*)\]\s+Data type:(\w+)\s")


@dataclass(frozen=True)
class Form:
    """The shape of one sample, with its axes in the order of the file."""

    name: str
    """The input, as messages call it."""
    shape: tuple[int, ...]
    dynamic: frozenset[int]

    def is_batch(self, axis: int) -> bool:
        """Whether this is a dynamic batch axis, so that too many values for it are just more samples."""
        return axis == 0 and axis in self.dynamic and len(self.shape) > 1

    def cut(self, values: Numbers, path: Path) -> Sequence[Numbers]:
        """The values as samples. Their number decides the size of a dynamic axis."""
        free = self.dynamic - {0} or self.dynamic
        if len(free) > 1:
            raise BadInput(f"{path}: has no shape, and {self.name} has several dynamic axes. Save it as .npy.")
        unit = math.prod(size for axis, size in enumerate(self.shape) if axis not in self.dynamic)
        if not unit or not values.size or values.size % unit:
            raise BadInput(
                f"{path}: holds {values.size:,} values, but {self.name} takes "
                f"{'a multiple of ' * bool(free)}{unit:,}. Save whole samples, and nothing else."
            )
        shape = [1 if axis in self.dynamic else size for axis, size in enumerate(self.shape)]
        for axis in free:
            if values.size // unit <= self.shape[axis]:
                shape[axis] = values.size // unit
            elif not self.is_batch(axis):
                raise BadInput(
                    f"{path}: holds {values.size:,} values, but {self.name} takes {unit * self.shape[axis]:,} "
                    "at most. Save each sample in a file of its own."
                )
        samples: Sequence[Numbers] = values.reshape(-1, *shape)  # type: ignore[assignment]
        return samples


def of_table(table: Table, form: Form, path: Path) -> Sequence[Numbers]:
    widths = {len(row) for row in table.rows}
    long = [axis for axis, size in enumerate(form.shape) if size > 1 and not form.is_batch(axis)]
    if widths != {1} and len(long) == 1 and long[0] in form.dynamic:
        return [sample for row in table.rows for sample in form.cut(row, path)]  # such as sentences of tokens
    if len(widths) > 1:
        odd = next(n for n, row in enumerate(table.rows) if len(row) != len(table.rows[0]))
        raise BadInput(
            f"{path}: its first row of numbers holds {len(table.rows[0])}, but row {odd + 1} holds "
            f"{len(table.rows[odd])}. Make the rows equally long."
        )
    width = widths.pop()
    # A row is a sample or its last axes. Anything else is transposed, or has a column that is no data.
    ends = {math.prod(form.shape[axis:]) for axis in range(len(form.shape) + 1)}
    if len(table.rows) > 1 and width not in ends and len(form.shape) - 1 not in form.dynamic:
        fitting = " or ".join(f"{end:,}" for end in sorted(ends - {1}) or [1])
        raise BadInput(
            f"{path}: has {len(table.rows):,} rows of {width:,} values, but a row of {form.name} has {fitting}. "
            "Remove any column of labels or row numbers, and save samples as rows."
        )
    samples = form.cut(table.values, path)
    last = samples[0].shape[-1] if form.shape else 1
    if len(table.rows) > 1 and width > 1 and width % last:
        raise BadInput(f"{path}: its rows of {width:,} values do not fit {form.name}. Save each sample in a file.")
    return samples


def of_raw(path: Path, form: Form, own_dtype: str, given_dtype: str | None) -> Sequence[Numbers]:
    """The input's dtype is assumed only where the file then holds exactly one sample."""
    if given_dtype is None:
        if own_dtype == "bfloat16":
            raise BadInput(f"{path}: raw bfloat16 cannot be read. Save float32, and give --raw-dtype float32.")
        size, count = _mapped(path, "uint8").size, math.prod(form.shape)
        if form.dynamic or size != count * np.dtype(own_dtype).itemsize:
            others = {1: "8-bit values", 2: "16-bit values", 4: "32-bit values", 8: "64-bit values"}
            fits = [words for width, words in others.items() if size == count * width and not form.dynamic]
            raise BadInput(
                f"{path}: holds {size:,} bytes, and {form.name} takes {'up to ' * bool(form.dynamic)}"
                f"{count * np.dtype(own_dtype).itemsize:,} as {own_dtype}. "
                + (f"That size fits one sample of {fits[0]}. " if fits else "")
                + f"Say what it holds with --raw-dtype ({own_dtype} for a stack of samples)."
            )
    return form.cut(_mapped(path, given_dtype or own_dtype), path)


def with_twin(path: Path) -> Numbers | None:
    """A raw file that opdrift gathered: its text twin has the shape and dtype, and its order is PyTorch's.

    NXP's own twins name no dtype, and give the model's shape even for data whose channels come last.
    """
    try:
        with path.with_suffix(".txt").open("rb") as twin:
            header = _TWIN.match(twin.read(512))
    except OSError:
        return None
    if header is None:
        return None
    try:
        return _mapped(path, header[2].decode()).reshape([int(size) for size in re.findall(rb"\d+", header[1])])
    except (TypeError, ValueError):
        raise BadInput(f"{path}: is not what its .txt twin describes. Remove the twin, or save both again.") from None


def _mapped(path: Path, name: str) -> Numbers:
    dtype = np.dtype(name).newbyteorder("<")
    if dtype.kind not in "biuf":
        raise BadInput(f"{path}: raw {name} cannot be read. Save it as .npy.")
    try:
        if (size := path.stat().st_size) == 0 or size % dtype.itemsize:
            raise BadInput(f"{path}: holds {size:,} bytes, so it is empty or cut short. Save it again.")
        return np.memmap(path, dtype, mode="r")
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}.") from None
