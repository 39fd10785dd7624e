"""Injects a fault, measures it on the backend alone, and has opdrift diagnose the result."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from opdrift.core import job
from opdrift.core.report import Report
from opdrift.engine.diagnose import diagnose_program
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter
from opdrift.engine.diagnose.case import Case
from opdrift.engine.diagnose.reporting import with_diagnosis
from opdrift.engine.execute.host import HostExecutor
from opdrift.engine.execute.simulators import Simulators
from opdrift.engine.execute.trace import Tracer
from opdrift.engine.graph.ir import DELEGATE, Graph, Sample, resolved
from opdrift.engine.graph.operators import is_move, stem
from opdrift.engine.record.data import Partition, Recording

from .editors import Editor, Operator
from .faults import FAULTS, Fault
from .models import MASK
from .results import Accusation, Injected, Row
from .subject import Subject

_ACTIVATIONS = ("relu", "gelu")
_AT_A_TIE = {"gt": "ge", "ge": "gt", "lt": "le", "le": "lt"}


@dataclass(frozen=True)
class Place:
    partition: int
    operator: int
    blamed: tuple[str, ...]


def places(subject: Subject) -> dict[Fault, list[Place]]:
    """Where each fault can go."""
    found: dict[Fault, list[Place]] = {}
    for partition in subject.recording.partitions:
        editor = subject.editor(partition.index)
        for index, operator in enumerate(editor.operators):
            for fault in FAULTS:
                if fault.fits(operator) and (blamed := _blamed(subject.recording, editor, operator, fault)):
                    found.setdefault(fault, []).append(Place(partition.index, index, blamed))
    return {fault: found[fault] for fault in FAULTS if fault in found}


def _blamed(recording: Recording, editor: Editor, operator: Operator, fault: Fault) -> tuple[str, ...]:
    """Of the operators that a backend fused, the one that the fault belongs to."""
    kinds = {name: stem(recording.sites[name].op) for name in operator.ids}
    if fault.kind == "activation":
        return tuple(name for name in kinds if kinds[name] in _ACTIVATIONS)[:1]
    if operator.permutation is None or not operator.ids:
        return operator.ids[:1]
    # Passes merge the model's transpositions with their own, and keep the tag of any.
    makers = {other.output: other for other in editor.operators}
    source = operator
    while source.name.lower().endswith(("transpose", "reshape")) and source.inputs[0] in makers:
        source = makers[source.inputs[0]]
    return tuple(dict.fromkeys((operator.ids[0], *_transpositions_after(recording.exported, source.ids[:1]))))


def _transpositions_after(exported: Graph, names: Iterable[str]) -> Iterator[str]:
    for reader in (reader for name in names for reader in exported.readers[name] if is_move(reader.target)):
        if stem(reader.target) in ("transpose", "permute"):
            yield reader.name
        yield from _transpositions_after(exported, [reader.name])


def inject(
    subject: Subject, fault: Fault, place: Place, sample: Sample, random: np.random.Generator
) -> tuple[Injected, Partition]:
    healthy, broken = subject.editor(place.partition), subject.editor(place.partition)
    what = fault.inject(broken.operators[place.operator], random)
    edited, inputs, last = broken.compiled(), _inputs(subject, place.partition, sample), _last_piece(healthy, place)
    before, after = (
        _values(editor.read(subject.backend, partition, inputs, editor.operators[last].output), editor.operators[last])
        for editor, partition in ((healthy, healthy.healthy), (broken, edited))
    )
    moved, grid = float((after - before).abs()[before > MASK / 2].max()), healthy.operators[last].grid
    largest = float(before.abs()[before > MASK / 2].max())
    size = round(moved / grid.scale, 2) if grid else round(100 * moved / largest, 3)
    name = healthy.operators[place.operator].name
    return Injected(fault.kind, what, place.blamed, name, size, "LSB" if grid else "%"), edited


def wrong_boundaries(recording: Recording) -> Iterator[tuple[Injected, Recording]]:
    """For each comparison, a model that asks for its sibling, with the lowering of the model as it is."""
    for node in recording.exported.calls:
        if other := _AT_A_TIE.get(own := stem(node.target)):
            changed = replace(node, target=node.target.replace(own, other, 1))
            graph = replace(recording.exported, nodes={**recording.exported.nodes, node.name: changed})
            injected = Injected("boundary", f"{other} computed as {own}", node.origin, own, 100, "%")
            yield injected, replace(recording, exported=graph, reference=graph)


def _inputs(subject: Subject, partition: int, sample: Sample) -> list[torch.Tensor]:
    graph = subject.recording.lowered
    (call,) = (node for node in graph.calls if node.target == DELEGATE and graph.constants[node.reads[0]] == partition)
    tracer = Tracer(subject.recording, Simulators(subject.backend), watched=False)
    earlier = [node for node in graph.ancestors(call.reads) if node.is_call]
    values = tracer.run_nodes(earlier, {graph.inputs[0].name: sample[0], **graph.constants})
    specs = subject.recording.partitions[partition].inputs
    return [spec.laid_out(value) for spec, value in zip(specs, resolved(call.args[1:], values), strict=True)]


def _last_piece(editor: Editor, place: Place) -> int:
    """The backend operator that gives the exported one's output, on the grid where its readers get it."""
    last = first = editor.operators[place.operator]
    reached = {first.output}
    for operator in editor.operators:
        same = operator.ids[:1] == first.ids[:1] or last.accumulates
        if same and not reached.isdisjoint(operator.inputs):
            reached.add(operator.output)
            if last.accumulates or (not operator.accumulates and (operator.grid or not last.grid)):
                last = operator
    readers = editor.readers(last)
    if not last.grid and len(readers) == 1 and readers[0].grid:
        last = readers[0]
    return editor.operators.index(last)


def _values(raw: torch.Tensor, operator: Operator) -> torch.Tensor:
    return (raw.double() - operator.grid.zero_point) * operator.grid.scale if operator.grid else raw.double()


def diagnose(subject: Subject, recording: Recording, sample: Sample) -> Report:
    """As `check` does, with its defaults. Nothing is lowered again, since that would not have the fault."""
    case = Case(recording, HostExecutor.of(subject.backend), [sample], job.Settings(subject.backend.recipe))
    blank = job.blank_report(job.Job(job.Subject(Path("model.py")), case.settings))
    with tempfile.TemporaryDirectory() as folder:
        evidence = ArtifactWriter(Path(folder))
        return with_diagnosis(blank, diagnose_program.diagnosed([case], [evidence])[0], recording, evidence)


def accusations(report: Report) -> tuple[Accusation, ...]:
    return tuple(Accusation(f.stage, tuple(node.id for node in f.nodes), f.summary) for f in report.findings)


def cumulative_table(report: Report) -> tuple[Row, ...]:
    """Each tensor of the backend against a whole run of the reference. Fused operators share a row."""
    rows: list[Row] = []
    latest = None
    for operator in (operator for operator in report.operators if operator.cumulative):
        if operator.cumulative is latest:
            rows[-1] = Row((*rows[-1].operators, operator.id), rows[-1].errors)
            continue
        latest = operator.cumulative
        errors = {"dB": -latest.sqnr_db, "relative": 10 ** (-latest.sqnr_db / 20), "largest": latest.error or 0}
        rows.append(Row((operator.id,), errors))
    return tuple(rows)
