"""The `export` stage: the eager module against its exported graph."""

import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from opdrift.core.report import MAX_SQNR, Source
from opdrift.core.thresholds import JITTER_MARGIN_DB, NARROW_ROUNDING_DB, NEVER_ROUNDING_DB, ROUNDING_DB
from opdrift.engine.diagnose import metrics
from opdrift.engine.diagnose.case import Fault, Mismatch
from opdrift.engine.diagnose.stages import parts
from opdrift.engine.diagnose.stages.randomness import Unseeded
from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import Graph, Node, Sample
from opdrift.engine.load.model import Eager, arguments
from opdrift.engine.record import sites, snapshot
from opdrift.engine.record.data import Site

_JITTERED_RUNS = 4


@dataclass(frozen=True)
class ExportResult:
    sites: Mapping[str, Site]
    sqnr_db: float | None = None
    """None where there was no eager module to compare with."""
    faults: tuple[Fault, ...] = ()
    notes: tuple[str, ...] = ()
    in_training: bool = False
    """Whether the graph is a training graph, of which later stages can say nothing."""


def check_export(eager: Eager | None, program: ExportedProgram, samples: Iterable[Sample]) -> ExportResult:
    graph = snapshot.of_program(program)
    graph = replace(graph, nodes={name: replace(node, origin=(name,)) for name, node in graph.nodes.items()})
    return check_graph(eager, graph, sites.of_program(program), lambda sample: arguments(program, sample), samples)


def check_graph(
    eager: Eager | None,
    graph: Graph,
    found: Mapping[str, Site],
    nested: Callable[[Sample], tuple[tuple[Any, ...], dict[str, Any]]],
    samples: Iterable[Sample],
) -> ExportResult:
    """`nested` makes the module's arguments of a sample."""
    if training := [node.origin[-1] for node in graph.calls if operators.in_training_mode(node)]:
        summary = "Exported in training mode, so it is random or uses batch statistics. Call `.eval()` on the model."
        more = (f"{len(training) - 1} later operator(s) are in training mode too.",) if training[1:] else ()
        first = Fault("export", (training[0],), summary, cause="training-mode", evidence=more)
        return ExportResult(found, faults=(first,), in_training=True)
    if eager is None:
        return ExportResult(found)
    notes: tuple[str, ...] = ()
    if any(module.training for module in eager.module.modules()):
        notes = ("The model is in training mode. No operator of its graph has that flag, but call `.eval()`.",)
    worst, fault = MAX_SQNR, None
    for index, sample in enumerate(samples):
        interpreter = Unseeded(graph)
        with torch.random.fork_rng(devices=[]):
            values = interpreter.run(sample, wanted=())
        lines = _LineLog()
        expected = pytree.tree_leaves(eager.call(*nested(sample), f"sample {index}"))
        for number, (wanted, actual) in enumerate(zip(expected, interpreter.outputs(values), strict=True)):
            sqnr = metrics.sqnr(wanted, actual)
            if hidden := _same(wanted, actual) and parts.worst_part(wanted, actual, NEVER_ROUNDING_DB):
                sqnr = hidden[1]
            if (
                sqnr < worst
                and (hidden or not _same(wanted, actual))
                and not _is_rounding(graph, sample, number, actual, sqnr)
            ):
                args, kwargs = nested(sample)
                with lines:
                    eager.call(args, kwargs, f"sample {index}")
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
                    evidence=(f"{name.capitalize()} of the exported graph {_keeps(wanted, actual, sqnr)}.",),
                )
            worst = min(worst, sqnr)
    return ExportResult(found, worst, (fault,) if fault else (), notes)


def _keeps(wanted: torch.Tensor, actual: torch.Tensor, sqnr: float) -> str:
    found = metrics.unlike(wanted, actual)
    return f"has {found.actual} where the model {found.expected}" if found else f"keeps {sqnr:.1f} dB of the model's"


def _same(expected: Any, actual: Any) -> bool:
    """Both sides run the same kernels, up to fused fast paths."""
    dtype = str(metrics.as_tensor(expected).dtype).removeprefix("torch.")
    return metrics.sqnr(expected, actual) >= NARROW_ROUNDING_DB.get(dtype, ROUNDING_DB)


def _is_rounding(graph: Graph, sample: Sample, output: int, actual: Any, sqnr: float) -> bool:
    """A deep model can magnify the last bits in which two kernels differ. How much is measured."""
    if sqnr < NEVER_ROUNDING_DB:
        return False
    jittered = _Jittered(graph)
    runs = (jittered.outputs(jittered.run(sample, wanted=()))[output] for _ in range(_JITTERED_RUNS))
    return any(sqnr >= metrics.sqnr(actual, result) - JITTER_MARGIN_DB for result in runs)


class _Jittered(Interpreter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._random = torch.Generator().manual_seed(0)

    def keep(self, node: Node, value: Any) -> Any:
        fresh = operators.is_computing(node, self.graph) and not operators.is_view(node.target)
        if not (fresh and isinstance(value, torch.Tensor) and value.is_floating_point()) or operators.is_move(
            node.target
        ):
            return value
        return value * (1 + torch.randn(value.shape, generator=self._random) * torch.finfo(value.dtype).eps).to(
            value.dtype
        )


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
