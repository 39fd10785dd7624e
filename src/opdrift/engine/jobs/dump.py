"""A dump: lower, trace each chosen sample, and write its tensors."""

import difflib
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from opdrift.bundle.manifests import DumpedTensor, DumpIndex, sample_folder
from opdrift.core.errors import BadInput
from opdrift.core.job import DumpFormat, Job, Selection, blank_report
from opdrift.core.progress import Progress
from opdrift.core.report import FORMAT, noted
from opdrift.engine.diagnose.artifact_writer import numpy_typed
from opdrift.engine.diagnose.replay import Replay
from opdrift.engine.diagnose.tensor_order import reordered
from opdrift.engine.diagnose.tolerance import Judge
from opdrift.engine.execute.devices import executing
from opdrift.engine.execute.executor import SessionRequest
from opdrift.engine.execute.trace import StoredValue, Trace
from opdrift.engine.graph.ir import INPUT
from opdrift.engine.jobs import method_loading
from opdrift.engine.load.subject import load
from opdrift.engine.lower.lowerer import RecipeLowerer
from opdrift.engine.record.data import Recording

Array = np.ndarray[Any, Any]


def dump(job: Job, chosen: Selection, progress: Progress) -> DumpIndex:
    with load(job.with_settings(sequence=False), progress) as loaded, ExitStack() as stack:
        for stray in sorted(chosen.samples - set(range(loaded.count))):
            raise BadInput(f"There is no sample {stray}: --sample takes 0 to {loaded.count - 1}.")
        # Where the .pte itself can dump, its dump is kept too, for the vendor's and ExecuTorch's tools.
        lowerer = RecipeLowerer(job.with_workspace(cache=False), loaded, dumping=True)
        device = stack.enter_context(lowerer.backend.device())
        executor, recording = executing(lowerer.whole(progress), device=device)
        _refuse_unmatched(recording, chosen)
        if device and device.shows_tensors and recording.pte:
            (job.folder / "model.pte").write_bytes(recording.pte)

        def keep(index: int, files: Path) -> None:
            shutil.copytree(files, job.folder / sample_folder(index))

        session = executor.open(SessionRequest(recording, loaded.samples, progress=progress, on_files=keep))
        replay = Replay(Judge(recording.reference, executor.simulators.arithmetic, job.settings.tolerances))
        entries: dict[str, tuple[str, DumpedTensor]] = {}
        for index, sample in enumerate(loaded.samples):
            if chosen.samples and index not in chosen.samples:
                continue
            place = job.folder / sample_folder(index)
            trace = reordered(replay.judge, sample, session.watched(index, sample))
            replay.add(index, sample, trace.observed)
            arrays: dict[str, Array] = {}
            for value, entry, reading in _tensors(recording, trace):
                if chosen.admits(entry.module, entry.op):
                    entries.setdefault(entry.name, (value, entry))
                    arrays[entry.name] = numpy_typed(reading.value).numpy()
                    if chosen.raw and reading.grid:
                        arrays[f"{entry.name}.raw"] = numpy_typed(reading.raw).numpy()
            _write(place, arrays, chosen.format)
    report = noted(
        blank_report(job), *method_loading.calibration_notes(job, recording), *method_loading.left_out_notes(loaded)
    )
    wanted = [site.id for site in recording.sites.values() if site.computing and chosen.admits(site.module, site.op)]
    return DumpIndex(
        format=FORMAT,
        model=report.model,
        recipe=job.recipe,
        executed_on=executor.name,
        samples=tuple(sorted(chosen.samples) or range(loaded.count)),
        tensors=tuple(replace(entry, doubtful=value in replay.misread) for value, entry in entries.values()),
        without_tensor=tuple(name for name in wanted if name not in entries),
        versions=report.versions,
        notes=(*report.notes, *recording.notes),
    )


def _refuse_unmatched(recording: Recording, chosen: Selection) -> None:
    sites = [(site.module, site.op) for site in recording.sites.values()] + [("", "input"), ("", "output")]
    alone = [(f"--module {name}", Selection(modules=(name,))) for name in chosen.modules]
    alone += [(f"--op {name}", Selection(operators=(name,))) for name in chosen.operators]
    for flag, selection in (*alone, ("--module together with --op", chosen)):
        if not any(selection.admits(*site) for site in sites):
            known = sorted({module.partition(".")[0] if selection.modules else op for module, op in sites} - {""})
            every = {module if selection.modules else op for module, op in sites}
            near = difflib.get_close_matches((*selection.modules, *selection.operators)[0], every - {""}, n=1)
            hint = f" Did you mean {near[0]}?" if near and selection is not chosen else ""
            raise BadInput(f"{flag} matches no operator.{hint} The model has {', '.join(known) or 'no submodules'}.")


def _tensors(recording: Recording, trace: Trace) -> Iterator[tuple[str, DumpedTensor, StoredValue]]:
    """Each tensor that depends on the sample, with its name in the reference graph."""
    graph = recording.reference
    taps = {
        tap.value: (partition.index, tap.tensor)
        for partition in recording.partitions
        for tap in (partition.interior.taps if partition.interior else ())
    }
    order = {name: place for place, name in enumerate(recording.sites)}
    # Of fused operators a node has the last one's result, and of an operator's pieces the last has it.
    makers = {
        node.name: max(known, key=order.__getitem__)
        for node in graph.calls
        if (known := [name for name in node.origin if name in order])
    }
    last = {maker: value for value, maker in makers.items()}
    for value, node in graph.nodes.items():
        if (reading := trace.readings.get(value)) is None or value not in graph.varying:
            continue
        if node.target == INPUT:
            entry = _entry(f"input.{graph.inputs.index(node)}", "input", reading)
        elif value in makers:
            site = recording.sites[makers[value]]
            entry = _entry(site.id if last[site.id] == value else f"{site.id}.{value}", site.op, reading)
            entry = replace(entry, node=site.id, module=site.module, source=site.source)
        else:
            continue
        partition, name = taps.get(value, (None, None))
        yield value, replace(entry, partition=partition, backend_name=name), reading
    for number, output in enumerate(trace.outputs):
        if isinstance(output, torch.Tensor):
            yield "", _entry(f"output.{number}", "output", StoredValue(output)), StoredValue(output)


def _entry(name: str, op: str, reading: StoredValue) -> DumpedTensor:
    scale, zero_point = (reading.grid.scale, reading.grid.zero_point) if reading.grid else (None, None)
    dtype = str(reading.raw.dtype).removeprefix("torch.")
    return DumpedTensor(name, None, op, "", None, tuple(reading.raw.shape), dtype, scale, zero_point)


def _write(place: Path, arrays: Mapping[str, Array], format: DumpFormat) -> None:
    if format == "safetensors":
        place.with_suffix(".safetensors").write_bytes(safetensors.numpy.save(dict(arrays)))
        return
    place.mkdir(exist_ok=True)
    for name, array in arrays.items():
        if format == "npy":
            np.save(place / f"{name}.npy", array)
            continue
        rows = array.reshape(-1, array.shape[-1] if array.ndim and array.size else 1)
        # These many digits give a float back exactly.
        digits = "%d" if array.dtype.kind in "biu" else "%.9g" if array.itemsize <= 4 else "%.17g"
        np.savetxt(place / f"{name}.txt", rows, fmt=digits, header=f"{array.dtype} {list(array.shape)}")
