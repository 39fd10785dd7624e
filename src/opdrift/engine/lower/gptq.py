"""Rounds each weight so that it makes up for the errors of those rounded before it (Frantar et al., 2022).

A layer's inputs are correlated, so the error of one weight can largely be cancelled by the others of its row. The
weights end on the scales that the backend's own observers chose, so the program is as large and as fast as before.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from opdrift.engine.lower.calibration import Calibration
from opdrift.engine.lower.ranges import quantized_layers
from opdrift.engine.lower.rewrites import own_tensor, replace_tensor, watch_inputs

_MOST_BYTES = 1 << 30
"""Of the layers' input correlations at one time. A larger model takes several runs over the data."""
_MOST_ROWS = 4096
"""Of one call's inputs to one layer. A large image tells little more than a part of it."""
_BLOCK = 128
_DAMPING = 0.01


def round_weights(prepared: fx.GraphModule, calls: Calibration) -> None:
    layers = {n: o for n, o, _ in quantized_layers(prepared, grouped=True) if own_tensor(prepared, n.args[1])[0]}
    weights = {layer: own_tensor(prepared, layer.args[1]) for layer in layers}
    grids = {layer: _grid(layers[layer], weights[layer][1]) for layer in layers}
    keys = {n: (n.name, float(weights[n][1].abs().sum()), float(grids[n][0].sum()), grids[n][2:]) for n in layers}
    for batch in _batches([layer for layer in layers if keys[layer] not in calls.memo], weights):
        for layer, (correlations, rows) in _correlations(prepared, calls, batch).items():
            with suppress(RuntimeError):  # no factorization, as when the inputs overflow. It keeps the nearest rounding
                calls.memo[keys[layer]] = rounded(weights[layer][1], _damped(correlations, rows), *grids[layer])
    for layer, (node, weight) in weights.items():
        if (steps := calls.memo.get(keys[layer])) is not None:
            node.meta["uncorrected"] = weight
            replace_tensor(prepared, node, (steps * grids[layer][0]).reshape(weight.shape).to(weight.dtype))


def _grid(observer: Any, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    """Each weight's scale and zero point, with a row for each output, and the least and greatest integer."""
    scale, zero = (each.float().reshape(len(each) if each.dim() else 1, -1) for each in observer.calculate_qparams())
    shape = len(weight), weight[0].numel()
    scale, zero = (
        each.repeat_interleave(shape[1] // each.shape[1], 1) if each.shape[1] > 1 else each for each in (scale, zero)
    )
    return scale, zero, observer.quant_min, observer.quant_max


def _batches(layers: Sequence[fx.Node], weights: dict[fx.Node, Any]) -> Iterator[list[fx.Node]]:
    batch, size = list[fx.Node](), 0
    for layer in layers:
        if (own := 4 * _groups(layer) * weights[layer][1][0].numel() ** 2) > _MOST_BYTES:
            continue  # it keeps the nearest rounding
        if size + own > _MOST_BYTES:
            yield batch
            batch, size = [], 0
        batch, size = [*batch, layer], size + own
    yield from filter(None, [batch])


def _groups(layer: fx.Node) -> int:
    return int((*layer.args[6:], layer.kwargs.get("groups", 1))[0])  # type: ignore[arg-type]


def _correlations(
    prepared: fx.GraphModule, calls: Calibration, layers: Sequence[fx.Node]
) -> dict[fx.Node, tuple[torch.Tensor, int]]:
    """For each group of each layer, the sum of the products of any two of its inputs; and how many were summed."""
    found: dict[fx.Node, tuple[torch.Tensor, int]] = {}
    generator = torch.Generator().manual_seed(0)

    def see(layer: fx.Node, args: Any) -> None:
        if layer in layers and args[0].numel():
            rows = _patches(layer, args).float().nan_to_num(0, 0, 0)
            rows = rows[torch.randperm(len(rows), generator=generator)[:_MOST_ROWS]]
            rows = rows.reshape(len(rows), _groups(layer), -1).transpose(0, 1)
            total, count = found.get(layer) or (torch.zeros(len(rows), *[rows.shape[2]] * 2), 0)
            found[layer] = total.baddbmm_(rows.mT, rows), count + rows.shape[1]

    watch_inputs(prepared, calls, see)
    return found


def _patches(layer: fx.Node, args: Any) -> Any:
    """A row for each place of the result, with the inputs that the weights multiply there."""
    given, kernel = args[0], args[1].shape[2:]
    if not kernel:
        return given.reshape(-1, given.shape[-1])
    # The layer itself cuts them out, with its own stride and padding, if its kernels each pick one element.
    channels, size = given.shape[-1 - len(kernel)], kernel.numel()
    picking = torch.eye(size, dtype=given.dtype).repeat(channels, 1).reshape(-1, 1, *kernel)
    cut = layer.target(given, picking, None, *args[3:6], **{**layer.kwargs, "groups": channels})  # type: ignore[operator]
    return cut.movedim(-1 - len(kernel), -1).reshape(-1, channels * size)


def _damped(correlations: torch.Tensor, rows: int) -> torch.Tensor:
    """With few rows, most of what looks like correlation is chance."""
    energy = correlations.diagonal(dim1=1, dim2=2)
    energy.mul_(1 + _DAMPING * (1 + energy.shape[1] / rows)).add_(energy.mean(1, keepdim=True) * _DAMPING + 1e-12)
    return correlations


def rounded(
    weight: torch.Tensor, correlations: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, *ends: int
) -> torch.Tensor:
    """The weights in steps of their scales. The inputs with the most energy are rounded first."""
    groups, size = correlations.shape[:2]
    order = correlations.diagonal(dim1=1, dim2=2).mean(0).argsort(descending=True)
    backwards = order.flip(0)
    upper = torch.linalg.cholesky(correlations[:, backwards][:, :, backwards]).flip(1, 2)
    feedback = upper.div_(upper.diagonal(dim1=1, dim2=2)[:, None].clone())
    # Each as inputs, groups, outputs of a group.
    exact, scale, zero = (
        each.expand(len(weight), size)[:, order].T.reshape(size, groups, -1).contiguous()
        for each in (weight.reshape(len(weight), -1).float(), scale, zero)
    )
    steps, errors, low, high = torch.zeros_like(exact), torch.zeros_like(exact), ends[0] - zero, ends[1] - zero
    for start in range(0, size, _BLOCK):
        end = min(start + _BLOCK, size)
        aims = exact[start:end] + (feedback[:, :start, start:end].mT @ errors[:start].transpose(0, 1)).transpose(0, 1)
        for index in range(start, end):
            steps[index] = (aims[index - start] / scale[index]).round_().clamp_(low[index], high[index])
            errors[index] = exact[index] - steps[index] * scale[index]
            aims[index - start + 1 :].addcmul_(feedback[:, index, index + 1 : end].T[..., None], errors[index])
    return steps.reshape(size, -1).T[:, order.argsort()].to(torch.int16)
