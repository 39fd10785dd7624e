"""What each fault alone does to the model's outputs, so that the most harmful comes first."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from opdrift.core.report import MAX_SQNR
from opdrift.engine.diagnose import output_parts
from opdrift.engine.diagnose.case import Case, Fault, Mismatch
from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Node

# Each costs a run of the model.
_MOST_WEIGHED = 20


class WithErrors(Interpreter):
    """Adds errors to the values that they are given for."""

    packs = True

    def __init__(self, graph: Graph, errors: Mapping[str, torch.Tensor]) -> None:
        super().__init__(graph)
        self._errors = errors

    def keep(self, node: Node, value: Any) -> Any:
        error = self._errors.get(node.name)
        return value if error is None else (value + error.reshape(value.shape)).to(value.dtype)


def weighed(case: Case, faults: Sequence[Fault]) -> list[Fault]:
    """The faults that replay found get the SQNR which the outputs keep with that one error, wherever it repeats."""
    if len(faults) < 2:
        return list(faults)
    graph, found, right = case.recording.exported, list(faults), dict[int | None, list[Any]]()
    for number, fault in enumerate(faults[:_MOST_WEIGHED]):
        if not (errors := _errors(graph, (each for each in (fault, *fault.others) if each.sample == fault.sample))):
            continue
        sample = next(itertools.islice(case.samples, fault.sample or 0, None))
        with suppress(RuntimeError, IndexError):  # the error has another shape, or makes an index out of range
            if fault.sample not in right:
                right[fault.sample] = (run := Interpreter(graph)).outputs(run.run(sample, wanted=()))
            wrong = (run := WithErrors(graph, errors)).outputs(run.run(sample, wanted=()))
            found[number] = replace(
                fault, alone_db=min(map(output_parts.least_sqnr, right[fault.sample], wrong), default=MAX_SQNR)
            )
    return found


def _errors(graph: Graph, faults: Iterable[Fault]) -> dict[str, torch.Tensor]:
    found = {}
    for fault in faults:
        own = [node.name for node in graph.calls if node.spec and not set(fault.ids).isdisjoint(node.origin)]
        if own and (seen := fault.mismatch) and seen.segment and seen.expected.shape == seen.actual.shape:
            found[own[-1]] = _error(seen)
    return found


def _error(seen: Mismatch) -> torch.Tensor:
    error = seen.actual.double() - seen.expected.double()
    return error.masked_fill(metrics.difference(seen.expected, seen.actual) == 0, 0)
