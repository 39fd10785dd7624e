"""`opdrift run`."""

import argparse
import importlib.util
import shlex
import sys
from pathlib import Path

from opdrift.bundle import goals, recipes
from opdrift.commands import options, output
from opdrift.core import capture_folder, targets
from opdrift.core.children import cause_of_death
from opdrift.core.errors import BadInput
from opdrift.core.job import RECIPE
from opdrift.core.recipe import Reading, Recipe
from opdrift.core.report import EXIT_STATUS, Report, status_of, worst_status
from opdrift.driver import script
from opdrift.render import terminal


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "opdrift run [flags] (SCRIPT | -m MODULE) [ARGS...]"
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help=f"the bundle's folder; for several lowerings, their parent (default: {options.DEFAULT_OUT}/<script>)",
    )
    parser.add_argument(
        "--recipe",
        dest="recipe_files",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a recipe.json to apply, so that the script writes its files fixed; give one for each lowering",
    )
    parser.add_argument("--inputs", type=Path, metavar="PATH", help="samples, in place of those that the script uses")
    options.add_text(parser)
    options.add_reading(parser)
    options.group(parser, options.DEPTH).add_argument(
        "--max-samples",
        type=options.count,
        metavar="N",
        help="how many of the script's calibration calls, and of its runs of the .pte, to keep as samples (default: "
        f"all runs, and {capture_folder.DEFAULT_MAX_SAMPLES} others, "
        f"or {capture_folder.DEFAULT_MAX_STEPS} with --sequence)",
    )
    options.add_stepping(parser, decode=False)
    options.group(parser, options.CALLS).add_argument(
        "--decode",
        type=options.count_or_none,
        dest="tokens",
        metavar="N",
        help="a causal language model: decode N tokens after the prompt "
        f"(default: {capture_folder.DEFAULT_DECODE} if the script's metadata has use_kv_cache, else 0)",
    )
    options.add_tolerances(parser)
    options.add_measures(parser)
    options.add_sensitivity(parser)
    options.add_verify(parser)
    options.add_keep_tensors(parser)
    options.add_runner(parser)
    options.add_remedies(parser)
    options.add_limits(parser)
    options.add_printing(parser, "print a list of the reports; the script's output goes to stderr")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script, and its arguments")


def run(arguments: argparse.Namespace) -> int:
    """Run your own export script unchanged, and diagnose each lowering that it makes."""
    words, name, stem = _command(arguments)
    out, measures = arguments.out or options.DEFAULT_OUT / stem, options.measures(arguments)
    given = list(map(recipes.for_script, arguments.recipe_files))
    reading = options.reading(arguments, given[0].reading if given else Reading())
    job = options.job(arguments, Path(name), Recipe(targets.OTHER.name, "", reading=reading), name)
    job = goals.with_goal(job, options.goal(arguments), measures).with_workspace(runner=options.runner(arguments))
    remedies = options.remedies(arguments)
    script.require_room(out)
    # The script may change the working directory, and its process reads the samples too.
    job = job.with_subject(inputs=job.subject.inputs and job.subject.inputs.resolve())
    command, stdout = [*_lasting_flags(arguments.words[1 : -len(words)]), *words], 2 if arguments.json else None
    with script.launched(job, words, arguments.max_samples, arguments.tokens, given, stdout) as (status, lowerings):
        if status:
            left = "Its lowerings are diagnosed." if lowerings else "It had begun no lowering."
            print(f"opdrift: {name} failed: {cause_of_death(status)}. {left}", file=sys.stderr)
        elif not lowerings:
            raise BadInput(
                f"{name}: made no lowering in its own process. opdrift records `to_edge_transform_and_lower`, "
                "`to_backend` and `to_executorch`; give the script the arguments with which it gets there."
            )
        misfits = script.misfits(arguments.recipe_files, given, lowerings)
        with output.progress(name) as progress:
            outcomes = script.diagnose(job, lowerings, out, measures, progress, remedies, arguments.tokens, command)
    statuses, reports = [EXIT_STATUS["error"] if status else 0], list[Report]()
    for place, result in outcomes:
        if isinstance(result, BadInput):
            statuses.append(output.refuse(result))
            continue
        statuses.append(status_of(result, arguments.strict))
        reports.append(result)
        if not arguments.json:
            print(flush=True)
            output.show(result, place, arguments)
    if arguments.json:
        output.print_json(reports)
    fixed = [str(place / RECIPE) for place, result in outcomes if isinstance(result, Report) and RECIPE in result.files]
    if len(fixed) > 1 and any(report.fix for report in reports) and not arguments.json:
        flags = (word for file in fixed for word in ("--recipe", file))
        print()
        terminal.say("For all lowerings at once: ", (shlex.join(["opdrift", "run", *flags, *command]), "cyan"))
    return worst_status([*statuses, *map(output.refuse, misfits)])


def _lasting_flags(flags: list[str]) -> list[str]:
    """Those that say how to check, and not what to do with the result."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--out", "--recipe", "--budget", "--max-size"):
        parser.add_argument(flag)
    for flag in ("--reduce", "--fix", "--json", "--verbose", "-v"):
        parser.add_argument(flag, action="store_true")
    return parser.parse_known_args(flags)[1]


def _command(arguments: argparse.Namespace) -> tuple[list[str], str, str]:
    """What Python is to run, its name, and a name for its bundle."""
    if arguments.module:
        module = arguments.module[0]
        top = module.partition(".")[0]
        if not (Path(top).is_dir() or Path(f"{top}.py").is_file() or (top and importlib.util.find_spec(top))):
            raise BadInput(f"{module}: no such module. Check that `python -m {module}` works.")
        return ["-m", *arguments.module, *arguments.script], module, module.rpartition(".")[2]
    words = arguments.script[arguments.script[:1] == ["--"] :]
    if not words or not Path(words[0]).is_file():
        raise BadInput(f"{words[0] if words else 'run'}: no such script. Give a Python file, or -m and a module.")
    return words, words[0], Path(words[0]).stem
