"""Search for the smallest change of the lowering that makes a bundle's model right, and prove it."""

import argparse

from opdrift import checking
from opdrift.commands import rework


def describe(parser: argparse.ArgumentParser) -> None:
    rework.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    report = rework.run(arguments, checking.fixed)
    return int(bool(report.findings) and not (report.fix and report.fix.verified))
