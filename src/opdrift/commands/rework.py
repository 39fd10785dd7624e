"""What `reduce` and `fix` share: both lower a bundle's program again and add to the bundle."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from opdrift import bundle, checking, staging
from opdrift.commands import options
from opdrift.render import terminal
from opdrift.reopening import reopened
from opdrift.report import Report
from opdrift.worker.messages import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a bundle's folder or zip")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the extended bundle goes (default: in place)")
    parser.add_argument("--trust", action="store_true", help="load a program made elsewhere, which can run any code")
    parser.add_argument("--calibration", type=Path, metavar="PATH", help="where the calibration data is now")
    options.add_budget(parser)
    options.add_timeout(parser)
    parser.add_argument("--json", action="store_true", help="print report.json")


def run(arguments: argparse.Namespace, step: Callable[[checking.Job, Report, Progress], Report]) -> Report:
    path = bundle.Bundle(arguments.bundle).path
    out = arguments.out or (path if path.is_dir() else path.with_suffix(""))
    report = bundle.load(path)
    if report.findings:
        calibration = arguments.calibration and checking.require_data(arguments.calibration)
        with (
            reopened(path, out, arguments.trust, calibration) as (job, report),
            options.showing_progress(report.model) as progress,
        ):
            job = replace(job, budget=arguments.budget, timeout=arguments.timeout)
            report = staging.seal(job.folder, step(job, report, progress))
    if arguments.json:
        sys.stdout.buffer.write(bundle.encode(report))
    elif report.findings:
        terminal.show(terminal.console(), report, str(out), named=True)
    else:
        print(f"{path}: has no findings, so there is nothing to do.")
    return report
