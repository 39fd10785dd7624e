"""What `assert_matches` can ask of a model. All but `Derived` judge the target's outputs against the CPU's.

The CPU's are what PyTorch computes of the graph that the backend was given: for int8, the quantized graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdrift.bundle import measures
from opdrift.bundle.gathered import Array, Result, difference
from opdrift.core.errors import BadInput
from opdrift.core.report import Report
from opdrift.core.words import counted

__all__ = ["Accuracy", "AllClose", "Derived", "ErrorStats", "TopK"]


class Comparator(ABC):
    @abstractmethod
    def objections(self, report: Report, results: Iterable[Result]) -> Iterator[str]:
        """A sentence for each thing that is wrong, over all samples."""


@dataclass(frozen=True)
class Derived(Comparator):
    """The diagnosis has no finding."""

    def objections(self, report: Report, results: Iterable[Result]) -> Iterator[str]:
        if report.findings:
            yield counted(len(report.findings), "finding")


@dataclass(frozen=True, kw_only=True)
class AllClose(Comparator):
    """Each element lies within `atol + rtol * abs(cpu)` of the CPU's."""

    atol: float = 1e-7
    rtol: float = 1e-5

    def __post_init__(self) -> None:
        _require(self, self.atol >= 0 and self.rtol >= 0, "give tolerances of 0 or more")

    def objections(self, report: Report, results: Iterable[Result]) -> Iterator[str]:
        for result in results:
            errors = _errors(result)
            size = np.abs(np.nan_to_num(result.cpu.astype(np.float64), posinf=0, neginf=0))
            if far := int(np.count_nonzero(errors > self.atol + self.rtol * size)):
                yield f"{_place(result)}: {far} of {errors.size} elements are off, by up to {errors.max():.4g}"


@dataclass(frozen=True, kw_only=True)
class ErrorStats(Comparator):
    """On each sample, each output's mean squared, mean absolute and largest error stay within the given limits."""

    max_mse: float | None = None
    max_mae: float | None = None
    max_error: float | None = None

    def __post_init__(self) -> None:
        given = [limit for limit in (self.max_mse, self.max_mae, self.max_error) if limit is not None]
        _require(self, bool(given) and all(limit >= 0 for limit in given), "give at least one limit, of 0 or more")

    def objections(self, report: Report, results: Iterable[Result]) -> Iterator[str]:
        for result in (result for result in results if result.cpu.size):
            errors = _errors(result)
            mse, mae, worst = np.square(errors).mean(), errors.mean(), errors.max()
            pairs = ((mse, self.max_mse), (mae, self.max_mae), (worst, self.max_error))
            if any(limit is not None and figure > limit for figure, limit in pairs):
                yield f"{_place(result)}: MSE {mse:.4g}, mean error {mae:.4g}, largest error {worst:.4g}"


@dataclass(frozen=True)
class TopK(Comparator):
    """The target's k best classes are the CPU's, in any order. Classes lie along the output's last axis."""

    k: int = 1
    min_agreement: float = field(default=1.0, kw_only=True)
    """The share of predictions that must agree."""
    output: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        _require(self, self.k >= 1 and 0 <= self.min_agreement <= 1, "k is 1 or more, and min_agreement 0 to 1")

    def objections(self, report: Report, results: Iterable[Result]) -> Iterator[str]:
        agreed, total, samples = 0, 0, []
        for sample, cpu, npu in _scores(self, self.output, results):
            _require(self, self.k < cpu.shape[1], f"the output has {cpu.shape[1]} classes, so choose a smaller k")
            same = measures.agreeing(cpu, npu, self.k)
            agreed, total = agreed + int(same.sum()), total + same.size
            samples += [] if same.all() else [str(sample)]
        if agreed / total < self.min_agreement:
            yield f"{agreed} of {counted(total, 'prediction')} agree; samples that differ: {', '.join(samples)}"


@dataclass(frozen=True, eq=False)
class Accuracy(Comparator):
    """The target's top-1 accuracy is at least `minimum`, and at most `max_drop` below the CPU's."""

    labels: Any = field(repr=False)
    """A class number for each prediction, in the order of the samples."""
    max_drop: float = field(default=0.0, kw_only=True)
    minimum: float = field(default=0.0, kw_only=True)
    output: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        _require(self, 0 <= self.max_drop <= 1 and 0 <= self.minimum <= 1, "max_drop and minimum are shares, 0 to 1")
        parts = [np.asarray(label).reshape(-1) for label in self.labels]
        _require(self, bool(parts) and all(part.dtype.kind in "iu" for part in parts), "give class numbers as labels")
        object.__setattr__(self, "labels", np.concatenate(parts))

    def objections(self, report: Report, results: Iterable[Result]) -> Iterator[str]:
        before = after = total = 0
        for _, cpu, npu in _scores(self, self.output, results):
            known = self.labels.min() >= 0 and self.labels.max() < cpu.shape[1]
            _require(self, known, f"the output has {cpu.shape[1]} classes, so labels run from 0 to {cpu.shape[1] - 1}")
            own, total = self.labels[total : total + len(cpu)], total + len(cpu)
            if len(own) == len(cpu):
                before += int(measures.is_right(cpu, own).sum())
                after += int(measures.is_right(npu, own).sum())
        _require(self, total == len(self.labels), f"give {counted(total, 'label')}, one for each prediction")
        if after / total < self.minimum or (before - after) / total > self.max_drop:
            yield f"of {counted(total, 'prediction')}, the target gets {after} right and the CPU {before}"


def _require(comparator: Comparator, condition: bool, way_out: str) -> None:
    if not condition:
        raise BadInput(f"{comparator}: {way_out}.")


def _place(result: Result) -> str:
    return f"sample {result.sample}, output {result.output}"


def _errors(result: Result) -> Array:
    """NaN on one side is an infinite error, and on both sides none."""
    errors = difference(result.cpu, result.npu).astype(np.float64)
    return np.where(np.isnan(result.cpu) & np.isnan(result.npu), 0, np.where(np.isnan(errors), np.inf, errors))


def _scores(comparator: Comparator, output: int, results: Iterable[Result]) -> Iterator[tuple[int, Array, Array]]:
    """Each sample's scores, with a row for each prediction."""
    found = False
    for result in (result for result in results if result.output == output):
        found, shape = True, result.cpu.shape
        _require(
            comparator, bool(shape) and shape[-1] > 1 and 0 not in shape, f"output {output} has no axis of classes"
        )
        yield result.sample, measures.rows(result.cpu), measures.rows(result.npu)
    _require(comparator, found, f"the model has no output {output}")
