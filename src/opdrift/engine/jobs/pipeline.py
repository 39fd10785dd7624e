"""The one pipeline: the subject's methods are lowered, executed and diagnosed.

`check`, `run`, `compare`, `ingest`, `sweep`, the pytest fixture and the proof of a fix differ only in their route.
"""

import shutil
import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from operator import length_hint
from pathlib import Path
from typing import Any

import torch

from opdrift.core import methods, targets, worker
from opdrift.core.errors import BadInput, DeviceFailed
from opdrift.core.failure import Clue
from opdrift.core.job import Job, Route
from opdrift.core.progress import Progress, tell
from opdrift.core.recipe import Tolerances
from opdrift.core.report import Gap, Report, lacking, noted
from opdrift.core.thresholds import PROGRAM_DB
from opdrift.engine.diagnose import diagnose_program, goal, reporting
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.float_outputs import FloatOutputs, UnlikeTheModel
from opdrift.engine.diagnose.output_judge import Precision
from opdrift.engine.diagnose.outputs import device_outputs
from opdrift.engine.diagnose.outputs.device_outputs import Comparison
from opdrift.engine.execute import board
from opdrift.engine.execute.devices import executing
from opdrift.engine.execute.remote import Remote, data_file
from opdrift.engine.graph.ir import Graph
from opdrift.engine.jobs import kit, method_loading, script
from opdrift.engine.jobs.method_loading import Method
from opdrift.engine.lower.lowerer import Lowered
from opdrift.engine.protocol import Arithmetic, Device
from opdrift.engine.record import provenance
from opdrift.engine.record.pte import with_first

_ON_DEVICE = "The simulator is right, so the operators were compared once more, on the device's own tensors."
_UNKNOWN_PRECISION = Gap(
    "the program's precision is not known, and only quantization would explain its error",
    f"Give --min-sqnr {Tolerances.min_sqnr:g} if it is quantized, {PROGRAM_DB['fp16']:g} for float16, "
    f"or {PROGRAM_DB['fp32']:g} for float32.",
)


@dataclass(frozen=True)
class _Built:
    """A method on its way through the pipeline."""

    method: Method
    report: Report
    """Up to the `export` stage."""
    fitted: board.Fitted | None = None
    lowered: Lowered | None = None
    device: Device | None = None


Source = Callable[[Job, Route, Progress], Generator[Method, None, None]]


def diagnose(job: Job, route: Route, progress: Progress, source: Source | None = None) -> Report:
    source = source or (script.methods if route.captured else kit.methods if route.dumps else method_loading.methods)
    own = _as_on_board(job, route)
    with ExitStack() as devices:
        with closing(source(own, route, progress)) as each:
            built = [_built(job, route, progress, method, devices) for method in each]
        reports = _executed(own, route, progress, built)
    judged = (_with_board(job, route, progress, *pair) for pair in zip(built, reports, strict=True))
    report, asked_for = methods.merged(list(judged)), route.board.method if route.board else None
    return replace(report, outputs=tuple(sorted(report.outputs, key=lambda output: output.method != asked_for)))


def _as_on_board(job: Job, route: Route) -> Job:
    """The calls must be those that the board makes."""
    return job.with_settings(sequence=False) if route.board and route.board.resets_state else job


def _built(job: Job, route: Route, progress: Progress, method: Method, devices: ExitStack) -> _Built:
    built = _Built(method, reporting.with_export(method.report, method.export, method.name, method.evidence))
    tell(progress, built.report.findings)
    if method.export.in_training:
        return built
    if route.board and method.loaded and board.stands_for(job, route.board, method.loaded):
        built = replace(built, fitted=board.Fitted(job, route.board, method.loaded))
    if route.until == "export":
        return built
    if route.until != "quantize":
        progress("export", "looking for the device")
        built = replace(built, device=method.device or devices.enter_context(method.lowerer.backend.device()))
    try:
        return replace(built, lowered=method.lowerer.whole(progress, route.until))
    except Exception as error:
        Clue(method.name, provenance.at_work(error)).attach(error)
        for name, content in method.lowerer.backend.salvaged().items():
            method.evidence.artifact(name, content)
        raise


def _executed(
    job: Job,
    route: Route,
    progress: Progress,
    built: Sequence[_Built],
    known: Mapping[int, Sequence[Any]] | None = None,
) -> list[Report]:
    """Each method's report. `known` has the outputs that the job's runner has given already."""
    reports = [each.report for each in built]
    ready = {n: _case(job, route, progress, each, each.lowered, known) for n, each in enumerate(built) if each.lowered}
    if not ready:
        return reports
    cases = method_loading.in_turn([case for case, _ in ready.values()])

    def confirmed(faults: list[list[Fault]]) -> None:
        """What follows can take minutes. A trial, and a check after a failure, tell the user nothing by themselves."""
        found = [
            f.finding(c.recording.method, c.recording.sites, None)
            for c, own in zip(cases, faults, strict=True)
            for f in own
        ]
        if found and route.narrows and route.watched and route.until == "runtime":
            report = lacking(next(iter(ready.values()))[1], Gap("the check was interrupted", "Run it again."))
            tell(progress, found)
            worker.so_far(replace(report, verdict="diverged", findings=(*report.findings, *found)))

    try:
        diagnoses = diagnose_program.diagnosed(cases, [built[number].method.evidence for number in ready], confirmed)
    except UnlikeTheModel:
        return _executed(job, route, progress, list(map(_with_whole_export, built)), known)
    except DeviceFailed as failure:
        return [reporting.with_failure(next(iter(ready.values()))[1], failure), *reports[1:]]
    for (number, (_, report)), case, diagnosis in zip(ready.items(), cases, diagnoses, strict=True):
        report = reporting.with_diagnosis(report, diagnosis, case.recording, built[number].method.evidence)
        reports[number] = _with_runner(route, built[number], case, report)
    return reports


def _with_whole_export(built: _Built) -> _Built:
    if built.method.whole_export is None:
        return built
    method = replace(built.method, export=built.method.whole_export())
    report = reporting.with_export(method.report, method.export, method.name, method.evidence)
    return replace(built, method=method, report=report)


def _case(
    job: Job,
    route: Route,
    progress: Progress,
    built: _Built,
    lowered: Lowered,
    known: Mapping[int, Sequence[Any]] | None,
) -> tuple[Case, Report]:
    method, evidence, lowerer = built.method, built.method.evidence, built.method.lowerer
    remote = None if route.board else Remote.of_job(job)
    executor, recording = executing(lowered, route, None if remote else built.device, remote, known)
    # A script's methods share one .pte.
    if recording.pte is not None and lowered.backend.ships and not (route.captured and evidence.prefix):
        evidence.artifact("model.pte", recording.pte)
        for name, content in recording.data:
            evidence.artifact(data_file(name), content)
    for partition in lowered.recording.partitions:
        for suffix, content in executor.simulators.backend_of(partition).artifacts(partition, recording.sites).items():
            evidence.artifact(f"partition-{partition.index}{suffix}", content)
    report = noted(built.report, *method_loading.calibration_notes(job, recording) if method.loaded else ())
    settings, text = replace(job.settings, decode=0), None
    if not evidence.prefix:
        text = job.subject.text
        settings = goal.with_default(job.settings, recording, text, method.export.original is not None)
    report = replace(
        report,
        settings=settings.stored(),
        executed_on=executor.name,
        on_device=bool(remote) or not executor.runs_pieces,
        cached=lowered.cached,
        notes=tuple(n for n in report.notes if not remote or n not in targets.find(job.recipe.target).simulator_notes),
        scripted=lowerer.scripted,
    )
    own = job.with_subject(method=method.name)
    case = Case(
        recording,
        executor,
        method.samples,
        settings,
        lowerer if route.narrows and lowerer.lowers_pieces and executor.runs_pieces else None,
        job.workspace.experiment_seconds,
        progress,
        method.as_fed,
        method.stand_ins,
        route.until,
        method.loaded.calibration if method.loaded and job.recipe.calibration else None,
        goal.means_of(job.subject),
        advises=route.narrows,
        side_by_side=job.workspace.side_by_side,
        turns=method.turns,
        original=method.export.original,
        added_calls=report.added_calls,
        text=text,
        floats=method.export.floats or FloatOutputs.of(own, recording.exported, length_hint(method.samples), False),
    )
    if evidence.gatherer and _runner(route, built, case) and not (case.turns and recording.exported.state):
        evidence.gatherer.from_simulator = False
    return case, report


def _runner(route: Route, built: _Built, case: Case) -> Device | None:
    """A vendor's runner that is part of the target, and shows only the outputs."""
    device, whole = built.device, case.recording.pte and route.until == "runtime"
    return device if whole and device and not device.shows_tensors and not case.executor.remote else None


def _with_runner(route: Route, built: _Built, case: Case, report: Report) -> Report:
    if (runner := _runner(route, built, case)) is None:
        return report
    recording, graph = case.recording, case.recording.exported
    if case.turns and recording.exported.state:
        return lacking(report, diagnose_program.no_state(runner.name))
    runner.load(replace(recording, pte=with_first(recording.pte or b"", recording.method)), case.samples)
    exchange = board.exchange_of(graph, next(iter(case.samples)))
    precision = Precision.of(recording.reference, case.executor.simulators.arithmetic)
    comparison = Comparison(
        recording.method, graph, case.samples, precision, case.tolerances, runner, exchange, "target", None,
        recording.reference,
    )  # fmt: skip
    return device_outputs.judged(report, comparison, built.method.evidence, case.progress)


def _with_board(job: Job, route: Route, progress: Progress, built: _Built, report: Report) -> Report:
    if (fitted := built.fitted) is None:
        return report
    method, pte, given = built.method, fitted.pte, built.lowered.recording.reference if built.lowered else None
    if pte:
        shutil.copyfile(pte.file, job.folder / "artifacts/compared.pte")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            device = fitted.device(method.evidence.path("model.pte"), Path(scratch), progress)
        except DeviceFailed as failure:
            return reporting.with_failure(report, failure)
        tolerances, precision = job.settings.tolerances, _precision(fitted, built.lowered)
        before = report if tolerances.min_sqnr_given else noted(report, _limit_note(precision.limit(tolerances)))
        if given is None:
            before = replace(
                before,
                executed_on="board" if fitted.on_board else "ExecuTorch runtime on this machine",
                on_device=True,
                size_bytes=pte.file.stat().st_size if pte else None,
                tolerances=replace(tolerances, min_sqnr=precision.limit(tolerances)),
            )
        own_build = not pte or bool(built.lowered and built.lowered.recording.pte == pte.file.read_bytes())
        comparison = Comparison(
            method.name, fitted.graph, method.samples, precision, tolerances, device, fitted.exchange, "board",
            fitted.host if fitted.on_board else None, given, fitted.consecutive, own_build,
        )  # fmt: skip
        judged = device_outputs.judged(before, comparison, method.evidence, progress)
    # A cause, such as swapped outputs, is in how the data travels, and so in no operator.
    unexplained = any(finding.cause in (None, "constant") for finding in judged.findings[len(report.findings) :])
    if built.lowered and job.workspace.runner and unexplained and judged.verdict != "error":
        judged = _probed(_as_on_board(job, route), route, progress, built, judged, report)
    if route.board and route.board.resets_state and fitted.graph.state and job.settings.sequence is not False:
        judged = lacking(judged, diagnose_program.no_state("board"))
    kept = min((output.sqnr_db for output in judged.outputs if not output.unlike), default=PROGRAM_DB["fp32"])
    unknown = fitted.precision is None and not tolerances.min_sqnr_given and kept < PROGRAM_DB["fp32"]
    return lacking(judged, _UNKNOWN_PRECISION) if unknown else judged


def _precision(fitted: board.Fitted, lowered: Lowered | None) -> Precision:
    """A program may be coarser than its name says, if the model itself is in a narrow float or quantized."""
    graph: Graph = lowered.recording.reference if lowered and not fitted.pte else fitted.graph
    floats = {"fp32": torch.float32, "fp16": torch.float16}.get(fitted.precision or "")
    own = Precision.of(graph, Arithmetic(floats))
    return own if floats or own.floats is None else Precision(None)


def _limit_note(limit: float) -> str:
    why = "The program is not quantized, so each" if limit > Tolerances.min_sqnr else "Each"
    return f"{why} output must keep {limit:g} dB. --min-sqnr sets another limit."


def _probed(job: Job, route: Route, progress: Progress, built: _Built, judged: Report, simulated: Report) -> Report:
    """The check on the board's own tensors, if that names an operator which the simulator's did not."""
    assert built.lowered is not None
    evidence, known = built.method.evidence, {}
    for index in (
        ()
        if (route.board and route.board.pte) or (built.fitted and built.fitted.consecutive)
        else range(judged.samples)
    ):
        kept = evidence.kept(f"sample-{index}")
        known[index] = [kept.get(f"output.{n}.board") for n in range(len(built.lowered.recording.reference.outputs))]
    with tempfile.TemporaryDirectory() as folder:
        aside = replace(built.method, evidence=replace(evidence, folder=Path(folder), gatherer=None))
        try:
            again = replace(built, method=aside, device=None)
            (found,) = _executed(job, replace(route, board=None), progress, [again], known)
        except BadInput as error:
            return noted(judged, f"The device's tensors could not be probed. {error}")
        if found.verdict == "error":
            return noted(judged, f"The device's tensors could not be probed. {found.findings[0].summary}")
        before = {finding.nodes for finding in simulated.findings}
        if not any(finding.nodes and finding.nodes not in before for finding in found.findings):
            own = " in opdrift's own lowering" if route.board and route.board.pte else ""
            compared = f"{found.coverage.compared} of {found.coverage.operators} operators"
            return noted(judged, f"On the device's own tensors, {compared} were compared{own}, and none is wrong.")
        for stale in evidence.folder.glob(f"tensors/{evidence.prefix}finding-*"):
            if int(stale.stem.rpartition("-")[2]) > len(built.report.findings):
                stale.unlink()
        shutil.copytree(folder, evidence.folder, dirs_exist_ok=True)
    return noted(found, _ON_DEVICE if not simulated.findings else _ON_DEVICE.replace("is right", "has another error"))
