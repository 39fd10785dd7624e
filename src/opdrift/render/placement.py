"""Where the operators went: the compiler's estimates by line and by module, and what stayed on the CPU."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from opdrift.render import words
from opdrift.report import Operator

_HEADINGS = {"cycles": "cycles", "peak_sram_bytes": "peak SRAM, B", "weight_bytes": "weights, B"}


def lines(operators: Sequence[Operator], most: int | None = None) -> Iterator[str]:
    """Paragraphs of plain text, each after an empty line. A list stops after `most` rows."""
    if any("cycles" in operator.metrics for operator in operators):
        yield from _estimates(operators, "line", _line, most)
        yield from _estimates(operators, "module", lambda operator: operator.module or "(the model itself)", most)
    yield from _on_cpu(operators, most)


def _line(operator: Operator) -> str:
    return f"{words.place(operator.source)}  {operator.source.text}" if operator.source else "(no line)"


def _estimates(
    operators: Sequence[Operator], unit: str, key: Callable[[Operator], str], most: int | None
) -> Iterator[str]:
    groups: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for operator in operators:
        for metric, value in operator.metrics.items():
            sums = groups[key(operator)]
            sums[metric] = max(sums[metric], value) if metric.startswith("peak_") else sums[metric] + value
    shown = [metric for metric in _HEADINGS if any(metric in sums for sums in groups.values())]
    total = sum(sums["cycles"] for sums in groups.values())
    ranked = sorted((item for item in groups.items() if item[1]["cycles"]), key=lambda item: -item[1]["cycles"])
    yield ""
    yield f"The compiler's estimates by {unit}, of {total:,.0f} cycles:"
    yield "   share" + "".join(f"{_HEADINGS[metric]:>14}" for metric in shown) + f"  {unit}"
    for name, sums in ranked[:most]:
        yield f"{sums['cycles'] / total:8.1%}" + "".join(f"{sums[metric]:14,.0f}" for metric in shown) + f"  {name}"
    yield from _rest(len(ranked), most)


def _on_cpu(operators: Sequence[Operator], most: int | None) -> Iterator[str]:
    stayed = [operator for operator in operators if operator.on_cpu]
    if not stayed:
        return
    yield ""
    yield f"On the CPU, {len(stayed)} of {words.counted(len(operators), 'operator')}:"
    for operator in stayed[:most]:
        module = operator.module and f"in {operator.module}"
        parts = (operator.op, module, words.place(operator.source), "(in part)" if operator.partitions else "")
        yield "   " + "  ".join(filter(None, parts))
        if operator.cpu_reason:
            yield f"      {operator.cpu_reason}"
    yield from _rest(len(stayed), most)


def _rest(count: int, most: int | None) -> Iterator[str]:
    if most is not None and count > most:
        yield f"   and {count - most} more"
