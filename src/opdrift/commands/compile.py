"""`opdrift compile`."""

import argparse
from dataclasses import replace
from pathlib import Path

from opdrift.bundle.manifests import Compilation
from opdrift.commands import kit, options, output
from opdrift.core import targets, words
from opdrift.core.errors import BadInput
from opdrift.core.job import Build, Job, require_data, require_model
from opdrift.core.targets import VendorBuild
from opdrift.core.worker import WorkerFailed
from opdrift.driver.compile import compile_model
from opdrift.render import terminal

_MOST_SHOWN = 10


def describe(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, nargs="?")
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
        "-i",
        "--intermediates",
        "--intermediate",
        type=Path,
        metavar="DIR",
        help="save the ATen graph and every partition's files there",
    )
    parser.add_argument("--bundleio", action="store_true", help="write a .bpte: with samples and expected outputs")
    parser.add_argument(
        "--dump_intermediate_outputs", action="store_true", help="build a kit that dumps every tensor on a device"
    )
    options.add_probe_bytes(parser)
    options.add_limits(parser)
    parser.add_argument("--model_input", type=Path, metavar="FILE", help="a .pt file of example inputs")
    for vendor in targets.command_lines():
        vendor.add_compile_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    """Compile a model ahead of time into a .pte. Nothing is run on the target."""
    asked = next(filter(None, (vendor.read_compile_flags(arguments) for vendor in targets.command_lines())), None)
    if asked is None and arguments.model is None:
        raise BadInput("No model was given. Give MODEL, or name it as your vendor's compiler does: see --help.")
    if asked is None and arguments.dump_intermediate_outputs:
        return kit.compile_kit(arguments)
    if arguments.probe_bytes:
        raise BadInput("--probe-bytes is for a kit. Add --dump_intermediate_outputs, or leave it out.")
    job, build = _as_vendor(arguments, asked) if asked else _as_usual(arguments)
    model_input = arguments.model_input and require_data(arguments.model_input)
    build = replace(build, intermediates=arguments.intermediates, model_input=model_input)
    try:
        with output.progress(str(job.subject)) as progress:
            compilation, files = compile_model(job, build, progress)
    except WorkerFailed as failure:
        return output.failed(job.subject.model, failure)
    placement = (*terminal.placement(compilation.operators, _MOST_SHOWN), "")
    return output.done("COMPILED", _headline(compilation), placement, compilation.notes, *(f"Wrote {f}" for f in files))


def _as_usual(arguments: argparse.Namespace) -> tuple[Job, Build]:
    require_model(arguments.model)
    recipe, name = options.recipe(arguments, running=False), arguments.model.stem
    if arguments.model_input and arguments.model.suffix.lower() != ".py":
        raise BadInput(f"{arguments.model}: is exported already, so --model_input cannot change it. Leave that out.")
    file = _output_file(arguments, options.DEFAULT_OUT / f"{name}-{recipe.target}", name)
    return options.job(arguments, arguments.model, recipe), Build(name, file)


def _as_vendor(arguments: argparse.Namespace, asked: VendorBuild) -> tuple[Job, Build]:
    if asked.recipe.calibration:
        require_data(Path(asked.recipe.calibration))
    build = Build(asked.model.stem, _output_file(arguments, Path(), asked.stem), compiler=asked.compiler)
    return options.job(arguments, asked.model, asked.recipe), build


def _output_file(arguments: argparse.Namespace, default_folder: Path, stem: str) -> Path:
    """--output is a file if it ends like a program, else a folder."""
    given: Path | None = arguments.output
    suffix = ".bpte" if arguments.bundleio else ".pte"
    if given is None or given.suffix not in (".pte", ".bpte"):
        return (given or default_folder) / f"{stem}{suffix}"
    if given.suffix != suffix:
        raise BadInput(f"{given}: with --bundleio the output is a .bpte, and without it a .pte. Change one of them.")
    return given


def _headline(compilation: Compilation) -> str:
    recipe, operators = compilation.recipe, compilation.operators
    delegated = sum(bool(operator.partitions) and not operator.on_cpu for operator in operators)
    return (
        f"{compilation.model} for {recipe.target}, {recipe.precision}: {delegated} of "
        f"{words.counted(len(operators), 'operator')} in {words.counted(compilation.partitions, 'partition')}"
    )
