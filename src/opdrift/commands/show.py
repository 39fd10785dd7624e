"""Print a bundle's findings."""

import argparse
import sys
from pathlib import Path

from opdrift import bundle
from opdrift.render import html, markdown, spreadsheet, terminal


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a bundle's folder or zip")
    parser.add_argument("--operators", action="store_true", help="add every operator's local and cumulative error")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print report.json")
    forms.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request or a ticket")
    forms.add_argument("--csv", action="store_true", help="print the operators as CSV")
    forms.add_argument("--html", action="store_true", help="print report.html, made anew from the bundle's data")


def run(arguments: argparse.Namespace) -> int:
    source = bundle.Bundle(arguments.bundle)
    report = source.report()
    if arguments.json:
        sys.stdout.buffer.write(bundle.encode(report))
    elif arguments.markdown:
        sys.stdout.buffer.write(markdown.encode(report, arguments.operators).encode())
    elif arguments.csv:
        sys.stdout.buffer.write(spreadsheet.encode(report).encode())
    elif arguments.html:
        sys.stdout.buffer.write(html.encode(report, source))
    else:
        console = terminal.console()
        terminal.show(console, report, str(arguments.bundle), named=True, whole=True)
        if arguments.operators:
            terminal.show_operators(console, report)
    return 0
