"""Flags that several commands share, and the job that they describe."""

import argparse
import math
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast, get_args

from opdrift.bundle import recipes
from opdrift.bundle.data import prose
from opdrift.bundle.data.functions import FileFunction
from opdrift.bundle.measures import Measures
from opdrift.core import limits, targets
from opdrift.core.errors import BadInput
from opdrift.core.job import Job, Settings, Subject, Workspace, require_data
from opdrift.core.recipe import (
    GOAL_LIMITS,
    AxisOrder,
    Change,
    Goal,
    Observer,
    RawDtype,
    Reading,
    Recipe,
    Rule,
    Scheme,
    Tolerances,
    WeightRanges,
)
from opdrift.core.runner import RunnerCommand
from opdrift.core.targets import Option
from opdrift.core.thresholds import MAX_KL
from opdrift.driver import pipeline
from opdrift.driver.pipeline import Remedy

DEFAULT_OUT = Path("opdrift-out")
DEPTH, CALLS, TOLERANCES = "how closely to look", "models with state", "tolerances"
OWN, DEVICE, LIMITS = "a target's own options", "your device", "time and memory"
BUILT_IN_RUNNERS = "'adb EXECUTOR_RUNNER', 'ssh HOST EXECUTOR_RUNNER', 'fvp EXECUTORCH_CHECKOUT'"


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def amount(text: str) -> float:
    if (value := number(text)) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative; give 0 or more")
    return value


def job(arguments: argparse.Namespace, model: Path, recipe: Recipe, name: str | None = None) -> Job:
    """The job that the flags ask for. Where a command lacks a flag, the default holds."""

    def given(kind: Any) -> dict[str, Any]:
        names = {field.name for field in fields(kind)} - {"recipe"}
        return {name: value for name, value in vars(arguments).items() if name in names and value is not None}

    inputs = require_data(arguments.inputs) if vars(arguments).get("inputs") else None
    settings = Settings(
        recipe, Tolerances(**given(Tolerances)).with_min_sqnr(vars(arguments).get("min_sqnr")), **given(Settings)
    )
    text = prose.read(*map(vars(arguments).get, ("text", "tokenizer", "max_tokens")))
    return Job(
        Subject(model, inputs, Path(recipe.calibration) if recipe.calibration else None, name, text=text),
        replace(settings, modules=tuple(settings.modules)),
        Workspace(**given(Workspace)),
    )


def group(parser: argparse.ArgumentParser, title: str) -> argparse._ArgumentGroup:
    """The part of the help with this title. The common flags are in none, and so come first."""
    return next((own for own in parser._action_groups if own.title == title), None) or parser.add_argument_group(title)


def add_printing(parser: argparse.ArgumentParser, json: str = "print report.json") -> None:
    parser.add_argument("-v", "--verbose", action="store_true", help="print all details, as `opdrift show` does")
    parser.add_argument("--json", action="store_true", help=json)


def add_verify(parser: argparse.ArgumentParser) -> None:
    text = "take no shortcut: compare the operators on every sample, and each CPU kernel of a large model"
    group(parser, DEPTH).add_argument("--verify", action="store_true", help=text)


def add_keep_tensors(parser: argparse.ArgumentParser) -> None:
    text = "put all intermediate tensors in the bundle"
    group(parser, DEPTH).add_argument("--keep-tensors", action="store_true", help=text)


def add_model(parser: argparse.ArgumentParser, name: str = "model", nargs: str | None = None) -> None:
    text = "a .py file with ModelUnderTest and ModelInputs, or a .pt2"
    parser.add_argument(name, nargs=nargs, type=Path, metavar="MODEL", help=text)


def _target_options() -> dict[str, Option]:
    return {option.name: option for target in targets.installed().values() for option in target.options}


def add_recipe(parser: argparse.ArgumentParser, but: str | None = None) -> None:
    """`but` names a target's option whose flag the command defines itself."""
    parser.add_argument("--target", metavar="T", help="the backend; `opdrift targets` lists them")
    add_recipe_file(parser)
    parser.add_argument("--precision", metavar="P", help="fp32, fp16, int8, ...; each target has a default")
    parser.add_argument("--calibration", type=Path, metavar="PATH", help="data to calibrate on (default: the samples)")
    add_reading(parser)
    _add_quantization(parser)
    for name, option in _target_options().items():
        parser.set_defaults(**{f"option_{name}": None})
        if name != but:
            group(parser, OWN).add_argument(f"--{name}", dest=f"option_{name}", metavar="VALUE", help=option.help)


def _add_quantization(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("quantization", "Changes to the target's own. `opdrift fix` searches among them.")
    flags.add_argument(
        "--scheme",
        choices=get_args(Scheme),
        help="static: calibrated scales; dynamic: scales found at run time; groupwise: dynamic, with 4-bit weights",
    )
    flags.add_argument("--observer", choices=get_args(Observer), help="how the ranges of activations are chosen")
    flags.add_argument("--weight-ranges", choices=get_args(WeightRanges), help="how those of weights are chosen")
    for name, text in (
        ("finite-masks", "keep an attention mask's huge values out of the ranges"),
        ("trim-ranges", "leave out of a range the values that the next operator does not tell apart"),
        ("gptq", "round each weight so that it makes up for the errors of the others"),
        ("equalize", "even out a layer's input channels, at the expense of its weights"),
        ("bias-correction", "take the mean error of each rounded weight out of its bias"),
    ):
        flags.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, help=text)
    flags.add_argument(
        "--set",
        dest="rules",
        action="append",
        type=rule,
        metavar="CHANGE:MODULE[:OPERATOR]",
        help=f"{', '.join(get_args(Change))} for some operators, as in float:head or '16bit:blocks.*:linear'",
    )


def rule(text: str) -> Rule:
    change, module, operator = (*text.split(":", 2), "", "")[:3]
    if change not in get_args(Change) or not (module or operator):
        raise argparse.ArgumentTypeError(
            f"{text} is no rule; give one of {', '.join(get_args(Change))}, a colon and a module, "
            "or two colons and an operator, as in float:head or 16bit::softmax"
        )
    return Rule(cast(Change, change), module, operator)


def recipe(arguments: argparse.Namespace, running: bool = True) -> Recipe:
    given = {name: value for name in _target_options() if (value := getattr(arguments, f"option_{name}")) is not None}
    if arguments.recipe is None and arguments.target is None:
        raise BadInput("No target is given. Add --target (`opdrift targets` lists them) or --recipe.")
    base = recipes.read(arguments.recipe) if arguments.recipe else Recipe(arguments.target, "")
    target = arguments.target or base.target
    inherited = base.options if target == base.target else {}
    chosen = targets.recipe_for(target, arguments.precision or base.precision or None, inherited | given, running)
    data = arguments.calibration or (base.calibration and arguments.recipe.parent / base.calibration)
    if data and not (arguments.calibration or data.exists()):
        raise BadInput(f"{arguments.recipe}: was calibrated on {data}, which is not here. Give --calibration.")
    calibration = str(require_data(data).resolve()) if data else None
    base = replace(base, lowering=None, calibration=calibration, reading=reading(arguments, base.reading))
    base = base.quantized(**{n: value for n in vars(base.quantization) if (value := getattr(arguments, n)) is not None})
    base = replace(base, rules=tuple(dict.fromkeys((*base.rules, *(arguments.rules or ())))))
    return targets.require_quantization(
        replace(base, target=target, precision=chosen.precision, options=chosen.options)
    )


def numbers(text: str) -> tuple[float, ...]:
    return tuple(map(number, text.strip("[]()").replace(",", " ").split() or [text]))


def size(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.split("[xX,]", text)))


def add_reading(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("reading data", "For samples and calibration data alike.")
    flags.add_argument(
        "--layout", type=str.lower, choices=get_args(AxisOrder), help="the order of the axes in the files"
    )
    flags.add_argument(
        "--raw-dtype",
        choices=get_args(RawDtype),
        metavar="DTYPE",
        help="what .bin and .raw files hold (default: the input's dtype, one sample a file)",
    )
    flags.add_argument(
        "--resize",
        type=size,
        metavar="N|HxW",
        help="scale an image's shorter side to N, or stretch it to HxW; then its centre is cut to the input's size",
    )
    flags.add_argument("--mean", type=numbers, metavar="R,G,B", help="subtracted from an image's pixels of 0 to 1")
    flags.add_argument("--std", type=numbers, metavar="R,G,B", help="what they are then divided by")


def reading(arguments: argparse.Namespace, base: Reading = Reading()) -> Reading:  # noqa: B008
    return Reading.of({name: getattr(arguments, name) or value for name, value in vars(base).items()})


def add_recipe_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipe", type=Path, metavar="FILE", help="a recipe.json from `opdrift fix`; flags win over it"
    )


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; give 1 or more")
    return value


def count_or_none(text: str) -> int:
    return 0 if int(text) == 0 else count(text)


def add_remedies(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reduce", action="store_true", help="write a minimal reproducer for each finding")
    parser.add_argument("--fix", action="store_true", help="search for a change that removes the findings")
    add_max_size(parser)
    add_budget(parser)


def add_max_size(parser: argparse.ArgumentParser) -> None:
    text = "search for the best build whose .pte and .ptd files take at most this, such as 105MB"
    parser.add_argument("--max-size", type=_bytes, metavar="SIZE", help=text)


def remedies(arguments: argparse.Namespace) -> list[Remedy]:
    """Those of `add_remedies`."""
    return pipeline.remedies(arguments.reduce, arguments.fix, arguments.max_size)


def add_probe_bytes(parser: argparse.ArgumentParser) -> None:
    group(parser, DEVICE).add_argument(
        "--probe-bytes",
        type=count,
        metavar="N",
        help="for a small device: the most bytes of intermediate tensors that one program returns (default: all)",
    )


def add_runner(parser: argparse.ArgumentParser, more: str = "") -> None:
    group(parser, DEVICE).add_argument(
        "--runner",
        dest="runner_text",
        metavar="CMD",
        help=f"run on your device: {BUILT_IN_RUNNERS}, or a command as `compare` takes it{more}",
    )
    add_probe_bytes(parser)


def runner(arguments: argparse.Namespace) -> RunnerCommand | None:
    """That of `add_runner`."""
    if arguments.runner_text is None:
        if arguments.probe_bytes:
            raise BadInput("--probe-bytes is for a device. Add --runner, or leave it out.")
        return None
    if not (parsed := RunnerCommand.parse(arguments.runner_text)).takes_programs:
        raise BadInput(
            "--runner: has no {pte}. opdrift gives the device programs of its own, so make it run that file."
        )
    return parsed


def add_budget(parser: argparse.ArgumentParser) -> None:
    group(parser, LIMITS).add_argument(
        "--budget",
        type=amount,
        default=Workspace.budget,
        metavar="SECONDS",
        help="how long a search may take before it returns its best (default: %(default)g)",
    )


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs", type=Path, metavar="PATH", help="a file or folder of samples (default: the example inputs)"
    )


def add_text(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("a language model's text", "Its predictions are compared with the float model's.")
    flags.add_argument("--text", type=Path, metavar="FILE", help="a file of prose")
    flags.add_argument(
        "--tokenizer", metavar="NAME", help="a tokenizer.json or tokenizer.model, its folder, or a name on Hugging Face"
    )
    flags.add_argument(
        "--max-tokens",
        type=count,
        metavar="N",
        help=f"how many tokens to measure (default: {prose.DEFAULT_TOKENS}); a search calibrates on those that follow",
    )


def add_min_sqnr(parser: argparse.ArgumentParser, usual: str) -> None:
    text = f"the least SQNR that an output must keep (default: {usual})"
    group(parser, TOLERANCES).add_argument("--min-sqnr", type=number, metavar="DB", help=text)


def add_tolerances(parser: argparse.ArgumentParser, strict: bool = True) -> None:
    add_min_sqnr(parser, f"{Tolerances.min_sqnr:g} if the program is quantized, and more in floats")
    group(parser, TOLERANCES).add_argument(
        "--max-lsb", type=amount, metavar="N", help="local error allowed on quantized tensors"
    )
    group(parser, TOLERANCES).add_argument(
        "--rtol", type=amount, metavar="R", help="relative local error allowed on float tensors"
    )
    group(parser, TOLERANCES).add_argument(
        "--strict",
        action=argparse.BooleanOptionalAction,
        default=strict,
        help="exit with 4 if a check is clean but incomplete (default: %(default)s)",
    )


def add_limits(parser: argparse.ArgumentParser) -> None:
    group(parser, LIMITS).add_argument(
        "--timeout",
        type=amount,
        default=Workspace.timeout,
        metavar="SECONDS",
        help="how long one step may take before the worker counts as hung (default: %(default)g)",
    )
    group(parser, LIMITS).add_argument(
        "--max-memory", type=_bytes, metavar="SIZE", help="stop if the work takes more memory than this, such as 8GB"
    )


def _bytes(text: str) -> int:
    try:
        return limits.in_bytes(text)
    except BadInput as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def add_sequence(parser: argparse.ArgumentParser) -> None:
    group(parser, CALLS).add_argument(
        "--sequence",
        action=argparse.BooleanOptionalAction,
        help="the samples are consecutive calls, which share buffers (default: if the model has mutable buffers)",
    )


def add_stepping(parser: argparse.ArgumentParser, decode: bool = True) -> None:
    add_sequence(parser)
    if decode:
        group(parser, CALLS).add_argument(
            "--decode",
            type=count,
            default=0,
            metavar="N",
            help="a causal language model: decode N tokens after the samples",
        )
    group(parser, DEPTH).add_argument(
        "--modules",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        metavar="NAMES",
        help="compare only inside these modules, such as 'layers.0,layers.1*'",
    )


def add_measures(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("the task's own measures", "Without a goal, they do not decide the verdict.")
    flags.add_argument("--top-k", type=count, metavar="K", help="how often the K best classes are PyTorch's")
    flags.add_argument(
        "--labels", type=Path, metavar="PATH", help="accuracy against a file of class numbers, or a folder of classes"
    )
    flags.add_argument(
        "--measure", metavar="FILE.py:FUNCTION", help="the mean of function(target, pytorch) over the samples"
    )
    flags = parser.add_argument_group(
        "a goal", "Limits on the mean over the samples. They take the place of the limit on SQNR, unless that is given."
    )
    flags.add_argument("--min-agreement", type=number, metavar="SHARE", help="of the top class, or the --top-k best")
    flags.add_argument("--min-accuracy", type=number, metavar="SHARE", help="against --labels")
    flags.add_argument("--min-cosine", type=number, metavar="C", help="cosine similarity to PyTorch's outputs")
    flags.add_argument("--min-measure", type=number, metavar="V", help="the least that --measure may give")
    flags.add_argument("--max-measure", type=number, metavar="V", help="the most that --measure may give")
    text = f"the mean KL divergence from the float model's predictions (default for a language model: {MAX_KL:g})"
    flags.add_argument("--max-kl", type=number, metavar="V", help=text)


def add_sensitivity(parser: argparse.ArgumentParser) -> None:
    group(parser, DEPTH).add_argument(
        "--sensitivity", action="store_true", help="show what each scale and module costs the output"
    )


def measures(arguments: argparse.Namespace) -> Measures:
    function = None if arguments.measure is None else FileFunction.of(arguments.measure)
    return Measures.of(arguments.top_k, arguments.labels, function, vars(arguments).get("inputs"))


def goal(arguments: argparse.Namespace) -> Goal | None:
    limits = {name: getattr(arguments, name) for name in GOAL_LIMITS}
    return Goal.of(limits, arguments.top_k, with_sqnr=arguments.min_sqnr is not None)
