"""Flags and behaviour that several commands share."""

import argparse
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import get_args

import msgspec

from opdrift import backends, checking
from opdrift.backends.target import Option
from opdrift.errors import BadInput
from opdrift.recipe import AxisOrder, RawDtype, Reading, Recipe, Tolerances
from opdrift.render import terminal
from opdrift.worker.client import DEFAULT_TIMEOUT
from opdrift.worker.messages import Progress, quietly

DEFAULT_OUT = Path("opdrift-out")


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def amount(text: str) -> float:
    if (value := number(text)) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative; give 0 or more")
    return value


def _target_options() -> dict[str, Option]:
    return {option.name: option for target in backends.targets().values() for option in target.options}


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", metavar="T", help="the backend; `opdrift targets` lists them")
    add_recipe_file(parser)
    parser.add_argument("--precision", metavar="P", help="fp32, fp16, int8, ...; each target has a default")
    parser.add_argument("--calibration", type=Path, metavar="PATH", help="data to calibrate on (default: the samples)")
    for name, option in _target_options().items():
        parser.add_argument(f"--{name}", dest=f"option_{name}", metavar="VALUE", help=option.help)
    add_reading(parser)


def recipe(arguments: argparse.Namespace, running: bool = True) -> Recipe:
    given = {name: value for name in _target_options() if (value := getattr(arguments, f"option_{name}")) is not None}
    if arguments.recipe is None and arguments.target is None:
        raise BadInput("No target is given. Add --target (`opdrift targets` lists them) or --recipe.")
    base = _read_recipe(arguments.recipe) if arguments.recipe else Recipe(arguments.target, "")
    target = arguments.target or base.target
    inherited = base.options if target == base.target else {}
    chosen = backends.recipe_for(target, arguments.precision or base.precision or None, inherited | given, running)
    data = arguments.calibration or (base.calibration and arguments.recipe.parent / base.calibration)
    calibration = str(checking.require_data(data).resolve()) if data else None
    base = replace(base, calibration=calibration, reading=reading(arguments, base.reading))
    return replace(base, target=target, precision=chosen.precision, options=chosen.options)


def numbers(text: str) -> tuple[float, ...]:
    return tuple(map(number, text.strip("[]()").replace(",", " ").split() or [text]))


def size(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.split("[xX,]", text)))


def add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading data", "For samples and calibration data alike.")
    group.add_argument(
        "--layout", type=str.lower, choices=get_args(AxisOrder), help="the order of the axes in the files"
    )
    group.add_argument(
        "--raw-dtype",
        choices=get_args(RawDtype),
        metavar="DTYPE",
        help="what .bin and .raw files hold (default: the input's dtype, one sample a file)",
    )
    group.add_argument(
        "--resize",
        type=size,
        metavar="N|HxW",
        help="scale an image's shorter side to N, or stretch it to HxW; then its centre is cut to the input's size",
    )
    group.add_argument("--mean", type=numbers, metavar="R,G,B", help="subtracted from an image's pixels of 0 to 1")
    group.add_argument("--std", type=numbers, metavar="R,G,B", help="what they are then divided by")


def reading(arguments: argparse.Namespace, base: Reading = Reading()) -> Reading:  # noqa: B008
    return Reading.of({name: getattr(arguments, name) or value for name, value in vars(base).items()})


def add_recipe_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipe", type=Path, metavar="FILE", help="a recipe.json from `opdrift fix`; flags win over it"
    )


def _read_recipe(path: Path) -> Recipe:
    try:
        # json.loads also takes the encodings and byte-order marks that editors save.
        fields = json.loads(path.read_bytes())
        recipe = msgspec.convert(fields, Recipe)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise BadInput(f"{path}: cannot be read as a recipe ({error}). `opdrift fix` writes one.") from None
    for unknown in sorted(fields.keys() - vars(recipe).keys()):
        raise BadInput(f"{path}: a recipe has no field {unknown!r}. Its fields are {', '.join(vars(recipe))}.")
    return recipe


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; give 1 or more")
    return value


def add_budget(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        type=amount,
        default=checking.DEFAULT_BUDGET,
        metavar="SECONDS",
        help="how long a search may take before it returns its best (default: %(default)g)",
    )


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs", type=Path, metavar="PATH", help="a file or folder of samples (default: the example inputs)"
    )


def add_tolerances(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--min-sqnr",
        type=number,
        default=Tolerances.min_sqnr,
        metavar="DB",
        help="the least SQNR that an output must keep (default: %(default)g)",
    )
    parser.add_argument("--max-lsb", type=amount, metavar="N", help="local error allowed on quantized tensors")
    parser.add_argument("--rtol", type=amount, metavar="R", help="relative local error allowed on float tensors")


def tolerances(arguments: argparse.Namespace) -> Tolerances:
    return Tolerances(arguments.min_sqnr, arguments.max_lsb, arguments.rtol)


def add_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=amount,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="how long one step may take before the worker counts as hung (default: %(default)g)",
    )


@contextmanager
def showing_progress(subject: str) -> Iterator[Progress]:
    """A status line on a terminal's standard error."""
    console = terminal.console(stderr=True)
    if not console.is_terminal:
        yield quietly
        return
    with console.status(terminal.line(subject)) as status:
        yield lambda _, doing: status.update(terminal.line(f"{subject}: {doing}"))
