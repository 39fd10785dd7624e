"""A check, inside the worker: load, export, lower, diagnose, and fill the bundle."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.export import ExportedProgram

from opdrift import backends, lowering, methods, trust
from opdrift.backends.protocol import Backend, backend_for
from opdrift.backends.target import DEVICE_OPTION
from opdrift.caching import key
from opdrift.caching.store import Store
from opdrift.checking import PROGRAM, Job, blank_report
from opdrift.diagnosis import conclusion, focus, ladder
from opdrift.diagnosis.case import Case
from opdrift.diagnosis.evidence import Evidence
from opdrift.diagnosis.export_stage import ExportResult, check_export
from opdrift.errors import BadInput, one_line
from opdrift.gathering.gatherer import Gatherer
from opdrift.graph.quantization import precision_of
from opdrift.inputs import archive, decoding, extent, model
from opdrift.inputs.samples import Sample, Samples
from opdrift.recording import provenance, sites, snapshot
from opdrift.recording.data import Recording
from opdrift.report import Report
from opdrift.worker.messages import Progress


@dataclass(frozen=True)
class Subject:
    """A job's model, exported, with its data."""

    program: ExportedProgram
    eager: model.Eager | None
    samples: Iterable[Sample]
    calibration: Iterable[Sample]
    backend: Backend


def run(job: Job, progress: Progress) -> Report:
    if DEVICE_OPTION in job.recipe.options:
        from opdrift.worker import device

        return device.run(job, progress)
    first, others = _method(job, 0, progress)
    rest = (_method(replace(job, method=name), n, progress)[0] for n, name in enumerate(others, 1))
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
    name = key.of(subject.program, recipe, calibration, report.versions, sources, job.sequence or job.decode > 0)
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
    sequence = job.sequence or job.decode > 0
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
        sequence=job.sequence or job.decode > 0,
        decoding=job.decode > 0,
        ignored=focus.outside(job.modules, recording.sites),
        scripted=job.history is not None,
    )


def for_method(data: Path | None, method: str, names: Sequence[str]) -> Path | None:
    """For several methods, the data has a folder for each."""
    if data is None or len(names) == 1:
        return data
    if not any((data / name).is_dir() for name in names):
        raise BadInput(f"{data}: the model has several methods. Give a folder with one for each of {', '.join(names)}.")
    return data / method if (data / method).is_dir() else None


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
        program = archive.from_archive(job.model)
        if halve and any(value.dtype == torch.float32 for value in program.state_dict.values()):
            raise BadInput(
                f"{job.model}: holds float32 weights, and on {job.recipe.target} fp16 means `model.half()`. "
                "Export that, or give the model as a .py file."
            )
        yield _with_data(job, program, None)
        return
    with model.from_script(job.model, example, job.method) as eager:
        progress("export", "exporting")
        eager = eager.halved() if halve else eager
        yield _with_data(job, eager.export(), eager)


def _with_data(job: Job, program: ExportedProgram, eager: model.Eager | None) -> Subject:
    converted = any(map(provenance.converts, program.graph.nodes))
    precision = precision_of(snapshot.of_program(program)) if converted else job.recipe.precision
    backend = backend_for(backends.at_precision(job.recipe, precision))
    named = {override.node for override in job.recipe.overrides}
    for unknown in sorted(named - {name for name, _ in sites.calls(program.graph_module)}):
        raise BadInput(f"{job.model}: has no operator {unknown!r}, which the recipe names. Run `opdrift fix` anew.")
    names = ["forward", *eager.others] if eager else [job.method]
    inputs, calibrating = (for_method(data, job.method, names) for data in (job.inputs, job.calibration))
    samples = Samples(program, inputs, reading=job.recipe.reading)
    calibration = samples if calibrating is None else Samples(program, calibrating, reading=job.recipe.reading)
    count = calibration.count(calibrating=not job.recipe.precision.startswith("fp"))
    count = count if calibration is samples else samples.count()
    extent.require_within_limits(job.name or job.model, program, count + job.decode)
    if job.modules:
        elsewhere = [name for name, _ in eager.module.named_modules()] if eager and eager.others else []
        focus.require(job.modules, [*elsewhere, *(site.module for site in sites.of_program(program).values())])
    if not job.decode:
        return Subject(program, eager, samples, calibration, backend)
    decoded = decoding.Decoded(job.name or str(job.model), program, samples, job.decode)
    return Subject(program, eager, decoded, decoded if calibration is samples else calibration, backend)


def save_artifacts(recording: Recording, backend: Backend, evidence: Evidence) -> None:
    if recording.pte is not None:
        evidence.artifact("model.pte", recording.pte)
    for partition in recording.partitions:
        for suffix, content in {**backend.artifacts(partition), **backend.records(partition, recording.sites)}.items():
            evidence.artifact(f"partition-{partition.index}{suffix}", content)
