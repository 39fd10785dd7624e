"""The two halves of a check on a device: `compile --dump_intermediate_outputs` writes a kit, and `ingest` reads it."""

import argparse
import shlex
from pathlib import Path

from opdrift.bundle import manifests, trust
from opdrift.commands import options, output
from opdrift.core import targets, words
from opdrift.core.errors import BadInput
from opdrift.core.job import PROGRAM, Route, require_model
from opdrift.core.targets import Option
from opdrift.core.worker import WorkerFailed
from opdrift.driver import pipeline


def compile_kit(arguments: argparse.Namespace) -> int:
    require_model(model := arguments.model)
    job = options.job(arguments, model, options.recipe(arguments, running=False))
    target = job.recipe.target
    if arguments.probe_bytes and targets.find(target).dumping_backend:
        raise BadInput(
            f"The target {target} has no probes: its .pte dumps all tensors itself. Leave --probe-bytes out."
        )
    if Option.DEVICE in job.recipe.options:
        raise BadInput("A kit is compiled without a device. Leave --device out, or use `opdrift check --device`.")
    out = arguments.output or options.DEFAULT_OUT / f"{model.stem}-{target}-kit"
    if out.suffix in (".pte", ".bpte"):
        raise BadInput(f"{out}: a kit is a folder, which holds the .pte. Give --output a folder's name.")
    try:
        with output.progress(str(model)) as progress:
            kit = pipeline.write(manifests.KIT, out, "write_kit", job, progress=progress)
    except WorkerFailed as failure:
        return output.failed(model, failure)
    return output.done(
        "COMPILED",
        f"{model} for {target}, {job.recipe.precision}, with {words.counted(kit.samples, 'sample')}",
        (),
        kit.notes,
        f"Wrote {out}. Its run.sh has the runner's command lines, and says what else to push.",
        f"When the folder `dumps` is back: opdrift ingest {shlex.quote(str(out))} dumps",
    )


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kit", type=Path, metavar="DIR", help="the folder that `compile` wrote")
    parser.add_argument("dumps", type=Path, metavar="DUMPS", help="the folder that came back from the device")
    parser.add_argument(
        "--out", type=Path, metavar="BUNDLE", help=f"the bundle's folder (default: {options.DEFAULT_OUT}/<model>)"
    )
    options.add_sequence(parser)
    options.add_tolerances(parser)
    options.add_keep_tensors(parser)
    parser.add_argument("--trust", action="store_true", help="load a kit that was made elsewhere; that can run code")
    options.add_limits(parser)
    options.add_printing(parser)


def run(arguments: argparse.Namespace) -> int:
    """Diagnose from the dumps that a device made with a kit of `compile --dump_intermediate_outputs`."""
    kit = manifests.KIT.read(arguments.kit)
    targets.find(kit.recipe.target)
    route = Route(dumps=tuple(manifests.dump_folders(arguments.dumps, kit)))
    signed = [kit.recording, *[PROGRAM] * (PROGRAM in kit.files)]
    trust.require(arguments.kit, lambda name: [_file(arguments.kit, name)], signed, arguments.trust)
    out = arguments.out or options.DEFAULT_OUT / Path(kit.model).stem
    with output.progress(kit.model) as progress:
        report = pipeline.check(
            options.job(arguments, arguments.kit, kit.recipe, kit.model), out, progress, route=route
        )
    return output.reported(report, out, arguments)


def _file(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise BadInput(f"{folder / name}: cannot be read: {error.strerror}. Copy the whole kit.") from None
