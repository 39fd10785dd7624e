"""From models and settings to cells. All that can be refused is refused here, before any check starts."""

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from opdrift import backends, checking
from opdrift.commands import options, stepping
from opdrift.errors import BadInput
from opdrift.recipe import Recipe
from opdrift.render import words
from opdrift.sweeping import table
from opdrift.sweeping.cells import Cell
from opdrift.sweeping.running import Plan
from opdrift.sweeping.sweep_file import Entry
from opdrift.sweeping.table import Row

MAX_CELLS = 5000
_LONGEST_NAME = 255


def plan(entries: Sequence[Entry], option_names: Sequence[str], local: bool) -> Plan:
    """Each entry has all its settings."""
    if not entries:
        raise BadInput('There is no model. Give model files, or list them in the TOML file as models = ["model.py"].')
    for entry in entries:
        checking.require_model(entry.model)
    planned = [
        pair
        for entry, name in zip(entries, _names(entries), strict=True)
        for pair in _of_model(entry.model, name, argparse.Namespace(**entry.settings), option_names)
    ]
    if len(planned) > MAX_CELLS:
        raise BadInput(f"The sweep has {len(planned):,} checks; the limit is {MAX_CELLS:,}. Split it.")
    recipes = {repr(cell.job.recipe): cell.job.recipe for _, cell in planned if cell}.values()
    for name in option_names:
        if any(entry.settings[name] for entry in entries) and not any(name in r.options for r in recipes):
            raise BadInput(f"No target of the sweep takes --{name}. Leave it out.")
    for recipe in recipes if local else ():
        backends.recipe_for(recipe.target, recipe.precision, recipe.options)
    return planned


def _names(entries: Sequence[Entry]) -> list[str]:
    stems = Counter(entry.model.stem.casefold() for entry in entries if entry.name is None)
    names = []
    for entry in entries:
        shared, folder = stems[entry.model.stem.casefold()] > 1, entry.model.resolve().parent.name
        name = entry.name or (f"{folder}-{entry.model.stem}" if shared else entry.model.stem)
        if not _fits_a_folder(name):
            raise BadInput(f"{entry.model}: {name!r} cannot be a folder's name. Give it another name in a TOML file.")
        names.append(name)
    for name, count in Counter(map(str.casefold, names)).items():
        if count > 1:
            raise BadInput(
                f"{count} models would be called {name}. List each once, or give each a name in a TOML file."
            )
    return names


def _fits_a_folder(name: str) -> bool:
    try:
        short = len(os.fsencode(name)) <= _LONGEST_NAME
    except UnicodeEncodeError:
        return False
    reserved = name.startswith(".") or name in (table.TABLE, table.PAGE)
    return short and not reserved and "/" not in name and words.printable(name) == name


def _of_model(
    model: Path, name: str, settings: argparse.Namespace, option_names: Sequence[str]
) -> Iterator[tuple[Row, Cell | None]]:
    if not settings.target:
        raise BadInput(f"No target is given for {model}. Add --target (`opdrift targets` lists them).")
    targets = [backends.find(target) for target in dict.fromkeys(settings.target)]
    offered = dict.fromkeys(precision for target in targets for precision in target.precisions)
    for precision in settings.precision or ():
        if precision not in offered:
            names = ", ".join(target.name for target in targets)
            raise BadInput(
                f"No chosen target ({names}) has the precision {precision!r}. Choose from {', '.join(offered)}."
            )
    inputs, calibration = (_data(path) if path else None for path in (settings.inputs, settings.calibration))
    include, reading = tuple(map(_data, settings.include or ())), options.reading(settings)
    given = {key: _option(value) for key in option_names if (value := getattr(settings, key)) is not None}
    for target in targets:
        own = {option.name: given[option.name] for option in target.options if option.name in given}
        for precision in dict.fromkeys(settings.precision or target.precisions[:1]):
            if precision not in target.precisions:
                yield Row(name, target.name, precision, "unsupported"), None
                continue
            job = checking.Job(
                model.resolve(),
                Recipe(target.name, precision, str(calibration) if calibration else None, options=own, reading=reading),
                inputs=inputs,
                calibration=calibration,
                tolerances=options.tolerances(settings),
                verify=settings.verify,
                timeout=settings.timeout,
                name=str(model),
            )
            yield Row(name, target.name, precision), Cell(name, stepping.applied(settings, job), include)


def _data(path: Path) -> Path:
    return checking.require_data(path).resolve()


def _option(value: str) -> str:
    return str(Path(value).resolve()) if Path(value).is_file() else value
