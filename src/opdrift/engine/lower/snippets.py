"""A recipe as lines for the user's export script: with the backend's own options, or else by marking operators."""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from opdrift.core import targets
from opdrift.core.recipe import Change, Recipe
from opdrift.engine.lower import edits
from opdrift.engine.lower.pasting import Snippet
from opdrift.engine.protocol import Backend, Choice, Place, backend_for
from opdrift.engine.record.data import Site

_MARKING = """\
def mark(graph, change, module, operator, only=None):
    nodes = [node for node in graph.nodes if node.target is operator]
    paths = ([""] + [path for path, _ in node.meta.get("nn_module_stack", {}).values()] for node in nodes)
    for index, node in enumerate(node for node, path in zip(nodes, paths) if path[-1] == module):
        if only is None or index in only:  # passes hand `custom` on to the nodes that they make
            node.meta["custom"] = {**node.meta.get("custom", {}), f"fix_{change}": "yes"}
def marked(node, change):
    computes = node.op == "call_function" and "quantize" not in str(node.target)
    return computes and f"fix_{change}" in node.meta.get("custom", {})"""

_KEEPING = """\
from copy import deepcopy as deep_copy
calibration_calls = []
calibration_hook = prepared.register_forward_pre_hook(
    lambda _, args, kwargs: calibration_calls.append(deep_copy((args, kwargs))), with_kwargs=True
)"""
_STATE = """\
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
config.passes.append(InitializedMutableBufferPass([""]))  # every buffer's name contains the empty pattern"""


@dataclass(frozen=True)
class Flow:
    """What a snippet has to know of the model and of the script that it is for."""

    sites: Mapping[str, Site]
    precision: str
    """That which the script's quantizer has."""
    prepares: bool
    """Whether the script calls `prepare_pt2e`."""
    entry: frozenset[str] | None
    """As `Choice.entry`."""
    delegate: str | None = None
    """As `Snippet.delegate`."""


@dataclass
class _Draft:
    backend: Backend
    flow: Flow
    lines: dict[Place, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, choice: Choice) -> bool:
        """Whether the backend has lines for it."""
        found = self.backend.lines_for(choice)
        for place, text in (found or {}).items():
            self.lines[place].append(text)
        return found is not None

    def finished(self) -> Snippet | None:
        recipe = self.backend.recipe
        if recipe.quantization.scheme != "static" or recipe.precision != self.flow.precision:
            if (setting := self.backend.quantizer_lines()) is None:
                return None
            self.lines["prepare"].insert(0, setting)
        if self.backend.recipe.initialize_state:
            self.lines["emit"].append(_STATE)
        if not self.flow.prepares and self.lines.keys() & {"prepare", "calibrate", "convert"}:
            return None
        parts = {place: "\n".join(dict.fromkeys(texts)) for place, texts in self.lines.items()}
        entry = targets.find(self.backend.recipe.target).entry_point
        return Snippet(parts, entry, self.flow.delegate)


def may_have_options(recipe: Recipe) -> bool:
    return bool(recipe.overrides) and all(override.change in ("cpu", "float") for override in recipe.overrides)


def with_options(recipe: Recipe, flow: Flow) -> Snippet | None:
    """In the backend's own options, if those can name just the operators that are meant."""
    draft = _Draft(backend := backend_for(recipe), flow)
    if not may_have_options(recipe):
        return None
    changes: dict[Change, frozenset[str]] = {"float": recipe.nodes("float"), "cpu": backend.off_backend}
    for change, ids in changes.items():
        if ids and not any(map(draft.add, _choices(change, ids, flow))):
            return None
    _add_edits(draft, single=False)
    return draft.finished()


def _choices(change: Change, ids: frozenset[str], flow: Flow) -> Iterator[Choice]:
    chosen = [site for site in flow.sites.values() if site.id in ids]
    others = [site for site in flow.sites.values() if site.id not in ids and site.computing]
    modules = tuple(dict.fromkeys(site.module for site in chosen))
    if all(modules) and not any(f"{site.module}.".startswith(f"{path}.") for site in others for path in modules):
        yield Choice(change, modules=modules, entry=flow.entry)
    kinds = tuple(dict.fromkeys(site.op for site in chosen))
    if all(kind.startswith("aten.") for kind in kinds) and not any(site.op in kinds for site in others):
        yield Choice(change, operators=kinds, entry=flow.entry)


def with_marks(recipe: Recipe, flow: Flow) -> Snippet | None:
    """By marking each operator, which is told by its module, its kind and its place among its like there."""
    draft = _Draft(backend := backend_for(recipe), flow)
    changes = {override.change: recipe.nodes(override.change) for override in recipe.overrides}
    changes |= {"cpu": backend.off_backend} if backend.off_backend else {}
    place: Place = "prepare" if flow.prepares else "program"
    graph = "module.graph" if flow.prepares else "program.graph"
    for change, ids in changes.items():
        draft.lines[place] += [_MARKING, *_marks(graph, change, ids, flow.sites)]
        if not draft.add(Choice(change, entry=flow.entry)) and change == "cpu":
            return None
    _add_edits(draft, single=True)
    return draft.finished()


def _marks(graph: str, change: Change, ids: frozenset[str], sites: Mapping[str, Site]) -> Iterator[str]:
    alike = defaultdict(list)
    for site in sites.values():
        if ":" not in site.op and "." not in site.id:  # an operator, and not in the body of a branch or loop
            alike[site.module, site.op].append(site.id)
    for (module, op), names in alike.items():
        if only := [index for index, name in enumerate(names) if name in ids]:
            some = f", only={only}" if len(only) < len(names) else ""
            yield f'mark({graph}, "{change}", {module!r}, torch.ops.{op}{some})'


def _add_edits(draft: _Draft, single: bool) -> None:
    """The very functions that apply a recipe, and their calls. `single` includes those for marked operators."""
    defined: set[Callable[..., Any]] = set()
    for edit in (edit for edit in edits.edits(draft.backend) if single or not edit.changes):
        given = ["prepared", *["calibration_calls"] * edit.takes_calls]
        given += [f'[node for node in prepared.graph.nodes if marked(node, "{change}")]' for change in edit.changes]
        if edit.takes_calls:
            draft.lines["calibrate"].append(_KEEPING)
        if "16bit" in edit.changes:
            wide = type(draft.backend.wide_observer())
            draft.lines[edit.place].append(f"from {wide.__module__} import {wide.__name__}")
        draft.lines[edit.place].append("import torch")
        draft.lines[edit.place] += _definitions(edit.function, defined)
        if edit.takes_calls:
            draft.lines[edit.place].append("calibration_hook.remove()")
        draft.lines[edit.place].append(f"{edit.function.__name__}({', '.join([*given, *map(repr, edit.arguments)])})")


def _definitions(function: Callable[..., Any], defined: set[Callable[..., Any]]) -> Iterator[str]:
    """The source of the function, after that of the functions which it calls."""
    if function in defined:
        return
    defined.add(function)
    source = inspect.getsource(function)
    for name in (node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)):
        if inspect.isfunction(called := function.__globals__.get(name)):
            yield from _definitions(called, defined)
    yield _without_types(source)


def _without_types(source: str) -> str:
    """Annotations would need imports that a script does not have."""
    for node in ast.walk(ast.parse(source)):
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        if annotation is not None:
            mark = " -> " if isinstance(node, ast.FunctionDef) else ": "
            return _without_types(_cut(source, annotation, len(mark)))
    return re.sub(r"  # type: ignore\S*", "", re.sub(r"\n\s*\n", "\n", source)).rstrip()


def _cut(source: str, node: ast.expr, before: int) -> str:
    lines = source.split("\n")
    head, tail = (
        lines[node.lineno - 1][: node.col_offset - before],
        lines[(node.end_lineno or 0) - 1][node.end_col_offset :],
    )
    return "\n".join([*lines[: node.lineno - 1], head + tail, *lines[node.end_lineno :]])
