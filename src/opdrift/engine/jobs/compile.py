"""A compilation: load, export and lower every method, and stage the files. No backend is run."""

import itertools
import pkgutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from opdrift.bundle import manifests
from opdrift.bundle.manifests import Compilation
from opdrift.core import targets
from opdrift.core.errors import BadInput, one_line
from opdrift.core.job import Build, Job, method_prefix
from opdrift.core.progress import Progress
from opdrift.engine.diagnose import coverage
from opdrift.engine.execute import bundled
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.graph.operators import in_training_mode
from opdrift.engine.jobs import method_loading
from opdrift.engine.load import archive
from opdrift.engine.load.input_files import read_tensors
from opdrift.engine.load.subject import load
from opdrift.engine.lower import lowering
from opdrift.engine.protocol import Compiler, backend_for
from opdrift.engine.record.data import Recording


def compile_model(job: Job, build: Build, progress: Progress) -> Compilation:
    vendor: Compiler | None = pkgutil.resolve_name(build.compiler)(backend_for(job.recipe)) if build.compiler else None
    notes = list(targets.find(job.recipe.target).notes)
    with load(job, progress, build.model_input and read_tensors(build.model_input), vendor, flat=True) as first:
        # A vendor's own compiler knows only `forward`.
        methods = {"forward": first} | {name: export() for name, export in first.others.items() if not vendor}
        notes += method_loading.left_out_notes(first) if vendor else ()
        prefixes = {name: method_prefix(position, name) for position, name in enumerate(methods)}
        recipe = first.recipe.with_overrides(own for each in methods.values() for own in each.recipe.overrides)
        compiler = vendor or Compiler(backend_for(recipe))
        for name, loaded in methods.items() if build.intermediates else ():
            try:
                file = f"{prefixes[name]}{build.name}_exported_program.pt2"
                archive.save(loaded.program, _staged(job, manifests.INTERMEDIATES, file))
            except archive.UNSAVABLE as error:
                notes.append(f"The exported program was not saved: {one_line(error)}")
        programs = {name: (loaded.program, loaded.calibration) for name, loaded in methods.items()}
        recordings = lowering.lower(
            programs, compiler.backend, progress, for_pte=True, sequence=job.settings.sequence is not False
        )
        main, pte = recordings["forward"], compiler.pte(recordings["forward"])
        if build.output.suffix == ".bpte":
            if pte is None:
                raise BadInput(f"The target {job.recipe.target} yields no .pte to bundle. Leave --bundleio out.")
            progress("backend", "computing the expected outputs")
            pte = _bundled(
                job,
                pte,
                {
                    name: (recordings[name].reference, itertools.islice(m.samples, m.count))
                    for name, m in methods.items()
                },
            )
            if any(recordings[name].reference.state and each.count > 1 for name, each in methods.items()):
                notes.append("Each test case expects fresh state, so load the method anew for each.")
    if pte is None:
        notes.append(f"The target {job.recipe.target} yields no .pte, only its partitions' files.")
    else:
        (job.folder / manifests.PTE).write_bytes(pte)
    for name in methods:
        _stage_partitions(job, build, compiler, recordings[name], prefixes[name], alone=pte is None)
    if any(in_training_mode(node) for each in recordings.values() for node in each.exported.calls):
        notes.append("The model was compiled in training mode. Call `.eval()` on it.")
    calibrated = main.reference is not main.exported and not job.recipe.weights
    if calibrated and job.recipe.calibration is None:
        data = "samples" if job.subject.inputs else "example inputs"
        notes.append(f"The quantizer was calibrated on the {data}. Give real data with --calibration_data.")
    elif calibrated:
        lacking = (name for name, each in methods.items() if each.calibration is each.samples)
        notes += (
            f"The calibration data has no folder {name}, so that method's own samples were used." for name in lacking
        )
    notes += _unshared_buffers(recordings)
    notes += (note for each in recordings.values() for note in each.notes)
    interiors = (partition.interior for each in recordings.values() for partition in each.partitions)
    gaps = (gap for interior in interiors if interior for gap in interior.gaps)
    notes += (f"{gap.reason[0].upper()}{gap.reason[1:]}. {gap.way_out}" for gap in gaps)
    rows = tuple(row for name in methods for row in coverage.operator_table(recordings[name], None)[0])
    partitions = sum(len(each.partitions) for each in recordings.values())
    return Compilation(str(job.subject), job.recipe, partitions, rows, tuple(dict.fromkeys(notes)))


def _unshared_buffers(recordings: Mapping[str, Recording]) -> Iterator[str]:
    for writer, reader in itertools.permutations(recordings.values(), 2):
        for name, path in writer.lowered.paths.items():
            if name in reader.lowered.live and not reader.shares_buffers:
                yield (
                    f"In the .pte each method has its own copy of the buffer {path}, so {reader.method} does not see "
                    f"what {writer.method} writes. To share it, set `share_buffers` in the recipe."
                )


def _stage_partitions(
    job: Job, build: Build, compiler: Compiler, recording: Recording, prefix: str, alone: bool
) -> None:
    """`alone` says that there is no .pte, so that the partitions' files are all there is to deliver."""
    backend = compiler.backend
    debug = any(
        option.debug and option.name in job.recipe.options for option in targets.find(job.recipe.target).options
    )
    for partition in recording.partitions:
        for suffix, content in backend.artifacts(partition, recording.sites if debug else None).items():
            own = compiler.file_name(recording, partition, suffix)
            name = prefix + (own or f"{build.name}.partition-{partition.index}{suffix}")
            if build.intermediates:
                _stage(job, manifests.INTERMEDIATES, name, content)
            delivered = suffix in backend.deliverables and compiler.delivers(bool(build.intermediates))
            if alone or delivered or (debug and not build.intermediates):
                _stage(job, manifests.BESIDE, name, content)


def _stage(job: Job, folder: str, name: str, content: bytes) -> None:
    _staged(job, folder, name).write_bytes(content)


def _staged(job: Job, folder: str, name: str) -> Path:
    path = job.folder / folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _bundled(job: Job, pte: bytes, methods: Mapping[str, tuple[Graph, Iterable[Sample]]]) -> bytes:
    """A BundledProgram that expects what each last ATen graph computes, so quantization is no mismatch."""

    def case(graph: Graph, sample: Sample) -> bundled.Case:
        interpreter = Interpreter(graph)
        outputs = interpreter.outputs(interpreter.run(sample))
        if not all(isinstance(output, torch.Tensor) for output in outputs):
            raise BadInput(f"{job.subject}: --bundleio can expect only tensors. Return nothing else.")
        inputs = [
            node.spec.laid_out(value) if node.spec and isinstance(value, torch.Tensor) else value
            for node, value in zip(graph.inputs, sample, strict=True)
        ]
        return inputs, outputs

    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "model.pte")).write_bytes(pte)
        return bundled.made(
            file, {name: [case(graph, s) for s in samples] for name, (graph, samples) in methods.items()}
        )
