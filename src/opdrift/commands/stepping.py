"""The flags for stateful and large models."""

import argparse
from dataclasses import replace

from opdrift.checking import Job
from opdrift.commands.options import count


def add(parser: argparse.ArgumentParser, decode: bool = True) -> None:
    parser.add_argument(
        "--sequence", action="store_true", help="the samples are consecutive calls, which share buffers"
    )
    if decode:
        parser.add_argument(
            "--decode",
            type=count,
            default=0,
            metavar="N",
            help="a causal language model: decode N tokens after the samples",
        )
    parser.add_argument(
        "--modules",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        metavar="NAMES",
        help="compare only inside these modules, such as 'layers.0,layers.1*'",
    )


def applied(arguments: argparse.Namespace, job: Job) -> Job:
    return replace(
        job, sequence=arguments.sequence, decode=vars(arguments).get("decode", 0), modules=tuple(arguments.modules)
    )
