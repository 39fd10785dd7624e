"""A task's own measures, such as accuracy, taken from the outputs that a check left in its bundle."""

import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from opdrift.bundle import intervals
from opdrift.bundle.data.labels import read
from opdrift.bundle.divergence import Divergence
from opdrift.bundle.gathered import Array
from opdrift.core import words
from opdrift.core.errors import BadInput, one_line
from opdrift.core.report import Gap, Measure, Report, lacking
from opdrift.core.thresholds import COLLAPSED_BY

Outputs = tuple[Array, ...]
Pairs = Iterable[tuple[Outputs, Outputs]]
"""For each sample, the outputs of the target and those of PyTorch."""
Worse = Callable[..., int]
"""`min` or `max`."""


class Unmeasurable(Exception):
    """Why a measure cannot be taken. The diagnosis stands without it."""


@dataclass(frozen=True, eq=False)
class Measures:
    top_k: int | None = None
    labels: Array | None = None
    function: Callable[..., Any] | None = None

    @staticmethod
    def of(
        top_k: int | None = None,
        labels: str | os.PathLike[str] | Iterable[Any] | None = None,
        function: Callable[..., Any] | None = None,
        samples: object = None,
    ) -> "Measures":
        """Refuses what can be known to be wrong before lowering. Labels may name the files under `samples`."""
        if top_k is not None and not (isinstance(top_k, int) and top_k >= 1):
            raise BadInput(f"top_k is {top_k!r}. Give a whole number, 1 or more.")
        if function is not None:
            _keywords(function)
        if labels is None:
            return Measures(top_k, None, function)
        source = Path(labels) if isinstance(labels, str | os.PathLike) else labels
        path = Path(samples) if isinstance(samples, str | os.PathLike) else None
        return Measures(top_k, read(source, path), function)

    def measured(self, report: Report, folder: Path) -> Report:
        """The report with its measures, and a note for each that could not be taken."""
        takers: dict[str, Callable[[Pairs], list[Measure]]] = {}
        if (k := self.top_k) is not None:
            takers[f"Top-{k} agreement"] = lambda pairs: [agreement(pairs, k)]
        if (labels := self.labels) is not None:
            takers["Accuracy"] = lambda pairs: accuracies(pairs, labels, sorted({1, k or 1}))
        if (function := self.function) is not None:
            takers[f"The measure {_name(function)}"] = lambda pairs: means(pairs, function)
        for what, take in takers.items():
            try:
                report = replace(
                    report, measures=(*report.measures, *take(pairs_in(folder, report.samples - report.added_calls)))
                )
            except Unmeasurable as reason:
                report = replace(report, notes=(*report.notes, f"{what} was not taken: {reason}"))
        return report if report.goal else lacking(report, *collapsed(report.measures))


def collapsed(measures: Iterable[Measure], said: str = "the target's {} is only {:.3g}") -> Iterator[Gap]:
    """SQNR can stay high while the task's own figure is lost. Only the user can say how much of it may go."""
    for each in filter(words.is_share, measures):
        if each.target < (1 if each.pytorch is None else each.pytorch) - COLLAPSED_BY:
            flag = "--min-agreement" if each.pytorch is None else "--min-accuracy"
            yield Gap(
                f"{said.format(each.name, each.target)}, and no goal says whether that is enough",
                f"Give {flag} with the least that you accept.",
            )


def pairs_in(folder: Path, samples: int) -> Iterator[tuple[Outputs, Outputs]]:
    if not samples:
        raise Unmeasurable("the samples did not run on the target.")
    for index in range(samples):
        try:
            with safe_open(folder / f"tensors/sample-{index}.safetensors", "numpy") as file:
                found = (re.fullmatch(r"output\.(\d+)\.pytorch", name) for name in file.keys())  # noqa: SIM118
                numbers = sorted(int(match[1]) for match in found if match)
                target, pytorch = (
                    tuple(file.get_tensor(f"output.{number}.{side}") for number in numbers)
                    for side in ("target", "pytorch")
                )
        except (OSError, SafetensorError):
            target = pytorch = ()
        if not target:
            raise Unmeasurable(f"the bundle does not hold the outputs of sample {index}.")
        yield target, pytorch


def _class_scores(pairs: Pairs, k: int) -> Iterator[tuple[Array, Array]]:
    """Of the first output."""
    for target, pytorch in pairs:
        shape = pytorch[0].shape
        if target[0].shape != shape:
            raise Unmeasurable(f"the first output is {list(target[0].shape)} on the target, not {list(shape)}.")
        # A classifier may end in a pooled map. In any other map, the last axis is a width.
        kept = shape[:2] if shape[2:] == (1, 1) else shape
        if not 1 <= len(kept) <= 3 or 0 in kept or kept[-1] < 2 or pytorch[0].dtype.kind == "c":
            raise Unmeasurable(f"the first output, {list(shape)}, does not end in an axis of classes. Use --measure.")
        if k >= kept[-1]:
            raise Unmeasurable(f"the first output has {kept[-1]} classes. Choose a smaller --top-k.")
        yield rows(target[0].reshape(kept)), rows(pytorch[0].reshape(kept))


def _over_samples(name: str, figures: Mapping[int, tuple[float, int]], worse: Worse | None = min) -> Measure:
    """From each sample's sum and count."""
    total, count = (sum(column) for column in zip(*figures.values(), strict=True))
    own = {sample: value / number for sample, (value, number) in figures.items()}
    worst = worse(own, key=own.__getitem__) if worse else None
    return Measure(name, total / count, None, int(count), worst, None if worst is None else own[worst])


def _of_figures(
    name: str, figures: Mapping[int, tuple[float, int]], worse: Worse | None, most: float = math.inf
) -> Measure:
    """With one figure for each sample."""
    values = np.array([value for value, _ in figures.values()])
    return replace(_over_samples(name, figures, worse), interval=intervals.of_mean(values, most=most))


def agreement(pairs: Pairs, k: int) -> Measure:
    each = ((float(agreeing(pytorch, target, k).sum()), len(target)) for target, pytorch in _class_scores(pairs, k))
    return _over_samples(f"top-{k} agreement", dict(enumerate(each)))


def divergence(pairs: Pairs) -> Measure:
    tally = Divergence()
    for sample, sides in enumerate(_class_scores(pairs, 1)):
        tally.add(sample, *sides)
    return tally.measures()[0]


def accuracies(pairs: Pairs, labels: Array, ks: list[int]) -> list[Measure]:
    right: dict[tuple[int, int], dict[int, tuple[float, int]]] = {(k, side): {} for k in ks for side in (0, 1)}
    total = 0
    for sample, sides in enumerate(_class_scores(pairs, 1)):
        count, classes = sides[0].shape
        own, total = labels[total : total + count], total + count
        if own.max(initial=0) >= classes:
            raise Unmeasurable(f"a label is {own.max()}, but the first output has the classes 0 to {classes - 1}.")
        for k, side in right if len(own) == count else ():
            right[k, side][sample] = float(is_right(sides[side], own, k).sum()), count
    if total != len(labels):
        raise Unmeasurable(f"there are {len(labels)} labels for {total} predictions. Give one for each.")
    both = ([_over_samples(f"top-{k} accuracy", right[k, side]) for side in (0, 1)] for k in ks)
    return [replace(target, pytorch=pytorch.target) for target, pytorch in both]


def cosine(pairs: Pairs) -> Measure:
    """Each sample counts with its worst output."""

    def of(target: Array, pytorch: Array) -> float:
        one, other = target.astype(np.float64).ravel(), pytorch.astype(np.float64).ravel()
        if target.shape != pytorch.shape:
            return -1.0
        # A mask's infinities, where both sides have them, are no part of the direction.
        kept = np.isfinite(other) | ((one != other) & ~(np.isnan(one) & np.isnan(other)))
        one, other = one[kept], other[kept]
        if np.array_equal(one, other):
            return 1.0
        sizes = float(np.linalg.norm(one) * np.linalg.norm(other))
        return float(np.clip(one @ other / sizes, -1, 1)) if 0 < sizes < math.inf else 0.0

    figures = {}
    for sample, sides in enumerate(pairs):
        if not (each := [of(*pair) for pair in zip(*sides, strict=True) if pair[1].dtype.kind == "f"]):
            raise Unmeasurable("the model has no output of floats, so there is no cosine. Choose another measure.")
        figures[sample] = min(each), 1
    return _of_figures(words.COSINE, figures, min, most=1)


def means(pairs: Pairs, function: Callable[..., Any], worse: Worse | None = None) -> list[Measure]:
    figures: dict[str, dict[int, tuple[float, int]]] = {}
    keywords = _keywords(function)
    for index, sides in enumerate(pairs):
        try:
            given = function(*(side[0] if len(side) == 1 else side for side in sides), **dict.fromkeys(keywords, index))
        except (Exception, SystemExit) as error:
            raise Unmeasurable(f"on sample {index} it raised {one_line(error)}") from None
        for name, value in given.items() if isinstance(given, Mapping) else [(_name(function), given)]:
            try:
                figure = float(np.asarray(value).item())
            except (TypeError, ValueError, RuntimeError, OverflowError):
                raise Unmeasurable(f"on sample {index} it gave a {type(value).__name__}, not one number.") from None
            if not math.isfinite(figure * (index + 1)):
                raise Unmeasurable(f"on sample {index} it gave {figure}, which has no finite mean.")
            figures.setdefault(str(name), {})[index] = figure, 1
    if not figures:
        raise Unmeasurable("it gave no figure.")
    found = [_of_figures(name, each, worse) for name, each in figures.items()]
    if not all(math.isfinite(measure.target) for measure in found):
        raise Unmeasurable("its figures have no finite mean.")
    return found


def needs_sample(function: Callable[..., Any]) -> bool:
    """Whether it asks for the sample's index, and so can judge no other data."""
    return bool(_keywords(function))


def _name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _keywords(function: Callable[..., Any]) -> tuple[str, ...]:
    """What the function takes after the two sides."""
    try:
        signature = inspect.signature(function)
        keywords = ("sample",) if "sample" in list(signature.parameters)[2:] else ()
        signature.bind(None, None, **dict.fromkeys(keywords))
    except ValueError:  # written in C
        return ()
    except TypeError as error:
        raise BadInput(
            f"The measure {_name(function)} cannot be called ({error}). Give a function of `(target, pytorch)`, "
            "or of `(target, pytorch, sample)`."
        ) from None
    return keywords


def rows(output: Array) -> Array:
    """Classes lie along the last axis."""
    return output.astype(np.float64).reshape(-1, output.shape[-1])


def agreeing(reference: Array, scores: Array, k: int) -> Array:
    """For each row, whether the k best classes are the reference's, in any order."""
    # Quantized scores often tie, so any class that the reference rates as high as its k-th best will do.
    chosen = np.take_along_axis(reference, _best(scores, k), axis=1)
    same: Array = (np.sort(chosen) == np.sort(reference)[:, -k:]).all(axis=1) & ~np.isnan(scores).any(axis=1)
    return same


def is_right(scores: Array, labels: Array, k: int = 1) -> Array:
    """For each row, whether its label is among the k best classes."""
    among: Array = (_best(scores, k) == labels[:, None]).any(axis=1) & ~np.isnan(scores).any(axis=1)
    return among


def _best(scores: Array, k: int) -> Array:
    """Of equal scores the first wins, as in argmax."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :k]
