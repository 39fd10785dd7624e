"""The benchmark's result, as Markdown."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence

from . import plan
from .results import CUMULATIVE, Injected, Run
from .scoring import RULES, Score, at_best, first_finding, locates, score

LEAST_LOCATED, MOST_ALARMS = 0.99, 0.01
_HELD_OUT = set(map(str, plan.HELD_OUT))
_EDGES = {"LSB": (2, 4, 16), "%": (0.5, 1, 10)}


def counted(runs: Iterable[Run]) -> list[Run]:
    """The healthy runs, and the faults that are large enough to have to be found."""
    return [run for run in runs if not run.fault or run.fault.counts]


def holds(runs: Sequence[Run]) -> bool:
    total = score(counted(runs))
    return total.located >= LEAST_LOCATED * total.faults and total.alarms <= MOST_ALARMS * total.healthy


def report(runs: Sequence[Run]) -> str:
    large, faulty = counted(runs), [run for run in runs if run.fault]
    moved = sorted((run for run in faulty if run.fault.size), key=lambda run: (run.fault.unit == "%", run.fault.size))
    located = [run for run in faulty if locates(first_finding(run), run)]
    named = [len(run.findings[0].operators) for run in located]
    parts = [
        f"{len(faulty)} faults were injected, of which {len(faulty) - len(moved)} changed nothing. Of the "
        f"{len(located)} that were located, {sum(len(run.findings) == 1 for run in located)} had no other finding, and "
        f"{sum(run.findings[0].operators[0] in run.fault.operators for run in located)} had the operator as their "
        f"main one. A finding named {sum(named) / max(len(named), 1):.1f} operators on average.",
        _table("method", _methods(large)),
        _table("models", _groups(large, lambda run: "held out" if run.configuration in _HELD_OUT else "tuned on")),
        _table("target", _groups(large, lambda run: " ".join(run.configuration.split(".")[1:]))),
        _table("kind", _groups((run for run in large if run.fault), lambda run: run.fault.kind)),
        _table("size", _groups(moved, lambda run: _size(run.fault))),
        "\n".join(_failures(runs)),
    ]
    return "\n\n".join(filter(None, parts))


def _methods(runs: Sequence[Run]) -> Iterator[tuple[str, Score]]:
    for table in dict.fromkeys(table for run in runs for table in run.tables):
        seen = [run for run in runs if table in run.tables]
        yield "opdrift" if table == CUMULATIVE else f"opdrift, on the runs of {table}", score(seen)
        for name, rule in RULES.items():
            yield f"{table}, {name}", at_best(seen, table, rule)


def _groups(runs: Iterable[Run], key: Callable[[Run], str]) -> list[tuple[str, Score]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return [(name, score(group)) for name, group in groups.items()]


def _size(fault: Injected) -> str:
    edges, unit = _EDGES[fault.unit], fault.unit.replace("LSB", " LSB")
    band = bisect.bisect_right(edges, fault.size)
    if band == len(edges):
        return f"{edges[-1]}{unit} or more"
    return f"{edges[band - 1]} to under {edges[band]}{unit}" if band else f"under {edges[0]}{unit}"


def _table(heading: str, scores: Iterable[tuple[str, Score]]) -> str:
    rows = [(name, _share(s.located, s.faults), _share(s.alarms, s.healthy)) for name, s in scores]
    columns = 3 if any(row[2] for row in rows) else 2
    lines = [(heading, "located first", "false alarms"), ("---",) * 3, *rows]
    return "\n".join(f"| {' | '.join(line[:columns])} |" for line in lines)


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({100 * part / whole:.1f}%)" if whole else ""


def _failures(runs: Iterable[Run]) -> Iterator[str]:
    """False alarms, misses of faults that count, and wrong answers for faults of any size."""
    for run in runs:
        fault, first = run.fault, run.findings[0] if run.findings else None
        if locates(first_finding(run), run) or not (first or (fault and fault.counts)):
            continue
        said = (
            f"blamed {' '.join(first.operators) or 'nothing'} at `{first.stage}`: {first.summary}" if first else "clean"
        )
        case = "healthy"
        if fault:
            case = f"{fault.operators[0]} ({fault.backend_operator}), {fault.what}, {fault.size:g} {fault.unit}"
        yield f"- {run.configuration}: {case}; {said}"
