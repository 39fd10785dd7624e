"""Shrink each finding of a bundle to a short script that needs only torch and ExecuTorch."""

import argparse

from opdrift import checking
from opdrift.commands import rework


def describe(parser: argparse.ArgumentParser) -> None:
    rework.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    report = rework.run(arguments, checking.reduced)
    return int(any(finding.reproducer is None for finding in report.findings))
