"""The methods of a lowering that the user's own code made."""

import pickle
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace

import torch

from opdrift.core import capture_folder
from opdrift.core.capture_folder import Captured
from opdrift.core.job import Job, Route, blank_report
from opdrift.core.progress import Progress
from opdrift.core.report import Gap, lacking, noted
from opdrift.engine.capture.calls import ScriptCalls
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter
from opdrift.engine.diagnose.stages.export import ExportResult, training_mode
from opdrift.engine.graph.ir import Sample
from opdrift.engine.jobs.method_loading import Method
from opdrift.engine.load import archive, decoding
from opdrift.engine.load.samples import Signature
from opdrift.engine.lower.lowerer import ScriptLowerer
from opdrift.engine.record import custom_operators
from opdrift.engine.record.data import Recording, ScriptCall
from opdrift.engine.record.recorder import Recorder
from opdrift.engine.record.sites import require_modules

_NO_WEIGHTS = Gap(
    "the script left a .pte on disk without the .ptd that holds its weights",
    "Have it call `write_tensor_data_to_file`.",
)


def methods(
    job: Job, route: Route, progress: Progress, again: Sequence[Recording] = ()
) -> Generator[Method, None, None]:
    """`again` is a trial's lowering of the methods. It shares the script's model and samples."""
    captured = route.captured
    assert captured is not None
    progress("export", "loading the recording")
    custom_operators.load(job.subject, captured.operators)
    recordings, signatures = _recorded(captured)
    recordings = list(again) or recordings
    custom_operators.require(job.subject, custom_operators.used_by(recordings))
    require_modules(job.settings.modules, (site.module for each in recordings for site in each.sites.values()))
    exports = [_export(captured, position, recording) for position, recording in enumerate(recordings)]

    def continuation(prompt: Iterable[Sample]) -> Sequence[Sample]:
        if (original := exports[0].original) and original.decoded is not None:
            return original.decoded
        return decoding.continuation(str(job.subject), recordings[0].exported, prompt, job.settings.decode)

    calls, models = (
        ScriptCalls(job, captured, recordings, signatures).planned(continuation),
        captured.description().models,
    )
    for position, (recording, export) in enumerate(zip(recordings, exports, strict=True)):
        method = _method(job, captured, position, recording, export, calls)
        if not (program := capture_folder.program(captured.root, models[recording.method])).exists():
            method = replace(method, report=noted(method.report, "The exported program could not be saved."))
        elif not again:
            method.evidence.program(program)
        yield method


def _recorded(captured: Captured) -> tuple[list[Recording], list[Signature]]:
    """Where the script's process died, only the exported programs are left."""
    if captured.recordings.exists():
        recordings, signatures = torch.load(captured.recordings, weights_only=False, mmap=True)
        with captured.compiled.open("rb") as stream:
            recordings = list(map(Recording.with_compiled, recordings, pickle.load(stream)))
        data = tuple((file.stem, file.read_bytes()) for file in sorted(captured.weights.glob("*.ptd")))
        gaps = (_NO_WEIGHTS,) if captured.no_weights_mark.exists() else ()
        return [replace(each, data=data or each.data, gaps=each.gaps + gaps) for each in recordings], signatures
    files = {
        name: capture_folder.program(captured.root, model) for name, model in captured.description().models.items()
    }
    programs = {method: archive.from_archive(file) for method, file in files.items()}
    return [Recorder().unlowered(*pair) for pair in programs.items()], list(map(Signature.of, programs.values()))


def _export(captured: Captured, position: int, recording: Recording) -> ExportResult:
    file = captured.export_result(position)
    own: ExportResult = pickle.loads(file.read_bytes()) if file.exists() else ExportResult(recording.sites)
    own = replace(own, original=replace(own.original, folder=captured.model_outputs(position))) if own.original else own
    return training_mode(recording.reference, recording.sites) or own


def _method(
    job: Job, captured: Captured, position: int, recording: Recording, export: ExportResult, planned: ScriptCalls
) -> Method:
    description, name = captured.description(), recording.method
    evidence, own = ArtifactWriter.of(job.workspace, position, name), planned.methods[name]
    notes = list(own.notes)
    if description.unapplied and not position:
        notes.append(f"The recipe was not applied to this lowering: {description.unapplied}.")
    calls: Sequence[ScriptCall] = pickle.loads(captured.calls.read_bytes()).get(name, ())
    for call in [call for call in calls if call.trouble][:1]:
        notes.append(
            f"The arguments of {call.function.split(':')[1]} cannot be copied ({call.trouble}), "
            "so experiments take the target's defaults in place of the script's settings."
        )
    return Method(
        name,
        lacking(
            noted(replace(blank_report(job), scripted=True, added_calls=len(own.stand_ins)), *notes), *planned.gaps
        ),
        own,
        export,
        ScriptLowerer(job.recipe, recording, description.recipes, calls, planned.apart),
        evidence,
        as_fed=own.as_fed,
        stand_ins=frozenset(own.stand_ins),
        calibration=own.calibration(),
        turns=tuple(own.turns),
    )
