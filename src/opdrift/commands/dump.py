"""`opdrift dump`."""

import argparse
from pathlib import Path
from typing import get_args

from opdrift.bundle import manifests
from opdrift.commands import options, output
from opdrift.core import words
from opdrift.core.job import DumpFormat, Selection, require_model
from opdrift.core.worker import WorkerFailed
from opdrift.driver import pipeline

_MOST_NAMED = 5


def describe(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_recipe(parser)
    options.add_inputs(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"the folder to write (default: {options.DEFAULT_OUT}/<model>-dump)"
    )
    parser.add_argument(
        "--format", choices=get_args(DumpFormat), default=Selection.format, help="of the files (default: %(default)s)"
    )
    parser.add_argument("--raw", action="store_true", help="also save each quantized tensor's integers, as <name>.raw")
    filters = parser.add_argument_group("filters", "Each can be given several times, and patterns can hold * and ?.")
    filters.add_argument("--module", action="append", default=[], metavar="PATH", help="a module and all inside it")
    filters.add_argument("--op", action="append", default=[], metavar="NAME", help="conv2d, aten.add.Tensor, ...")
    filters.add_argument("--sample", action="append", default=[], type=int, metavar="N", help="counted from 0")
    options.add_limits(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run a model on a target and save every intermediate tensor, dequantized and in PyTorch's layout."""
    require_model(model := arguments.model)
    job = options.job(arguments, model, options.recipe(arguments))
    chosen = Selection(
        tuple(arguments.module), tuple(arguments.op), frozenset(arguments.sample), arguments.raw, arguments.format
    )
    out = arguments.out or options.DEFAULT_OUT / f"{model.stem}-dump"
    try:
        with output.progress(str(model)) as progress:
            index = pipeline.write(manifests.DUMP, out, "dump", job, chosen, progress=progress)
    except WorkerFailed as failure:
        return output.failed(model, failure)
    details = []
    if hidden := index.without_tensor:
        names = ", ".join(hidden[:_MOST_NAMED]) + ", ..." * (len(hidden) > _MOST_NAMED)
        details.append(f"The target shows no tensor for {words.counted(len(hidden), 'operator')}: {names}")
    if doubtful := [tensor.name for tensor in index.tensors if tensor.doubtful]:
        details.append(f"These hold something else than their operator's result: {', '.join(doubtful)}")
    counts = f"{words.counted(len(index.tensors), 'tensor')} for {words.counted(len(index.samples), 'sample')}"
    summary = f"{counts} on the {index.executed_on}, {job.recipe.precision}"
    return output.done("DUMPED", summary, details, index.notes, f"Index: {out / manifests.DUMP.file}")
