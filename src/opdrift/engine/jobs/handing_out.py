"""What goes to a device by hand, a kit or a set of raw inputs, and what a .pte from elsewhere holds."""

import pickle
from typing import cast

from opdrift.bundle import manifests, trust
from opdrift.bundle.manifests import InputSet, Kit
from opdrift.core.board import Board, PteContents
from opdrift.core.errors import BadInput
from opdrift.core.isolation import Progress
from opdrift.core.job import PROGRAM, Job
from opdrift.core.report import FORMAT, noted
from opdrift.engine.execute import board, pte_file
from opdrift.engine.graph.operators import in_training_mode
from opdrift.engine.jobs import kit, sources
from opdrift.engine.load.subject import load
from opdrift.engine.protocol import DumpingBackend


def write_kit(job: Job, progress: Progress) -> Kit:
    job = job.with_workspace(cache=False)
    with load(job, progress) as loaded:
        method = sources.prepared(job, loaded, 0, progress, dumping=True)
        if method.export.in_training:
            raise BadInput(f"{job.subject}: is in training mode, so no dump could be judged. Call `.eval()` on it.")
        backend = cast(DumpingBackend, method.lowerer.backend)
        backend.stamped = True
        recording = method.lowerer.whole(progress).recording
        progress("backend", "writing the kit")
        count = backend.write_kit(recording, method.samples, job.folder)
    report = noted(method.report, *sources.calibration_notes(job, recording), *sources.left_out_notes(loaded))
    (job.folder / manifests.KIT_RECORDING).write_bytes(pickle.dumps(kit.Compiled(report, method.export, recording)))
    trust.mark(job.folder, [name for name in (manifests.KIT_RECORDING, PROGRAM) if (job.folder / name).exists()])
    return Kit(FORMAT, report.model, job.recipe, count, report.versions, (*report.notes, *recording.notes))


def write_inputs(job: Job, given: Board, progress: Progress) -> InputSet:
    """The samples as the board takes them."""
    with load(job, progress) as first:
        loaded = first if board.stands_for(job, given, first) else first.others[given.method]()
        fitted, lines = board.Fitted(job, given, loaded), []
        if any(map(in_training_mode, fitted.graph.calls)):
            raise BadInput(f"{job.subject}: is in training mode, so no output could be judged. Call `.eval()` on it.")
        for index, sample in enumerate(loaded.samples):
            progress("runtime", f"writing sample {index + 1}")
            lines.append(" ".join(board.write_sample(job.folder, index, sample, fitted.exchange)) + "\n")
    (job.folder / manifests.INPUT_LIST).write_text("".join(lines))
    return InputSet(len(lines), fitted.exchange.inputs)


def read_pte(job: Job, progress: Progress) -> PteContents:
    return pte_file.describe(job.subject.model, progress)
