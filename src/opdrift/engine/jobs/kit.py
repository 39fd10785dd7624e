"""What a kit keeps for diagnosis, and its method once the dumps are back."""

import pickle
import shutil
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from opdrift.bundle import manifests
from opdrift.core import recipe, report, runner
from opdrift.core.errors import BadInput, one_line
from opdrift.core.isolation import Progress
from opdrift.core.job import PROGRAM, Job, Route, blank_report
from opdrift.core.report import Report
from opdrift.engine.diagnose import case
from opdrift.engine.diagnose.evidence import Evidence
from opdrift.engine.diagnose.stages import export
from opdrift.engine.diagnose.stages.export import ExportResult
from opdrift.engine.graph import ir, layout, quantization
from opdrift.engine.graph.ir import Sample
from opdrift.engine.jobs.sources import Method
from opdrift.engine.lower.lowerer import RecordedLowerer
from opdrift.engine.protocol import Device, DumpingBackend, Run
from opdrift.engine.record import data
from opdrift.engine.record.data import Recording


@dataclass(frozen=True)
class Compiled:
    report: Report
    export: ExportResult
    recording: Recording


class _Unpickler(pickle.Unpickler):
    """Finds opdrift's classes by name alone, since the release that wrote a kit may have had them elsewhere."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("opdrift.") and not module.startswith("opdrift.backends."):
            for home in (report, recipe, data, ir, layout, quantization, case, export, sys.modules[__name__]):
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
        if (log := self._dumps[index] / Path(runner.LOG).name).is_file():
            shutil.copy(log, folder)
        return self._backend.read(self._recording, sample, self._dumps[index])


def methods(job: Job, route: Route, progress: Progress) -> Generator[Method, None, None]:
    progress("export", "loading the kit")
    folder, evidence = job.subject.model, Evidence.of(job.workspace, 0, "forward")
    kit = manifests.KIT.read(folder)
    try:
        with (folder / manifests.KIT_RECORDING).open("rb") as file:
            compiled: Compiled = _Unpickler(file).load()
    except Exception as error:
        versions = ", ".join(f"{name} {kit.versions.get(name)}" for name in ("opdrift", "executorch", "torch"))
        raise BadInput(
            f"{folder / manifests.KIT_RECORDING}: cannot be loaded ({one_line(error)}). "
            f"It is damaged, or needs the versions that wrote it: {versions}."
        ) from None
    if PROGRAM in kit.files:
        evidence.program((folder / PROGRAM).read_bytes())
    then, lowerer = compiled.report, RecordedLowerer(job.recipe, compiled.recording)
    blank = replace(blank_report(job), recipe=then.recipe, notes=then.notes, versions=then.versions)
    returned = _Returned(cast(DumpingBackend, lowerer.backend), compiled.recording, folder, route.dumps)
    yield Method("forward", blank, returned, compiled.export, lowerer, evidence, device=returned)
