"""Targets: the half of a backend that is known without torch, and how the installed ones are found."""

import difflib
import functools
import json
import pkgutil
import re
import shlex
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar
from urllib.parse import unquote, urlparse

from opdrift.core.errors import BadInput, one_line
from opdrift.core.recipe import IN_FLOATS_TOO, Quantization, Recipe, Scheme

TESTED_EXECUTORCH = ("1.4", "1.5", "1.6")


@dataclass(frozen=True)
class Option:
    """A setting of one target. It becomes the flag `--<name>`, and a key of `Recipe.options`."""

    DEVICE: ClassVar[str] = "device"
    """With the option of this name, a target that has a `dumping_backend` is checked on the device that it names."""

    name: str
    help: str
    default: str | None = None
    choices: tuple[str, ...] = ()
    """Empty where any text will do."""
    debug: bool = False
    """Whether `compile` writes the files that lead back to source lines only when this option is set."""
    public: str = ""
    """A regular expression for further values that a redacted bundle may keep, since they tell nothing of the user."""

    def is_public(self, value: str) -> bool:
        return value in (self.default, *self.choices) or re.fullmatch(self.public, value) is not None


@dataclass(frozen=True)
class Target:
    """What the command line knows of a backend before it imports torch."""

    name: str
    precisions: tuple[str, ...]
    """The default comes first."""
    executed_on: str
    backend: str
    """The `Backend` class, as `module:name`. Only the worker imports it."""
    extra: str | None = None
    """The extra of opdrift that installs `modules`, for a built-in target."""
    modules: tuple[str, ...] = ()
    """Top-level modules that it needs, beside ExecuTorch."""
    packages: tuple[str, ...] = ()
    """Distributions whose versions belong in a report."""
    options: tuple[Option, ...] = ()
    notes: tuple[str, ...] = ()
    """What every report on this target has to say."""
    halves_model: bool = False
    """Whether fp16 means `model.half()`, and not that the backend rounds a float32 graph."""
    dumping_backend: str | None = None
    """The `DumpingBackend` class, if the target's .pte can dump its tensors on a device."""
    environment: Callable[[], Mapping[str, str]] = dict
    """Variables that the worker needs from its start."""
    lacks: Callable[[], str | None] = lambda: None
    """What else is missing on this machine, with the way to get it."""
    lacks_to_run: Callable[[], str | None] = lambda: None
    """The same, for what compiling does not need."""
    runs_with: str | None = None
    """What runs it, if most machines can only lower for it. A check without that is incomplete, and not refused."""
    opaque: bool = False
    """Whether opdrift sees into a partition by compiling it once more with further outputs, and not by `watch`."""
    delegate: str | None = None
    """ExecuTorch's name for the backend. A user's own lowering with it is run by the first such target."""
    kernels: str | None = None
    """Without a delegate: the namespace of its own operators, by which a user's lowering is known to be for it."""
    entry_point: str | None = None
    """A function, as `module:name`, that the vendor's scripts call in place of `to_edge_transform_and_lower`."""
    precision_reader: str | None = None
    """A function, as `module:name`, from a delegate's blob to `fp32`, `fp16`, `quantized` or None."""
    command_line: str | None = None
    """The vendor's `CommandLine` class, as `module:name`."""
    schemes: tuple[tuple[Scheme, str], ...] = ()
    """The schemes beside `static` that the backend can lower, each with the precision that it goes with."""
    caveats: tuple[tuple[str, str], ...] = ()
    """Notes for one precision each, at which the simulator is unlike a device."""

    @property
    def simulator_notes(self) -> tuple[str, ...]:
        return *self.notes, *(text for _, text in self.caveats)

    def obstacle(self, running: bool = True) -> str | None:
        """Why the target cannot run, or else compile, on this machine, and what to do; None if it can."""
        for module in ("torch", "executorch", *self.modules):
            if find_spec(module) is None:
                way_out = f"Install it with: {install_command(self.extra)}" if self.extra else "Install it."
                return f"the module {module} is missing. {way_out}"
        return self.lacks() or (self.lacks_to_run() if running else None)

    def recipe(self, precision: str | None, options: Mapping[str, str] | None, running: bool = True) -> Recipe:
        """A recipe that this machine can run, or else compile, with the defaults filled in."""
        precision = precision or self.precisions[0]
        if precision not in self.precisions:
            raise BadInput(
                f"The target {self.name} has no precision {precision!r}. Choose {' or '.join(self.precisions)}."
            )
        defaults = {option.name: option.default for option in self.options}
        for option in (options or {}).keys() - defaults.keys():
            raise BadInput(f"The target {self.name} takes no --{option}. Leave it out.")
        for known in self.options:
            if known.choices and (value := (options or {}).get(known.name)) not in (None, *known.choices):
                raise BadInput(f"--{known.name} cannot be {value!r}. Choose {' or '.join(known.choices)}.")
        if obstacle := self.obstacle(running):
            raise BadInput(f"The target {self.name} cannot run here: {obstacle}")
        given = {key: value for key, value in (defaults | dict(options or {})).items() if value is not None}
        return Recipe(self.name, precision, options=given)


@dataclass(frozen=True)
class VendorBuild:
    """What the flags of a vendor's own compiler ask `opdrift compile` for."""

    model: Path
    recipe: Recipe
    stem: str
    """The name of the .pte, without its suffix."""
    compiler: str
    """The `Compiler` class, as `module:name`."""


class CommandLine:
    """A vendor's own commands, and its flags for `compile`."""

    def commands(self) -> Sequence[tuple[str, Callable[[ArgumentParser], None], Callable[[Namespace], int], str]]:
        """For each its name, what adds its arguments, what runs it, and the arguments of an example.

        The function that runs it returns the exit status, and its docstring is the command's summary.
        """
        return ()

    def add_compile_flags(self, parser: ArgumentParser) -> None:
        """Add flags to `opdrift compile`."""

    def read_compile_flags(self, arguments: Namespace) -> VendorBuild | None:
        """Say what to build, or else translate the flags into opdrift's own, in place."""
        return None


def untested(executorch: str) -> list[str]:
    """A warning, unless this version is a release of a tested series. A nightly is not."""
    found = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", executorch)
    warning = f"ExecuTorch {executorch} is untested; opdrift is tested with {', '.join(TESTED_EXECUTORCH)}."
    return [] if found and found[1] in TESTED_EXECUTORCH else [warning]


def install_command(extra: str) -> str:
    """The pip command that adds an extra, from wherever opdrift was installed."""
    direct = json.loads(metadata.distribution("opdrift").read_text("direct_url.json") or "{}")
    url, editable = direct.get("url"), direct.get("dir_info", {}).get("editable")
    if url is None:
        what = f"opdrift[{extra}]"
    elif "vcs_info" in direct:
        what = f"opdrift[{extra}] @ git+{url}"
    else:
        what = f"{unquote(urlparse(url).path)}[{extra}]" if url.startswith("file:") else f"opdrift[{extra}] @ {url}"
    return shlex.join([sys.executable, "-m", "pip", "install", *["-e"] * bool(editable), what])


PORTABLE = "portable"
"""The target without a delegate."""

OTHER = Target(
    name="other",
    precisions=("fp32",),
    executed_on="ExecuTorch runtime",
    backend="opdrift.engine.protocol:OtherBackend",
    extra="xnnpack",
    runs_with="your device, with `run --runner`",
    opaque=True,
)
"""Stands for a lowering that opdrift did not make and has no target for."""


@functools.cache
def installed() -> Mapping[str, Target]:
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
    if name not in installed():
        near = difflib.get_close_matches(name.lower(), installed(), n=1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise BadInput(f"Unknown target {name!r}.{hint} The targets are {', '.join(installed())}.")
    return installed()[name]


def for_delegate(delegate: str) -> Target:
    return next((target for target in installed().values() if target.delegate == delegate), OTHER)


def for_kernels(operators: Iterable[str]) -> Target:
    """For a lowering without a delegate."""
    spaces = {name.partition(".")[0] for name in operators}
    return next((t for t in installed().values() if t.kernels in spaces and not t.obstacle()), find(PORTABLE))


def at_precision(recipe: Recipe, precision: str) -> Recipe:
    """For a graph whose quantization is given. A precision that the target does not list changes nothing."""
    return replace(recipe, precision=precision) if precision in find(recipe.target).precisions else recipe


def halves_model(recipe: Recipe) -> bool:
    return recipe.precision == "fp16" and find(recipe.target).halves_model


def recipe_for(
    name: str, precision: str | None = None, options: Mapping[str, str] | None = None, running: bool = True
) -> Recipe:
    if (target := find(name)) is OTHER:
        raise BadInput(f"opdrift cannot lower for this backend itself. Its targets are {', '.join(installed())}.")
    return target.recipe(precision, options, running)


def require_quantization(recipe: Recipe) -> Recipe:
    """The recipe, unless it asks for a way of quantizing that its target cannot lower."""
    target, scheme = find(recipe.target), recipe.quantization.scheme
    if scheme != "static" and (scheme, recipe.precision) not in target.schemes:
        known = (f"{name} on {t.name} {p}" for t in installed().values() for name, p in t.schemes)
        raise BadInput(
            f"The target {target.name} cannot lower --scheme {scheme} at the precision {recipe.precision}. "
            f"Leave it out, or choose one of these: {', '.join(known)}."
        )
    if scheme != "static" and recipe.quantization.observer:
        raise BadInput(
            f"--scheme {scheme} calibrates no activation, so it cannot go with an observer, "
            "from --observer or a recipe. Leave one out."
        )
    changes = {each.change for each in recipe.rules} | {each.change for each in recipe.overrides}
    others = changes - IN_FLOATS_TOO or recipe.quantization != Quantization(scheme) or not recipe.quantizes
    if recipe.weights and others:
        raise BadInput(
            "The recipe's `weights` are quantized already, so no other precision or remedy can change them. "
            "Leave those out, or search anew with them: with --fix and no --recipe."
        )
    if not recipe.quantizes and (
        recipe.quantization != Quantization() or {r.change for r in recipe.rules} - IN_FLOATS_TOO
    ):
        raise BadInput(
            f"The precision {recipe.precision} quantizes nothing, so the flags for quantization have no effect. "
            "Leave them out, or give --precision, such as int8."
        )
    return recipe


def command_lines() -> list[CommandLine]:
    names = dict.fromkeys(target.command_line for target in installed().values())
    return [pkgutil.resolve_name(name)() for name in names if name]
