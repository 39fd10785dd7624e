"""The `export` stage: the eager module against its exported graph."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from operator import length_hint
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from opdrift.core import targets
from opdrift.core.isolation import mapped
from opdrift.core.job import Job
from opdrift.core.progress import Pace, Progress, quietly
from opdrift.core.report import MAX_SQNR, Gap, Source
from opdrift.core.thresholds import NARROW_ROUNDING_DB, NEVER_ROUNDING_DB, ROUNDING_DB
from opdrift.core.words import counted
from opdrift.engine.diagnose import output_parts, randomness
from opdrift.engine.diagnose.case import Fault, Mismatch, Original
from opdrift.engine.diagnose.float_outputs import FloatOutputs
from opdrift.engine.diagnose.randomness import Unseeded
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import Graph, Sample, digest, initial_state
from opdrift.engine.load import copies
from opdrift.engine.load.model import Eager, arguments
from opdrift.engine.load.samples import picked
from opdrift.engine.record import sites, snapshot
from opdrift.engine.record.data import Site

_ALWAYS_COMPARED = 4


@dataclass(frozen=True)
class ExportResult:
    sites: Mapping[str, Site]
    sqnr_db: float | None = None
    """None where there was no eager module to compare with."""
    faults: tuple[Fault, ...] = ()
    notes: tuple[str, ...] = ()
    in_training: bool = False
    """Whether the graph is a training graph, of which later stages can say nothing."""
    gaps: tuple[Gap, ...] = ()
    original: Original | None = None
    floats: FloatOutputs | None = None
    """The module's outputs for all samples, if the graph was compared only on some."""


def check_export(
    job: Job,
    eager: Eager | None,
    program: ExportedProgram,
    samples: Iterable[Sample],
    progress: Progress = quietly,
    forks: int = 0,
) -> ExportResult:
    """Of a large set the graph runs only a few samples here, if the job has a folder for the module's outputs.

    Their digests choose them, and not their order. The watched samples follow later. The target's outputs are judged
    against the module's on all samples, so a difference that harms an output is not missed.
    """
    graph, found = snapshot.of_program(program), sites.of_program(program)
    graph = replace(graph, nodes={name: replace(node, origin=(name,)) for name, node in graph.nodes.items()})
    if (training := training_mode(graph, found)) or eager is None:
        return training or ExportResult(found)
    count, nested, sequence = length_hint(samples), partial(arguments, program), job.settings.sequence
    pace = Pace(progress, "export", "running PyTorch", count)
    # A halved model is judged against its graph in float32.
    if not targets.halves_model(job.recipe) and (floats := FloatOutputs.of(job, graph, count, of_module=True)):
        own = replace(eager, module=copies.in_eval(eager.module))
        before = _attributes(own)

        def digest_if_stateless(call: tuple[int, Sample]) -> bytes | None:
            index, state = call[0], dict[str, torch.Tensor]()
            floats.get(index, lambda: pytree.tree_leaves(own.call(*nested(call[1]), f"sample {index}", state)))
            return digest(call[1]) if not state and _attributes(own) == before else None

        with closing(mapped(digest_if_stateless, enumerate(samples), forks)) as results:
            digests = itertools.takewhile(
                lambda each: isinstance(each, bytes), (each for _, each in pace.over(results))
            )
            ranked = sorted((each, index) for index, each in enumerate(digests))
        if len(ranked) == count:
            few = [sample for _, sample in picked(samples, {index for _, index in ranked[:_ALWAYS_COMPARED]})]
            if not (result := check_graph(eager, graph, found, nested, few, sequence)).faults:
                return replace(result, floats=floats)
    return check_graph(eager, graph, found, nested, pace.over(samples), sequence)


def training_mode(graph: Graph, found: Mapping[str, Site]) -> ExportResult | None:
    if not (training := [node.origin[-1] for node in graph.calls if operators.in_training_mode(node)]):
        return None
    summary = "Exported in training mode, so it is random or uses batch statistics. Call `.eval()` on the model."
    more = (f"{len(training) - 1} later operator(s) are in training mode too.",) if training[1:] else ()
    first = Fault("export", (training[0],), summary, cause="training-mode", evidence=more)
    return ExportResult(found, faults=(first,), in_training=True)


def check_graph(
    given: Eager,
    graph: Graph,
    found: Mapping[str, Site],
    nested: Callable[[Sample], tuple[tuple[Any, ...], dict[str, Any]]],
    samples: Iterable[Sample],
    sequence: bool | None,
    loads: Collection[int] = (),
) -> ExportResult:
    """`nested` makes the module's arguments of a sample. Unless `sequence` is false, each side carries its state.

    `loads` are the samples before which the state is reset.
    """
    eager = replace(given, module=copies.in_eval(given.module))
    advice = () if eager.module is given.module else ("The model was exported in training mode. Call `.eval()` on it.",)
    worst, fault, initial = MAX_SQNR, None, initial_state(graph)
    first = interpreter = Unseeded(graph)
    state = dict(initial)
    for index, sample in enumerate(samples if sequence is False else _until_read(eager, graph, samples, state)):
        if sequence is False or index in loads:
            interpreter = first
            state.clear()
            state.update(initial)
        lines, before, graph = _LineLog(), dict(state), interpreter.graph
        # The module goes first: a sample that it rejects is bad input, and no fault of the export.
        with torch.random.fork_rng(devices=[]):
            expected = pytree.tree_leaves(eager.call(*nested(sample), f"sample {index}", state))
        values = interpreter.run(sample, wanted=())
        if len(expected) != len(graph.outputs):
            summary = f"The model returns {counted(len(expected), 'output')}, and its graph {len(graph.outputs)}."
            return ExportResult(found, -MAX_SQNR, (Fault("export", (), summary, sample=index),))
        for number, (wanted, actual) in enumerate(zip(expected, interpreter.outputs(values), strict=True)):
            sqnr = metrics.sqnr(wanted, actual)
            if hidden := _same(wanted, actual) and output_parts.worst_part(wanted, actual, NEVER_ROUNDING_DB):
                sqnr = hidden[1]
            if (
                sqnr < worst
                and (hidden or not _same(wanted, actual))
                and not (sqnr >= NEVER_ROUNDING_DB and randomness.is_rounding(graph, sample, number, sqnr))
            ):
                args, kwargs = nested(sample)
                with lines:
                    eager.call(args, kwargs, f"sample {index}", dict(before))
                with torch.random.fork_rng(devices=[]):
                    values = interpreter.run(sample)
                wanted, actual = metrics.as_tensor(wanted), metrics.as_tensor(actual)
                name = hidden[0].name.format(number) if hidden else f"output {number}"
                comparable = wanted.shape == actual.shape
                fault = replace(
                    _locate(graph, values, found, lines.runs),
                    deviation=metrics.distance(wanted, actual) if comparable else None,
                    sample=index,
                    mismatch=Mismatch(wanted, actual),
                    evidence=(f"{name.capitalize()} of the exported graph {_keeps(wanted, actual, sqnr)}.", *advice),
                )
            worst = min(worst, sqnr)
        interpreter = Unseeded(interpreter.after(values))
    return ExportResult(found, worst, (fault,) if fault else ())


def _until_read(eager: Eager, graph: Graph, samples: Iterable[Sample], state: Mapping[str, Any]) -> Iterator[Sample]:
    """The samples, and the last once more if the module has kept something of them that the graph has no buffer for."""
    before, sample = _attributes(eager), ()
    for sample in samples:
        yield sample
    if _attributes(eager) != before or (state and not graph.state):
        yield sample


def _attributes(eager: Eager) -> list[object]:
    children = eager.module.modules()
    return [{n: v for n, v in copies.plain_state(each).items() if n not in each._buffers} for each in children]


def differs(wanted: Any, actual: Any) -> bool:
    """Whether an output of the graph may be a fault of this stage."""
    return not _same(wanted, actual) or output_parts.worst_part(wanted, actual, NEVER_ROUNDING_DB) is not None


def _keeps(wanted: torch.Tensor, actual: torch.Tensor, sqnr: float) -> str:
    found = metrics.unlike(wanted, actual)
    return f"has {found.actual} where the model {found.expected}" if found else f"keeps {sqnr:.1f} dB of the model's"


def _same(expected: Any, actual: Any) -> bool:
    """Both sides run the same kernels, up to fused fast paths."""
    dtype = str(metrics.as_tensor(expected).dtype).removeprefix("torch.")
    return metrics.sqnr(expected, actual) >= NARROW_ROUNDING_DB.get(dtype, ROUNDING_DB)


class _LineLog(TorchFunctionMode):
    """The tensors that each stretch of calls from one source line gave."""

    def __init__(self) -> None:
        super().__init__()
        self.runs: list[tuple[Source, list[torch.Tensor]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        frame: Any = sys._getframe()
        while frame and not sites.is_users(frame.f_code.co_filename):
            frame = None if frame.f_code is Eager.call.__code__ else frame.f_back
        tensors = [leaf.detach().clone() for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if frame and tensors:
            line = sites.source(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
            if not self.runs or self.runs[-1][0] != line:
                self.runs.append((line, []))
            self.runs[-1][1].extend(tensors)
        return result


def _locate(
    graph: Graph, values: Values, found: Mapping[str, Site], runs: list[tuple[Source, list[torch.Tensor]]]
) -> Fault:
    """Walk both runs line by line, up to the first line on which they part."""
    calls = [node for node in graph.calls if node.origin and isinstance(values[node.name], torch.Tensor)]
    for line, group in itertools.groupby(calls, key=lambda node: found[node.origin[-1]].source):
        if line is None:
            continue
        last = list(group)[-1]
        at = next((i for i, (ran, _) in enumerate(runs) if (ran.file, ran.line) == (line.file, line.line)), None)
        if at is None:
            summary = "The exported graph has this line, which the model does not run on this sample."
            return Fault("export", last.origin[-1:], summary)
        if not any(_same(tensor, values[last.name]) for tensor in runs[at][1]):
            if at:
                break
            return Fault("export", last.origin[-1:], "Gives another result in the exported graph than in the model.")
        runs = runs[at + 1 :]
    if runs:
        return Fault("export", (), "The model runs this line, which the exported graph lacks.", source=(runs[0][0],))
    return Fault("export", (), "The exported graph gives other outputs than the model, and no line shows why.")
