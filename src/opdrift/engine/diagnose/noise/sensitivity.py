"""The sensitivity analysis of a report: what each scale costs the output, and which remedy would help."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from opdrift.core import targets, words
from opdrift.core.report import Forecast, ModuleCost, ScaleCost, Sensitivity
from opdrift.core.thresholds import ABOUT_EQUAL_DB, DECISIVE_DB
from opdrift.engine.diagnose import blame
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.noise import cost, range_usage
from opdrift.engine.diagnose.noise.attribution import attributed
from opdrift.engine.diagnose.noise.quant_sim import FloatReference, QuantSim, decibels
from opdrift.engine.diagnose.simulation import Scales, refitted
from opdrift.engine.diagnose.stages.scales import subject_of
from opdrift.engine.graph.ir import INPUT
from opdrift.engine.record.data import Recording, ScaleGroup, Site

_MOST_SAMPLES, _MOST_FORECAST, _MOST_CALIBRATING, _MACS_FOR_SAMPLES = 4, 32, 16, 2e10
_MOST_SIMULATED = 8
_MOST_NAMED = 3


def analysed(case: Case, worst_sample: int) -> Sensitivity | None:
    """None where the quantizer's float graph or its scales are not known."""
    recording, graph = case.recording, case.recording.prepared
    if graph is None:
        return None
    macs = max(1, sum(cost.macs(node, graph) for node in graph.calls))
    count = min(_MOST_SAMPLES, affordable := int(max(1, min(_MOST_FORECAST, _MACS_FOR_SAMPLES / macs))))
    others = (n for n in range(count + len(case.stand_ins)) if n != worst_sample and n not in case.stand_ins)
    chosen = {worst_sample, *itertools.islice(others, count - 1)}
    samples = [sample for n, sample in enumerate(itertools.islice(case.samples, max(chosen) + 1)) if n in chosen]
    sim = QuantSim(graph, recording.scale_groups, samples, lambda: case.progress("quantize", "weighing each scale"))
    float_reference = FloatReference(sim, case.tolerances.min_sqnr)
    if not sim.scales or float_reference.worst is None:
        return None
    float_reference.narrow(float_reference.worst)

    def quality(scales: Scales) -> float:
        return float_reference.score(sim.outputs(scales)).mean_db

    total, weights = quality(sim.scales), quality(sim.only(sim.weights))
    found = attributed(sim, float_reference, _MOST_SIMULATED, max(total, case.tolerances.min_sqnr) + DECISIVE_DB)
    plotted = sorted(found.noise, key=found.noise.__getitem__, reverse=True)[:_MOST_SIMULATED]
    spreads, rows, noises = range_usage.of_scales(sim, plotted), [], []
    for index, site in _in_running_order(recording, sim):
        kind = (index in sim.weights, sim.scales[index].bits)
        harm = (decibels(found.noise[index]), index in found.simulated)
        row = ScaleCost(site.id, site.op, site.module, site.source, *kind, *harm, **spreads[index]._asdict())
        rows.append(replace(row, input=_input_of(sim, index)))
        noises.append((site.module, found.noise[index]))
    # A verdict goes by the worst sample, which under a remedy may be another one.
    more = (sample for n, sample in enumerate(case.samples) if n not in chosen and n not in case.stand_ins)
    wider = QuantSim(graph, sim.groups, [*samples, *itertools.islice(more, affordable - count)], sim.on_run, False)
    judge = FloatReference(wider, case.tolerances.min_sqnr)
    judge.narrow(float_reference.worst)
    remedies = _remedies(case, sim, found.noise)
    forecasts = [Forecast(remedy, judge.score(wider.outputs(scales)).by_sample[0]) for remedy, scales in remedies]
    return Sensitivity(
        subject=subject_of(recording, float_reference.worst.output, float_reference.worst.part),
        samples=len({each.sample for each in float_reference.judged}),
        sqnr_db=total,
        weights_sqnr_db=weights,
        activations_sqnr_db=quality(sim.without(sim.weights)),
        scales=tuple(rows),
        modules=tuple(_by_module(noises)),
        forecasts=tuple(sorted(forecasts, key=lambda forecast: -forecast.sqnr_db)),
        method=recording.method,
        forecast_samples=len(wider.samples),
    )


def _input_of(sim: QuantSim, index: int) -> str:
    node = sim.graph.nodes[sim.members[index][0].reads[0]]
    if node.name in sim.graph.state:
        return f"buffer {sim.graph.paths.get(node.name, node.name)}"
    return f"input {node.name}" * (node.target == INPUT)


def _in_running_order(recording: Recording, sim: QuantSim) -> list[tuple[int, Site]]:
    """Each scale with its operator. The prepared graph has all weights at its beginning."""
    order = {name: number for number, name in enumerate(recording.sites)}
    makers = ((index, blame.maker(recording, sim.graph, members[0].name)) for index, members in sim.members.items())
    known = [(index, recording.sites[name]) for index, name in makers if name]
    return sorted(known, key=lambda pair: order[pair[1].id])


def with_advice(faults: list[Fault], found: Sensitivity, min_sqnr: float) -> list[Fault]:
    """The first `quantize` fault, and any that names no operator, say where the noise is and what may help."""
    first = next((fault for fault in faults if fault.stage == "quantize"), None)
    advice = tuple(_advice(found, min_sqnr))
    return [
        replace(f, evidence=(*f.evidence, *advice))
        if f.stage == "quantize" and (f is first or not f.ids) and f.cause != "lost-write"
        else f
        for f in faults
    ]


def _advice(found: Sensitivity, min_sqnr: float) -> Iterator[str]:
    yield words.weights_and_activations(found)
    own: dict[str, float] = defaultdict(float)
    for scale in found.scales:
        own[scale.module or "operators outside any submodule"] += 10 ** (-scale.sqnr_db / 10)
    if len(own) > 1:
        worst = sorted(own, key=own.__getitem__, reverse=True)[:_MOST_NAMED]
        total = sum(own.values())
        shares = ", ".join(f"{name} ({own[name] / total:.0%})" for name in worst if own[name] >= total / 100)
        yield f"The largest shares of the noise come from {shares}."
    helpful = [each for each in found.forecasts if each.sqnr_db >= min(found.sqnr_db + ABOUT_EQUAL_DB, min_sqnr)]
    if listed := "; ".join(
        f"{words.decibels(f.sqnr_db)} with {f.remedy}" for f in helpful if f.sqnr_db > found.sqnr_db
    ):
        samples = f"the worst of {found.forecast_samples} samples" if found.forecast_samples > 1 else "one sample"
        way = "`opdrift fix` searches for the cheapest build that is good enough."
        yield f"On {samples}, the simulation expects {listed}. {way}"
    else:
        yield "The simulation expects little of any one remedy. `opdrift fix` tries them together."


def _remedies(case: Case, sim: QuantSim, noise: Mapping[int, float]) -> Iterator[tuple[str, Scales]]:
    """Those that only change scales, so that they can be simulated on this very graph."""
    recipe, graph = case.settings.recipe, sim.graph
    target = targets.find(recipe.target)
    static = {n: g for n, g in sim.without(sim.weights).items() if not g.dynamic}
    data = case.samples if case.calibration is None else case.calibration
    extremes = QuantSim(graph, sim.groups, list(itertools.islice(data, _MOST_CALIBRATING)), sim.on_run, False).extremes(
        static
    )
    spanning = {n: refitted(g, extremes[n]) for n, g in static.items() if extremes.get(n)}
    free = {n: group for n, group in spanning.items() if static[n].pinned_by is None}
    if free and recipe.quantization.observer != "minmax":
        yield "--observer minmax", {**sim.scales, **free}
    if floored := dict(_without_floor(sim)):
        yield "--weight-ranges minmax", {**sim.scales, **floored}
    if "16a8w" in target.precisions and any(group.bits <= 8 for group in static.values()):
        wide = {n: refitted(replace(g, low=-32768, high=32767), extremes[n]) for n, g in spanning.items()}
        yield "--precision 16a8w --observer minmax --weight-ranges minmax", {**sim.scales, **wide, **floored}
    grouped = dict(_per_channel(sim))
    if ("dynamic", recipe.precision) in target.schemes and (static or grouped):
        # That scheme rounds only what linear layers and convolutions read.
        read = {
            n: replace(group, dynamic=n not in sim.weights)
            for n, group in sim.scales.items()
            if any(cost.macs(reader, graph) for member in sim.members[n] for reader in graph.readers[member.name])
        }
        yield "--scheme dynamic", read | grouped
    if len(worst := sorted(noise, key=noise.__getitem__, reverse=True)[:_MOST_SIMULATED]) < len(noise):
        yield f"the tensors of the {len(worst)} worst scales in float", sim.without(worst)


def _per_channel(sim: QuantSim) -> Iterator[tuple[int, ScaleGroup]]:
    """The group-wise weights, in 8 bits with a scale for each row."""
    for index in (index for index in sim.weights if sim.scales[index].block):
        if (weight := sim.graph.constants.get(sim.members[index][0].reads[0])) is not None:
            scale = (weight.flatten(1).abs().amax(1) / 127).clamp(min=2.0**-12)
            yield index, ScaleGroup(scale, torch.zeros_like(scale), -127, 127, 0)


def _without_floor(sim: QuantSim) -> Iterator[tuple[int, ScaleGroup]]:
    """The weights that have a coarser scale than their values need, with the scale that they need."""
    for index in sim.weights:
        group, weight = sim.scales[index], sim.graph.constants.get(sim.members[index][0].reads[0])
        if group.axis is not None and not group.block and weight is not None and not group.zero_point.any():
            needed = weight.movedim(group.axis, 0).flatten(1).abs().amax(1) / ((group.high - group.low) / 2)
            if (needed < group.scale / 2).any():
                yield index, replace(group, scale=needed.clamp(min=2.0**-20))


def _by_module(noises: list[tuple[str, float]]) -> Iterator[ModuleCost]:
    """Each module with its submodules, in running order."""
    sums: dict[str, float] = defaultdict(float)
    for module, noise in noises:
        names = module.split(".") if module else []
        for end in range(len(names) + 1):
            sums[".".join(names[:end])] += noise
    return (ModuleCost(name, decibels(noise), round(noise / (sums[""] or 1), 4)) for name, noise in sums.items())
