"""Diagnoses a lowering that the user's own code made, inside the worker."""

import importlib
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from opdrift import backends, lowering, methods, trust
from opdrift.backends.mixed import Mixed
from opdrift.capturing import describing, folder
from opdrift.capturing.calls import ScriptSamples
from opdrift.checking import PROGRAM, Job, blank_report
from opdrift.diagnosis import conclusion, focus, ladder
from opdrift.diagnosis.evidence import Evidence
from opdrift.diagnosis.export_stage import ExportResult, check_graph
from opdrift.errors import BadInput, one_line
from opdrift.graph import operators
from opdrift.inputs.samples import Sample, Samples, Signature
from opdrift.recording.data import Recording
from opdrift.render.words import counted
from opdrift.report import Report
from opdrift.worker import check
from opdrift.worker.messages import Progress
from opdrift.worker.subject import for_method


def run(task: tuple[Job, folder.Captured], progress: Progress) -> Report:
    job, captured = task
    progress("export", "loading the recording")
    manifest = captured.manifest()
    with _custom_operators(job, manifest):
        recordings, signatures = torch.load(captured.recordings, weights_only=False, mmap=True)
        for target in sorted(describing.targets(recordings)):
            _require(job, target)
        focus.require(job.modules, (site.module for recording in recordings for site in recording.sites.values()))
        return methods.merged(
            [
                _method(job, captured, n, *pair, progress)
                for n, pair in enumerate(zip(recordings, signatures, strict=True))
            ]
        )


def _method(
    job: Job, captured: folder.Captured, position: int, recording: Recording, signature: Signature, progress: Progress
) -> Report:
    manifest, method = captured.manifest(), recording.method
    backend = Mixed(job.recipe, manifest.recipes, recording, job.on_runtime)
    recording, report = backend.recording, replace(blank_report(job), executed_on=backend.executed_on, scripted=True)
    evidence, notes = Evidence(job.folder, job.keep_tensors).for_method(position, method), []

    if (program := folder.program(captured.root, manifest.models[method])).exists():
        evidence.artifact(Path(PROGRAM).name, program.read_bytes())
        if not position:
            trust.mark(job.folder, [PROGRAM])
    else:
        notes.append("The exported program could not be saved.")
    check.save_artifacts(replace(recording, pte=None) if position else recording, backend, evidence)

    samples: Iterable[Sample]
    stand_ins, result = frozenset[int](), captured.export_result(position)
    if given := for_method(job.inputs, method, list(manifest.models)):
        (samples := Samples(signature, given, reading=job.recipe.reading)).count()
    else:
        folders = folder.calls(captured.root, manifest.models[method]), captured.runs(position)
        samples = ScriptSamples(recording, signature.example, *folders, job.sequence)
        stand_ins = samples.stand_ins
        if samples.unfit:
            notes.append(f"Left out {counted(samples.unfit, 'call')} of the script that {method} cannot be given.")
        if samples.left_out:
            notes.append(f"Left out the script's {counted(samples.left_out, 'later call')}; --max-samples keeps more.")
        if samples.calibrated and recording.scale_groups:
            notes.append("Samples that also calibrated the quantizer flatter it. Give other data with --inputs.")
    export: ExportResult = pickle.loads(result.read_bytes()) if result.exists() else ExportResult(recording.sites)
    if given and export.sqnr_db is not None:
        notes.append("The `export` stage was checked on the script's own samples.")
    # A graph that was exported for training may have been put into eval mode since.
    training = check_graph(None, recording.reference, recording.sites, lambda _: ((), {}), ())
    if training.in_training:
        return conclusion.stopped_at_export(report, training, evidence, method)
    if any(map(operators.in_training_mode, recording.exported.calls)):
        export = ExportResult(recording.sites)
        recording = replace(recording, exported=recording.reference, prepared=None, scale_groups=())

    case = check.case_for(job, recording, backend, samples, progress)
    again = None if job.recipe.target == backends.OTHER.name or len(manifest.recipes) > 1 else lowering.lower_again
    case = replace(case, lower_again=again, scripted=True, as_fed=not given, stand_ins=stand_ins)
    return ladder.climb(replace(report, notes=(*report.notes, *notes)), case, export, evidence)


@contextmanager
def _custom_operators(job: Job, manifest: folder.Manifest) -> Iterator[None]:
    search_path = list(sys.path)
    sys.path += manifest.search_path
    try:
        for name in manifest.modules:
            try:
                importlib.import_module(name)
            except Exception as error:
                raise BadInput(
                    f"{job.name}: {name} defines operators, but cannot be imported again ({one_line(error)}). "
                    "Move them into a module that imports on its own."
                ) from None
        for library in manifest.libraries:
            torch.ops.load_library(library)
        yield
    finally:
        sys.path[:] = search_path


def _require(job: Job, target: str) -> None:
    try:
        operators.function(target)
    except AttributeError:
        raise BadInput(
            f"{job.name}: the operator {target} is known only inside the script, so its graphs cannot be run again. "
            "Define it in a module that the script imports."
        ) from None
