"""Check many models on many targets and precisions, here or on a Dask cluster, and resume where it stopped."""

import argparse
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from opdrift import backends
from opdrift.backends.target import Option
from opdrift.commands import options, stepping
from opdrift.errors import BadInput
from opdrift.render import sweep_table, terminal
from opdrift.sweeping import planning, running, table
from opdrift.sweeping.cluster import Cluster
from opdrift.sweeping.lanes import Local
from opdrift.sweeping.sweep_file import Entry, Settings, SweepFile
from opdrift.sweeping.table import Row

# One phone cannot serve checks that run side by side.
_FOR_A_DEVICE = ("device", "runner")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="model files, and at most one .toml file")
    _add_settings(parser)
    parser.add_argument("--fresh", action="store_true", help="keep no result of an earlier sweep")
    parser.add_argument("--json", action="store_true", help=f"print {table.TABLE}")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """The flags that a TOML file can set too."""
    lists = {"target": "the backends", "precision": "fp32, int8, ... (default: each target's own)"}
    for name, text in lists.items():
        parser.add_argument(f"--{name}", f"--{name}s", action="extend", type=_names, metavar="A,B", help=text)
    options.add_inputs(parser)
    parser.add_argument("--calibration", type=Path, metavar="PATH", help="data to calibrate on (default: the samples)")
    parser.add_argument(
        "--include", action="append", type=Path, metavar="PATH", help="another file or folder that the models need"
    )
    for name, option in _target_options().items():
        parser.add_argument(f"--{name}", choices=option.choices or None, metavar="VALUE", help=option.help)
    options.add_reading(parser)
    stepping.add(parser)
    options.add_tolerances(parser)
    parser.add_argument("--verify", action="store_true", help="also run every sample unwatched, and compare")
    options.add_timeout(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"the folder (default: {options.DEFAULT_OUT}/sweep)")
    parser.add_argument("--jobs", type=options.count, metavar="N", help="checks at a time (default: by the machines)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler, such as tcp://HOST:8786")


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split() or [text]


def _target_options() -> dict[str, Option]:
    known = (option for target in backends.targets().values() for option in target.options)
    return {option.name: option for option in known if option.name not in _FOR_A_DEVICE}


def run(arguments: argparse.Namespace) -> int:
    entries, settings = _read(arguments)
    plan = planning.plan(entries, list(_target_options()), local=settings["scheduler"] is None)
    out = settings["out"] or options.DEFAULT_OUT / "sweep"
    status = terminal.console(stderr=True)

    def told(row: Row, number: int, count: int) -> None:
        status.print(terminal.line(f"[{number}/{count}] {row.model} on {row.target}, {row.precision}: {row.verdict}"))

    with closing(_place(settings)) as place, table.claimed(out):
        try:
            rows = running.sweep(plan, place, out, arguments.fresh, told)
        except KeyboardInterrupt:
            again = "without --fresh" if arguments.fresh else "again"
            status.print(terminal.line(f"What has finished is in {out}. Run the command {again} to resume."))
            raise
    if arguments.json:
        sys.stdout.buffer.write(table.encode(rows))
    else:
        sweep_table.show(terminal.console(), rows, str(out / table.PAGE))
    return max(row.status for row in rows)


def _place(settings: Settings) -> running.Place:
    if settings["scheduler"] is None:
        return Local(settings["jobs"])
    return Cluster(settings["scheduler"], settings["jobs"], settings["timeout"])


def _read(arguments: argparse.Namespace) -> tuple[list[Entry], Settings]:
    """Each model with all its settings, and those of the whole sweep. Flags win over the file."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    _add_settings(parser)
    defaults = vars(parser.parse_args([]))
    # A flag that was given is another object than its default, even where it is equal.
    given = {name: value for name, usual in defaults.items() if (value := getattr(arguments, name)) is not usual}
    given = {name: value for name, value in given.items() if value != []}
    files = [path for path in arguments.models if path.suffix.lower() == ".toml"]
    entries = [Entry(path, None, {}) for path in arguments.models if path not in files]
    if len(files) > 1:
        raise BadInput(f"{files[0]} and {files[1]} are two sweeps. Run them apart.")
    for path in files:
        own = _target_options()
        read = SweepFile(path, parser, {n: f"--{n if n in own else n.replace('_', '-')}" for n in defaults})
        entries, defaults = read.entries + entries, defaults | read.settings
    return [replace(entry, settings=defaults | entry.settings | given) for entry in entries], defaults | given
