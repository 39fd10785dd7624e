"""Compare a built .pte, or your board's outputs, with PyTorch and with a target's simulator."""

import argparse
import sys
from pathlib import Path

from opdrift import backends, bundle, checking
from opdrift.backends.target import DEVICE_OPTION
from opdrift.board import comparing, interface, output_files
from opdrift.board.comparing import Comparison
from opdrift.board.runner import PLACEHOLDERS, Runner
from opdrift.board.trial import INPUT_LIST
from opdrift.commands import options
from opdrift.errors import BadInput
from opdrift.recipe import Recipe
from opdrift.render import program, terminal, words
from opdrift.report import EXIT_STATUS
from opdrift.worker.client import WorkerFailed

_NO_DEVICE = "--device is for `opdrift check`. Here, --runner or --outputs stands for the device."


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="a .py file with ModelUnderTest and ModelInputs, or a .pt2"
    )
    options.add_recipe(parser)
    options.add_inputs(parser)
    # A target's own --runner belongs to `check --device`, and gives way here.
    board = parser.add_argument_group("what to compare", conflict_handler="resolve")
    parser.set_defaults(option_runner=None)
    board.add_argument("--pte", type=Path, metavar="FILE", help="the program that you built; alone, it is run here")
    board.add_argument("--method", metavar="NAME", help="the method to compare (default: forward)")
    board.add_argument("--outputs", type=Path, metavar="DIR", help="the .bin, .raw or .npy files that the board wrote")
    board.add_argument(
        "--runner",
        metavar="CMD",
        help="a command that runs one sample, with " + ", ".join(f"{{{name}}}" for name in (*PLACEHOLDERS, "input0")),
    )
    board.add_argument(
        "--stored",
        type=_stored,
        action="append",
        default=[],
        metavar="output0=DTYPE[,SCALE,ZERO_POINT]",
        help="how the board holds an input or output, where no .pte says so",
    )
    board.add_argument("--write-inputs", type=Path, metavar="DIR", help="only write the samples as raw files")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"the bundle's folder (default: {options.DEFAULT_OUT}/<model>-compare)"
    )
    options.add_tolerances(parser)
    options.add_timeout(parser)
    parser.add_argument("--json", action="store_true", help="print report.json")


def run(arguments: argparse.Namespace) -> int:
    comparison = _comparison(arguments)
    if arguments.write_inputs:
        return _write_inputs(comparison, arguments.write_inputs)
    out = arguments.out or options.DEFAULT_OUT / f"{arguments.model.stem}-compare"
    for given in filter(None, (arguments.pte, arguments.outputs)):
        if given.resolve().is_relative_to(out.resolve()):
            raise BadInput(f"{given}: lies in {out}, which the new bundle would replace. Choose another --out.")
    with options.showing_progress(str(arguments.model)) as progress:
        report = comparing.compare(comparison, out, progress)
    if arguments.json:
        sys.stdout.buffer.write(bundle.encode(report))
    else:
        terminal.show(terminal.console(), report, str(out))
    return EXIT_STATUS[report.verdict]


def _stored(text: str) -> interface.Stored:
    try:
        return interface.parse_stored(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not like output0=int8,0.05,-3 or input1=float16") from None


def _comparison(arguments: argparse.Namespace) -> Comparison:
    checking.require_model(arguments.model)
    simulate = bool(arguments.target or arguments.recipe)
    if vars(arguments).get(f"option_{DEVICE_OPTION}"):
        raise BadInput(_NO_DEVICE)
    _refuse_contradictions(arguments, simulate)
    unlowered = Recipe(backends.OTHER.name, backends.OTHER.precisions[0], reading=options.reading(arguments))
    recipe = options.recipe(arguments) if simulate else unlowered
    if DEVICE_OPTION in recipe.options:
        raise BadInput(_NO_DEVICE)
    job = checking.Job(
        arguments.model,
        recipe,
        inputs=arguments.inputs and checking.require_data(arguments.inputs),
        calibration=Path(recipe.calibration) if recipe.calibration else None,
        tolerances=options.tolerances(arguments),
        verify=True,  # the board is held against a plain run
        timeout=arguments.timeout,
    )
    if arguments.outputs:
        output_files.listed(arguments.outputs)
    runner = None if arguments.runner is None else Runner.parse(arguments.runner)
    if runner and "pte" in runner.placeholders and not (arguments.pte or simulate):
        raise BadInput(
            "--runner has {pte}, but there is no program. Give yours with --pte, or build one with --target."
        )
    stored = tuple(arguments.stored)
    return Comparison(job, simulate, arguments.pte, arguments.method, arguments.outputs, runner, stored)


def _refuse_contradictions(arguments: argparse.Namespace, simulate: bool) -> None:
    sources = [flag for flag in ("outputs", "runner", "write_inputs") if getattr(arguments, flag) is not None]
    if len(sources) > 1:
        raise BadInput(f"--{' and --'.join(sources).replace('_', '-')} do not go together. Give one of them.")
    if not sources and not arguments.pte:
        raise BadInput("There is nothing to compare. Give --pte, --outputs or --runner.")
    flags = {"precision": "precision", "calibration": "calibration", "max_lsb": "max-lsb", "rtol": "rtol"}
    flags |= {name: name.removeprefix("option_") for name in vars(arguments) if name.startswith("option_")}
    for name, flag in flags.items():
        if not simulate and getattr(arguments, name) is not None:
            raise BadInput(f"--{flag} is for the check on a simulator. Add --target, or leave it out.")


def _write_inputs(comparison: Comparison, out: Path) -> int:
    console, model = terminal.console(), comparison.job.model
    try:
        with options.showing_progress(str(model)) as progress:
            written = comparing.write_inputs(comparison, out, progress)
    except WorkerFailed as failure:
        console.print(terminal.line(("ERROR", "bold yellow"), f"  {model}: {failure} `opdrift check` keeps the log."))
        return EXIT_STATUS["error"]
    samples = words.counted(written.samples, "sample")
    console.print(terminal.line(("WROTE", "bold green"), f"  {samples}, listed in {out / INPUT_LIST}"))
    for text in program.ports("input", written.inputs):
        console.print(text)
    console.print(
        terminal.line("Run them on the board, then repeat this command with --outputs in place of --write-inputs.")
    )
    return 0
