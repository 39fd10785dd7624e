"""The edits of a prepared graph that a recipe asks for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx

from opdrift.core.errors import BadInput
from opdrift.core.recipe import Change
from opdrift.engine.lower import equalizing, factors, gptq, overrides, ranges, rewrites
from opdrift.engine.lower.calibration import Calibration
from opdrift.engine.protocol import Backend, Place
from opdrift.engine.record import provenance

_OBSERVERS: dict[Change, str] = {"minmax": "MinMaxObserver", "histogram": "HistogramObserver"}


@dataclass(frozen=True)
class Edit:
    """A call of `function(prepared, ...)`."""

    place: Place
    function: Callable[..., None]
    changes: tuple[Change, ...] = ()
    """For each, an argument lists the nodes of the operators with this override."""
    takes_calls: bool = False
    """Whether the next argument is the calibration data."""
    arguments: tuple[Any, ...] = ()


def edits(backend: Backend) -> Iterator[Edit]:
    """In the order in which they must be made."""
    recipe, whole = backend.recipe, backend.recipe.quantization
    if (groupwise := whole.scheme == "groupwise") or recipe.nodes("4bit") or recipe.nodes("8bit"):
        if (group := backend.four_bit_group()) is None:
            what = f"{recipe.target} has no 4-bit weights at {recipe.precision} with the scheme {whole.scheme}"
            raise BadInput(f"The target {what}. Take `4bit` and `8bit` out, or choose another precision or scheme.")
        yield Edit("calibrate", ranges.set_weight_bits, ("4bit", "8bit", "16bit"), arguments=(group, groupwise))
    if recipe.nodes("equalize"):
        yield Edit("calibrate", factors.split_gates, ("equalize",))
    if whole.observer:
        yield Edit("calibrate", ranges.observe_with, arguments=(whole.observer,))
    for change, kind in _OBSERVERS.items():
        if recipe.nodes(change):
            yield Edit("calibrate", overrides.recalibrate, (change,), arguments=(kind,))
    if recipe.widened:
        if backend.wide_observer() is None:
            raise BadInput(f"The target {recipe.target} cannot give single operators 16 bits. Use `float` instead.")
        yield Edit(
            "calibrate",
            overrides.widen,
            ("16bit", "16bit-result", "equalize"),
            arguments=(backend.wide_observer, backend.widens_both_factors),
        )
    if recipe.nodes("float"):
        yield Edit("calibrate", overrides.leave_in_float, ("float",))
    if whole.finite_masks:
        yield Edit("calibrate", ranges.bound_masks)
    if whole.trim_ranges or recipe.nodes("equalize"):  # a split gate needs it
        yield Edit("calibrate", ranges.trim_to_readers)
    if whole.equalize or recipe.nodes("equalize"):
        yield Edit("convert", equalizing.equalize_channels, ("equalize",), True, (whole.equalize,))
    if recipe.widened or (whole.observer == "minmax" and recipe.precision.startswith("16")):
        yield Edit("convert", ranges.add_headroom)
    if recipe.nodes("clip"):
        yield Edit("convert", overrides.halve_ranges, ("clip",))
    if whole.weight_ranges:
        yield Edit("convert", ranges.allow_fine_weights)
    if whole.weight_ranges == "mse":
        yield Edit("convert", rewrites.clip_weights, takes_calls=True)
    if whole.observer or whole.weight_ranges or recipe.widened:  # each allows finer steps
        yield Edit("convert", ranges.fit_biases)
    if recipe.nodes("7bit"):
        yield Edit("convert", ranges.spare_a_bit, ("7bit",))
    if whole.gptq:
        yield Edit("convert", gptq.round_weights, takes_calls=True)
    if whole.bias_correction:
        yield Edit("convert", rewrites.correct_biases, takes_calls=True)


def apply(place: Place, prepared: fx.GraphModule, backend: Backend, calls: Calibration) -> None:
    for edit in (edit for edit in edits(backend) if edit.place == place):
        given: list[Any] = [calls] if edit.takes_calls else []
        origins = provenance.origins(prepared.graph) if edit.changes else {}  # an edit may have added nodes
        for ids in map(backend.recipe.nodes, edit.changes):
            given.append([node for node, origin in origins.items() if not ids.isdisjoint(origin)])
        edit.function(prepared, *given, *edit.arguments)
