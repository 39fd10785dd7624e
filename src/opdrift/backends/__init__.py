"""Finds targets through the `opdrift.backends` entry points. Nothing here imports torch."""

import difflib
import functools
import warnings
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import entry_points

from opdrift.backends.target import Target
from opdrift.errors import BadInput, one_line
from opdrift.recipe import Recipe

OTHER = Target(
    name="other",
    precisions=("fp32",),
    executed_on="ExecuTorch runtime",
    backend="opdrift.backends.other:OtherBackend",
    extra="xnnpack",
)
"""Stands for a lowering that opdrift did not make and has no target for."""


@functools.cache
def targets() -> Mapping[str, Target]:
    found: dict[str, Target] = {}
    for entry in sorted(entry_points(group="opdrift.backends"), key=lambda entry: entry.name):
        try:
            found |= {target.name: target for target in entry.load()}
        except Exception as error:  # one vendor's broken package must not take the others with it
            warnings.warn(f"The backend {entry.value} cannot be loaded: {one_line(error)}", stacklevel=1)
    return found


def find(name: str) -> Target:
    if name == OTHER.name:
        return OTHER
    if name not in targets():
        near = difflib.get_close_matches(name.lower(), targets(), n=1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise BadInput(f"Unknown target {name!r}.{hint} The targets are {', '.join(targets())}.")
    return targets()[name]


def for_delegate(delegate: str) -> Target:
    return next((target for target in targets().values() if target.delegate == delegate), OTHER)


def at_precision(recipe: Recipe, precision: str) -> Recipe:
    """For a graph whose quantization is given. A precision that the target does not list changes nothing."""
    return replace(recipe, precision=precision) if precision in find(recipe.target).precisions else recipe


def halves_model(recipe: Recipe) -> bool:
    return recipe.precision == "fp16" and find(recipe.target).halves_model


def recipe_for(
    name: str, precision: str | None = None, options: Mapping[str, str] | None = None, running: bool = True
) -> Recipe:
    """A recipe that this machine can run, or else compile, with the target's defaults filled in."""
    if (target := find(name)) is OTHER:
        raise BadInput(f"opdrift cannot lower for this backend itself. Its targets are {', '.join(targets())}.")
    precision = precision or target.precisions[0]
    if precision not in target.precisions:
        raise BadInput(f"The target {name} has no precision {precision!r}. Choose {' or '.join(target.precisions)}.")
    defaults = {option.name: option.default for option in target.options}
    for option in (options or {}).keys() - defaults.keys():
        raise BadInput(f"The target {name} takes no --{option}. Leave it out.")
    for known in target.options:
        if known.choices and (value := (options or {}).get(known.name)) not in (None, *known.choices):
            raise BadInput(f"--{known.name} cannot be {value!r}. Choose {' or '.join(known.choices)}.")
    if obstacle := target.obstacle(running):
        raise BadInput(f"The target {name} cannot run here: {obstacle}")
    given = {key: value for key, value in (defaults | dict(options or {})).items() if value is not None}
    return Recipe(name, precision, options=given)
