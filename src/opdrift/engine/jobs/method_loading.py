"""A method that is ready for the pipeline, and how a model file or a .pt2 becomes such methods."""

import pickle
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from opdrift.core import worker
from opdrift.core.errors import one_line
from opdrift.core.job import Job, Route, blank_report
from opdrift.core.progress import Progress
from opdrift.core.recipe import Quantization
from opdrift.core.report import Report, noted
from opdrift.core.targets import Option
from opdrift.engine.capture import handover
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter, Gatherer
from opdrift.engine.diagnose.case import Case
from opdrift.engine.diagnose.stages.export import ExportResult, check_export
from opdrift.engine.execute import board
from opdrift.engine.graph.ir import Sample
from opdrift.engine.load import archive, order
from opdrift.engine.load.order import Turn
from opdrift.engine.load.subject import Loaded, each_method, load
from opdrift.engine.lower.lowerer import Lowerer, RecipeLowerer
from opdrift.engine.protocol import Device
from opdrift.engine.record import snapshot
from opdrift.engine.record.data import Recording

_NOT_SHARED = (
    "`check` lowers each method on its own, so the recipe's `share_buffers` has no effect here. "
    "`compile` writes one program with it, and `run` checks a script that does."
)


@dataclass(frozen=True)
class Method:
    """One method of the subject, with its `export` stage checked and its program in the bundle."""

    name: str
    report: Report
    """Blank, but for what loading had to note."""
    samples: Iterable[Sample]
    export: ExportResult
    lowerer: Lowerer
    evidence: ArtifactWriter
    loaded: Loaded | None = None
    """None where it was lowered earlier."""
    device: Device | None = None
    """One that has run it already."""
    as_fed: bool = False
    stand_ins: frozenset[int] = frozenset()
    """These two are those of `Case`."""
    calibration: Iterable[Sample] = ()
    """What a script calibrated on, as far as that was kept."""
    turns: tuple[Turn, ...] = ()
    """The order of a script's calls."""
    whole_export: Callable[[], ExportResult] | None = None
    """Checks the `export` stage on all samples."""


def methods(job: Job, route: Route, progress: Progress) -> Generator[Method, None, None]:
    with closing(each_method(job, progress)) as each:
        for position, (own, loaded) in enumerate(each):
            judged = route.board and board.stands_for(job, route.board, loaded)
            if route.until != "export" or not route.board:
                own = own.with_workspace(shared=None) if route.board else own  # a board is judged against the graph
                yield prepared(own, loaded, position, progress, dumping=Option.DEVICE in job.recipe.options)
            elif judged:
                yield prepared(own.with_workspace(shared=None), loaded, 0, progress, dumping=False)


def prepared(job: Job, loaded: Loaded, position: int, progress: Progress, dumping: bool) -> Method:
    """Check the `export` stage and save the program, before lowering uses that up."""
    lowerer, handed_over = RecipeLowerer(job, loaded, dumping), job.subject.export_result
    added = len(loaded.samples) - loaded.count if isinstance(loaded.samples, list) else 0
    report = replace(blank_report(job), recipe=loaded.recipe, added_calls=added)
    if loaded.recipe.share_buffers:
        report = noted(report, _NOT_SHARED)
    gatherer = None
    if job.workspace.gather and not position:
        gatherer = Gatherer(job.folder, snapshot.of_program(loaded.program), loaded.samples, loaded.calibration)
    evidence = ArtifactWriter.of(job.workspace, position, loaded.method, gatherer)
    progress("export", "comparing the exported graph with the model")
    if handed_over:
        export: ExportResult = pickle.loads(handed_over.read_bytes())
    else:
        forks = job.workspace.side_by_side if job.workspace.side_by_side > 1 else 0
        export = check_export(job, loaded.eager, loaded.program, loaded.samples, progress, forks)
    try:
        evidence.program(job.subject.model if handed_over else loaded.program)
    except archive.UNSAVABLE as error:
        report = noted(report, f"The exported program was not saved: {one_line(error)}")
    whole = partial(_whole_export, job, progress) if export.floats else None
    return Method(loaded.method, report, loaded.samples, export, lowerer, evidence, loaded, whole_export=whole)


def _whole_export(job: Job, progress: Progress) -> ExportResult:
    """The module is needed again: from its file, or in the caller's process."""
    if file := job.subject.export_result:
        result: ExportResult = pickle.loads(worker.in_caller(handover.whole_export, file))
        return result
    with load(job, progress) as loaded:
        return check_export(job.with_workspace(shared=None), loaded.eager, loaded.program, loaded.samples, progress)


def in_turn(cases: Sequence[Case]) -> list[Case]:
    """The cases with an order for their calls, if these are consecutive and no script has given one."""
    stateful = any(case.recording.exported.state for case in cases)
    if any(case.turns for case in cases) or not cases[0].settings.consecutive(stateful):
        return list(cases)
    written = {path for case in cases for path in case.recording.exported.paths.values()}
    counts, padded = {}, []
    for case in cases:
        graph, count = case.recording.exported, sum(1 for _ in case.samples)
        # A method that only reads a buffer was loaded as one without state.
        if not graph.state and count < order.calls_needed(len(cases)) and written & {p for _, p in graph.stored}:
            samples = order.padded(graph, list(case.samples), order.calls_needed(len(cases)))
            added, count = frozenset(range(count, len(samples))), len(samples)
            case = replace(case, samples=samples, stand_ins=added, added_calls=len(added))
        counts[case.recording.method] = count
        padded.append(case)
    # A language model's calls follow from its prompt, so no other method may come between them.
    turns = order.apart(counts) if cases[0].settings.decode else order.in_turn(counts)
    return [replace(case, turns=turns[case.recording.method]) for case in padded]


def calibration_notes(job: Job, recording: Recording) -> list[str]:
    own = job.recipe.quantization
    calibrated = not job.recipe.weights and (own.scheme == "static" or own != Quantization(own.scheme))
    if recording.reference is recording.exported or job.subject.calibration is not None or not calibrated:
        return []
    return ["The samples also calibrated the quantizer, which flatters it. Give other data with --calibration."]


def left_out_notes(loaded: Loaded) -> list[str]:
    """For work that covers one method."""
    return [f"Only `forward` is in it, and not {', '.join(loaded.others)} of ModelMethods."] if loaded.others else []
