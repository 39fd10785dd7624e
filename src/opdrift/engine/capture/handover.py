"""Puts a module of the caller's process into files for a worker. Modules do not pickle."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift.bundle import goals
from opdrift.bundle.measures import Measures
from opdrift.core import children, job, targets
from opdrift.core.errors import BadInput, one_line
from opdrift.core.job import Data, require_data
from opdrift.core.recipe import Goal, Quantization, Recipe
from opdrift.engine import startup
from opdrift.engine.diagnose.stages.export import ExportResult, check_export
from opdrift.engine.graph.ir import Sample
from opdrift.engine.graph.quantization import precision_of
from opdrift.engine.load import archive, model
from opdrift.engine.load.samples import Samples
from opdrift.engine.load.subject import calls_of, of_text
from opdrift.engine.lower import lowering
from opdrift.engine.record import custom_operators, pickling, snapshot
from opdrift.engine.record.recorder import Recorder

_waiting: dict[Path, Callable[[], ExportResult]] = {}


@contextmanager
def handed_over(
    job: job.Job,
    module: object,
    inputs: object,
    samples: Data | None,
    calibration: Data | None,
    kwargs: object = None,
    dynamic_shapes: object = None,
    quantizer: object = None,
) -> Iterator[job.Job]:
    """The job with the module and data in temporary files."""

    name, reading = type(module).__name__, job.recipe.reading
    eager = model.eager(name, module, inputs, kwargs, dynamic_shapes)
    if targets.halves_model(job.recipe):
        eager = eager.halved()
    with children.scratch() as folder, ExitStack() as ended:
        job = job.with_workspace(shared=folder)
        sample_path = _saved(samples, folder / "samples", by_name=not eager.args)
        calibration_path = _saved(calibration, folder / "calibration", by_name=not eager.args)
        try:
            with startup.collector_paused():
                program = eager.export()
                archive.save(program, folder / "model.pt2")
        except Exception as error:
            raise BadInput(f"{name}: torch.export fails ({one_line(error)}). Make the model exportable.") from error
        usual = of_text(job.with_subject(name=name), program)
        given = calibrating = Samples(program, sample_path, None if _is_path(samples) else "samples", reading, usual)
        archive.require_within_limits(name, program, count := given.count())
        calls, consecutive = calls_of(job.with_subject(name=name), program, given, count)
        own = job.with_subject(model=folder / "model.pt2", inputs=sample_path)
        (folder / "export.pickle").write_bytes(pickle.dumps(check_export(own, eager, program, calls)))
        _waiting[folder / "export.pickle"] = lambda: check_export(
            own.with_workspace(shared=None), eager, eager.export(), calls
        )
        ended.callback(_waiting.pop, folder / "export.pickle")
        if calibration is not None:
            label = None if _is_path(calibration) else "calibration"
            (calibrating := Samples(program, calibration_path, label, reading)).count(calibrating=True)
            source = label or str(Path(str(calibration_path)).resolve())
            job = job.with_settings(recipe=replace(job.recipe, calibration=source))
        subject = replace(
            job.subject, model=folder / "model.pt2", inputs=sample_path, calibration=calibration_path, name=name
        )
        subject = replace(subject, export_result=folder / "export.pickle", operators=folder / "operators.pickle")
        used = set(custom_operators.in_graph(snapshot.of_program(program)))
        custom_operators.Kernels().write(used, folder / "operators.pickle")
        job = replace(job, subject=subject)
        if quantizer is not None:
            with suppress(Exception):  # it may hold anything; experiments then take the target's own, and say so
                (file := folder / "quantizer.pickle").write_bytes(pickling.dumps(quantizer))
                job = job.with_subject(quantizer=file)
            job, data = (
                job.with_subject(quantized=folder / "quantized.pickle"),
                calibrating if calibration_path else calls,
            )
            job = _quantized(job, program, quantizer, data, consecutive)
        yield job


def whole_export(result: Path) -> bytes:
    """For the worker: the pickled `export` stage on all samples, where that file has it only for the first."""
    return pickle.dumps(_waiting[result]())


def aimed(job: job.Job, min_sqnr: float | None, limits: Mapping[str, float] | None, measures: Measures) -> job.Job:
    """The job with a caller's limit on SQNR and goal."""
    job = job.with_settings(tolerances=job.settings.tolerances.with_min_sqnr(min_sqnr))
    return goals.with_goal(job, Goal.of(limits or {}, measures.top_k, min_sqnr is not None), measures, pickling.dumps)


def requantized(recipe: Recipe, quantization: Mapping[str, Any] | None, quantizer: object) -> Recipe:
    if quantization and quantizer is not None:
        raise BadInput("`quantization` changes the target's own quantizer, so it cannot go with yours. Leave one out.")
    return targets.require_quantization(replace(recipe, quantization=Quantization.of(quantization or {})))


def seed(value: int | None = None) -> int:
    """Torch's seed, after setting it if a value is given."""
    return torch.initial_seed() if value is None else int(torch.manual_seed(value).initial_seed())


def _quantized(
    job: job.Job, program: ExportedProgram, quantizer: object, data: Iterable[Sample], sequence: bool
) -> job.Job:
    assert job.subject.quantized is not None
    with torch.no_grad(), Recorder() as recorder:
        recorder.adopt(program)
        try:
            converted = lowering.quantized(program, quantizer, data, sequence=sequence)
        except Exception as error:
            raise BadInput(
                f"{job.subject}: the quantizer fails ({one_line(error)}). Try it with prepare_pt2e and convert_pt2e."
            ) from error
        known = recorder.programs.add(converted)
    archive.save(converted, job.subject.quantized.with_suffix(".pt2"))
    torch.save(known.history, job.subject.quantized, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return job.with_settings(recipe=targets.at_precision(job.recipe, precision_of(known.graph)))


def _is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def _saved(data: Data | None, folder: Path, by_name: bool) -> Path | None:

    if data is None:
        return None
    if isinstance(data, str | os.PathLike):
        return require_data(Path(data))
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
