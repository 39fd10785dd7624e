"""Puts a module of the caller's process into files for a worker. Modules and quantizers do not pickle."""

import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opdrift import backends, checking, memory
from opdrift.errors import BadInput, one_line

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from opdrift.inputs.samples import Sample

Data = str | os.PathLike[str] | Iterable[Any]
"""A file or folder as `--inputs` takes it, or samples that are each shaped like the example inputs."""


@contextmanager
def handed_over(
    job: checking.Job,
    module: object,
    inputs: object,
    samples: Data | None,
    calibration: Data | None,
    kwargs: object = None,
    dynamic_shapes: object = None,
    quantizer: object = None,
) -> Iterator[checking.Job]:
    """The job with the module and data in temporary files."""
    from opdrift.diagnosis.export_stage import check_export
    from opdrift.inputs import archive, decoding, extent, model
    from opdrift.inputs.samples import Samples

    name, reading = type(module).__name__, job.recipe.reading
    eager = model.eager(name, module, inputs, kwargs, dynamic_shapes)
    if backends.halves_model(job.recipe):
        eager = eager.halved()
    with tempfile.TemporaryDirectory(prefix="opdrift-") as temporary:
        folder = Path(temporary)
        sample_path = _saved(samples, folder / "samples", by_name=not eager.args)
        calibration_path = _saved(calibration, folder / "calibration", by_name=not eager.args)
        try:
            with memory.collector_paused():
                program = eager.export()
                (folder / "model.pt2").write_bytes(archive.archived(program))
        except Exception as error:
            raise BadInput(f"{name}: torch.export fails ({one_line(error)}). Make the model exportable.") from error
        given = calibrating = Samples(program, sample_path, None if _is_path(samples) else "samples", reading)
        extent.require_within_limits(name, program, given.count())
        (folder / "export.pickle").write_bytes(pickle.dumps(check_export(eager, program, given)))
        if calibration is not None:
            label = None if _is_path(calibration) else "calibration"
            (calibrating := Samples(program, calibration_path, label, reading)).count(calibrating=True)
            job = replace(
                job, recipe=replace(job.recipe, calibration=label or str(Path(str(calibration_path)).resolve()))
            )
        if quantizer is not None:
            decodes = job.decode and calibration is None
            data = decoding.Decoded(name, program, given, job.decode) if decodes else calibrating
            job = _quantized(replace(job, name=name, history=folder / "quantized.pickle"), program, quantizer, data)
        yield replace(
            job,
            model=folder / "model.pt2",
            inputs=sample_path,
            calibration=calibration_path,
            name=name,
            export_result=folder / "export.pickle",
        )


def _quantized(
    job: checking.Job, program: "ExportedProgram", quantizer: object, data: Iterable["Sample"]
) -> checking.Job:
    import torch

    from opdrift import lowering
    from opdrift.graph.quantization import precision_of
    from opdrift.inputs import archive
    from opdrift.recording.recorder import Recorder

    assert job.history is not None
    with torch.no_grad(), Recorder() as recorder:
        recorder.adopt(program)
        try:
            converted = lowering.quantized(program, quantizer, data, sequence=job.consecutive)
        except Exception as error:
            raise BadInput(
                f"{job.name}: the quantizer fails ({one_line(error)}). Try it with prepare_pt2e and convert_pt2e."
            ) from error
        known = recorder.programs.add(converted)
    job.history.with_suffix(".pt2").write_bytes(archive.archived(converted))
    torch.save(known.history, job.history, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return replace(job, recipe=backends.at_precision(job.recipe, precision_of(known.graph)))


def _is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def _saved(data: Data | None, folder: Path, by_name: bool) -> Path | None:
    import numpy as np
    import torch
    from torch.utils import _pytree as pytree

    if data is None:
        return None
    if isinstance(data, str | os.PathLike):
        return checking.require_data(Path(data))
    folder.mkdir()
    for index, sample in enumerate([data] if isinstance(data, torch.Tensor | np.ndarray) else data):
        if (
            by_name
            and isinstance(sample, Mapping)
            and all(isinstance(v, torch.Tensor | np.ndarray) for v in sample.values())
        ):
            torch.save(
                {name: torch.as_tensor(v).detach().clone() for name, v in sample.items()}, folder / f"{index}.pt"
            )
            continue
        arrays = (leaf for leaf in pytree.tree_leaves(sample) if isinstance(leaf, torch.Tensor | np.ndarray))
        # A slice would take its whole base into the file.
        torch.save(tuple(torch.as_tensor(array).detach().clone() for array in arrays), folder / f"{index}.pt")
    return folder
