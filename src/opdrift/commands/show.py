"""`opdrift show`."""

import argparse
import sys
from pathlib import Path

from opdrift import bundle
from opdrift.commands import options, output
from opdrift.core import targets
from opdrift.core.errors import BadInput
from opdrift.driver import pte
from opdrift.render import html, markdown, program, spreadsheet, terminal


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a bundle's folder or zip, or a .pte")
    parser.add_argument("--operators", action="store_true", help="add every operator's local and cumulative error")
    options.add_sensitivity(parser)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print report.json")
    forms.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request or a ticket")
    forms.add_argument("--csv", action="store_true", help="print the operators as CSV")
    forms.add_argument("--html", action="store_true", help="print report.html, made anew from the bundle's data")


def run(arguments: argparse.Namespace) -> int:
    """Print a bundle's findings, or what a .pte takes and gives."""
    if pte.is_program(arguments.bundle):
        return _show_program(arguments)
    source = bundle.Bundle(arguments.bundle)
    report = source.report()
    if arguments.json:
        output.print_json(report)
    elif arguments.markdown:
        sys.stdout.buffer.write(markdown.encode(report, arguments.operators).encode())
    elif arguments.csv:
        sys.stdout.buffer.write(spreadsheet.encode(report).encode())
    elif arguments.html:
        sys.stdout.buffer.write(html.encode(report, source))
    else:
        console = terminal.console()
        terminal.show(console, report, str(arguments.bundle), named=True)
        if arguments.operators:
            terminal.show_operators(console, report)
        if arguments.sensitivity:
            terminal.show_sensitivity(console, report, None)
    return 0


def _show_program(arguments: argparse.Namespace) -> int:
    for flag in ("operators", "sensitivity", "markdown", "csv", "html"):
        if getattr(arguments, flag):
            raise BadInput(
                f"{arguments.bundle}: is a program, and --{flag} is for bundles. Leave it out, or use --json."
            )
    with pte.unbundled(arguments.bundle, targets.OTHER.name, 0) as (plain, _):
        found = pte.read(plain)
    if arguments.json:
        output.print_json(found)
    else:
        console = terminal.console()
        for text in program.lines(str(arguments.bundle), found):
            console.print(text)
    return 0
