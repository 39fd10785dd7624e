"""Chooses each layer's format for the least divergence within a size, or the least size within a divergence."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opdrift.core.job import Settings
from opdrift.core.recipe import IN_FLOATS_TOO, Quantization, Recipe
from opdrift.core.report import Report
from opdrift.engine import startup
from opdrift.engine.diagnose.language.twin import Run, Twin
from opdrift.engine.graph.weighted import Format, Layer
from opdrift.engine.lower import stored_weights
from opdrift.engine.protocol import backend_for
from opdrift.engine.remedy.attempts import Log
from opdrift.engine.remedy.prices import divergence
from opdrift.engine.remedy.reweighting.options import Option, Options
from opdrift.engine.remedy.search import Budget

Table = Mapping[str, Sequence[Option]]
Choice = dict[str, Option]

_MOST_PROOFS = 3
_UNDERESTIMATE = 1.25
"""Before a proof has shown it. The estimate takes errors for small, and other text is less like the calibration's."""
_SPARE = 0.9
"""The share of the allowed divergence that is aimed at."""
_FOR_EACH_LAYER = 512
"""Bytes that are kept free, since a .pte pads each tensor and describes each operator."""
_NARROW = 32
"""A smaller side is that of a router or an adapter, which has few bytes to save."""


def formats(layer: Layer, recipe: Recipe) -> list[Format]:
    """Those that the backend's kernels take, as far as the user has not chosen. Empty to leave the layer as it is."""
    ids = {name for use in layer.uses for name in use.result.origin}
    if min(layer.shape) < _NARROW or ids & (recipe.nodes("float") | recipe.nodes("cpu")):
        return []
    narrow = [Format(4, group) for group in backend_for(recipe).weight_groups if layer.shape[1] % group == 0]
    if narrow and ids & recipe.nodes("4bit"):
        return narrow
    return [Format(8), *(() if ids & recipe.nodes("8bit") else narrow)]


def chosen(table: Table, most_bytes: float, enough_kl: float) -> Choice:
    """From the smallest build, take the step that removes the most divergence for each byte, again and again."""
    choice = {name: min(options, key=lambda option: option.bytes) for name, options in table.items()}
    while sum(option.kl for option in choice.values()) > enough_kl:
        room = most_bytes - sum(option.bytes for option in choice.values())
        steps = [
            ((now.kl - option.kl) / (option.bytes - now.bytes), name, option)
            for name, now in choice.items()
            for option in table[name]
            if 0 < option.bytes - now.bytes <= room and option.kl < now.kl
        ]
        if not steps:
            break
        _, name, choice[name] = max(steps, key=lambda step: step[0])
    return choice


def reweighted(
    twin: Twin,
    runs: Sequence[Run],
    folder: Path,
    budget: Budget,
    on_step: Callable[[str], None],
    start: Report,
    log: Log,
) -> Report:
    """The best of the start and the proofs. The weights of each go into the folder. Raises `NoTwin`."""
    allowed = {name: own for name, layer in twin.layers.items() if (own := formats(layer, start.recipe))}
    goal, size = Settings.of(start).goal, log.trial_of(start).size
    if not (allowed and goal and goal.max_kl is not None and start.cost and size and budget.allows_more()):
        return start
    options = Options(twin, runs, allowed, on_step)
    table = {name: options.estimated(name) for name in allowed}
    kept = sum(layer.bytes for name, layer in twin.layers.items() if name not in allowed)
    others, doubt = size - start.cost.layer_bytes + kept + _FOR_EACH_LAYER * len(table), _UNDERESTIMATE
    best, tried = start, list[Choice]()

    def merit(report: Report) -> tuple[float, ...]:
        met = not log.max_size and divergence(report) <= (goal.max_kl or 0)
        return log.fit(report), met, -(log.trial_of(report).size or 0) if met else -divergence(report)

    while len(tried) < _MOST_PROOFS and (not tried or budget.allows_more()):
        limits = (log.max_size - others, 0.0) if log.max_size else (math.inf, goal.max_kl * _SPARE / doubt)
        if (choice := chosen(table, *limits)) in tried:
            break
        tried.append(choice)
        layers = {name: options.quantized(name, own.format) for name, own in choice.items()}
        file = stored_weights.save(layers, twin.layers.keys() - layers.keys(), folder)
        startup.release_memory()
        after = log.check(_with_weights(start.recipe, file))
        if after is None or after.verdict == "error" or not (size := log.trial_of(after).size):
            break
        best = max(best, after, key=merit)
        others = size - sum(option.bytes for option in choice.values()) + _FOR_EACH_LAYER * 4
        doubt = divergence(after) / max(sum(option.kl for option in choice.values()), 1e-12)
        if size <= log.max_size <= size * 1.03 if log.max_size else divergence(after) <= goal.max_kl:
            break
    return best


def _with_weights(recipe: Recipe, file: Path) -> Recipe:
    """They take the place of all that the recipe said of quantizing."""
    overrides = tuple(each for each in recipe.overrides if each.change in IN_FLOATS_TOO)
    quantization = Quantization(recipe.quantization.scheme)
    return replace(recipe, weights=str(file), overrides=overrides, rules=(), quantization=quantization)
