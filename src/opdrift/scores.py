"""The arithmetic of class scores, with a row for each prediction. Nothing here imports torch."""

import numpy as np

from opdrift.gathering.layout import Array


def rows(output: Array) -> Array:
    """Classes lie along the last axis."""
    return output.astype(np.float64).reshape(-1, output.shape[-1])


def agreeing(reference: Array, scores: Array, k: int) -> Array:
    """For each row, whether the k best classes are the reference's, in any order."""
    # Quantized scores often tie, so any class that the reference rates as high as its k-th best will do.
    chosen = np.take_along_axis(reference, _best(scores, k), axis=1)
    same: Array = (np.sort(chosen) == np.sort(reference)[:, -k:]).all(axis=1) & ~np.isnan(scores).any(axis=1)
    return same


def right(scores: Array, labels: Array, k: int = 1) -> Array:
    """For each row, whether its label is among the k best classes."""
    among: Array = (_best(scores, k) == labels[:, None]).any(axis=1) & ~np.isnan(scores).any(axis=1)
    return among


def _best(scores: Array, k: int) -> Array:
    """Of equal scores the first wins, as in argmax."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :k]
