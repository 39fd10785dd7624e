"""A check, inside the worker: load, export, lower, diagnose, and fill the bundle."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.export import ExportedProgram

from opdrift import backends, lowering, trust
from opdrift.backends.protocol import Backend, backend_for
from opdrift.backends.target import DEVICE_OPTION
from opdrift.checking import PROGRAM, Job, blank_report
from opdrift.diagnosis import ladder
from opdrift.diagnosis.case import Case
from opdrift.diagnosis.evidence import Evidence
from opdrift.diagnosis.export_stage import ExportResult, check_export
from opdrift.errors import BadInput, one_line
from opdrift.gathering.gatherer import Gatherer
from opdrift.inputs import model
from opdrift.inputs.samples import Samples
from opdrift.recording.data import Recording
from opdrift.report import Report
from opdrift.worker.messages import Progress


@dataclass(frozen=True)
class Subject:
    """A job's model, exported, with its data."""

    program: ExportedProgram
    eager: model.Eager | None
    samples: Samples
    calibration: Samples
    backend: Backend


def run(job: Job, progress: Progress) -> Report:
    if DEVICE_OPTION in job.recipe.options:
        from opdrift.worker import device

        return device.run(job, progress)
    with loaded(job, progress) as subject:
        evidence = evidence_for(job, subject)
        report, export = exported(job, subject, evidence, progress)
        if export.in_training:
            return ladder.stopped_at_export(report, export, evidence)
        try:
            recording = lowering.lower(subject.program, subject.backend, subject.calibration, progress)
        except Exception:
            for name, content in subject.backend.salvaged().items():
                evidence.artifact(name, content)
            raise
        save_artifacts(recording, subject.backend, evidence)
        report = with_calibration_note(report, job, recording)
        if not job.watched:
            recording = replace(recording, partitions=tuple(replace(p, interior=None) for p in recording.partitions))
        again = lowering.lower_again if job.narrow else None
        case = Case(
            recording, subject.backend, subject.samples, job.tolerances, job.verify, again, progress, job.repeat
        )
        return ladder.climb(report, case, export, evidence)


def evidence_for(job: Job, subject: Subject) -> Evidence:
    gatherer = Gatherer(job.folder, subject.samples, subject.calibration) if job.gather else None
    return Evidence(job.folder, job.keep_tensors, gatherer)


def exported(job: Job, subject: Subject, evidence: Evidence, progress: Progress) -> tuple[Report, ExportResult]:
    """Check the `export` stage and save the program, before lowering uses that up."""
    report = blank_report(job)
    progress("export", "comparing the exported graph with the model")
    if job.export_result is not None:
        export: ExportResult = pickle.loads(job.export_result.read_bytes())
    else:
        export = check_export(subject.eager, subject.program, subject.samples)
    try:
        evidence.artifact(Path(PROGRAM).name, model.archived(subject.program))
        trust.mark(job.folder, [PROGRAM])
    except (RuntimeError, ValueError, TypeError, NotImplementedError) as error:
        report = replace(report, notes=(*report.notes, f"The exported program was not saved: {one_line(error)}"))
    return report, export


def with_calibration_note(report: Report, job: Job, recording: Recording) -> Report:
    if recording.reference is recording.exported or job.calibration is not None:
        return report
    note = "The samples also calibrated the quantizer, which flatters it. Give other data with --calibration."
    return replace(report, notes=(*report.notes, note))


@contextmanager
def loaded(job: Job, progress: Progress, example: object = None) -> Iterator[Subject]:
    """Load and export the job's model, and refuse bad data before anything is lowered.

    An example takes the place of a script's `ModelInputs`.
    """
    progress("export", "loading the model")
    halve = backends.halves_model(job.recipe)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    if job.model.suffix.lower() == ".pt2":
        program = model.from_archive(job.model)
        if halve and any(value.dtype == torch.float32 for value in program.state_dict.values()):
            raise BadInput(
                f"{job.model}: holds float32 weights, and on {job.recipe.target} fp16 means `model.half()`. "
                "Export that, or give the model as a .py file."
            )
        yield _with_data(job, program, None)
        return
    with model.from_script(job.model, example) as eager:
        progress("export", "exporting")
        eager = eager.halved() if halve else eager
        yield _with_data(job, eager.export(), eager)


def _with_data(job: Job, program: ExportedProgram, eager: model.Eager | None) -> Subject:
    backend = backend_for(job.recipe)
    for unknown in sorted({override.node for override in job.recipe.overrides} - {n.name for n in program.graph.nodes}):
        raise BadInput(f"{job.model}: has no operator {unknown!r}, which the recipe names. Run `opdrift fix` anew.")
    samples = Samples(program, job.inputs, reading=job.recipe.reading)
    calibration = samples if job.calibration is None else Samples(program, job.calibration, reading=job.recipe.reading)
    if calibration is not samples:
        samples.count()
    calibration.count(calibrating=not job.recipe.precision.startswith("fp"))
    return Subject(program, eager, samples, calibration, backend)


def save_artifacts(recording: Recording, backend: Backend, evidence: Evidence) -> None:
    if recording.pte is not None:
        evidence.artifact("model.pte", recording.pte)
    for partition in recording.partitions:
        for suffix, content in {**backend.artifacts(partition), **backend.records(partition, recording.sites)}.items():
            evidence.artifact(f"partition-{partition.index}{suffix}", content)
