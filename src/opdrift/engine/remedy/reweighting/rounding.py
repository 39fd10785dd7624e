"""Rounds one weight so that the layer's results, and not the weights themselves, stay near the float ones."""

from contextlib import suppress

import torch
from torch import Tensor

from opdrift.engine.graph.weighted import Format
from opdrift.engine.lower import gptq

_CLIPPINGS = torch.linspace(1.1, 0.6, 11).tolist()
_AT_ONCE = 1 << 23
_IN_CACHE = 1 << 18
"""These two count weights."""
_SMOOTHING = 0.35
"""Between 0, which leaves loud channels in the input, and 1, which moves them wholly into the weights."""


def importance(inputs: Tensor) -> Tensor:
    """Of each column of a weight. The data may not have stirred every input."""
    energy = inputs.square().mean(0)
    return energy + energy.median() / 20 + 1e-30


def factors(inputs: Tensor, weights: Tensor) -> Tensor:
    """To divide a layer's input channels by, as in SmoothQuant and AWQ (Xiao et al., 2022; Lin et al., 2023).

    A loud channel then leaves the others more of a token's 256 steps, and its weights are rounded more finely.
    """
    sizes = importance(inputs).sqrt(), weights.square().mean(0).sqrt() + 1e-30
    loud, large = ((each / each.median()).clamp(0.2, 1e4) for each in sizes)
    return (loud / large) ** _SMOOTHING


def nearest(weight: Tensor, inputs: Tensor, form: Format, stored: torch.dtype) -> tuple[Tensor, Tensor]:
    """The integers and scales. Each scale leaves the least error, with each weight counted by its input's energy."""
    high, counts = (1 << form.bits - 1) - 1, importance(inputs).reshape(-1, form.group or weight.shape[1])
    counts, steps, scales = counts / counts.amax(1, True), [], []
    for rows in weight.split(max(_IN_CACHE // weight.shape[1], 1)):
        groups = rows.reshape(len(rows), *counts.shape)
        best = whole = torch.maximum(groups.amax(-1, True) / high, groups.amin(-1, True) / (-1 - high)).clamp(min=1e-30)
        most = torch.zeros_like(best)
        for share in _CLIPPINGS if form.bits < 8 else ():
            counted = (rounded := (groups / (whole * share)).round_().clamp_(-1 - high, high)) * counts
            along, length = (counted * groups).sum(-1, True), (counted * rounded).sum(-1, True) + 1e-30
            best, most = torch.where((kept := along * along / length) > most, along / length, best), most.maximum(kept)
        scales.append(best := best.clamp(torch.finfo(stored).tiny, torch.finfo(stored).max).to(stored))
        steps.append((groups / best.float()).round_().clamp_(-1 - high, high).flatten(1).to(torch.int8))
    return torch.cat(steps), torch.cat(scales)[..., 0]


def compensated(weight: Tensor, inputs: Tensor, form: Format, stored: torch.dtype) -> tuple[Tensor, Tensor]:
    """The same, with each 4-bit weight rounded so that it makes up for the errors of the others in its row."""
    steps, scales = nearest(weight, inputs, form, stored)
    if form.bits == 8:
        return steps, scales
    # The fewer tokens there are for each input, the more of what looks like correlation is chance.
    correlations, doubt = inputs.T @ inputs, min(0.05 + 0.3 * inputs.shape[1] / len(inputs), 0.9)
    correlations.mul_(1 - doubt).diagonal().copy_(importance(inputs) * len(inputs))
    correlations /= correlations.diagonal().median()
    size = max(_AT_ONCE // weight.shape[1], 1)
    for rows in (slice(start, start + size) for start in range(0, len(weight), size)):
        scale = scales[rows].float().repeat_interleave(weight.shape[1] // scales.shape[1], 1)
        with suppress(RuntimeError):  # no factorization, as when the inputs overflow. It keeps the nearest rounding
            steps[rows] = gptq.rounded(weight[rows], correlations[None], scale, torch.zeros(1, 1), -8, 7)
    return steps, scales


def floats(steps: Tensor, scales: Tensor) -> Tensor:
    return (steps.reshape(*scales.shape, -1) * scales.float()[..., None]).flatten(1)
