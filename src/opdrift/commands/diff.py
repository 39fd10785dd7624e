"""`opdrift diff`."""

import argparse
from pathlib import Path

from opdrift import bundle
from opdrift.bundle import changes, survey_changes, survey_folder
from opdrift.bundle.figures import Allowed
from opdrift.commands import options, output
from opdrift.core.errors import BadInput
from opdrift.render import diff, survey_table, terminal


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "before", type=Path, metavar="A", help="the earlier bundle's folder or zip, or the earlier survey"
    )
    parser.add_argument("after", type=Path, metavar="B", help="the later one")
    parser.add_argument(
        "--max-drop",
        type=float,
        metavar="DB",
        help=f"the SQNR that an output or a finding may lose (default: {changes.DEFAULT_MAX_DROP:g}, "
        "and no limit across targets or precisions)",
    )
    for flag, what in (("size", "the .pte"), ("cycles", "the compiler's estimate of the NPU's cycles")):
        text = f"by how many per cent {what} may grow (default: no limit)"
        parser.add_argument(f"--max-{flag}-growth", type=options.amount, metavar="PERCENT", help=text)
    text = "how many more operators may run on the CPU (default: no limit)"
    parser.add_argument("--max-more-on-cpu", type=options.count_or_none, metavar="N", help=text)
    parser.add_argument("--operators", action="store_true", help="list every operator whose error changed")
    parser.add_argument("--json", action="store_true", help="print the difference as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Compare two bundles of one model, or two surveys. Exits with 1 if the second is worse."""
    if any(map(survey_folder.is_survey, (arguments.before, arguments.after))):
        return _of_surveys(arguments)
    if arguments.max_drop is not None and not arguments.max_drop >= 0:
        raise BadInput(f"--max-drop {arguments.max_drop:g}: is no loss of SQNR. Give 0 or more dB.")
    before, after = bundle.load(arguments.before), bundle.load(arguments.after)
    try:
        found = changes.between(before, after, _allowed(arguments))
    except changes.Unrelated as reason:
        raise BadInput(
            f"{arguments.before} and {arguments.after}: these look like unrelated models, since {reason}. "
            "Give two checks of one model."
        ) from None
    if arguments.json:
        output.print_json(found)
    else:
        sides = [(str(arguments.before), before), (str(arguments.after), after)]
        diff.show(terminal.console(), found, sides, whole=arguments.operators)
    return 1 if found.regressions else 0


def _allowed(arguments: argparse.Namespace) -> Allowed:
    return Allowed(**{name: getattr(arguments, name) for name in vars(Allowed())})


def _of_surveys(arguments: argparse.Namespace) -> int:
    if _allowed(arguments) != Allowed() or arguments.operators:
        raise BadInput("The limits and --operators are for bundles, and these are surveys. Leave them out.")
    for path in (arguments.before, arguments.after):
        if path.exists() and not survey_folder.is_survey(path):
            raise BadInput(f"{path}: is no survey, and the other is one. Give two surveys, or two bundles.")
    before, after = survey_folder.load(arguments.before), survey_folder.load(arguments.after)
    tried = [{(case.target, case.precision) for case in survey.cases} for survey in (before, after)]
    if before.like != after.like or tried[0].isdisjoint(tried[1]):
        raise BadInput(
            f"{arguments.before} and {arguments.after}: these surveys have no cases of the same target and precision, "
            "or not of the same model. Give two runs of one survey."
        )
    found = survey_changes.between(before, after)
    if arguments.json:
        output.print_json(found)
    else:
        folder = arguments.after if arguments.after.is_dir() else arguments.after.parent
        survey_table.show_changes(terminal.console(), found, str(folder))
    return 1 if found.worse else 0
