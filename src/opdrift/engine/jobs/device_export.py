"""What goes to a device by hand, a kit or a set of raw inputs, and what a .pte from elsewhere holds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from opdrift.bundle import manifests, trust
from opdrift.bundle.manifests import InputSet, Kit
from opdrift.core.board import Board, PteContents
from opdrift.core.errors import BadInput
from opdrift.core.job import PROGRAM, Job
from opdrift.core.progress import Progress
from opdrift.core.report import FORMAT, noted
from opdrift.engine.execute import board, bundled, encoding, probe_kit, pte_file, remote
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Sample
from opdrift.engine.graph.operators import in_training_mode
from opdrift.engine.jobs import kit, method_loading
from opdrift.engine.load.subject import load
from opdrift.engine.protocol import DumpingBackend


def write_kit(job: Job, progress: Progress) -> Kit:
    job = job.with_workspace(cache=False).with_settings(sequence=False)
    with load(job, progress) as loaded:
        method = method_loading.prepared(job, loaded, 0, progress, dumping=True)
        if method.export.in_training:
            raise BadInput(f"{job.subject}: is in training mode, so no dump could be judged. Call `.eval()` on it.")
        backend, probes = method.lowerer.backend, None
        if isinstance(backend, DumpingBackend):
            backend.stamped = True
        recording = method.lowerer.whole(progress).recording
        progress("backend", "writing the kit")
        if isinstance(backend, DumpingBackend):
            count = backend.write_kit(recording, method.samples, job.folder)
        else:
            if not backend.ships:
                raise BadInput(f"The target {job.recipe.target} yields no .pte for a device. Choose the device's own.")
            probes = probe_kit.write(recording, backend, method.samples, job.folder, job.workspace.probe_bytes)
            count = len(probes.samples)
    report = noted(
        method.report, *method_loading.calibration_notes(job, recording), *method_loading.left_out_notes(loaded)
    )
    kit.store(kit.Contents(method.export, recording, probes), job)
    trust.mark(job.folder, [name for name in (manifests.KIT_RECORDING, PROGRAM) if (job.folder / name).exists()])
    notes = (*report.notes, *(probes.notes if probes else ()), *recording.notes)
    return Kit(FORMAT, report.model, job.recipe, count, report.versions, notes)


@contextmanager
def _fitted(job: Job, given: Board, progress: Progress) -> Iterator[tuple[board.Fitted, Iterable[Sample]]]:
    with load(job.with_settings(sequence=False), progress) as first:
        loaded = first if board.stands_for(job, given, first) else first.others[given.method]()
        fitted = board.Fitted(job, given, loaded)
        if any(map(in_training_mode, fitted.graph.calls)):
            raise BadInput(f"{job.subject}: is in training mode, so no output could be judged. Call `.eval()` on it.")
        yield fitted, loaded.samples


def write_inputs(job: Job, given: Board, progress: Progress) -> InputSet:
    """The samples as the board takes them."""
    with _fitted(job, given, progress) as (fitted, samples):
        lines = []
        for index, sample in enumerate(samples):
            progress("runtime", f"writing sample {index}")
            lines.append(" ".join(remote.write_sample(job.folder, index, sample, fitted.exchange)) + "\n")
    (job.folder / manifests.INPUT_LIST).write_text("".join(lines))
    return InputSet(len(lines), fitted.exchange.inputs)


def bundle(job: Job, given: Board, out: Path, progress: Progress) -> InputSet:
    """The given .pte with the samples, and with PyTorch's outputs as those to expect."""
    assert given.pte is not None
    with _fitted(job, given, progress) as (fitted, samples):
        exchange, model, cases = fitted.exchange, Interpreter(fitted.graph), list[bundled.Case]()
        if exchange.leading or len(exchange.written) < len(exchange.outputs):
            raise BadInput(
                f"{job.subject}: writes into an input or returns a plain number, and a .bpte holds only tensors that "
                "a model returns. Give --write-inputs a folder."
            )
        for index, sample in enumerate(samples):
            progress("runtime", f"bundling sample {index}")
            outputs = enumerate(zip(model.outputs(model.run(sample, wanted=())), exchange.outputs, strict=True))
            expected = [encoding.fed(value, port, f"Output {number}") for number, (value, port) in outputs]
            cases.append((remote.fed(index, sample, exchange), expected))
    out.write_bytes(bundled.made(given.pte.file, {given.pte.method.name: cases}))
    return InputSet(len(cases), exchange.inputs)


def unbundle(job: Job, pte: Path, most: int | None, progress: Progress) -> dict[str, Path]:
    """Write the subject's .pte, and beside it the first samples of each method that has any."""
    progress("runtime", f"reading {job.subject.model.name}")
    program, inputs = bundled.opened(job.subject.model.read_bytes())
    pte.write_bytes(program)
    files = {}
    for number, method in enumerate(pte_file.describe(pte, progress).methods):
        if cases := inputs.get(method.name):
            files[method.name] = pte.with_suffix(f".{number}.pt")
            torch.save([bundled.as_sample(case, method.inputs) for case in cases[:most]], files[method.name])
    return files


def read_pte(job: Job, progress: Progress) -> PteContents:
    return pte_file.describe(job.subject.model, progress)
