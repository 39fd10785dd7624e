"""A compilation, inside the worker: load, export, lower, and stage the files. No backend is run."""

import pkgutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from opdrift import backends, compiling, lowering
from opdrift.backends.protocol import Backend
from opdrift.compiling import Compilation, Job
from opdrift.diagnosis import coverage
from opdrift.errors import BadInput, one_line
from opdrift.graph import operators
from opdrift.graph.interpreter import Interpreter
from opdrift.inputs import archive, tensor_files
from opdrift.inputs.samples import Sample
from opdrift.recording.data import Recording
from opdrift.worker.messages import Progress
from opdrift.worker.subject import Subject, loaded

Files = Mapping[str, bytes]


def run(job: Job, progress: Progress) -> Compilation:
    flow: Flow = pkgutil.resolve_name(job.flow)(job, progress)
    return flow.compile()


class Flow:
    """opdrift's own way to compile. One that follows a vendor's compiler overrides the steps that differ."""

    def __init__(self, job: Job, progress: Progress) -> None:
        self.job, self.progress = job, progress
        self.notes: list[str] = []

    def compile(self) -> Compilation:
        job, recipe = self.job, self.job.subject.recipe
        with self.loaded() as subject:
            if job.intermediates:
                self._save_exported(subject)
            recording = self.lowered(subject)
            self._save_program(recording, subject.samples)
        self._save_partitions(recording, subject.backend)
        if any(map(operators.in_training_mode, recording.exported.calls)):
            self.notes.append("The model was compiled in training mode. Call `.eval()` on it.")
        if recording.reference is not recording.exported and recipe.calibration is None:
            data = "samples" if job.subject.inputs else "example inputs"
            self.notes.append(f"The quantizer was calibrated on the {data}. Give real data with --calibration_data.")
        rows, _ = coverage.operator_table(recording, None)
        notes = (*backends.find(recipe.target).notes, *self.notes, *recording.notes)
        return Compilation(str(job.subject.model), recipe, len(recording.partitions), rows, notes)

    def loaded(self) -> AbstractContextManager[Subject]:
        return loaded(self.job.subject, self.progress, self.example())

    def example(self) -> Any:
        """The inputs to export with, if they are not the model's own."""
        return self.job.model_input and tensor_files.read(self.job.model_input)

    def lowered(self, subject: Subject) -> Recording:
        return lowering.lower(subject.program, subject.backend, subject.calibration, self.progress, for_pte=True)

    def named(self, recording: Recording, partitions: list[Files]) -> Files:
        """The partitions' files, which come by suffix, under their full names."""
        return {
            f"{self.job.name}.partition-{index}{suffix}": content
            for index, files in enumerate(partitions)
            for suffix, content in files.items()
        }

    def beside_program(self, suffix: str, backend: Backend) -> bool:
        """Whether a partition's file goes to the output's folder too."""
        return suffix in backend.deliverables or (self.job.debug and not self.job.intermediates)

    def stage(self, folder: str, files: Files) -> None:
        for name, content in files.items():
            path = self.job.subject.folder / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def _save_exported(self, subject: Subject) -> None:
        try:
            saved = archive.archived(subject.program)
        except archive.UNSAVABLE as error:
            self.notes.append(f"The exported program was not saved: {one_line(error)}")
        else:
            self.stage(compiling.INTERMEDIATES, {f"{self.job.name}_exported_program.pt2": saved})

    def _save_program(self, recording: Recording, samples: Iterable[Sample]) -> None:
        pte, target = recording.pte, self.job.subject.recipe.target
        if self.job.output.suffix == ".bpte":
            if pte is None:
                raise BadInput(f"The target {target} yields no .pte, so there is none to bundle. Leave --bundleio out.")
            self.progress("backend", "computing the expected outputs")
            pte = self._bundled(pte, recording, samples)
        if pte is None:
            self.notes.append(f"The target {target} yields no .pte, only its partitions' files.")
        else:
            (self.job.subject.folder / compiling.PROGRAM).write_bytes(pte)

    def _save_partitions(self, recording: Recording, backend: Backend) -> None:
        partitions: list[Files] = [
            {**backend.artifacts(partition), **(backend.records(partition, recording.sites) if self.job.debug else {})}
            for partition in recording.partitions
        ]
        if self.job.intermediates:
            self.stage(compiling.INTERMEDIATES, self.named(recording, partitions))
        chosen: list[Files] = [{s: files[s] for s in files if self.beside_program(s, backend)} for files in partitions]
        self.stage(compiling.BESIDE, self.named(recording, partitions if recording.pte is None else chosen))

    def _bundled(self, pte: bytes, recording: Recording, samples: Iterable[Sample]) -> bytes:
        """A BundledProgram that expects what the last ATen graph computes, so quantization is no mismatch."""
        from executorch.devtools import BundledProgram
        from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
        from executorch.devtools.bundled_program.serialize import serialize_from_bundled_program_to_flatbuffer

        graph, cases = recording.reference, []
        for sample in samples:
            interpreter = Interpreter(graph)
            outputs = interpreter.outputs(interpreter.run(sample))
            if not all(isinstance(output, torch.Tensor) for output in outputs):
                raise BadInput(f"{self.job.subject.model}: --bundleio can expect only tensors. Return nothing else.")
            # The serializer copies a tensor's whole storage, and the board reads it in the exported order.
            inputs = [
                node.spec.laid_out(value).clone() if node.spec and isinstance(value, torch.Tensor) else value
                for node, value in zip(graph.inputs, sample, strict=True)
            ]
            cases.append(MethodTestCase(inputs, [output.detach().clone() for output in outputs]))
        if graph.state and len(cases) > 1:
            self.notes.append("Each test case expects fresh state, so load the method anew for each.")
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "model.pte")).write_bytes(pte)
            bundled = BundledProgram(None, [MethodTestSuite(recording.method, cases)], str(file))
            return bytes(serialize_from_bundled_program_to_flatbuffer(bundled))
