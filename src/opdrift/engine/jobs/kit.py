"""What a kit keeps for diagnosis, and its method once the dumps are back."""

import pickle
import shutil
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from opdrift.bundle import manifests
from opdrift.core import board, recipe, report, runner_failures, targets
from opdrift.core.errors import BadInput, one_line
from opdrift.core.job import PROGRAM, Job, Route, blank_report
from opdrift.core.progress import Progress
from opdrift.core.report import Report
from opdrift.engine.diagnose import case
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter
from opdrift.engine.diagnose.stages import export
from opdrift.engine.diagnose.stages.export import ExportResult
from opdrift.engine.execute import probe_kit, probes
from opdrift.engine.execute.probe_kit import ProbeKit, ReturnedProbes
from opdrift.engine.graph import ir, layout, quantization
from opdrift.engine.graph.ir import Sample
from opdrift.engine.jobs.method_loading import Method
from opdrift.engine.lower.lowerer import RecordedLowerer
from opdrift.engine.protocol import Device, DumpingBackend, Run
from opdrift.engine.record import data, storing
from opdrift.engine.record.data import Recording


@dataclass(frozen=True)
class Contents:
    export: ExportResult
    recording: Recording
    probes: ProbeKit | None = None
    """None where the backend's own .pte dumps its tensors."""


def store(contents: Contents, job: Job) -> None:
    # Only a run needs the weights that the partitions refer to.
    partitions = tuple(replace(partition, named_data=None) for partition in contents.recording.partitions)
    try:
        bare = replace(contents, recording=replace(contents.recording, partitions=partitions))
        storing.save(bare, job.folder / manifests.KIT_RECORDING)
    except storing.Unstorable as error:
        raise BadInput(f"{job.subject}: cannot go into a kit, since {error}. Use `opdrift compare --runner`.") from None


def _homes() -> tuple[ModuleType, ...]:
    return report, recipe, data, ir, layout, quantization, case, export, board, probes, probe_kit, sys.modules[__name__]


@dataclass(frozen=True)
class Compiled:
    """What the first release pickled."""

    report: Report
    export: ExportResult
    recording: Recording


class _Unpickler(pickle.Unpickler):
    """Finds opdrift's classes by name alone, since the release that wrote a kit may have had them elsewhere."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("opdrift.") and not module.startswith("opdrift.backends."):
            for home in _homes():
                if (found := vars(home).get(name.lstrip("_"))) is not None:
                    return found
        return super().find_class(module, name)


class _Returned(Device):
    """The kit's samples, and the dumps that a device made of them."""

    name = "device that made the dumps"
    shows_tensors = True

    def __init__(self, backend: DumpingBackend, recording: Recording, kit: Path, dumps: Sequence[Path]) -> None:
        self._backend, self._recording, self._kit, self._dumps = backend, recording, kit, dumps

    def __iter__(self) -> Iterator[Sample]:
        return (self._backend.kit_sample(self._recording, self._kit, index) for index in range(len(self._dumps)))

    def run(self, index: int, sample: Sample, folder: Path) -> Run:
        if (log := self._dumps[index] / Path(runner_failures.LOG).name).is_file():
            shutil.copy(log, folder)
        return self._backend.read(self._recording, sample, self._dumps[index])


def _contents(file: Path) -> Contents:
    if file.suffix != ".pickle":
        contents: Contents = storing.load(file, _homes())
        return contents
    with file.open("rb") as stream:
        compiled: Compiled = _Unpickler(stream).load()
    return Contents(compiled.export, compiled.recording)


def methods(job: Job, route: Route, progress: Progress) -> Generator[Method, None, None]:
    progress("export", "loading the kit")
    folder, evidence = job.subject.model, ArtifactWriter.of(job.workspace, 0, "forward")
    kit = manifests.KIT.read(folder)
    try:
        contents = _contents(folder / kit.recording)
    except Exception as error:
        versions = ", ".join(f"{name} {kit.versions.get(name)}" for name in ("opdrift", "executorch", "torch"))
        raise BadInput(
            f"{folder / kit.recording}: cannot be loaded ({one_line(error)}). "
            f"It is damaged, or needs the versions that wrote it: {versions}."
        ) from None
    if PROGRAM in kit.files:
        evidence.program(folder / PROGRAM)
    recording, lowerer = contents.recording, RecordedLowerer(job.recipe, contents.recording)
    # What a simulator does, or lacks, is of no concern here.
    notes = tuple(note for note in kit.notes if note not in (*recording.notes, *_of_simulator(job, contents)))
    blank = replace(blank_report(job), recipe=kit.recipe, notes=notes, versions=kit.versions)
    if contents.probes:
        probed = ReturnedProbes(contents.probes, route.dumps)
        yield Method("forward", blank, contents.probes.samples, contents.export, lowerer, evidence, device=probed)
    else:
        returned = _Returned(cast(DumpingBackend, lowerer.backend), recording, folder, route.dumps)
        yield Method("forward", blank, returned, contents.export, lowerer, evidence, device=returned)


def _of_simulator(job: Job, contents: Contents) -> Sequence[str]:
    return targets.find(job.recipe.target).simulator_notes if contents.probes else ()
