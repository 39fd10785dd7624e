"""Print a bundle's findings."""

import argparse
import sys
from pathlib import Path

from opdrift import bundle
from opdrift.render import terminal


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a bundle's folder or zip")
    parser.add_argument("--operators", action="store_true", help="add every operator's local and cumulative error")
    parser.add_argument("--json", action="store_true", help="print report.json")


def run(arguments: argparse.Namespace) -> int:
    report = bundle.load(arguments.bundle)
    if arguments.json:
        sys.stdout.buffer.write(bundle.encode(report))
        return 0
    console = terminal.console()
    terminal.show(console, report, str(arguments.bundle), named=True, whole=True)
    if arguments.operators:
        terminal.show_operators(console, report)
    return 0
