"""`opdrift sweep`."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

from opdrift.bundle import sweep_folder
from opdrift.bundle.sweep_folder import Row
from opdrift.commands import options, output
from opdrift.commands.sweep_file import SweepFile, SweepModel, Values
from opdrift.core import targets, words
from opdrift.core.errors import BadInput
from opdrift.core.job import require_data, require_model
from opdrift.core.recipe import Recipe
from opdrift.core.report import worst_status
from opdrift.core.targets import Option, find
from opdrift.driver.sweep import running
from opdrift.driver.sweep.cells import Cell
from opdrift.driver.sweep.cluster import Cluster
from opdrift.driver.sweep.lanes import Local
from opdrift.driver.sweep.running import Plan
from opdrift.render import sweep_table, terminal

MAX_CELLS = 5000
_LONGEST_NAME = 255

# One phone cannot serve checks that run side by side.
_FOR_A_DEVICE = ("device", "runner")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="model files, and at most one .toml file")
    _add_settings(parser)
    parser.add_argument("--fresh", action="store_true", help="keep no result of an earlier sweep")
    parser.add_argument("--json", action="store_true", help=f"print {sweep_folder.TABLE}")


def add_targets(parser: argparse.ArgumentParser) -> None:
    lists = {"target": "the backends", "precision": "fp32, int8, ... (default: each target's own)"}
    for name, text in lists.items():
        parser.add_argument(f"--{name}", f"--{name}s", action="extend", type=names, metavar="A,B", help=text)
    for name, option in _target_options().items():
        options.group(parser, options.OWN).add_argument(
            f"--{name}", choices=option.choices or None, metavar="VALUE", help=option.help
        )


def add_machines(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=options.count, metavar="N", help="checks at a time (default: by the machines)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler, such as tcp://HOST:8786")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """The flags that a TOML file can set too."""
    add_targets(parser)
    options.add_inputs(parser)
    parser.add_argument("--calibration", type=Path, metavar="PATH", help="data to calibrate on (default: the samples)")
    parser.add_argument(
        "--include", action="append", type=Path, metavar="PATH", help="another file or folder that the models need"
    )
    options.add_reading(parser)
    options.add_stepping(parser)
    options.add_tolerances(parser)
    options.add_verify(parser)
    options.add_limits(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"the folder (default: {options.DEFAULT_OUT}/sweep)")
    add_machines(parser)


def names(text: str) -> list[str]:
    return text.replace(",", " ").split() or [text]


def _target_options() -> dict[str, Option]:
    known = (option for target in targets.installed().values() for option in target.options)
    return {option.name: option for option in known if option.name not in _FOR_A_DEVICE}


def run(arguments: argparse.Namespace) -> int:
    """Check many models on many targets and precisions, here or on a Dask cluster, and resume where it stopped."""
    entries, settings = _read(arguments)
    plan = _plan(entries, local=settings["scheduler"] is None)
    out = settings["out"] or options.DEFAULT_OUT / "sweep"
    status = terminal.console(stderr=True)

    def told(row: Row, number: int, count: int) -> None:
        status.print(terminal.line(f"[{number}/{count}] {row.model} on {row.target}, {row.precision}: {row.outcome}"))

    beating = nullcontext() if status.is_terminal else output.heartbeat(str(out))
    rows = [row for row, _ in plan]

    def show() -> None:
        if arguments.json:
            sys.stdout.buffer.write(sweep_folder.encode(rows))
        else:
            sweep_table.show(terminal.console(), rows, str(out / sweep_folder.PAGE))

    with closing(machines(settings)) as lanes, sweep_folder.claimed(out), beating:
        try:
            running.sweep(plan, rows, lanes, out, arguments.fresh, told)
        except KeyboardInterrupt:
            show()
            say_how_to_resume(out, arguments.fresh)
            raise
    show()
    return worst_status(row.status(settings["strict"]) for row in rows)


def say_how_to_resume(out: Path, fresh: bool) -> None:
    again = "without --fresh" if fresh else "again"
    terminal.say(f"What has finished is in {out}. Run the command {again} to resume.", stderr=True)


def machines(settings: Values) -> running.Machines:
    if settings["scheduler"] is None:
        return Local(settings["jobs"])
    return Cluster(settings["scheduler"], settings["jobs"], settings["timeout"])


def _read(arguments: argparse.Namespace) -> tuple[list[SweepModel], Values]:
    """Each model with all its settings, and those of the whole sweep. Flags win over the file."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    _add_settings(parser)
    defaults = vars(parser.parse_args([]))
    # A flag that was given is another object than its default, even where it is equal.
    given = {name: value for name, usual in defaults.items() if (value := getattr(arguments, name)) is not usual}
    given = {name: value for name, value in given.items() if value != []}
    files = [path for path in arguments.models if path.suffix.lower() == ".toml"]
    entries = [SweepModel(path, None, {}) for path in arguments.models if path not in files]
    if len(files) > 1:
        raise BadInput(f"{files[0]} and {files[1]} are two sweeps. Run them apart.")
    for path in files:
        own = _target_options()
        read = SweepFile(path, parser, {n: f"--{n if n in own else n.replace('_', '-')}" for n in defaults})
        entries, defaults = read.entries + entries, defaults | read.settings
    return [replace(entry, settings=defaults | entry.settings | given) for entry in entries], defaults | given


def _plan(entries: Sequence[SweepModel], local: bool) -> Plan:
    """From models, each with all its settings, to cells. All that can be refused is refused before any check."""
    if not entries:
        raise BadInput('There is no model. Give model files, or list them in the TOML file as models = ["model.py"].')
    for entry in entries:
        require_model(entry.model)
    planned = [
        pair
        for entry, name in zip(entries, _model_names(entries), strict=True)
        for pair in _of_model(entry.model, name, argparse.Namespace(**entry.settings))
    ]
    if len(planned) > MAX_CELLS:
        raise BadInput(f"The sweep has {len(planned):,} checks; the limit is {MAX_CELLS:,}. Split it.")
    used = {repr(cell.job.recipe): cell.job.recipe for _, cell in planned if cell}
    require_usable(list(used.values()), [entry.settings for entry in entries], local)
    return planned


def require_usable(used: Sequence[Recipe], settings: Sequence[Values], local: bool) -> None:
    for name in _target_options():
        if any(each[name] for each in settings) and not any(name in recipe.options for recipe in used):
            raise BadInput(f"No chosen target takes --{name}. Leave it out.")
    for recipe in used if local else ():
        targets.recipe_for(recipe.target, recipe.precision, recipe.options)


def _model_names(entries: Sequence[SweepModel]) -> list[str]:
    stems = Counter(entry.model.stem.casefold() for entry in entries if entry.name is None)
    chosen = []
    for entry in entries:
        shared, folder = stems[entry.model.stem.casefold()] > 1, entry.model.resolve().parent.name
        name = entry.name or (f"{folder}-{entry.model.stem}" if shared else entry.model.stem)
        if not _fits_a_folder(name):
            raise BadInput(f"{entry.model}: {name!r} cannot be a folder's name. Give it another name in a TOML file.")
        chosen.append(name)
    for name, count in Counter(map(str.casefold, chosen)).items():
        if count > 1:
            raise BadInput(
                f"{count} models would be called {name}. List each once, or give each a name in a TOML file."
            )
    return chosen


def _fits_a_folder(name: str) -> bool:
    try:
        short = len(os.fsencode(name)) <= _LONGEST_NAME
    except UnicodeEncodeError:
        return False
    reserved = name.startswith(".") or name in (sweep_folder.TABLE, sweep_folder.PAGE)
    return short and not reserved and "/" not in name and words.printable(name) == name


def recipes(settings: argparse.Namespace) -> list[tuple[Recipe, bool]]:
    """Each chosen target at each chosen precision, and whether it has that precision."""
    chosen = [find(target) for target in dict.fromkeys(settings.target)]
    offered = dict.fromkeys(precision for target in chosen for precision in target.precisions)
    for precision in settings.precision or ():
        if precision not in offered:
            listed = ", ".join(target.name for target in chosen)
            raise BadInput(
                f"No chosen target ({listed}) has the precision {precision!r}. Choose from {', '.join(offered)}."
            )
    given = {key: _option(value) for key in _target_options() if (value := getattr(settings, key)) is not None}
    found = []
    for target in chosen:
        own = {option.name: given[option.name] for option in target.options if option.name in given}
        for precision in dict.fromkeys(settings.precision or target.precisions[:1]):
            found.append((Recipe(target.name, precision, options=own), precision in target.precisions))
    return found


def _of_model(model: Path, name: str, settings: argparse.Namespace) -> Iterator[tuple[Row, Cell | None]]:
    if not settings.target:
        raise BadInput(f"No target is given for {model}. Add --target (`opdrift targets` lists them).")
    pairs = recipes(settings)
    inputs, calibration = (_data(path) if path else None for path in (settings.inputs, settings.calibration))
    include, reading = tuple(map(_data, settings.include or ())), options.reading(settings)
    for bare, offered in pairs:
        recipe = replace(bare, calibration=str(calibration) if calibration else None, reading=reading)
        job = options.job(settings, model.resolve(), recipe, str(model)).with_subject(inputs=inputs)
        row = Row(name, recipe.target, recipe.precision, "pending" if offered else "unsupported")
        yield row, Cell(name, job, include) if offered else None


def _data(path: Path) -> Path:
    return require_data(path).resolve()


def _option(value: str) -> str:
    return str(Path(value).resolve()) if Path(value).is_file() else value
