"""`opdrift compare`."""

import argparse
from dataclasses import replace
from pathlib import Path

from opdrift.bundle import manifests
from opdrift.bundle.data import output_files
from opdrift.bundle.manifests import INPUT_LIST
from opdrift.commands import options, output
from opdrift.core import targets, words
from opdrift.core.board import Board, Stored, parse_stored
from opdrift.core.errors import BadInput
from opdrift.core.job import Job, Route, require_model
from opdrift.core.recipe import AS_BUILT, Recipe
from opdrift.core.runner import PLACEHOLDERS, RunnerCommand
from opdrift.core.targets import Option
from opdrift.core.worker import WorkerFailed
from opdrift.driver import pipeline, pte
from opdrift.render import program

_NO_DEVICE = "--device is for `opdrift check`. Here, --runner or --outputs stands for the device."


def describe(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    group = parser.add_argument_group("what to compare")
    options.add_recipe(parser, but="runner")
    options.add_inputs(parser)
    group.add_argument("--pte", type=Path, metavar="FILE", help="your .pte or .bpte; alone, it is run here")
    group.add_argument(
        "--ptd", type=Path, action="append", default=[], metavar="FILE", help="a file with weights of that .pte"
    )
    group.add_argument("--method", metavar="NAME", help="the method to compare (default: forward)")
    group.add_argument(
        "--outputs", type=Path, metavar="DIR", help="the board's .bin, .raw or .npy files, or its serial log"
    )
    group.add_argument(
        "--runner",
        dest="runner_text",
        metavar="CMD",
        help=f"{options.BUILT_IN_RUNNERS}, or a command that runs one sample, with "
        + ", ".join(f"{{{name}}}" for name in (*PLACEHOLDERS, "input0")),
    )
    group.add_argument(
        "--stored",
        type=_stored,
        action="append",
        default=[],
        metavar="output0=DTYPE[,SCALE,ZERO_POINT]",
        help="how the board holds an input or output, where no .pte says so",
    )
    group.add_argument(
        "--write-inputs",
        type=Path,
        metavar="DIR",
        help="only write the samples: as raw files, or into a file named .bpte",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"the bundle's folder (default: {options.DEFAULT_OUT}/<model>-compare)"
    )
    options.add_probe_bytes(parser)
    options.add_remedies(parser)
    options.add_sequence(parser)
    options.add_tolerances(parser)
    options.add_limits(parser)
    options.add_printing(parser)


def run(arguments: argparse.Namespace) -> int:
    """Compare a built .pte, or your board's outputs, with PyTorch and with a target's simulator."""
    simulate = bool(arguments.target or arguments.recipe)
    job = _job(arguments, simulate)
    out = arguments.out or options.DEFAULT_OUT / f"{arguments.model.stem}-compare"
    for given in filter(None, (arguments.pte, arguments.outputs, *arguments.ptd)):
        if given.resolve().is_relative_to(out.resolve()) and not arguments.write_inputs:
            raise BadInput(f"{given}: lies in {out}, which the new bundle would replace. Choose another --out.")
    if not arguments.pte:
        return _compared(arguments, job, _board(arguments, None, job, simulate), out, simulate)
    # Of a .bpte, Arm's runner runs the first sample alone.
    logs = arguments.outputs and any(map(output_files.is_log, output_files.listed(arguments.outputs)))
    with pte.unbundled(arguments.pte, job.recipe.target, 1 if logs else None) as (plain, samples):
        board = _board(arguments, plain, job, simulate)
        job = job.with_subject(inputs=job.subject.inputs or samples.get(board.method))
        return _compared(arguments, job, board, out, simulate)


def _compared(arguments: argparse.Namespace, job: Job, board: Board, out: Path, simulate: bool) -> int:
    if arguments.write_inputs:
        return _write_inputs(job, board, arguments.write_inputs)
    board = replace(board, precision=_precision(board, job.recipe))
    if simulate and board.runner and board.runner.takes_programs:
        job = job.with_workspace(runner=board.runner)
    elif arguments.reduce or arguments.fix or arguments.probe_bytes:
        raise BadInput(
            "--reduce, --fix and --probe-bytes run further programs on the device. "
            "Give --target, and a --runner that has {pte}."
        )
    route = Route(board=board, until="runtime" if simulate else "export")
    with output.progress(str(arguments.model)) as progress:
        report = pipeline.check(job, out, progress, None, route, options.remedies(arguments))
    return output.reported(report, out, arguments)


def _precision(board: Board, recipe: Recipe) -> str | None:
    """The default lets an output be 10% off, which only quantization explains."""
    precision = (board.pte and board.pte.method.precision) or (
        None if recipe.precision == AS_BUILT else recipe.precision
    )
    if any(stored.scale is not None for stored in board.stored):
        return "quantized"
    return "fp16" if precision == "fp32" and any("float16" in stored.dtype for stored in board.stored) else precision


def _stored(text: str) -> Stored:
    try:
        return parse_stored(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not like output0=int8,0.05,-3 or input1=float16") from None


def _job(arguments: argparse.Namespace, simulate: bool) -> Job:
    require_model(arguments.model)
    if vars(arguments).get(f"option_{Option.DEVICE}"):
        raise BadInput(_NO_DEVICE)
    _refuse_contradictions(arguments, simulate)
    unlowered = Recipe(targets.OTHER.name, AS_BUILT, reading=options.reading(arguments))
    recipe = options.recipe(arguments) if simulate else unlowered
    if Option.DEVICE in recipe.options:
        raise BadInput(_NO_DEVICE)
    return options.job(arguments, arguments.model, recipe)


def _board(arguments: argparse.Namespace, file: Path | None, job: Job, simulate: bool) -> Board:
    if arguments.outputs:
        output_files.listed(arguments.outputs)
    runner = None if arguments.runner_text is None else RunnerCommand.parse(arguments.runner_text)
    if runner and runner.takes_programs and not (arguments.pte or simulate):
        raise BadInput(
            "--runner has {pte}, but there is no program. Give yours with --pte, or build one with --target."
        )
    built = pte.read(file, job.recipe.target).choose(arguments.method, file) if file else None
    for data in arguments.ptd:
        pte.require_data(data, beside=built is not None)
    built = built and replace(built, data=tuple(arguments.ptd))
    if built and built.obstacle and not (runner or arguments.outputs or arguments.write_inputs):
        raise BadInput(
            f"{built.file}: {built.obstacle}. Run it on your simulator or board with --runner, "
            "or give its outputs with --outputs."
        )
    method = built.method.name if built else arguments.method or "forward"
    return Board(built, method, arguments.outputs, runner, tuple(arguments.stored))


def _refuse_contradictions(arguments: argparse.Namespace, simulate: bool) -> None:
    given = {"outputs": arguments.outputs, "runner": arguments.runner_text, "write_inputs": arguments.write_inputs}
    sources = [flag for flag, value in given.items() if value is not None]
    if len(sources) > 1:
        raise BadInput(f"--{' and --'.join(sources).replace('_', '-')} do not go together. Give one of them.")
    if not sources and not arguments.pte:
        raise BadInput("There is nothing to compare. Give --pte, --outputs or --runner.")
    flags = {"precision": "precision", "calibration": "calibration", "max_lsb": "max-lsb", "rtol": "rtol"}
    flags |= {name: name.removeprefix("option_") for name in vars(arguments) if name.startswith("option_")}
    for name, flag in flags.items():
        if not simulate and getattr(arguments, name) is not None:
            raise BadInput(f"--{flag} is for the check on a simulator. Add --target, or leave it out.")


def _write_inputs(job: Job, board: Board, out: Path) -> int:
    if (bundles := out.suffix.lower() == ".bpte") and not board.pte:
        raise BadInput(f"{out}: a .bpte holds the program too. Give that with --pte; `opdrift compile` makes one.")
    try:
        with output.progress(str(job.subject)) as progress:
            if bundles:
                written = pte.bundle(job, board, out, progress)
            else:
                written = pipeline.write(manifests.INPUTS, out, "write_inputs", job, board, progress=progress)
    except WorkerFailed as failure:
        return output.failed(job.subject.model, failure)
    return output.done(
        "WROTE",
        f"{words.counted(written.samples, 'sample')}, "
        + (f"bundled in {out}" if bundles else f"listed in {out / INPUT_LIST}"),
        map(str, program.ports("input", written.inputs)),
        ["Arm's runner runs only the first sample of a .bpte."] * (bundles and written.samples > 1),
        f"Run it on the board, then give `opdrift compare` --pte {out}, and the log as --outputs."
        if bundles
        else "Run them on the board, then repeat this command with --outputs in place of --write-inputs.",
    )
