"""A check, inside the worker: lower, diagnose, and fill the bundle."""

import pickle
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from opdrift import lowering, methods, trust
from opdrift.backends.protocol import Backend
from opdrift.backends.target import DEVICE_OPTION
from opdrift.caching import key
from opdrift.caching.store import Store
from opdrift.checking import PROGRAM, Job, blank_report
from opdrift.diagnosis import conclusion, focus, ladder
from opdrift.diagnosis.case import Case
from opdrift.diagnosis.evidence import Evidence
from opdrift.diagnosis.export_stage import ExportResult, check_export
from opdrift.errors import one_line
from opdrift.gathering.gatherer import Gatherer
from opdrift.inputs import archive
from opdrift.inputs.samples import Sample
from opdrift.recording.data import Recording
from opdrift.report import Report
from opdrift.worker.messages import Progress
from opdrift.worker.subject import Subject, loaded


def run(job: Job, progress: Progress) -> Report:
    if DEVICE_OPTION in job.recipe.options:
        from opdrift.worker import device

        return device.run(job, progress)
    first, others = _method(job, 0, progress)
    rest = (_method(replace(job, method=name, decode=0), n, progress)[0] for n, name in enumerate(others, 1))
    return methods.merged([first, *rest])


def _method(job: Job, position: int, progress: Progress) -> tuple[Report, tuple[str, ...]]:
    """One method's report, and the names of the model's other methods."""
    with loaded(job, progress) as subject:
        evidence = evidence_for(job, subject) if not position else Evidence(job.folder, job.keep_tensors)
        evidence, others = evidence.for_method(position, job.method), subject.eager.others if subject.eager else ()
        report, export = exported(job, subject, evidence, progress)
        if export.in_training:
            return conclusion.stopped_at_export(report, export, evidence, job.method), others
        try:
            recording, cached = _from_cache_or_lowered(job, subject, report, progress)
        except Exception:
            for name, content in subject.backend.salvaged().items():
                evidence.artifact(name, content)
            raise
        save_artifacts(recording, subject.backend, evidence)
        report = with_calibration_note(replace(report, cached=cached), job, recording)
        if not job.watched:
            recording = replace(recording, partitions=tuple(replace(p, interior=None) for p in recording.partitions))
        case = case_for(job, recording, subject.backend, subject.samples, progress)
        report = ladder.climb(report, case, export, evidence)
        return methods.renamed(report, job.method), others


def _from_cache_or_lowered(job: Job, subject: Subject, report: Report, progress: Progress) -> tuple[Recording, bool]:
    # Without the interiors, a backend runs partitions from what it remembers of its own lowering.
    store = Store.from_environment() if job.cache and job.watched and job.history is None else None
    if store is None or key.is_patched():
        return _lowered(job, subject, progress), False
    recipe, sources = subject.backend.recipe, subject.eager.sources if subject.eager else ()
    calibration = () if recipe.precision.startswith("fp") else subject.calibration
    name = key.of(subject.program, recipe, calibration, report.versions, sources, job.consecutive)
    if (recording := store.get(name)) is not None:
        return recording, True
    recording = _lowered(job, subject, progress)
    if all(partition.interior for partition in recording.partitions) and not key.is_patched():
        store.put(name, recording)
    return recording, False


def _lowered(job: Job, subject: Subject, progress: Progress) -> Recording:
    program, history = subject.program, None
    if job.history is not None:
        program, history = (
            archive.from_archive(job.history.with_suffix(".pt2")),
            torch.load(job.history, weights_only=False),
        )
    sequence = job.consecutive
    return lowering.lower(program, subject.backend, subject.calibration, progress, sequence=sequence, history=history)


def case_for(job: Job, recording: Recording, backend: Backend, samples: Iterable[Sample], progress: Progress) -> Case:
    return Case(
        recording,
        backend,
        samples,
        job.tolerances,
        job.verify,
        lowering.lower_again if job.narrow else None,
        progress,
        job.repeat,
        sequence=job.consecutive,
        decoding=job.decode > 0,
        ignored=focus.outside(job.modules, recording.sites),
        scripted=job.history is not None,
    )


def evidence_for(job: Job, subject: Subject) -> Evidence:
    gatherer = Gatherer(job.folder, subject.samples, subject.calibration) if job.gather else None
    return Evidence(job.folder, job.keep_tensors, gatherer)


def exported(job: Job, subject: Subject, evidence: Evidence, progress: Progress) -> tuple[Report, ExportResult]:
    """Check the `export` stage and save the program, before lowering uses that up."""
    report = blank_report(replace(job, recipe=subject.backend.recipe))
    progress("export", "comparing the exported graph with the model")
    if job.export_result is not None:
        export: ExportResult = pickle.loads(job.export_result.read_bytes())
    else:
        export = check_export(subject.eager, subject.program, subject.samples)
    try:
        saved = job.model.read_bytes() if job.export_result else archive.archived(subject.program)
        if evidence.artifact(Path(PROGRAM).name, saved) == PROGRAM:
            trust.mark(job.folder, [PROGRAM])
    except archive.UNSAVABLE as error:
        report = replace(report, notes=(*report.notes, f"The exported program was not saved: {one_line(error)}"))
    return report, export


def with_calibration_note(report: Report, job: Job, recording: Recording) -> Report:
    if recording.reference is recording.exported or job.calibration is not None:
        return report
    note = "The samples also calibrated the quantizer, which flatters it. Give other data with --calibration."
    return replace(report, notes=(*report.notes, note))


def save_artifacts(recording: Recording, backend: Backend, evidence: Evidence) -> None:
    if recording.pte is not None:
        evidence.artifact("model.pte", recording.pte)
    for partition in recording.partitions:
        for suffix, content in {**backend.artifacts(partition), **backend.records(partition, recording.sites)}.items():
            evidence.artifact(f"partition-{partition.index}{suffix}", content)
