"""`opdrift reduce` and `opdrift fix`: both lower a bundle's program again and add to the bundle."""

import argparse
from pathlib import Path

from opdrift import bundle
from opdrift.commands import options, output
from opdrift.core.job import Workspace, require_data
from opdrift.core.report import Report
from opdrift.driver import finishing, pipeline
from opdrift.driver.reopening import reopened
from opdrift.render import terminal


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a bundle's folder or zip")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the extended bundle goes (default: in place)")
    parser.add_argument(
        "--trust", action="store_true", help="load a program or run a script that another's bundle names"
    )
    parser.add_argument("--calibration", type=Path, metavar="PATH", help="where the calibration data is now")
    options.add_budget(parser)
    options.add_timeout(parser)
    parser.add_argument("--json", action="store_true", help="print report.json")


def _rework(arguments: argparse.Namespace, step: pipeline.Remedy) -> Report:
    path = bundle.Bundle(arguments.bundle).path
    out = arguments.out or (path if path.is_dir() else path.with_suffix(""))
    report = bundle.load(path)
    if report.findings:
        calibration = arguments.calibration and require_data(arguments.calibration)
        workspace = Workspace(budget=arguments.budget, timeout=arguments.timeout)
        with (
            reopened(path, out, arguments.trust, calibration, workspace, step is pipeline.fixed) as (
                job,
                report,
                route,
            ),
            output.progress(report.model) as progress,
        ):
            report = finishing.finish(job.folder, step(job, report, route, progress))
    if arguments.json:
        output.print_json(report)
    elif report.findings:
        terminal.show(terminal.console(), report, str(out), named=True)
    else:
        print(f"{path}: has no findings, so there is nothing to do.")
    return report


def reduce(arguments: argparse.Namespace) -> int:
    """Shrink each finding of a bundle to a short script that needs only torch and ExecuTorch."""
    report = _rework(arguments, pipeline.reduced)
    return int(any(finding.reproducer is None for finding in report.findings))


def fix(arguments: argparse.Namespace) -> int:
    """Search for the smallest change of the lowering that makes a bundle's model right, and prove it."""
    report = _rework(arguments, pipeline.fixed)
    return int(bool(report.findings) and not (report.fix and report.fix.verified))
