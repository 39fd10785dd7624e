"""A dump, inside the worker: lower, trace each chosen sample, and write its tensors."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from opdrift import checking, kit, lowering
from opdrift.backends.dumping import dumping_backend_for
from opdrift.checking import Job
from opdrift.diagnosis.recorded import RecordedTracer
from opdrift.diagnosis.replay import Replay
from opdrift.diagnosis.tolerance import Judge
from opdrift.diagnosis.trace import Reading, Trace, Tracer
from opdrift.errors import BadInput
from opdrift.graph.ir import INPUT
from opdrift.recording.data import Recording
from opdrift.report import FORMAT
from opdrift.tensor_index import Entry, Format, Index, Selection
from opdrift.worker import check
from opdrift.worker.messages import Progress
from opdrift.worker.subject import loaded

Array = np.ndarray[Any, Any]


def run(task: tuple[Job, Selection], progress: Progress) -> Index:
    job, chosen = task
    # Where the .pte itself can dump, its dump is kept too, for the vendor's and ExecuTorch's tools.
    dumping = dumping_backend_for(job.recipe)
    with dumping.connect() if dumping else nullcontext() as link, loaded(job, progress) as subject:
        count = sum(1 for _ in subject.samples)
        for stray in sorted(chosen.samples - set(range(count))):
            raise BadInput(f"There is no sample {stray}: --sample takes 0 to {count - 1}.")
        backend = dumping or subject.backend
        recording = lowering.lower(subject.program, backend, subject.calibration, progress)
        _refuse_unmatched(recording, chosen)
        if link and recording.pte:
            link.load(recording, subject.samples)
            (job.folder / "model.pte").write_bytes(recording.pte)
        tracer = Tracer(recording, backend)
        replay = Replay(Judge(recording.reference, backend.arithmetic, job.tolerances))
        entries: dict[str, tuple[str, Entry]] = {}
        numbers = sorted(chosen.samples) or list(range(count))
        for index, sample in enumerate(subject.samples):
            if chosen.samples and index not in chosen.samples:
                continue
            progress("backend", f"running sample {index + 1} on the backend")
            place = job.folder / kit.sample_folder(index)
            if link and dumping:
                place.mkdir()
                link.run(index, sample, place)
                tracer = RecordedTracer(recording, backend, dumping.read(recording, sample, place))
            trace = tracer.trace(sample)
            replay.add(index, sample, trace.observed)
            arrays: dict[str, Array] = {}
            for value, entry, reading in _tensors(recording, trace):
                if chosen.admits(entry.module, entry.op):
                    entries.setdefault(entry.name, (value, entry))
                    arrays[entry.name] = _array(reading.value)
                    if chosen.raw and reading.grid:
                        arrays[f"{entry.name}.raw"] = _array(reading.raw)
            _write(place, arrays, chosen.format)

    report = check.with_calibration_note(checking.blank_report(job), job, recording)
    tensors = tuple(replace(entry, doubtful=value in replay.misread) for value, entry in entries.values())
    wanted = [site.id for site in recording.sites.values() if site.computing and chosen.admits(site.module, site.op)]
    return Index(
        format=FORMAT,
        model=report.model,
        recipe=job.recipe,
        executed_on=link.name if link else report.executed_on,
        samples=tuple(numbers),
        tensors=tensors,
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
            raise BadInput(f"{flag} matches no operator. The model has {', '.join(known) or 'no submodules'}.")


def _tensors(recording: Recording, trace: Trace) -> Iterator[tuple[str, Entry, Reading]]:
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
            yield "", _entry(f"output.{number}", "output", Reading(output)), Reading(output)


def _entry(name: str, op: str, reading: Reading) -> Entry:
    scale, zero_point = (reading.grid.scale, reading.grid.zero_point) if reading.grid else (None, None)
    dtype = str(reading.raw.dtype).removeprefix("torch.")
    return Entry(name, None, op, "", None, tuple(reading.raw.shape), dtype, scale, zero_point)


def _array(tensor: torch.Tensor) -> Array:
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()  # NumPy has no other floats
    return np.array(tensor.detach().numpy(), order="C")


def _write(place: Path, arrays: Mapping[str, Array], format: Format) -> None:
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
