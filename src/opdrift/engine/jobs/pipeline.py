"""The one pipeline: each method of the subject is lowered, executed and diagnosed.

`check`, `run`, `compare`, `ingest`, `sweep`, the pytest fixture and the proof of a fix differ only in their route.
"""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from opdrift.core import methods, targets
from opdrift.core.errors import BadInput, DeviceFailed
from opdrift.core.failure import Clue
from opdrift.core.isolation import Progress
from opdrift.core.job import Job, Route
from opdrift.core.recipe import Tolerances
from opdrift.core.report import Report, noted
from opdrift.core.targets import DEVICE_OPTION
from opdrift.core.thresholds import PROGRAM_DB
from opdrift.engine.diagnose import climbing, conclusion, goal, metrics
from opdrift.engine.diagnose.case import Case
from opdrift.engine.diagnose.outputs import judge
from opdrift.engine.diagnose.outputs.judge import Comparison
from opdrift.engine.execute import board
from opdrift.engine.execute.probing import executing
from opdrift.engine.graph.ir import Graph
from opdrift.engine.jobs import kit, script, sources
from opdrift.engine.jobs.sources import Method
from opdrift.engine.lower.lowerer import Lowered
from opdrift.engine.protocol import Device
from opdrift.engine.record import provenance

_WHOLE = "{} runs each sample whole and from fresh state. Leave --sequence, --decode and --modules out."
_ON_DEVICE = "The simulator is right, so the operators were compared once more, on the device's own tensors."


def diagnose(job: Job, route: Route, progress: Progress) -> Report:
    if DEVICE_OPTION in job.recipe.options and (job.settings.consecutive or job.settings.modules):
        raise BadInput(_WHOLE.format("--device"))
    source = script.methods if route.captured else kit.methods if route.dumps else sources.methods
    with closing(source(job, route, progress)) as each:
        report = methods.merged(list(map(partial(_diagnosed, job, route, progress), each)))
    asked_for = route.board.method if route.board else None
    return replace(report, outputs=tuple(sorted(report.outputs, key=lambda output: output.method != asked_for)))


def _diagnosed(job: Job, route: Route, progress: Progress, method: Method) -> Report:
    report = conclusion.with_export(method.report, method.export, method.name, method.evidence)
    if method.export.in_training:
        return report
    fitted, lowered, blank = None, None, report
    if route.board and method.loaded and board.stands_for(job, route.board, method.loaded):
        fitted = board.Fitted(job, route.board, method.loaded)
    if route.until == "quantize":
        report = _executed(job, route, progress, method, report, _lowered(route, progress, method), None)
    elif route.until != "export":
        progress("export", "looking for the device")
        with nullcontext(method.device) if method.device else method.lowerer.backend.device() as device:
            lowered = _lowered(route, progress, method)
            report = _executed(job, route, progress, method, report, lowered, device)
    if fitted is None:
        return report
    judged = _with_board(job, progress, method, report, fitted, lowered.recording.reference if lowered else None)
    # A cause, such as swapped outputs, is in how the data travels, and so in no operator.
    unexplained = any(finding.cause in (None, "constant") for finding in judged.findings[len(report.findings) :])
    if lowered and job.workspace.runner and unexplained and judged.verdict != "error":
        return _probed(job, route, progress, method, blank, lowered, judged, report)
    return judged


def _probed(
    job: Job,
    route: Route,
    progress: Progress,
    method: Method,
    blank: Report,
    lowered: Lowered,
    judged: Report,
    simulated: Report,
) -> Report:
    """The check on the board's own tensors, if that names an operator which the simulator's did not."""
    evidence, known = method.evidence, {}
    for index in () if route.board and route.board.pte else range(judged.samples):
        kept = evidence.kept(f"sample-{index}")
        known[index] = [kept.get(f"output.{n}.board") for n in range(len(lowered.recording.reference.outputs))]
    with tempfile.TemporaryDirectory() as folder:
        aside = replace(method, evidence=replace(evidence, folder=Path(folder), gatherer=None))
        try:
            found = _executed(job, replace(route, board=None), progress, aside, blank, lowered, None, known)
        except BadInput as error:
            return noted(judged, f"The device's tensors could not be probed. {error}")
        if found.verdict == "error":
            return noted(judged, f"The device's tensors could not be probed. {found.findings[0].summary}")
        before = {finding.nodes for finding in simulated.findings}
        if not any(finding.nodes and finding.nodes not in before for finding in found.findings):
            own = " in opdrift's own lowering" * bool(route.board and route.board.pte)
            compared = f"{found.coverage.compared} of {found.coverage.operators} operators"
            return noted(judged, f"On the device's own tensors, {compared} were compared{own}, and none is wrong.")
        for stale in evidence.folder.glob(f"tensors/{evidence.prefix}finding-*"):
            if int(stale.stem.rpartition("-")[2]) > len(blank.findings):
                stale.unlink()
        shutil.copytree(folder, evidence.folder, dirs_exist_ok=True)
    return noted(found, _ON_DEVICE if not simulated.findings else _ON_DEVICE.replace("is right", "has another error"))


def _lowered(route: Route, progress: Progress, method: Method) -> Lowered:
    try:
        return method.lowerer.whole(progress, route.until)
    except Exception as error:
        Clue(method.name, provenance.at_work(error)).attach(error)
        for name, content in method.lowerer.backend.salvaged().items():
            method.evidence.artifact(name, content)
        raise


def _executed(
    job: Job,
    route: Route,
    progress: Progress,
    method: Method,
    report: Report,
    lowered: Lowered,
    device: Device | None,
    known: Mapping[int, Sequence[Any]] | None = None,
) -> Report:
    """`known` has the outputs that the job's runner has given already."""
    evidence, lowerer = method.evidence, method.lowerer
    remote = None if route.board else board.Remote.of_job(job)
    executor, recording = executing(lowered, route, None if remote else device, remote, metrics.agreement, known)
    if executor.remote and (job.settings.consecutive or job.settings.modules):
        raise BadInput(_WHOLE.format("--runner" if remote else f"The target {job.recipe.target}"))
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
        on_device=bool(remote or (executor.device and not executor.remote)),
        cached=lowered.cached,
        notes=tuple(n for n in report.notes if not remote or n not in targets.find(job.recipe.target).simulator_notes),
        scripted=lowerer.scripted,
    )
    whole = recording.pte and route.until == "runtime" and not job.settings.consecutive
    runner = device if whole and not executor.device else None
    if runner and evidence.gatherer:
        evidence.gatherer.from_simulator = False
    # A piece would run on the simulator, which says nothing about a device.
    narrows = route.narrows and lowerer.lowers_pieces and bool(executor.remote or not executor.device)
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
        side_by_side=job.workspace.side_by_side,
    )
    try:
        report = conclusion.with_diagnosis(report, climbing.climb(case, evidence), recording, evidence)
    except DeviceFailed as failure:
        return conclusion.with_failure(report, failure)
    if runner:
        runner.load(recording, method.samples)
        graph, limit = recording.exported, job.settings.tolerances.min_sqnr
        exchange = board.exchange_of(graph, next(iter(method.samples)))
        comparison = Comparison(
            method.name, graph, method.samples, limit, runner, exchange, "target", given=recording.reference
        )
        report = judge.judged(report, comparison, evidence, progress)
    return report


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
