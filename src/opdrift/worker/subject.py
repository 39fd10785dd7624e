"""A job's model and data, loaded inside the worker."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.export import ExportedProgram

from opdrift import backends
from opdrift.backends.protocol import Backend, backend_for
from opdrift.checking import Job
from opdrift.diagnosis import focus
from opdrift.errors import BadInput
from opdrift.graph.quantization import precision_of
from opdrift.inputs import archive, decoding, extent, model
from opdrift.inputs.samples import Sample, Samples
from opdrift.recording import provenance, sites, snapshot
from opdrift.worker.messages import Progress


@dataclass(frozen=True)
class Subject:
    """A job's model, exported, with its data."""

    program: ExportedProgram
    eager: model.Eager | None
    samples: Iterable[Sample]
    calibration: Iterable[Sample]
    backend: Backend


@contextmanager
def loaded(job: Job, progress: Progress, example: object = None) -> Iterator[Subject]:
    """Load and export the job's model, and refuse bad data before anything is lowered.

    An example takes the place of a script's `ModelInputs`.
    """
    progress("export", "loading the model")
    halve = backends.halves_model(job.recipe)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    if job.model.suffix.lower() == ".pt2":
        program = archive.from_archive(job.model)
        if halve and any(value.dtype == torch.float32 for value in program.state_dict.values()):
            raise BadInput(
                f"{job.model}: holds float32 weights, and on {job.recipe.target} fp16 means `model.half()`. "
                "Export that, or give the model as a .py file."
            )
        yield _with_data(job, program, None)
        return
    with model.from_script(job.model, example, job.method) as eager:
        progress("export", "exporting")
        eager = eager.halved() if halve else eager
        yield _with_data(job, eager.export(), eager)


def _with_data(job: Job, program: ExportedProgram, eager: model.Eager | None) -> Subject:
    converted = any(map(provenance.converts, program.graph.nodes))
    precision = precision_of(snapshot.of_program(program)) if converted else job.recipe.precision
    backend = backend_for(backends.at_precision(job.recipe, precision))
    named = {override.node for override in job.recipe.overrides}
    for unknown in sorted(named - {name for name, _ in sites.calls(program.graph_module)}):
        raise BadInput(f"{job.model}: has no operator {unknown!r}, which the recipe names. Run `opdrift fix` anew.")
    names = ["forward", *eager.others] if eager else [job.method]
    inputs, calibrating = (for_method(data, job.method, names) for data in (job.inputs, job.calibration))
    samples = Samples(program, inputs, reading=job.recipe.reading)
    calibration = samples if calibrating is None else Samples(program, calibrating, reading=job.recipe.reading)
    count = calibration.count(calibrating=not job.recipe.precision.startswith("fp"))
    count = count if calibration is samples else samples.count()
    extent.require_within_limits(job.name or job.model, program, count + job.decode)
    if job.modules:
        elsewhere = [name for name, _ in eager.module.named_modules()] if eager and eager.others else []
        focus.require(job.modules, [*elsewhere, *(site.module for site in sites.of_program(program).values())])
    if not job.decode:
        return Subject(program, eager, samples, calibration, backend)
    decoded = decoding.Decoded(job.name or str(job.model), program, samples, job.decode)
    return Subject(program, eager, decoded, decoded if calibration is samples else calibration, backend)


def for_method(data: Path | None, method: str, names: Sequence[str]) -> Path | None:
    """For several methods, the data has a folder for each."""
    if data is None or len(names) == 1:
        return data
    if not any((data / name).is_dir() for name in names):
        raise BadInput(f"{data}: the model has several methods. Give a folder with one for each of {', '.join(names)}.")
    return data / method if (data / method).is_dir() else None
