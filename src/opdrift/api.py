"""`opdrift.check`: exports in the caller's process, and leaves the rest to a worker."""

import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opdrift import backends, bundle, checking
from opdrift.errors import BadInput, one_line
from opdrift.recipe import Tolerances
from opdrift.report import Report
from opdrift.worker.client import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    import torch

Data = str | os.PathLike[str] | Iterable[Any]
"""A file or folder as `--inputs` takes it, or samples that are each shaped like the example inputs."""


def check(
    module: "torch.nn.Module",
    inputs: "tuple[Any, ...] | torch.Tensor",
    *,
    target: str,
    precision: str | None = None,
    samples: Data | None = None,
    calibration: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    options: Mapping[str, str] | None = None,
    min_sqnr: float = Tolerances.min_sqnr,
    max_lsb: float | None = None,
    rtol: float | None = None,
    verify: bool = False,
    keep_tensors: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Report:
    """Lower the module for the target, run it, and say which operators went wrong.

    `inputs` are the example inputs, and the only sample unless `samples` is given. The bundle is kept only
    if `out` names its folder. The other arguments are the flags of `opdrift check`.

    Raises `BadInput` where the command exits with status 2. A failure to lower or run is the verdict `error`.
    """
    recipe = backends.recipe_for(target, precision, options)
    job = checking.Job(
        Path(),
        recipe,
        tolerances=Tolerances(min_sqnr, max_lsb, rtol),
        verify=verify,
        keep_tensors=keep_tensors,
        timeout=timeout,
    )
    with handed_over(job, module, inputs, samples, calibration) as job:
        if out is None:
            return checking.check(job, job.model.parent / "bundle")
        checking.check(job, Path(out))
        return bundle.load(out)


@contextmanager
def handed_over(
    job: checking.Job, module: object, inputs: object, samples: Data | None, calibration: Data | None
) -> Iterator[checking.Job]:
    """The job with the module and data in temporary files, as a worker needs them. Modules do not pickle."""
    from opdrift.diagnosis.export_stage import check_export
    from opdrift.inputs import model
    from opdrift.inputs.samples import Samples

    name = type(module).__name__
    eager = model.eager(name, module, inputs)
    if backends.halves_model(job.recipe):
        eager = eager.halved()
    with tempfile.TemporaryDirectory(prefix="opdrift-") as temporary:
        folder = Path(temporary)
        sample_path, calibration_path = _saved(samples, folder / "samples"), _saved(calibration, folder / "calibration")
        try:
            program = eager.export()
            (folder / "model.pt2").write_bytes(model.archived(program))
        except Exception as error:
            raise BadInput(f"{name}: torch.export fails ({one_line(error)}). Make the model exportable.") from error
        given = Samples(program, sample_path, None if _is_path(samples) else "samples")
        (folder / "export.pickle").write_bytes(pickle.dumps(check_export(eager, program, given)))
        if calibration is not None:
            label = None if _is_path(calibration) else "calibration"
            Samples(program, calibration_path, label).count(calibrating=True)
            job = replace(
                job, recipe=replace(job.recipe, calibration=label or str(Path(str(calibration_path)).resolve()))
            )
        yield replace(
            job,
            model=folder / "model.pt2",
            inputs=sample_path,
            calibration=calibration_path,
            name=name,
            export_result=folder / "export.pickle",
        )


def _is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def _saved(data: Data | None, folder: Path) -> Path | None:
    import numpy as np
    import torch
    from torch.utils import _pytree as pytree

    if data is None:
        return None
    if isinstance(data, str | os.PathLike):
        return checking.require_data(Path(data))
    folder.mkdir()
    for index, sample in enumerate([data] if isinstance(data, torch.Tensor | np.ndarray) else data):
        arrays = (leaf for leaf in pytree.tree_leaves(sample) if isinstance(leaf, torch.Tensor | np.ndarray))
        # A slice would take its whole base into the file.
        torch.save(tuple(torch.as_tensor(array).detach().clone() for array in arrays), folder / f"{index}.pt")
    return folder
