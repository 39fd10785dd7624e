"""Each layer's weight in each format, and what that would cost the predictions. It sees only calibration data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opdrift.engine.diagnose.language import float_graph
from opdrift.engine.diagnose.language.float_graph import FloatGraph, Run
from opdrift.engine.graph import weighted
from opdrift.engine.graph.weighted import Format, Layer
from opdrift.engine.lower import stored_weights
from opdrift.engine.lower.stored_weights import Quantized
from opdrift.engine.remedy.reweighting import rounding

_HELD_BACK = 4
"""Every fourth run judges a rounding that the others have made. On its own data, one seems several times better."""


@dataclass(frozen=True)
class WeightCandidate:
    format: Format
    bytes: int
    kl: float
    """Estimated, with that of rounding the layer's input."""


class WeightCandidates:
    def __init__(
        self,
        twin: FloatGraph,
        runs: Sequence[Run],
        formats: Mapping[str, Sequence[Format]],
        on_step: Callable[[str], None],
    ) -> None:
        """`formats` are those that each layer may have, the finest first. Raises `NoTwin`."""
        self._twin, self._formats, self._on_step = twin, formats, on_step
        self._held = range(_HELD_BACK - 1, len(runs), _HELD_BACK) or range(len(runs))
        self._inputs: dict[str, list[Tensor]] = {name: [] for name in formats}
        self._counts: dict[str, list[Tensor]] = {name: [] for name in formats}
        """How much an error at each token matters."""
        self._gradients: dict[str, list[Tensor]] = {name: [] for name in formats}
        self._factors: dict[str, Tensor] = {}
        self._rows: dict[str, Tensor] = {}
        self._folded: dict[str, Tensor] = {}
        self._trace(runs)
        self._smooth()

    def _trace(self, runs: Sequence[Run]) -> None:
        generator = torch.Generator().manual_seed(0)
        for number, run in enumerate(runs):
            self._on_step(f"running calibration window {number + 1} of {len(runs)}")
            shared: dict[str, Tensor] = {}
            for name, seen in self._twin.traced(run, generator).items():
                if name not in self._formats:
                    continue
                layer, gradients = self._twin.layers[name], torch.cat(seen.gradients).nan_to_num(0, 0, 0)
                # An embedding's row is itself the result, so the gradients say which of its errors matter.
                given = gradients if layer.embeds else torch.cat(seen.inputs).nan_to_num(0, 0, 0)
                key = name if layer.embeds or layer.uses[1:] else layer.uses[0].input
                self._inputs[name].append(shared.setdefault(key, given.bfloat16()))
                self._counts[name].append(torch.ones(len(given)) if layer.embeds else gradients.norm(dim=1))
                self._gradients[name] += [gradients.bfloat16()] if number in self._held else []

    def _smooth(self) -> None:
        for fold in weighted.folds(self._twin.model.graph, self._twin.layers):
            if all(name in self._formats for name in (*fold.readers, *filter(None, [fold.maker]))):
                weights = torch.cat([self._twin.weights[name] for name in fold.readers])
                self._folded[fold.readers[0]] = found = rounding.factors(self._weighed(fold.readers[0]), weights)
                self._factors |= dict.fromkeys(fold.readers, found)
                self._rows |= {fold.maker: found[:, None]} if fold.maker else {}

    def _weighed(self, name: str, without: Sequence[int] = ()) -> Tensor:
        """The layer's smoothed inputs, each token's as large as its errors matter."""
        pairs = [
            pair for n, pair in enumerate(zip(self._inputs[name], self._counts[name], strict=True)) if n not in without
        ]
        inputs, counts = (torch.cat(side).float() for side in zip(*pairs, strict=True))
        return inputs * (counts / counts.mean() if counts.any() else counts + 1)[:, None] / self._factors.get(name, 1)

    def _weight(self, name: str) -> Tensor:
        return self._twin.weights[name] * self._factors.get(name, 1) / self._rows.get(name, 1)

    def estimated(self, name: str) -> list[WeightCandidate]:
        """Only the finest 4-bit format is rounded with care. The others are taken to gain as much from that."""
        self._on_step(f"weighing {name}")
        layer, weight = self._twin.layers[name], self._weight(name)
        inputs = self._weighed(name, self._held if len(self._held) < len(self._inputs[name]) else ())
        held = [self._inputs[name][number].float() / self._factors.get(name, 1) for number in self._held]
        gradients = [each.float() * self._rows.get(name, torch.ones(1, 1)).T for each in self._gradients.pop(name)]

        def kl(errors: Callable[[Tensor], Tensor]) -> float:
            return sum(map(float_graph.harm, map(errors, held), gradients)) / sum(map(len, held)) * len(layer.uses)

        def of_weight(way: Callable[..., tuple[Tensor, Tensor]], form: Format) -> float:
            error = rounding.floats(*way(weight, inputs, form, _scales(layer, form))).sub_(weight)
            if layer.embeds:  # any row may be looked up, and not only those of the data
                some = error[:: max(len(error) // 4096, 1)]
                return float((some @ torch.cat(gradients).T).square().mean()) / 2
            return kl(lambda given: given @ error.T)

        plain = {form: of_weight(rounding.nearest, form) for form in self._formats[name]}
        finest = next((form for form in plain if form.bits == 4), None)
        gain = of_weight(rounding.compensated, finest) / plain[finest] if finest and plain[finest] else 1
        of_input = 0 if layer.embeds else kl(lambda given: (float_graph.by_token(given) - given) @ weight.T)
        return [
            WeightCandidate(form, form.bytes_for(*layer.shape), of_input + own * (gain if form.bits == 4 else 1))
            for form, own in plain.items()
        ]

    def quantized(self, name: str, form: Format) -> Quantized:
        self._on_step(f"rounding {name}")
        layer = self._twin.layers[name]
        steps, scales = rounding.compensated(self._weight(name), self._weighed(name), form, _scales(layer, form))
        sketch = stored_weights.sketch(weighted.weight_of(layer, self._twin.model.graph))
        return Quantized(Quantized.packed(steps, form.bits), scales, sketch, self._folded.get(name))


def _scales(layer: Layer, form: Format) -> torch.dtype:
    """As the program stores them."""
    return torch.float32 if not form.group else torch.float16 if layer.embeds else torch.bfloat16
