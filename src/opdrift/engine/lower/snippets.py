"""A recipe as a backend's lines: with its own options, which a user can paste, or else for marked operators."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import fx

from opdrift.core import targets
from opdrift.core.recipe import Change, Recipe
from opdrift.engine.lower import edits
from opdrift.engine.lower.snippet_runner import Snippet
from opdrift.engine.protocol import Backend, Choice, Place, backend_for
from opdrift.engine.record import provenance
from opdrift.engine.record.data import Site

MOST_LINES = 10
NAMING_THE_RECIPE = """\
# At the top of your script, with the path of the bundle's recipe:
import opdrift

opdrift.apply_recipe("recipe.json")"""

_STATE = """\
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
config.passes.append(InitializedMutableBufferPass([""]))  # every buffer's name contains the empty pattern"""
_SHARED = """\
import copy
config.memory_planning_pass = copy.deepcopy(config.memory_planning_pass)  # other configs may have the same object
config.memory_planning_pass.share_mutable_buffers = True"""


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
class _Lines:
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
        if not recipe.weights and (recipe.quantization.scheme != "static" or recipe.precision != self.flow.precision):
            if (setting := self.backend.quantizer_lines()) is None:
                return None
            self.lines["prepare"].insert(0, setting)
        if self.backend.recipe.initialize_state:
            self.lines["emit"].append(_STATE)
        if recipe.share_buffers:
            self.lines["emit"].append(_SHARED)
        parts = {place: "\n".join(dict.fromkeys(texts)) for place, texts in self.lines.items()}
        entry = targets.find(self.backend.recipe.target).entry_point
        return Snippet(parts, entry, self.flow.delegate)


def may_have_options(recipe: Recipe) -> bool:
    plain = all(override.change in ("cpu", "float", "apart") and not override.method for override in recipe.overrides)
    return plain and not recipe.weights and all(edit.changes for edit in edits.edits(backend_for(recipe)))


def with_options(recipe: Recipe, flow: Flow) -> Snippet | None:
    """In the backend's own options, if a few lines of those can name just the operators that are meant."""
    draft = _Lines(backend := backend_for(recipe), flow)
    if not may_have_options(recipe):
        return None
    changes: dict[Change, frozenset[str]] = {"float": recipe.nodes("float"), "cpu": backend.off_backend}
    for change, ids in changes.items():
        if ids and not any(map(draft.add, _choices(change, ids, flow))):
            return None
    if recipe.nodes("apart") and not draft.add(Choice("apart")):
        return None
    found = draft.finished()
    return found if found and len(found.text.splitlines()) <= MOST_LINES else None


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
    """What the backend needs beside the edits of the prepared graph."""
    draft = _Lines(backend_for(recipe), flow)
    for change in _marked(recipe):
        if not draft.add(Choice(change, entry=flow.entry)) and change in ("cpu", "apart"):
            return None
    return draft.finished()


def mark(graph: fx.Graph, recipe: Recipe) -> None:
    """For the function `marked` of a backend's lines. Passes hand the marks on to the nodes that they make."""
    for change, ids in _marked(recipe).items():
        for node in (node for node in graph.nodes if not ids.isdisjoint(provenance.origin(node))):
            provenance.write_tag(node, f"fix_{change}", ["yes"])


def _marked(recipe: Recipe) -> dict[Change, frozenset[str]]:
    changes = {override.change: recipe.nodes(override.change) for override in recipe.overrides}
    return changes | ({"cpu": ids} if (ids := backend_for(recipe).off_backend) else {})
