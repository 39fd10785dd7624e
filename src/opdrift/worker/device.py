"""The way to a device, inside the worker: writing a kit, reading its dumps, and both at once over a link."""

import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from opdrift import checking, kit, lowering, trust
from opdrift.backends.dumping import DumpingBackend, Run, RunnerFailed, dumping_backend_for
from opdrift.checking import Job
from opdrift.diagnosis import conclusion, ladder
from opdrift.diagnosis.case import Case
from opdrift.diagnosis.evidence import Evidence
from opdrift.diagnosis.export_stage import ExportResult
from opdrift.errors import BadInput, one_line
from opdrift.inputs.samples import Sample
from opdrift.kit import Kit
from opdrift.recording.data import Recording
from opdrift.report import FORMAT, Finding, Report
from opdrift.worker import check
from opdrift.worker.messages import Progress
from opdrift.worker.subject import loaded


@dataclass(frozen=True)
class _Compiled:
    """What a kit keeps for diagnosis."""

    report: Report
    export: ExportResult
    recording: Recording


@dataclass(frozen=True)
class _KitSamples:
    read: Callable[[], Iterator[Sample]]

    def __iter__(self) -> Iterator[Sample]:
        return self.read()


def write_kit(job: Job, progress: Progress) -> Kit:
    backend = _backend(job, stamped=True)
    with loaded(job, progress) as subject:
        report, export = check.exported(job, subject, Evidence(job.folder), progress)
        if export.in_training:
            raise BadInput(f"{job.model}: is in training mode, so no dump could be judged. Call `.eval()` on it.")
        recording = lowering.lower(subject.program, backend, subject.calibration, progress)
        report = check.with_calibration_note(report, job, recording)
        progress("backend", "writing the kit")
        count = backend.write_kit(recording, subject.samples, job.folder)
    (job.folder / kit.RECORDING).write_bytes(pickle.dumps(_Compiled(report, export, recording)))
    trust.mark(job.folder, [name for name in (kit.RECORDING, checking.PROGRAM) if (job.folder / name).exists()])
    return Kit(FORMAT, report.model, job.recipe, count, report.versions, (*report.notes, *recording.notes))


def ingest(task: tuple[Job, Kit, list[Path]], progress: Progress) -> Report:
    job, manifest, dumps = task
    progress("export", "loading the kit")
    backend = _backend(job)
    compiled = _load(job, manifest)
    recording = compiled.recording
    samples = _KitSamples(lambda: backend.kit_samples(recording, job.model, manifest.samples))
    evidence = Evidence(job.folder, job.keep_tensors)
    check.save_artifacts(recording, backend, evidence)
    if checking.PROGRAM in manifest.files:
        shutil.copyfile(job.model / checking.PROGRAM, job.folder / checking.PROGRAM)
        trust.mark(job.folder, [checking.PROGRAM])

    def read(index: int, sample: Sample) -> Run:
        return backend.read(recording, sample, dumps[index])

    report = replace(compiled.report, executed_on="device that made the dumps", tolerances=job.tolerances)
    case = Case(recording, backend, samples, job.tolerances, progress=progress, recorded=read)
    return replace(ladder.climb(report, case, compiled.export, evidence), on_device=True)


def run(job: Job, progress: Progress) -> Report:
    """A check on the recipe's device. Each sample's dump is fetched, judged and dropped in turn."""
    if job.sequence or job.decode or job.modules:
        raise BadInput(
            "--device runs each sample whole and from fresh state. Leave --sequence, --decode and --modules out."
        )
    backend = _backend(job)
    progress("export", "looking for the device")
    with backend.connect() as link, loaded(job, progress) as subject:
        evidence = check.evidence_for(job, subject)
        report, export = check.exported(job, subject, evidence, progress)
        report = replace(report, executed_on=link.name, on_device=True)
        if export.in_training:
            return conclusion.stopped_at_export(report, export, evidence)
        recording = lowering.lower(subject.program, backend, subject.calibration, progress)
        report = check.with_calibration_note(report, job, recording)
        check.save_artifacts(recording, backend, evidence)
        progress("backend", "copying to the device")
        link.load(recording, subject.samples)

        def fetch(index: int, sample: Sample) -> Run:
            with tempfile.TemporaryDirectory() as folder:
                link.run(index, sample, Path(folder))
                if job.keep_tensors:
                    kept = job.folder / "artifacts/dumps" / kit.sample_folder(index)
                    shutil.copytree(folder, kept, dirs_exist_ok=True)
                return backend.read(recording, sample, Path(folder))

        case = Case(
            recording, backend, subject.samples, job.tolerances, progress=progress, repeat=job.repeat, recorded=fetch
        )
        try:
            return ladder.climb(report, case, export, evidence)
        except RunnerFailed as failure:
            # Raised further, it would be searched for on the simulator, which says nothing about the device.
            return replace(
                report, verdict="error", findings=(Finding("runtime", None, (), "", (), "crash", str(failure)),)
            )


def _backend(job: Job, stamped: bool = False) -> DumpingBackend:
    backend = dumping_backend_for(job.recipe, stamped)
    assert backend is not None
    return backend


def _load(job: Job, manifest: Kit) -> _Compiled:
    try:
        compiled: _Compiled = pickle.loads((job.model / kit.RECORDING).read_bytes())
    except Exception as error:
        versions = ", ".join(f"{name} {manifest.versions.get(name)}" for name in ("opdrift", "executorch", "torch"))
        raise BadInput(
            f"{job.model / kit.RECORDING}: cannot be loaded ({one_line(error)}). "
            f"It is damaged, or needs the versions that wrote it: {versions}."
        ) from None
    return compiled
