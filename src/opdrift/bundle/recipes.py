"""Reading a recipe.json, which a user may have written by hand, and writing one."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec

from opdrift import bundle
from opdrift.core import targets
from opdrift.core.backports import file_digest
from opdrift.core.errors import BadInput
from opdrift.core.job import RECIPE, weights_file
from opdrift.core.recipe import Recipe


def read(path: Path) -> Recipe:
    try:
        # json.loads also takes the encodings and byte-order marks that editors save.
        fields = json.loads(path.read_bytes())
        recipe = msgspec.convert(fields, Recipe)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise BadInput(
            f"{path}: cannot be read as a recipe ({error}). Give the recipe.json that `opdrift fix` writes."
        ) from None
    parts = [("a recipe", fields, recipe), ("a recipe's `reading`", fields.get("reading", {}), recipe.reading)]
    parts += [("an override", *pair) for pair in zip(fields.get("overrides", ()), recipe.overrides, strict=True)]
    parts += [("a rule", *pair) for pair in zip(fields.get("rules", ()), recipe.rules, strict=True)]
    parts += [("a recipe's `quantization`", fields.get("quantization", {}), recipe.quantization)]
    for what, given, known in parts:
        for unknown in sorted(given.keys() - vars(known).keys()):
            raise BadInput(f"{path}: {what} has no field {unknown!r}. Its fields are {', '.join(vars(known))}.")
    if recipe.weights is None:
        return recipe
    if not (file := (path.parent / recipe.weights).resolve()).is_file():
        raise BadInput(f"{path}: needs its weights, {recipe.weights}, beside it. Copy that file from the fix's bundle.")
    return replace(recipe, weights=str(file))


def write(recipe: Recipe, folder: Path) -> None:
    (folder / RECIPE).write_bytes(bundle.encode(kept(recipe, folder)))


def kept(recipe: Recipe, folder: Path) -> Recipe:
    """As a bundle has it: with its weights in the folder, and named without a path."""
    if recipe.weights is None or not (file := Path(recipe.weights)).is_absolute():
        return recipe
    with file.open("rb") as stream:
        name = weights_file(file_digest(stream, hashlib.sha256()))
    if not (folder / name).exists():
        shutil.copyfile(file, folder / name)
    return replace(recipe, weights=name)


def for_script(path: Path) -> Recipe:
    """The script itself calibrates."""
    recipe = read(path)
    known = targets.recipe_for(recipe.target, None, recipe.options, running=False)
    return targets.require_quantization(replace(recipe, calibration=None, options=known.options))
