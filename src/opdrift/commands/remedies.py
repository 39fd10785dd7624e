"""`opdrift reduce` and `opdrift fix`: both lower a bundle's program again and add to the bundle."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from opdrift import bundle
from opdrift.bundle import goals
from opdrift.commands import options, output
from opdrift.core.errors import BadInput
from opdrift.core.job import Job, Route, Settings, Workspace, require_data
from opdrift.core.progress import Progress
from opdrift.core.report import INCOMPLETE_STATUS, Report
from opdrift.driver import finishing, pipeline
from opdrift.driver.reopening import reopened
from opdrift.render import fix_words, summary, terminal


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a bundle's folder or zip")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the extended bundle goes (default: in place)")
    parser.add_argument("--trust", action="store_true", help="load another's bundle; that can run code")
    parser.add_argument("--calibration", type=Path, metavar="PATH", help="where the calibration data is now")
    options.add_runner(parser)
    options.add_budget(parser)
    options.add_limits(parser)
    options.add_printing(parser)


def describe_fix(parser: argparse.ArgumentParser) -> None:
    describe(parser)
    options.add_min_sqnr(parser, "that of the check")
    options.add_max_size(parser)
    options.add_measures(parser)


@contextmanager
def _reopened(arguments: argparse.Namespace, out: Path, fixing: bool) -> Iterator[tuple[Job, Report, Route, Progress]]:
    calibration = arguments.calibration and require_data(arguments.calibration)
    workspace = Workspace(
        budget=arguments.budget,
        max_size=vars(arguments).get("max_size"),
        timeout=arguments.timeout,
        max_memory=arguments.max_memory,
        runner=options.runner(arguments),
        probe_bytes=arguments.probe_bytes,
    )
    aimed = partial(_aimed, arguments) if fixing else None
    with (
        reopened(bundle.Bundle(arguments.bundle).path, out, arguments.trust, calibration, workspace, aimed) as opened,
        output.progress(opened[1].model) as progress,
    ):
        yield *opened, progress


def _aimed(arguments: argparse.Namespace, job: Job) -> Job:
    """The job under the limits that the flags give, or else under the check's."""
    goal, given = options.goal(arguments) or job.settings.goal, arguments.min_sqnr
    if arguments.top_k and options.goal(arguments) is None:
        raise BadInput("--top-k is part of a goal here. Give --min-agreement or --min-accuracy with it.")
    if given is not None:
        job = job.with_settings(tolerances=job.settings.tolerances.with_min_sqnr(given))
        goal = goal and replace(goal, with_sqnr=True)
    return goals.with_goal(job, goal, options.measures(arguments))


def _out(arguments: argparse.Namespace) -> Path:
    path = bundle.Bundle(arguments.bundle).path
    out: Path = arguments.out or (path if path.is_dir() else path.with_suffix(""))
    return out


def _print(arguments: argparse.Namespace, report: Report, worked: bool, searched: bool = False) -> None:
    if arguments.json:
        output.print_json(report)
    elif not worked:
        print(f"{bundle.Bundle(arguments.bundle).path}: has no findings, so there is nothing to do.")
    elif searched and not arguments.verbose:
        summary.show_fix(terminal.console(), report, str(_out(arguments)))
    else:
        if searched:
            terminal.console().print(terminal.fix_verdict(report), end="\n\nBefore the fix:\n")
        output.show(report, _out(arguments), arguments, named=True)


def reduce(arguments: argparse.Namespace) -> int:
    """Shrink each finding of a bundle to a short script that needs only torch and ExecuTorch."""
    if (report := bundle.load(arguments.bundle)).findings:
        with _reopened(arguments, _out(arguments), fixing=False) as (job, report, route, progress):
            report = finishing.finish(job.folder, pipeline.reduced(job, report, route, progress))
    _print(arguments, report, worked=bool(report.findings))
    return int(any(finding.reproducer is None for finding in report.findings))


def fix(arguments: argparse.Namespace) -> int:
    """Search for the cheapest change of the lowering that makes a bundle's model meet its goal, and prove it."""
    report, new_goal = bundle.load(arguments.bundle), options.goal(arguments) or arguments.min_sqnr is not None
    if report.findings or new_goal or arguments.max_size:
        with _reopened(arguments, _out(arguments), fixing=True) as (job, report, route, progress):
            if job.settings != Settings.of(report):
                report = pipeline.checked_again(job, report, route, progress)
            report = finishing.finish(job.folder, pipeline.remedied(job, report, route, progress, [pipeline.fixed]))
    searched = bool(report.findings or arguments.max_size)
    _print(arguments, report, searched or bool(new_goal), searched)
    if searched and not fix_words.has_file_to_ship(report):
        return 1
    return INCOMPLETE_STATUS if searched and report.fix and report.fix.missing else 0
