"""`compile --dump_intermediate_outputs`: all that a device needs to dump its tensors."""

import argparse
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from opdrift import backends, checking, kit, staging
from opdrift.backends.target import DEVICE_OPTION
from opdrift.commands import options
from opdrift.errors import BadInput
from opdrift.render import terminal, words
from opdrift.report import EXIT_STATUS
from opdrift.worker.client import WorkerFailed


def run(arguments: argparse.Namespace) -> int:
    job = job_of(arguments)
    target, model = job.recipe.target, job.model
    if backends.find(target).dumping_backend is None:
        raise BadInput(f"The target {target} cannot dump tensors on a device. `opdrift dump` does it on this machine.")
    if DEVICE_OPTION in job.recipe.options:
        raise BadInput("A kit is compiled without a device. Leave --device out, or use `opdrift check --device`.")
    out = arguments.output or options.DEFAULT_OUT / f"{model.stem}-{target}-kit"
    if out.suffix in (".pte", ".bpte"):
        raise BadInput(f"{out}: a kit is a folder, which holds the .pte. Give --output a folder's name.")
    try:
        with staged(out, kit.KIND) as folder, options.showing_progress(str(model)) as progress:
            written = checking.in_worker("opdrift.worker.device:write_kit", replace(job, folder=folder), progress)
            written = kit.seal(folder, written)
    except WorkerFailed as failure:
        return failed(model, failure)
    console = terminal.console()
    summary = f"{model} for {target}, {job.recipe.precision}, with {words.counted(written.samples, 'sample')}"
    console.print(terminal.line(("COMPILED", "bold green"), "  ", summary))
    for note in written.notes:
        console.print(terminal.line(("Note: ", "yellow"), note))
    console.print(terminal.line(f"Wrote {out}. Its run.sh has the runner's command lines, and says what else to push."))
    console.print(terminal.line(f"When the folder `dumps` is back: opdrift ingest {shlex.quote(str(out))} dumps"))
    return 0


def job_of(arguments: argparse.Namespace) -> checking.Job:
    checking.require_model(arguments.model)
    recipe = options.recipe(arguments)
    return checking.Job(
        arguments.model,
        recipe,
        inputs=arguments.inputs and checking.require_data(arguments.inputs),
        calibration=Path(recipe.calibration) if recipe.calibration else None,
        timeout=arguments.timeout,
    )


@contextmanager
def staged(out: Path, kind: staging.Kind) -> Iterator[Path]:
    """A staged folder whose worker's log outlives a failure, which then names it."""
    with staging.staged(out, kind) as folder:
        try:
            yield folder
        except WorkerFailed as failure:
            with tempfile.NamedTemporaryFile(prefix="opdrift-", suffix=".log", delete=False) as log:
                shutil.copyfile(folder / checking.LOG, log.name)
            failure.add_note(f"The log is {log.name}.")
            raise


def failed(model: Path, failure: WorkerFailed) -> int:
    console = terminal.console()
    console.print(terminal.line(("ERROR", "bold yellow"), f"  {model}: {failure}"))
    console.print(terminal.line(*failure.__notes__, " `opdrift check` looks for the operator behind a failure."))
    return EXIT_STATUS["error"]
