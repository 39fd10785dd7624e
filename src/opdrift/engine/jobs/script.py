"""The methods of a lowering that the user's own code made."""

import pickle
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace

import torch

from opdrift.core import capture_folder
from opdrift.core.capture_folder import Captured
from opdrift.core.isolation import Progress
from opdrift.core.job import Job, Route, blank_report
from opdrift.core.report import noted
from opdrift.core.words import counted
from opdrift.engine.capture.calls import ScriptSamples
from opdrift.engine.diagnose.evidence import Evidence
from opdrift.engine.diagnose.stages.export import ExportResult, check_graph
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Sample
from opdrift.engine.jobs.sources import Method
from opdrift.engine.load import archive
from opdrift.engine.load.decoding import Decoded
from opdrift.engine.load.samples import Samples, Signature
from opdrift.engine.load.subject import for_method
from opdrift.engine.lower.lowerer import ScriptLowerer
from opdrift.engine.record import custom_operators
from opdrift.engine.record.data import Recording, ScriptCall
from opdrift.engine.record.recorder import Recorder
from opdrift.engine.record.sites import require_modules


def methods(job: Job, route: Route, progress: Progress) -> Generator[Method, None, None]:
    captured = route.captured
    assert captured is not None
    progress("export", "loading the recording")
    custom_operators.load(job.subject, captured.operators)
    recordings, signatures = _recorded(captured)
    custom_operators.require(job.subject, custom_operators.used_by(recordings))
    require_modules(job.settings.modules, (site.module for each in recordings for site in each.sites.values()))
    for position, pair in enumerate(zip(recordings, signatures, strict=True)):
        yield _method(job, captured, position, *pair)


def _recorded(captured: Captured) -> tuple[list[Recording], list[Signature]]:
    """Where the script's process died, only the exported programs are left."""
    if captured.recordings.exists():
        recordings, signatures = torch.load(captured.recordings, weights_only=False, mmap=True)
        with captured.compiled.open("rb") as stream:
            return list(map(Recording.with_compiled, recordings, pickle.load(stream))), signatures
    files = {
        name: capture_folder.program(captured.root, model) for name, model in captured.description().models.items()
    }
    programs = {method: archive.from_archive(file) for method, file in files.items()}
    return [Recorder().unlowered(*pair) for pair in programs.items()], list(map(Signature.of, programs.values()))


def _method(job: Job, captured: Captured, position: int, recording: Recording, signature: Signature) -> Method:
    description, name = captured.description(), recording.method
    model, evidence, notes = description.models[name], Evidence.of(job.workspace, position, name), []
    if not (program := capture_folder.program(captured.root, model)).exists():
        notes.append("The exported program could not be saved.")
    elif not captured.trial:
        evidence.program(program)
    samples: Iterable[Sample]
    stand_ins, result = frozenset[int](), captured.export_result(position)
    folders = capture_folder.calls(captured.root, model), captured.runs(position)
    own = ScriptSamples(recording, signature.example, *folders, job.settings.sequence)
    if given := for_method(job.subject.inputs, name, list(description.models)):
        (samples := Samples(signature, given, reading=job.recipe.reading)).count()
    else:
        samples = own
        stand_ins = samples.stand_ins
        if samples.unfit:
            notes.append(f"Left out {counted(samples.unfit, 'call')} of the script that {name} cannot be given.")
        if samples.left_out:
            notes.append(f"Left out the script's {counted(samples.left_out, 'later call')}; --max-samples keeps more.")
        if samples.calibrated and recording.scale_groups:
            notes.append("Samples that also calibrated the quantizer flatter it. Give other data with --inputs.")
    if job.settings.decode and not position:
        # What a script calls its graphs on are no consecutive calls, unless the user says so.
        prompt = samples if given or job.settings.sequence else [signature.example]
        samples, stand_ins = Decoded(str(job.subject), recording.exported, prompt, job.settings.decode), frozenset()
    export: ExportResult = pickle.loads(result.read_bytes()) if result.exists() else ExportResult(recording.sites)
    if given and export.sqnr_db is not None:
        notes.append("The `export` stage was checked on the script's own samples.")
    # A graph that was exported for training may have been put into eval mode since.
    if (training := check_graph(None, recording.reference, recording.sites, lambda _: ((), {}), ())).in_training:
        export = training
    elif any(map(operators.in_training_mode, recording.exported.calls)):
        export = ExportResult(recording.sites)
        recording = replace(recording, exported=recording.reference, prepared=None, scale_groups=())
    calls: Sequence[ScriptCall] = pickle.loads(captured.calls.read_bytes()).get(name, ())
    for call in [call for call in calls if call.trouble][:1]:
        notes.append(
            f"The arguments of {call.function.split(':')[1]} cannot be copied ({call.trouble}), "
            "so experiments take the target's defaults in place of the script's settings."
        )
    report = noted(replace(blank_report(job), scripted=True), *notes)
    lowerer = ScriptLowerer(job.recipe, recording, description.recipes, calls)
    return Method(
        name,
        report,
        samples,
        export,
        lowerer,
        evidence,
        as_fed=not given,
        stand_ins=stand_ins,
        calibration=own.calibration(),
    )
