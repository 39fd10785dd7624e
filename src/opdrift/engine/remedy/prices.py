"""What a recipe changes, in words, and what a check under it gave and cost."""

import math
from collections.abc import Iterator

from opdrift.core.recipe import Change, Quantization, Recipe
from opdrift.core.report import MAX_SQNR, Price, Report
from opdrift.core.words import KL, counted, place
from opdrift.engine.lower import stored_weights

_MOST_NAMED = 6
_OF_OPERATORS: dict[Change, str] = {
    "cpu": "keep {} off the backend",
    "float": "leave {} in float",
    "16bit": "give {} 16-bit activations",
    "16bit-result": "give {} a 16-bit result",
    "minmax": "calibrate {} by minimum and maximum",
    "histogram": "calibrate {} by histogram",
    "contiguous": "give {} contiguous tensors",
    "apart": "give each operator a partition of its own, to part {} from its neighbours",
    "rewrite": "compute {} with other operators",
    "equalize": "even out the input channels of {}",
    "4bit": "give {} 4-bit weights",
    "7bit": "give {} 7-bit weights",
    "8bit": "give {} 8-bit weights",
    "clip": "halve the widest range of {}",
}


def price(report: Report) -> Price:
    if not report.outputs or report.verdict == "error":
        return Price(None, len(report.findings), None, None, None)
    on_cpu = sum(operator.on_cpu for operator in report.operators)
    sqnr = min(output.sqnr_db for output in report.outputs)
    cycles = sum(operator.metrics.get("cycles", 0) for operator in report.operators) or None
    counts = len(report.findings), on_cpu, report.partitions, report.size_bytes
    return Price(sqnr, *counts, report.goal, report.cost, cycles, report.cpu_work)


def ids_on_cpu(report: Report) -> set[str]:
    return {row.id for row in report.operators if row.on_cpu}


def least_sqnr(report: Report) -> float:
    return -MAX_SQNR if (sqnr := price(report).sqnr_db) is None else sqnr


def divergence(report: Report) -> float:
    """If the goal limits it."""
    return next((each.measure.target for each in report.goal if each.measure.name == KL), math.inf)


def quality(report: Report) -> tuple[float, float]:
    """Higher for better outputs."""
    return -divergence(report), least_sqnr(report)


def changes(original: Recipe, recipe: Recipe, report: Report, most_named: int = _MOST_NAMED) -> Iterator[str]:
    """What holds for the whole model is given as the flag that asks for it. The report knows the operators."""
    flags = [f"--precision {recipe.precision}"] * (recipe.precision != original.precision)
    for name in vars(Quantization()):
        if (value := getattr(recipe.quantization, name)) not in (None, getattr(original.quantization, name)):
            flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}"))
    if flags and not recipe.weights:
        yield " ".join(flags)
    if recipe.weights and recipe.weights != original.weights:
        yield f"round the weights anew, {stored_weights.in_words(recipe.weights)}"
    new = set(recipe.overrides) - set(original.overrides)
    for change, words in _OF_OPERATORS.items():
        own = {(each.method, each.node) for each in new if each.change == change}
        rows = [row for row in report.operators if own & {(None, row.id), (row.method, row.id)}]
        where = [
            f"{row.id}{f' of {row.method}' if recipe.methods else ''} ({place(row.source) or row.module})"
            for row in rows
        ]
        if named := where or sorted(name for _, name in own):
            yield words.format(", ".join(named) if len(named) <= most_named else counted(len(named), "operator"))
    if recipe.share_buffers != original.share_buffers:
        yield "let the methods share their mutable buffers"
    if recipe.initialize_state != original.initialize_state:
        yield "store the initial values of mutable buffers in the .pte"
