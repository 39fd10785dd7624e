"""The methods of a lowering that the user's own code made."""

import importlib
import pickle
import sys
from collections.abc import Generator, Iterable
from dataclasses import replace

import torch

from opdrift.core import capture_folder
from opdrift.core.capture_folder import Captured, Description
from opdrift.core.errors import BadInput, one_line
from opdrift.core.isolation import Progress
from opdrift.core.job import Job, Route, blank_report
from opdrift.core.report import noted
from opdrift.core.words import counted
from opdrift.engine.capture.calls import ScriptSamples
from opdrift.engine.capture.outbox import operators_of
from opdrift.engine.diagnose.evidence import Evidence
from opdrift.engine.diagnose.stages.export import ExportResult, check_graph
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Sample
from opdrift.engine.jobs.sources import Method
from opdrift.engine.load.samples import Samples, Signature
from opdrift.engine.load.subject import for_method
from opdrift.engine.lower.lowerer import RecordedLowerer
from opdrift.engine.record.data import Recording
from opdrift.engine.record.sites import require_modules


def methods(job: Job, route: Route, progress: Progress) -> Generator[Method, None, None]:
    assert route.captured is not None
    progress("export", "loading the recording")
    _load_custom_operators(job, route.captured.description())
    recordings, signatures = torch.load(route.captured.recordings, weights_only=False, mmap=True)
    for target in sorted(operators_of(recordings)):
        _require(job, target)
    require_modules(job.settings.modules, (site.module for each in recordings for site in each.sites.values()))
    for position, pair in enumerate(zip(recordings, signatures, strict=True)):
        yield _method(job, route.captured, position, *pair)


def _method(job: Job, captured: Captured, position: int, recording: Recording, signature: Signature) -> Method:
    description, name = captured.description(), recording.method
    model, evidence, notes = description.models[name], Evidence.of(job.workspace, position, name), []
    if (program := capture_folder.program(captured.root, model)).exists():
        evidence.program(program.read_bytes())
    else:
        notes.append("The exported program could not be saved.")
    samples: Iterable[Sample]
    stand_ins, result = frozenset[int](), captured.export_result(position)
    if given := for_method(job.subject.inputs, name, list(description.models)):
        (samples := Samples(signature, given, reading=job.recipe.reading)).count()
    else:
        folders = capture_folder.calls(captured.root, model), captured.runs(position)
        samples = ScriptSamples(recording, signature.example, *folders, job.settings.sequence)
        stand_ins = samples.stand_ins
        if samples.unfit:
            notes.append(f"Left out {counted(samples.unfit, 'call')} of the script that {name} cannot be given.")
        if samples.left_out:
            notes.append(f"Left out the script's {counted(samples.left_out, 'later call')}; --max-samples keeps more.")
        if samples.calibrated and recording.scale_groups:
            notes.append("Samples that also calibrated the quantizer flatter it. Give other data with --inputs.")
    export: ExportResult = pickle.loads(result.read_bytes()) if result.exists() else ExportResult(recording.sites)
    if given and export.sqnr_db is not None:
        notes.append("The `export` stage was checked on the script's own samples.")
    # A graph that was exported for training may have been put into eval mode since.
    if (training := check_graph(None, recording.reference, recording.sites, lambda _: ((), {}), ())).in_training:
        export = training
    elif any(map(operators.in_training_mode, recording.exported.calls)):
        export = ExportResult(recording.sites)
        recording = replace(recording, exported=recording.reference, prepared=None, scale_groups=())
    report = noted(replace(blank_report(job), scripted=True), *notes)
    lowerer = RecordedLowerer(job.recipe, recording, description.recipes)
    return Method(name, report, samples, export, lowerer, evidence, as_fed=not given, stand_ins=stand_ins)


def _load_custom_operators(job: Job, description: Description) -> None:
    sys.path += description.search_path
    for name in description.modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise BadInput(
                f"{job.subject}: {name} defines operators, but cannot be imported again ({one_line(error)}). "
                "Move them into a module that imports on its own."
            ) from None
    for library in description.libraries:
        torch.ops.load_library(library)


def _require(job: Job, target: str) -> None:
    try:
        operators.function(target)
    except AttributeError:
        raise BadInput(
            f"{job.subject}: the operator {target} is known only inside the script, so its graphs cannot be run again. "
            "Define it in a module that the script imports."
        ) from None
