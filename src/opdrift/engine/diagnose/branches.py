"""Branches and loop bodies that no sample enters: opdrift tries simple changes of a sample that do."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import torch

from opdrift.core.failure import Failure
from opdrift.core.isolation import Died
from opdrift.core.report import Gap
from opdrift.core.words import place
from opdrift.engine.diagnose import synthetic_samples
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.narrowing import bodies_called
from opdrift.engine.diagnose.synthetic_samples import SyntheticChecks
from opdrift.engine.graph.ir import Graph, Node, Sample

_CHANGES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "negated": lambda value: ~value if value.dtype == torch.bool else -value,
    "made positive": torch.abs,
    "made negative": lambda value: -value.abs(),
    "set to zero": torch.zeros_like,
    "set to one": torch.ones_like,
    "multiplied by 10": lambda value: value * 10,
    "multiplied by 1000": lambda value: value * 1000,
}


def exercised(case: Case, followed: Case, known: Sequence[Fault]) -> SyntheticChecks:
    """`followed` is the case as the calls were made, with their buffers."""
    graph, found = case.recording.exported, SyntheticChecks()
    if not (left := dict(_bodies(graph))):
        return found
    for sample in itertools.takewhile(lambda _: left, followed.samples):
        for body in bodies_called(followed.recording.exported, sample):
            left.pop(body, None)
    example = next(iter(case.samples))
    for change, sample in _changed(example) if case.executor.resizes else ():
        if (
            not left
            or not synthetic_samples.is_valid(case, sample)
            or not (new := left.keys() & bodies_called(graph, sample))
        ):
            continue
        case.progress("backend", "running a branch that no sample takes")
        where = f"It shows in a branch that no sample takes, on the first sample with {change}."
        with suppress(Died):
            faults = synthetic_samples.faults_on(case, sample, [*known, *found.faults], where)
            if isinstance(faults, Failure):
                ids = left[next(iter(new))].origin[-1:]
                faults = [Fault("runtime", ids, f"Fails: {faults.reason}", cause="crash", evidence=(where,))]
            found.faults += faults
            found.notes.append(f"To enter another branch, the first sample was also run with {change}.")
            left = {body: node for body, node in left.items() if body not in new}
    for node in dict.fromkeys(left.values()):
        site = case.recording.sites.get(node.origin[-1] if node.origin else "")
        at = f" at {place(site.source)}" if site and site.source else ""
        found.gaps.append(
            Gap(
                f"no sample enters a branch or loop{at}",
                "Give --inputs with a sample, or enough calls in a row, that does.",
            )
        )
    return found


def entered(graph: Graph, sample: Sample) -> frozenset[int]:
    """The numbers of the branches and loop bodies that the sample enters."""
    bodies = [body for body, _ in _bodies(graph)]
    called = bodies_called(graph, sample) if bodies else {}
    return frozenset(number for number, body in enumerate(bodies) if body in called)


def _bodies(graph: Graph) -> Iterator[tuple[Graph, Node]]:
    """Each with the operator that calls it."""
    for node in (node for node in graph.calls if node.name in graph.live):
        for body in (graph.constants.get(name) for name in node.reads):
            if isinstance(body, Graph):
                yield body, node
                yield from _bodies(body)


def _changed(sample: Sample) -> Iterable[tuple[str, Sample]]:
    for name, change in _CHANGES.items():
        for number, value in enumerate(sample):
            with suppress(RuntimeError):  # a change that its type does not have
                if isinstance(value, torch.Tensor) and (changed := change(value)).dtype == value.dtype:
                    yield f"input {number} {name}", (*sample[:number], changed, *sample[number + 1 :])
