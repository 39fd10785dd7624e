"""The tensor files of NXP's test layout. Nothing here imports torch.

The worker leaves plain NumPy files, which cost little. They become `.bin` and `.txt` only if the bundle is kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

CALIBRATION = "model_dataset/calibration"
TEST = "model_dataset/test"
QUANTIZED = "model_dataset_quant"
CPU = "results_cpu"
NPU = "results_npu"
DIFFERENCES = "diff_cpu_npu_results"

_PENDING = ".npz"
_IN_A_ROW = 8
_AT_A_TIME = _IN_A_ROW << 13
# The digits that single out every value of a float with so many bytes.
_DIGITS = {2: 5, 4: 9, 8: 17}


@dataclass(frozen=True)
class Result:
    """One output on one sample."""

    sample: int
    output: int
    cpu: Array
    """What PyTorch computes of the graph that the backend was given, quantized or not."""
    npu: Array
    """What the target computes."""


def sample_name(index: int, inputs: int) -> str:
    """A sample is a file, or a folder if the model has several inputs. Its results' folder has the same name."""
    return f"{index:04}.bin" if inputs == 1 else f"{index:04}"


def input_files(index: int, inputs: int) -> list[str]:
    name = sample_name(index, inputs)
    return [name] if inputs == 1 else [f"{name}/{number:02}.bin" for number in range(inputs)]


def output_files(index: int, inputs: int, outputs: int) -> list[str]:
    return [f"{sample_name(index, inputs)}/{number:04}.bin" for number in range(outputs)]


def leave(folder: Path, files: Sequence[str], arrays: Sequence[Array], orders: Sequence[Sequence[int]] = ()) -> None:
    """`orders` has each array's axes as they are to lie in its raw file, where that is not in PyTorch's order."""
    for name, array, order in zip_longest(files, arrays, orders[: len(files)]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        axes = order if order and len(order) == array.ndim else range(array.ndim)
        np.savez((folder / name).with_suffix(_PENDING), array=array, order=np.array(axes, int))


def _left(file: Path) -> tuple[Array, Array]:
    with np.load(file) as stored:
        return stored["array"], stored["order"]


def results(bundle: Path) -> Iterator[Result]:
    """Every output of every sample that has run, read one at a time from a bundle that is not yet completed."""
    files = {(int(f.parent.stem), int(f.stem)): f for f in (bundle / NPU).glob(f"*/*{_PENDING}")}
    for (sample, output), file in sorted(files.items()):
        yield Result(sample, output, _left(bundle / CPU / file.relative_to(bundle / NPU))[0], _left(file)[0])


def complete(bundle: Path) -> None:
    """Turn what the worker left into `.bin` files with `.txt` twins, and add the differences."""
    for folder in (CALIBRATION, TEST, QUANTIZED, NPU, CPU):
        for file in list((bundle / folder).rglob(f"*{_PENDING}")):
            name = file.relative_to(bundle / folder)
            try:
                _write(file, array := np.transpose(*_left(file)))
            except (ValueError, EOFError, BadZipFile):  # the worker died while it wrote this one
                array = None
            file.unlink()
            cpu = np.transpose(*_left(bundle / CPU / name)) if array is not None and folder == NPU else None
            if array is not None and cpu is not None and cpu.shape == array.shape:
                _write(bundle / DIFFERENCES / name, difference(cpu, array))


def difference(first: Array, second: Array) -> Array:
    """The absolute difference, in a dtype that holds it."""
    common = np.result_type(first, second)
    if common.kind == "f":
        with np.errstate(invalid="ignore", over="ignore"):
            distance = np.abs(np.subtract(first, second, dtype=np.promote_types(common, np.float32)))
        return np.where(first == second, 0, distance)  # equal infinities
    wide = np.dtype(f"i{2 * common.itemsize}" if common.itemsize < 8 else np.uint64)
    # With 64 bits, the wrapping of the casts and of the subtraction cancel out.
    with np.errstate(over="ignore"):
        return np.asarray(np.maximum(first, second).astype(wide) - np.minimum(first, second).astype(wide))


def _write(file: Path, array: Array) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    flat = np.ascontiguousarray(array).reshape(-1)
    file.with_suffix(".bin").write_bytes(flat.data)
    number = f"%.{_DIGITS[flat.itemsize]}g" if flat.dtype.kind == "f" else "%d"
    with file.with_suffix(".txt").open("w", encoding="ascii") as text:
        text.write(f"Flattened tensor shape:{flat.shape}\nOriginal tensor shape:{list(array.shape)}\n")
        text.write(f"Data type:{flat.dtype}\n[")
        for start in range(0, flat.size, _AT_A_TIME):
            values = tuple(flat[start : start + _AT_A_TIME].tolist())
            counts = (min(_IN_A_ROW, left) for left in range(len(values), 0, -_IN_A_ROW))
            text.write("\n " * bool(start) + "\n ".join(" ".join([number] * count) for count in counts) % values)
        text.write("]\n")
