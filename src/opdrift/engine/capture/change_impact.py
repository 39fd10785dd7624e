"""Charges each change that a script made before the export with what it did to the model's outputs."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from opdrift.core.recipe import Tolerances
from opdrift.core.thresholds import ABOUT_EQUAL_DB, BELOW_FULL_SCALE_DB, COARSE_LAYER_DB, DB_PER_BIT, NEVER_ROUNDING_DB
from opdrift.core.words import decibels
from opdrift.engine.capture.changes import Change
from opdrift.engine.diagnose import output_parts
from opdrift.engine.diagnose.case import Fault, Mismatch
from opdrift.engine.diagnose.passes import NamedPass
from opdrift.engine.graph import metrics
from opdrift.engine.graph.ir import copied
from opdrift.engine.record.data import Site

_MOST_LAYERS = 5


@dataclass(frozen=True)
class ModelChange:
    """One change, between two versions of the model."""

    change: Change
    before: nn.Module
    after: nn.Module
    paths: Sequence[str]


Call = Callable[[nn.Module], list[Any]]
"""Gives a version's outputs on the one call that came out worst, after the calls that led up to it."""


def quality(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    return min(map(output_parts.least_sqnr, expected, actual), default=math.inf)


def faults(
    steps: Sequence[ModelChange], call: Call, model: list[Any], final: list[Any], index: int, sites: Mapping[str, Site]
) -> list[Fault]:
    """`model` and `final` are the outputs before the first step and after the last."""
    found, before, limit = list[Fault](), model, NEVER_ROUNDING_DB
    # A run of a large model takes seconds, so steps of one kind are first taken together.
    for quantizes, listed in itertools.groupby(steps, lambda step: any(layers(step))):
        group = list(listed)
        after = final if group[-1] is steps[-1] else call(group[-1].after)
        if quantizes or any(step.change.bits or _is_narrow(step.after) for step in group):
            limit = Tolerances.min_sqnr
        if quantizes and quality(model, after) < limit:
            found += (fault for step in group for fault in _coarse_layers(step, call, sites))
        elif not quantizes and _harms(model, before, after, limit):
            for step in group:
                own = after if step is group[-1] else call(step.after)
                found += [_wrong_step(step, before, own, sites)] if _harms(model, before, own, limit) else []
                before = own
        before = after
    return [replace(fault, sample=index) for fault in found]


def _harms(model: list[Any], before: list[Any], after: list[Any], limit: float) -> bool:
    """After quantization, any other order of sums moves the outputs, but takes them no further from the model's."""
    return quality(before, after) < limit and quality(model, after) < quality(model, before) - ABOUT_EQUAL_DB


def _is_narrow(model: nn.Module) -> bool:
    return any(each.is_floating_point() and each.itemsize < 4 for each in model.parameters())


def _wrong_step(step: ModelChange, before: list[Any], after: list[Any], sites: Mapping[str, Site]) -> Fault:
    expected, actual = min(zip(before, after, strict=True), key=lambda pair: output_parts.least_sqnr(*pair))
    mismatch = Mismatch(metrics.as_tensor(expected), metrics.as_tensor(actual))
    summary = (
        f"{step.change.name} changes the model before the export: its output keeps {decibels(quality(before, after))}."
    )
    where = ", ".join(path or "the whole model" for path in step.paths[:3]) + (", ..." if step.paths[3:] else "")
    deviation, named = metrics.distance(mismatch.expected, mismatch.actual), NamedPass.of(step.change.function)
    evidence = (f"It replaced or altered {where}.",)
    return Fault("export", (), summary, deviation, None, mismatch, evidence=evidence, faulty_pass=named)


def layers(step: ModelChange) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Each layer whose weight the step has quantized, before and after."""
    after = dict(step.after.named_modules())
    for changed in step.paths if step.change.bits else ():
        for path, layer in step.before.get_submodule(changed).named_modules(prefix=changed):
            if type(layer._parameters.get("weight")) is nn.Parameter and layer.weight.ndim > 1 and path in after:
                yield path, layer, after[path]


def _coarse_layers(step: ModelChange, call: Call, sites: Mapping[str, Site]) -> list[Fault]:
    """Each quantized layer runs on the inputs that the layer had before, so only its own error counts."""
    bits, seen = step.change.bits or 0, dict[str, tuple[Any, ...]]()
    explained = DB_PER_BIT * bits - BELOW_FULL_SCALE_DB
    least = min(explained - COARSE_LAYER_DB, Tolerances.min_sqnr)
    changed = list(layers(step))
    with ExitStack() as hooks:
        for path, layer, _ in changed:
            hook = layer.register_forward_hook(lambda _, *given, path=path: seen.update({path: copied(given)}))
            hooks.callback(hook.remove)
        call(step.before)
    found = []
    for path, layer, quantized in (each for each in changed if each[0] in seen):
        inputs, expected = seen[path]
        with torch.no_grad():
            actual = quantized(*inputs)
            sqnr = max(metrics.sqnr(expected, actual), _against_terms(layer, inputs, expected, actual))
        if sqnr < least:
            own = [site.id for site in sites.values() if site.module == path and site.computing]
            summary = (
                f"After {step.change.name}, this layer keeps {decibels(sqnr)} on its own inputs, "
                f"where {bits}-bit weights usually keep {explained:.0f} dB or more."
            )
            advice = "A few large weights can take up a whole scale. Try smaller groups, more bits, or leave it out."
            deviation, mismatch = metrics.distance(expected, actual), Mismatch(expected, actual)
            found.append(Fault("quantize", tuple(own[-1:]), summary, deviation, None, mismatch, None, (advice,)))
    return sorted(found, key=lambda fault: fault.deviation.sqnr_db if fault.deviation else 0)[:_MOST_LAYERS]


def _against_terms(layer: nn.Module, inputs: Sequence[Any], expected: torch.Tensor, actual: torch.Tensor) -> float:
    """The SQNR if a linear layer's terms did not cancel. Where they do, a small result is not the rounding's fault."""
    if not isinstance(layer, nn.Linear) or not inputs or expected.shape != actual.shape:
        return -math.inf
    signal = inputs[0].float().square().reshape(-1, layer.in_features).sum(0) @ layer.weight.float().square().sum(0)
    return float(10 * (signal / (expected - actual).float().square().sum()).log10().nan_to_num(-math.inf))
