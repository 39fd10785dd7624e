"""Arm's commands: `where`, and the flags of its AOT compiler as `opdrift compile` accepts them. It imports no torch."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opdrift.backend import BadInput
from opdrift.backend.cli import CommandLine, VendorBuild, find
from opdrift.backends.arm import DEBUG_MODE, VELA_OPTIONS, where

DEFAULT_TARGET = "ethos-u55-128"
_COMPILER = "opdrift.backends.arm.upstream:"
_UNSUPPORTED = {
    ("--etrecord",): "use Arm's compiler for an ETRecord",
    ("--cortex-m-explicit-layout",): "opdrift has no Cortex-M target",
    ("-s", "--so_library"): "call torch.ops.load_library in the model's file",
    ("--debug",): "the log is saved under --intermediates",
    ("--max_scratch_size",): "compare the peak SRAM that compile prints with the board's",
    ("--non_strict_export",): "opdrift always exports so; leave it out",
    ("--direct_drive",): "use Arm's compiler for direct drive",
}
_OPDRIFT_ONLY = (
    "layout",
    "raw_dtype",
    "resize",
    "mean",
    "std",
    "precision",
    "calibration",
    "inputs",
    "recipe",
    "dump_intermediate_outputs",
    "option_tosa_spec",
)


class ArmCommandLine(CommandLine):
    def commands(self) -> Sequence[tuple[str, Any, Any, str]]:
        return [("where", where.describe, where.run, "opdrift-out/model model.py:17")]

    def add_compile_flags(self, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group(
            "Arm's AOT compiler",
            "With --model_name in place of MODEL, its defaults and file names apply: nothing is delegated or "
            f"quantized unless asked, the target is {DEFAULT_TARGET}, and the output goes to the working directory.",
        )
        group.add_argument(
            "-m", "--model_name", metavar="NAME", help="a .py, .pt or .pth file, or an example model's name"
        )
        group.add_argument(
            "-t", dest="target", metavar="T", help="--target, which may be a specification: TOSA-1.0+INT"
        )
        group.add_argument("-d", "--delegate", action="store_true", help="delegate to the target")
        group.add_argument("-q", "--quantize", action="store_true", help="quantize the model")
        group.add_argument("--calibration_data", type=Path, metavar="PATH", help="a file or folder to calibrate on")
        for flags in _UNSUPPORTED:
            group.add_argument(*flags, nargs="?", action=_Unsupported, help=argparse.SUPPRESS)

    def read_compile_flags(self, arguments: argparse.Namespace) -> VendorBuild | None:
        _refuse_misuse(arguments)
        if arguments.model_name is not None:
            return _build(arguments)
        _translate(arguments)
        return None


class _Unsupported(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: object, __: object, flag: str | None = None) -> None:
        parser.error(f"{flag} of Arm's compiler is unsupported: {_UNSUPPORTED[tuple(self.option_strings)]}.")


def _refuse_misuse(arguments: argparse.Namespace) -> None:
    if arguments.model_name is not None:
        mixed = [f"--{name.removeprefix('option_')}" for name in _OPDRIFT_ONLY if getattr(arguments, name)]
        for other in ["a positional MODEL"] * (arguments.model is not None) + mixed:
            raise BadInput(
                f"--model_name selects the defaults of Arm's compiler, and {other} belongs to opdrift's. "
                "Do not mix them: give the model in one way only, with that way's flags."
            )
    if arguments.calibration and arguments.calibration_data:
        raise BadInput("--calibration and --calibration_data mean the same. Give one.")


def _translate(arguments: argparse.Namespace) -> None:
    """Put what Arm's flags say beside a positional MODEL into opdrift's own."""
    arguments.calibration = arguments.calibration or arguments.calibration_data
    if arguments.target is None:
        return
    if _is_specification(arguments.target):
        arguments.option_tosa_spec, arguments.target = arguments.target, "tosa"
        arguments.precision = arguments.precision or _precision_of(arguments.option_tosa_spec)
    if arguments.quantize:
        quantized = [name for name in find(arguments.target).precisions if not name.startswith("fp")]
        arguments.precision = arguments.precision or next(iter(quantized), "int8")
        if arguments.precision.startswith("fp"):
            raise BadInput(f"--quantize contradicts the precision {arguments.precision}. Leave one of them out.")


def _build(arguments: argparse.Namespace) -> VendorBuild:
    """For a command line that has --model_name."""
    given = arguments.target or DEFAULT_TARGET
    if given.startswith("cortex-m"):
        raise BadInput(f"The target {given} of Arm's compiler is unsupported: opdrift has no Cortex-M target.")
    target = find("tosa" if _is_specification(given) else given)
    if not target.backend.startswith(f"{__package__}."):
        raise BadInput(f"--model_name is for Arm's targets. For {given}, give the model as a positional MODEL.")
    if arguments.calibration_data and not arguments.quantize:
        raise BadInput("--calibration_data has no effect without --quantize. Add that, or leave it out.")
    # Arm's compiler ignores Vela's settings on the other targets.
    names = [DEBUG_MODE.name, *(option.name for option in VELA_OPTIONS if option in target.options)]
    settings = {name: value for name in names if (value := getattr(arguments, f"option_{name}")) is not None}
    settings |= {"tosa_spec": given} if _is_specification(given) else {}
    recipe = replace(
        target.recipe(None, settings, running=False),
        precision="fp32" if not arguments.quantize else "16a8w" if "int16" in given else "int8",
        calibration=arguments.calibration_data and str(arguments.calibration_data),
    )
    model = Path(arguments.model_name)
    if model.suffix and not model.is_file():
        raise BadInput(f"{model}: no such model file. Give a .py, .pt or .pth file, or an example model's name.")
    if model.suffix in (".pt", ".pth") and arguments.model_input is None:
        raise BadInput(f"{model}: holds no example inputs. Give them with --model_input FILE.pt.")
    stem = f"{model.stem}_arm_{'delegate_' * arguments.delegate}{given}"
    return VendorBuild(model, recipe, stem, _COMPILER + ("Delegating" if arguments.delegate else "NotDelegating"))


def _is_specification(target: str) -> bool:
    return target.upper().startswith("TOSA-")


def _precision_of(specification: str) -> str:
    parts = specification.upper().split("+")
    return "fp32" if "INT" not in parts else "16a8w" if "INT16" in parts else "int8"
