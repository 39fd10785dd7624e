"""How far a model's predictions are from the float model's, in the figures by which language models are compared.

Logits are reduced as they come, to a few numbers for each prediction.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from opdrift.bundle import intervals
from opdrift.bundle.gathered import Array
from opdrift.core import words
from opdrift.core.report import Measure

_BLOCK = 16
"""Neighbouring predictions err together, so an interval rests on the means of blocks of at least so many."""
_ROWS = 64
LOST = 100.0
"""The divergence of a prediction that has NaN or infinity where the float model has none."""


@dataclass(frozen=True)
class _Call:
    sample: int
    kl: Array
    agrees: Array
    losses: Array
    """A row for each prediction whose right token is known: its loss on the target, and in PyTorch."""


class Divergence:
    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def add(self, sample: int, target: Array, pytorch: Array, following: Array | None = None) -> None:
        """Both have a row for each prediction. `following` has the right token for each, or -1."""
        following = np.full(len(pytorch), -1) if following is None else following
        for rows in (slice(start, start + _ROWS) for start in range(0, len(pytorch), _ROWS)):
            with np.errstate(all="ignore"):
                own, right = _log_softmax(target[rows]), _log_softmax(pytorch[rows])
                terms = np.where((shares := np.exp(right)) > 0, shares * (right - own), 0)
                kl = np.clip(np.nan_to_num(terms.sum(1, dtype=np.float64), nan=LOST), 0, LOST)
            best = np.take_along_axis(right, own.argmax(1)[:, None], 1)[:, 0]
            known = np.flatnonzero(following[rows] >= 0)
            losses = np.stack([-side[known, following[rows][known]] for side in (own, right)], 1)
            agrees = ((best == right.max(1)) & (kl < LOST)) | np.isnan(right).all(1)
            self._calls.append(_Call(sample, kl, agrees, np.nan_to_num(losses, nan=LOST).clip(0, LOST)))

    def by_sample(self) -> dict[int, Array]:
        """The divergence of each prediction."""
        groups = itertools.groupby(self._calls, lambda call: call.sample)
        return {sample: np.concatenate([call.kl for call in calls]) for sample, calls in groups}

    def measures(self, samples: float = math.inf) -> tuple[Measure, ...]:
        """Of the first samples, beginning with the mean divergence. None without a prediction."""
        if not (calls := [call for call in self._calls if call.sample < samples]):
            return ()
        kl, agrees, losses = (np.concatenate([vars(c)[name] for c in calls]) for name in ("kl", "agrees", "losses"))
        by_sample = {sample: each.mean() for sample, each in self.by_sample().items() if sample < samples}
        worst, count = max(by_sample, key=by_sample.__getitem__), len(kl)
        found = [
            Measure(
                words.KL,
                float(kl.mean()),
                None,
                count,
                worst,
                float(by_sample[worst]),
                intervals.of_mean(kl, _BLOCK, 0),
            ),
            Measure(words.KL_TAIL, float(np.percentile(kl, 99)), None, count),
            Measure(
                words.TOP_TOKEN, float(agrees.mean()), None, count, interval=intervals.of_mean(agrees, _BLOCK, 0, 1)
            ),
        ]
        if len(losses):
            (own, right), more = (
                losses.mean(0, dtype=np.float64),
                intervals.half_width(losses[:, 0] - losses[:, 1], _BLOCK),
            )
            # The text's own difficulty is the same on both sides, so only the gap between them is uncertain.
            ends = None if more is None else (math.exp(own - more), math.exp(min(own + more, LOST)))
            found.append(Measure(words.PERPLEXITY, math.exp(own), math.exp(right), len(losses), interval=ends))
        return tuple(found)


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float32) - logits.max(1, keepdims=True)
    found: Array = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return found
