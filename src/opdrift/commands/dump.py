"""Run a model on a target and save every intermediate tensor, dequantized and in PyTorch's layout."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import get_args

from opdrift import backends, checking, tensor_index
from opdrift.commands import dump_kit, options
from opdrift.render import terminal, words
from opdrift.tensor_index import Index, Selection
from opdrift.worker import client

_MOST_NAMED = 5


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="a .py file with ModelUnderTest and ModelInputs, or a .pt2"
    )
    options.add_recipe(parser)
    options.add_inputs(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"the folder to write (default: {options.DEFAULT_OUT}/<model>-dump)"
    )
    parser.add_argument(
        "--format", choices=get_args(tensor_index.Format), default=Selection.format, help="(default: %(default)s)"
    )
    parser.add_argument("--raw", action="store_true", help="also save each quantized tensor's integers, as <name>.raw")
    filters = parser.add_argument_group("filters", "Each can be given several times, and patterns can hold * and ?.")
    filters.add_argument("--module", action="append", default=[], metavar="PATH", help="a module and all inside it")
    filters.add_argument("--op", action="append", default=[], metavar="NAME", help="conv2d, aten.add.Tensor, ...")
    filters.add_argument("--sample", action="append", default=[], type=int, metavar="N", help="counted from 0")
    options.add_timeout(parser)


def run(arguments: argparse.Namespace) -> int:
    job = dump_kit.job_of(arguments)
    chosen = Selection(
        tuple(arguments.module), tuple(arguments.op), frozenset(arguments.sample), arguments.raw, arguments.format
    )
    out = arguments.out or options.DEFAULT_OUT / f"{job.model.stem}-dump"
    try:
        with dump_kit.staged(out, tensor_index.KIND) as folder, options.showing_progress(str(job.model)) as progress:
            index: Index = client.call(
                "opdrift.worker.dump:run",
                (replace(job, folder=folder), chosen),
                log=folder / checking.LOG,
                environment=backends.find(job.recipe.target).environment(),
                timeout=job.timeout,
                progress=progress,
            )
            tensor_index.seal(folder, index)
    except client.WorkerFailed as failure:
        return dump_kit.failed(job.model, failure)
    console = terminal.console()
    counts = f"{words.counted(len(index.tensors), 'tensor')} for {words.counted(len(index.samples), 'sample')}"
    console.print(
        terminal.line(("DUMPED", "bold green"), f"  {counts} on the {index.executed_on}, {job.recipe.precision}")
    )
    if hidden := index.without_tensor:
        names = ", ".join(hidden[:_MOST_NAMED]) + ", ..." * (len(hidden) > _MOST_NAMED)
        console.print(
            terminal.line(f"The target shows no tensor for {words.counted(len(hidden), 'operator')}: {names}")
        )
    if doubtful := [entry.name for entry in index.tensors if entry.doubtful]:
        console.print(terminal.line(f"These hold something else than their operator's result: {', '.join(doubtful)}"))
    for note in index.notes:
        console.print(terminal.line(("Note: ", "yellow"), note))
    console.print(terminal.line(f"Index: {out / tensor_index.INDEX}"))
    return 0
