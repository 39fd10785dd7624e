"""The one pipeline: each method of the subject is lowered, executed and diagnosed.

`check`, `run`, `compare`, `ingest`, `sweep`, the pytest fixture and the proof of a fix differ only in their route.
"""

import shutil
import tempfile
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from opdrift.core import methods
from opdrift.core.errors import BadInput, DeviceFailed
from opdrift.core.isolation import Progress
from opdrift.core.job import Job, Route
from opdrift.core.recipe import Tolerances
from opdrift.core.report import Report, noted
from opdrift.core.targets import DEVICE_OPTION
from opdrift.core.thresholds import PROGRAM_DB
from opdrift.engine.diagnose import climbing, conclusion, goal
from opdrift.engine.diagnose.case import Case
from opdrift.engine.diagnose.outputs import judge
from opdrift.engine.diagnose.outputs.judge import Comparison
from opdrift.engine.execute import board
from opdrift.engine.execute.executor import for_lowering
from opdrift.engine.graph.ir import Graph
from opdrift.engine.jobs import kit, script, sources
from opdrift.engine.jobs.sources import Method
from opdrift.engine.protocol import Device


def diagnose(job: Job, route: Route, progress: Progress) -> Report:
    if DEVICE_OPTION in job.recipe.options and (job.settings.consecutive or job.settings.modules):
        raise BadInput(
            "--device runs each sample whole and from fresh state. Leave --sequence, --decode and --modules out."
        )
    source = script.methods if route.captured else kit.methods if route.dumps else sources.methods
    with closing(source(job, route, progress)) as each:
        report = methods.merged(list(map(partial(_diagnosed, job, route, progress), each)))
    asked_for = route.board.method if route.board else None
    return replace(report, outputs=tuple(sorted(report.outputs, key=lambda output: output.method != asked_for)))


def _diagnosed(job: Job, route: Route, progress: Progress, method: Method) -> Report:
    report = conclusion.with_export(method.report, method.export, method.name, method.evidence)
    if method.export.in_training:
        return report
    fitted, given = None, None
    if route.board and method.loaded and board.stands_for(job, route.board, method.loaded):
        fitted = board.Fitted(job, route.board, method.loaded)
    if route.until == "quantize":
        report, _ = _lowered_and_executed(job, route, progress, method, report, None)
    elif route.until != "export":
        progress("export", "looking for the device")
        with nullcontext(method.device) if method.device else method.lowerer.backend.device() as device:
            report, given = _lowered_and_executed(job, route, progress, method, report, device)
    return _with_board(job, progress, method, report, fitted, given) if fitted else report


def _lowered_and_executed(
    job: Job, route: Route, progress: Progress, method: Method, report: Report, device: Device | None
) -> tuple[Report, Graph]:
    """The report, and the graph that the backend was given."""
    evidence, lowerer = method.evidence, method.lowerer
    try:
        lowered = lowerer.whole(progress, route.until)
    except Exception:
        for name, content in lowerer.backend.salvaged().items():
            evidence.artifact(name, content)
        raise
    executor, recording = for_lowering(lowered, route, device)
    # A script's methods share one .pte.
    if recording.pte is not None and not (route.captured and evidence.prefix):
        evidence.artifact("model.pte", recording.pte)
    for partition in lowered.recording.partitions:
        for suffix, content in executor.backend_of(partition).artifacts(partition, recording.sites).items():
            evidence.artifact(f"partition-{partition.index}{suffix}", content)
    report = noted(report, *sources.calibration_notes(job, recording) if method.loaded else ())
    report = replace(
        report,
        executed_on=executor.name,
        on_device=bool(executor.device),
        cached=lowered.cached,
        scripted=lowerer.scripted,
    )
    whole = recording.pte and route.until == "runtime" and not job.settings.consecutive
    runner = device if whole and not executor.device else None
    if runner and evidence.gatherer:
        evidence.gatherer.from_simulator = False
    # A piece would run on the simulator, which says nothing about a device.
    narrows = route.narrows and lowerer.lowers_pieces and not executor.device
    case = Case(
        recording,
        executor,
        method.samples,
        job.settings,
        lowerer if narrows else None,
        job.workspace.experiment_seconds,
        progress,
        method.as_fed,
        method.stand_ins,
        route.until,
        method.loaded.calibration if method.loaded and job.recipe.calibration else None,
        goal.means_of(job.subject),
        advises=route.narrows,
    )
    try:
        report = conclusion.with_diagnosis(report, climbing.climb(case, evidence), recording, evidence)
    except DeviceFailed as failure:
        return conclusion.with_failure(report, failure), recording.reference
    if runner:
        runner.load(recording, method.samples)
        graph, limit = recording.exported, job.settings.tolerances.min_sqnr
        exchange = board.exchange_of(graph, next(iter(method.samples)))
        comparison = Comparison(
            method.name, graph, method.samples, limit, runner, exchange, "target", given=recording.reference
        )
        report = judge.judged(report, comparison, evidence, progress)
    return report, recording.reference


def _with_board(
    job: Job, progress: Progress, method: Method, report: Report, fitted: board.Fitted, given: Graph | None
) -> Report:
    evidence, pte = method.evidence, fitted.pte
    if pte:
        shutil.copyfile(pte.file, job.folder / "artifacts/compared.pte")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            device = fitted.device(evidence.path("model.pte"), Path(scratch), progress)
        except DeviceFailed as failure:
            return conclusion.with_failure(report, failure)
        if given is None:
            size = pte.file.stat().st_size if pte else None
            where = "board" if fitted.on_board else "ExecuTorch runtime on this machine"
            report = replace(report, executed_on=where, on_device=True, size_bytes=size)
        limit, host = job.settings.tolerances.min_sqnr, fitted.host if fitted.on_board else None
        if fitted.min_sqnr is not None and not report.dtype:
            limit = fitted.min_sqnr
            report = noted(report, _limit_note(limit))
            if given is None:
                report = replace(report, tolerances=replace(report.tolerances, min_sqnr=limit))
        comparison = Comparison(
            method.name, fitted.graph, method.samples, limit, device, fitted.exchange, "board", host, given
        )
        return judge.judged(report, comparison, evidence, progress)


def _limit_note(limit: float) -> str:
    if limit > Tolerances.min_sqnr:
        return f"The program is not quantized, so each output must keep {limit:g} dB. --min-sqnr sets another limit."
    return (
        f"Each output must keep {limit:g} dB, which suits a quantized program. If this one computes in floats, "
        f"give --min-sqnr {PROGRAM_DB['fp32']:g} for float32 or {PROGRAM_DB['fp16']:g} for float16."
    )
