"""`opdrift survey`."""

import argparse
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from opdrift.bundle import survey_folder, sweep_folder
from opdrift.bundle.survey_folder import Survey
from opdrift.commands import options, output, sweep
from opdrift.core import targets
from opdrift.core.errors import BadInput
from opdrift.core.job import Job, require_model
from opdrift.core.report import INCOMPLETE_STATUS
from opdrift.driver.survey import running
from opdrift.render import survey_table, terminal

_SECONDS = 600.0
_TIMEOUT = 120.0
"""A case is tiny, so one that hangs need not be given a model's time."""


def describe(parser: argparse.ArgumentParser) -> None:
    sweep.add_targets(parser)
    parser.add_argument(
        "--ops",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="only these operators, by OpInfo's name or its last word, such as avg_pool2d",
    )
    parser.add_argument("--like", type=Path, metavar="MODEL", help="take the operators and arguments of this model")
    parser.add_argument(
        "--budget",
        dest="seconds",
        type=options.amount,
        default=_SECONDS,
        metavar="SECONDS",
        help="how long the whole survey may take (default: %(default)g)",
    )
    parser.add_argument("--per-operator", type=options.count, metavar="N", help="at most N cases of each operator")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the samples' values (default: 0)")
    parser.add_argument(
        "--no-reproducers",
        dest="reproducers",
        action="store_false",
        help="only try cases; wrong results stay unconfirmed until a later run",
    )
    options.add_tolerances(parser, strict=False)  # a survey that has used its budget has done its job
    options.add_limits(parser)
    parser.set_defaults(timeout=_TIMEOUT)
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"the folder (default: {options.DEFAULT_OUT}/survey)")
    sweep.add_machines(parser)
    parser.add_argument("--fresh", action="store_true", help="replace an earlier survey, in place of going on with it")
    parser.add_argument("--json", action="store_true", help="print survey.json")


def run(arguments: argparse.Namespace) -> int:
    """Try PyTorch's operator samples on backends, and give each fault that shows a reproducer."""
    if arguments.like:
        require_model(arguments.like)
    elif find_spec("expecttest") is None:
        raise BadInput(f"PyTorch's samples need expecttest. Install it with: {targets.install_command('survey')}")
    out, wanted = (
        arguments.out or options.DEFAULT_OUT / "survey",
        [n for text in arguments.ops for n in sweep.names(text)],
    )
    request = running.Request(
        _jobs(arguments),
        out,
        arguments.seconds,
        wanted,
        arguments.per_operator,
        arguments.seed,
        arguments.like,
        arguments.fresh,
        arguments.reproducers,
    )
    if survey_folder.is_survey(out) and out.is_dir() and not arguments.fresh:
        survey_folder.load(out)  # says so if it is damaged
    machines = closing(sweep.machines(vars(arguments)))
    try:
        with machines as lanes, sweep_folder.claimed(out, "survey"), output.progress(str(out)) as progress:
            survey = running.survey(request, lanes, lambda doing: progress("backend", doing))
    except KeyboardInterrupt:
        if (out / survey_folder.TABLE).is_file():
            _show(survey_folder.load(out), out, arguments)
        sweep.say_how_to_resume(out, arguments.fresh)
        raise
    _show(survey, out, arguments)
    gaps = any(column.left for column in survey.columns) or any(c.verdict == "unconfirmed" for c in survey.cases)
    return survey.status or INCOMPLETE_STATUS * (arguments.strict and gaps)


def _show(survey: Survey, out: Path, arguments: argparse.Namespace) -> None:
    if arguments.json:
        output.print_json(survey)
    else:
        survey_table.show(terminal.console(), survey, str(out), sweep_folder.PAGE)


def _jobs(arguments: argparse.Namespace) -> list[Job]:
    if not arguments.target:
        raise BadInput("No target is given. Add --target (`opdrift targets` lists them).")
    recipes = [recipe for recipe, offered in sweep.recipes(arguments) if offered]
    sweep.require_usable(recipes, [vars(arguments)], local=arguments.scheduler is None)
    jobs = (options.job(arguments, Path(), recipe, "the survey") for recipe in recipes)
    # OpInfo's samples are small as they are.
    return [job.with_workspace(cache=False, shrinks=bool(arguments.like)) for job in jobs]
