"""Chooses each layer's format for the least divergence within a size, or the least size within a divergence."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opdrift.core.job import Settings
from opdrift.core.recipe import IN_FLOATS_TOO, Quantization, Recipe
from opdrift.core.report import Report
from opdrift.engine import startup
from opdrift.engine.diagnose.language.float_graph import FloatGraph, NoFloatGraph, Run
from opdrift.engine.graph.weighted import Format, Layer
from opdrift.engine.lower import stored_weights
from opdrift.engine.protocol import backend_for
from opdrift.engine.remedy.attempts import Log
from opdrift.engine.remedy.prices import divergence
from opdrift.engine.remedy.reweighting.options import WeightCandidate, WeightCandidates
from opdrift.engine.remedy.search import Budget

Table = Mapping[str, Sequence[WeightCandidate]]
Choice = dict[str, WeightCandidate]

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


@dataclass
class WeightSearch:
    calibrated: Callable[[], tuple[FloatGraph, Sequence[Run]]]
    """Loads the float model and the data. Both leave memory again before each proof, which needs the room."""
    folder: Path
    """For the weights of each proof."""
    budget: Budget
    on_step: Callable[[str], None]
    _table: Table = field(default_factory=dict)
    _left: dict[str, int] = field(default_factory=dict)
    """The bytes of the layers that stay as they are."""

    def best(self, start: Report, log: Log) -> Report:
        """Of the start and the proofs. Raises `NoFloatGraph`."""
        goal, size, most = Settings.of(start).goal, log.trial_of(start).size, log.max_size
        assert goal and goal.max_kl and start.cost
        enough, doubt, best, tried = goal.max_kl, _UNDERESTIMATE, start, list[Choice]()
        others = (size or 0) - start.cost.layer_bytes

        def merit(report: Report) -> tuple[float, ...]:
            met = not most and divergence(report) <= enough
            return log.fit(report), met, -(log.trial_of(report).size or 0) if met else -divergence(report)

        def choose() -> Choice:
            room = (most or math.inf) - others - sum(self._left.values())
            return chosen(
                self._table,
                room - (0 if tried else _FOR_EACH_LAYER * len(self._table)),
                0 if most else enough * _SPARE / doubt,
            )

        while len(tried) < _MOST_PROOFS and self.budget.allows_more() and not (tried and choose() in tried):
            choice, file = self._rounded(start.recipe, choose)
            startup.release_memory()
            after = log.check(_with_weights(start.recipe, file))
            if after is None or after.verdict == "error" or not (size := log.trial_of(after).size):
                break
            best, layers = max(best, after, key=merit), sum(option.bytes for option in choice.values())
            tried.append(choice)
            others = size - layers - sum(self._left.values()) + _FOR_EACH_LAYER * 4
            doubt = divergence(after) / max(sum(option.kl for option in choice.values()), 1e-12)
            if size <= most <= size * 1.03 if most else divergence(after) <= enough:
                break
        return best

    def _rounded(self, recipe: Recipe, choose: Callable[[], Choice]) -> tuple[Choice, Path]:
        twin, runs = self.calibrated()
        allowed = {name: own for name, layer in twin.layers.items() if (own := formats(layer, recipe))}
        if not allowed:
            raise NoFloatGraph("no layer is large enough, or each is to stay in float")
        options = WeightCandidates(twin, runs, allowed, self.on_step)
        self._left = {name: layer.bytes for name, layer in twin.layers.items() if name not in allowed}
        self._table = self._table or {name: options.estimated(name) for name in allowed}
        choice = choose()
        layers = {name: options.quantized(name, own.format) for name, own in choice.items()}
        return choice, stored_weights.save(layers, self._left, self.folder)


def _with_weights(recipe: Recipe, file: Path) -> Recipe:
    """They take the place of all that the recipe said of quantizing."""
    overrides = tuple(each for each in recipe.overrides if each.change in IN_FLOATS_TOO)
    quantization = Quantization(recipe.quantization.scheme)
    return replace(recipe, weights=str(file), overrides=overrides, rules=(), quantization=quantization)
