"""Compile a model ahead of time into a .pte. Nothing is run on the target."""

import argparse
import importlib
from pathlib import Path

from opdrift import checking, compiling
from opdrift.backends.arm import command_line
from opdrift.commands import options
from opdrift.compiling import Compilation, Job
from opdrift.errors import BadInput
from opdrift.render import placement, terminal, words
from opdrift.report import EXIT_STATUS
from opdrift.worker.client import WorkerFailed

_MOST_SHOWN = 10


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", type=Path, metavar="MODEL", help="a .py file with ModelUnderTest and ModelInputs, or a .pt2"
    )
    options.add_recipe(parser)
    options.add_inputs(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="PATH",
        help=f"a .pte or .bpte file, or a folder (default: {options.DEFAULT_OUT}/<model>-<target>)",
    )
    parser.add_argument(
        "-i", "--intermediates", type=Path, metavar="DIR", help="save the ATen graph and every partition's files there"
    )
    parser.add_argument("--bundleio", action="store_true", help="write a .bpte: with samples and expected outputs")
    parser.add_argument(
        "--dump_intermediate_outputs", action="store_true", help="build a kit that dumps every tensor on a device"
    )
    options.add_timeout(parser)
    command_line.describe(parser)


def run(arguments: argparse.Namespace) -> int:
    command_line.refuse_misuse(arguments)
    if arguments.model_name is not None:
        job = command_line.job(arguments)
    else:
        command_line.translate(arguments)
        if arguments.dump_intermediate_outputs:
            status: int = importlib.import_module("opdrift.commands.dump_kit").run(arguments)
            return status
        job = _job(arguments)
    out = terminal.console()
    try:
        with options.showing_progress(str(job.subject.model)) as progress:
            compilation, files = compiling.compile_model(job, progress)
    except WorkerFailed as failure:
        out.print(terminal.line(("ERROR", "bold yellow"), f"  {job.subject.model}: {failure}"))
        out.print(terminal.line(f"The log is {job.log}. `opdrift check` looks for the operator behind a failure."))
        return EXIT_STATUS["error"]
    out.print(terminal.line(("COMPILED", "bold green"), "  ", _headline(compilation)))
    for text in placement.lines(compilation.operators, _MOST_SHOWN):
        out.print(terminal.line(text))
    out.print()
    for note in compilation.notes:
        out.print(terminal.line(("Note: ", "yellow"), note))
    for path in files:
        out.print(terminal.line(f"Wrote {path}"))
    return 0


def _job(arguments: argparse.Namespace) -> Job:
    checking.require_model(arguments.model)
    recipe, name = options.recipe(arguments, running=False), arguments.model.stem
    if arguments.model_input and arguments.model.suffix.lower() != ".py":
        raise BadInput(f"{arguments.model}: is exported already, so --model_input cannot change it. Leave that out.")
    subject = checking.Job(
        arguments.model,
        recipe,
        inputs=arguments.inputs and checking.require_data(arguments.inputs),
        calibration=Path(recipe.calibration) if recipe.calibration else None,
        timeout=arguments.timeout,
    )
    output = command_line.output_file(arguments, options.DEFAULT_OUT / f"{name}-{recipe.target}", name)
    model_input = arguments.model_input and checking.require_data(arguments.model_input)
    return Job(subject, name, output, arguments.intermediates, model_input)


def _headline(compilation: Compilation) -> str:
    recipe, operators = compilation.recipe, compilation.operators
    delegated = sum(bool(operator.partitions) and not operator.on_cpu for operator in operators)
    return (
        f"{compilation.model} for {recipe.target}, {recipe.precision}: {delegated} of "
        f"{words.counted(len(operators), 'operator')} in {words.counted(compilation.partitions, 'partition')}"
    )
