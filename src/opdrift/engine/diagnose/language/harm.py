"""Which parts of a quantized language model take its predictions away from the float model's."""

import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from opdrift.bundle.divergence import Divergence
from opdrift.core.report import Harm, HarmedBy
from opdrift.engine.diagnose.language import float_graph
from opdrift.engine.diagnose.language.float_graph import FloatGraph, Rounding, Run
from opdrift.engine.graph import weighted
from opdrift.engine.graph.ir import Graph
from opdrift.engine.graph.quantization import is_dequantize
from opdrift.engine.graph.weighted import Layer


def analysed(twin: FloatGraph, build: Graph, runs: Sequence[Run], on_run: Callable[[], None]) -> Harm:
    """`build` is the quantized graph. Raises `NoTwin`."""
    layers = {name: layer for name, layer in weighted.layers(build).items() if name in twin.layers}
    rounded = {name for name, layer in layers.items() if layer.format.bits <= 8}
    head = {twin.of_result.get(twin.model.head.name, "")} & layers.keys()
    tables = {name for name, layer in layers.items() if layer.embeds}
    inner = rounded - head - tables
    inputs = {n for n in layers.keys() - tables if is_dequantize(build.nodes[layers[n].uses[0].result.reads[0]].target)}

    def weight(chosen: Collection[str], name: str) -> Tensor | None:
        return weighted.weight_of(layers[name], build) if name in chosen else None

    ways = {name: Rounding(partial(weight, [name])) for name in rounded - inner}
    ways |= {"layers": Rounding(partial(weight, inner))} if inner else {}
    ways |= {"activations": Rounding(inputs=inputs)} if inputs else {}
    ways |= {"KV cache": Rounding(cache=True)} if twin.rounds_cache else {}
    ways["all"] = Rounding(partial(weight, rounded), inputs, cache=True)
    kl, count = _simulated(twin, runs, ways, on_run)
    estimates = _estimated(twin, runs, {name: partial(weight, inner, name) for name in inner}, on_run)
    # The estimates say how the layers' harm is divided, and the simulation how large it is.
    kl |= {name: kl["layers"] * own / (sum(estimates.values()) or 1) for name, own in estimates.items()}

    def part(name: str, layer: Layer) -> HarmedBy:
        kind = "embedding" if layer.embeds else "head" if name in head else name.rpartition(".")[2]
        node, own = next(iter(layer.uses[0].result.origin), ""), layer.format
        return HarmedBy(kind, kl.get(name, 0), name not in inner, layer.bytes, own.bits, own.group, name, node)

    parts = list(itertools.starmap(part, layers.items()))
    if caches := [build.nodes[name].spec for name in build.state]:
        bits = 8 if twin.rounds_cache else 8 * max(spec.dtype.itemsize for spec in caches if spec)
        parts.append(HarmedBy("KV cache", kl.get("KV cache", 0), True, sum(s.nbytes for s in caches if s), bits))
    parts += [HarmedBy("activations", kl["activations"], True, 0, 8)] if inputs else []
    return Harm(kl["all"], count, tuple(parts))


def _simulated(
    twin: FloatGraph, runs: Sequence[Run], ways: dict[str, Rounding], on_run: Callable[[], None]
) -> tuple[dict[str, float], int]:
    tallies = {name: Divergence() for name in ways}
    for run in runs:
        right = list(twin.logits(run))
        for name, rounding in ways.items():
            on_run()
            for sample, expected, actual in zip(run, right, twin.logits(run, rounding), strict=True):
                real = twin.model.rows(sample, expected)[0]
                tallies[name].add(0, actual[real].float().numpy(), expected[real].float().numpy())
    means = {name: tally.measures()[0] for name, tally in tallies.items()}
    return {name: each.target for name, each in means.items()}, means["all"].count


def _estimated(
    twin: FloatGraph, runs: Sequence[Run], weights: dict[str, Callable[[], Tensor | None]], on_run: Callable[[], None]
) -> dict[str, float]:
    found, generator = dict.fromkeys(weights, 0.0), torch.Generator().manual_seed(0)
    for run in runs if weights else ():
        on_run()
        for name, seen in twin.traced(run, generator).items():
            if name in weights and (own := weights[name]()) is not None:
                errors = torch.cat(seen.inputs).float() @ (own.float() - twin.weights[name]).T
                found[name] += float_graph.harm(errors, torch.cat(seen.gradients))
    return found
