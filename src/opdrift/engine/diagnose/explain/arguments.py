"""Hypotheses about one argument or mode of an operator, derived from its schema."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from opdrift.engine.diagnose.explain.suspect import Hypothesis, Suspect, invoke
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Node, Ref

# Words that stand in each other's place, in the names of operators and in their text arguments.
_SIBLINGS = (
    ("nearest", "nearest_exact", "bilinear", "bicubic", "linear", "trilinear"),
    ("constant", "reflect", "replicate", "circular"),
    ("reflection", "replication"),
    ("floor", "ceil", "trunc", "round"),
    ("none", "tanh"),
    ("avg", "max"),
    ("max", "min"),
    ("amax", "amin"),
    ("argmax", "argmin"),
    ("sum", "mean"),
    ("add", "sub", "rsub"),
    ("lt", "le"),
    ("gt", "ge"),
    ("var", "std"),
    ("softmax", "log_softmax"),
    ("remainder", "fmod"),
)


def _is_axis(name: str) -> bool:
    return name.startswith(("dim", "axis")) or name.endswith("_dim")


def _defaults(node: Node) -> Iterator[tuple[str, Any]]:
    """For each argument, the values that mean "not given": in the schema, or else in PyTorch's Python function."""
    function = getattr(torch.nn.functional, operators.stem(node.target), None)
    documented = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    for argument in operators.schema(node.target).arguments[1:]:
        if argument.has_default_value():
            yield argument.name, argument.default_value
        elif argument.name in documented and documented[argument.name].default is not inspect.Parameter.empty:
            yield argument.name, documented[argument.name].default
        elif isinstance(argument.type, torch.OptionalType):
            yield argument.name, None
        if isinstance(argument.type, torch.FloatType):
            yield argument.name, 0.0


def ignored(suspect: Suspect) -> Iterator[Hypothesis]:
    for node in suspect.nodes:
        given = operators.named_arguments(node)
        for name, default in _defaults(node):
            if name not in given or given[name] == default:
                continue
            claim = f"as if {name} were not given"
            yield suspect.with_arguments("argument-ignored", claim, node, {name: default})
            # Without it, the size of the result may have to be given instead.
            if default is None and node.spec and given.get("output_size", ()) is None:
                sized = {name: None, "output_size": list(node.spec.shape[2:])}
                yield suspect.with_arguments("argument-ignored", claim, node, sized)


def sibling_modes(suspect: Suspect) -> Iterator[Hypothesis]:
    for node in suspect.nodes:
        given = operators.named_arguments(node)
        for argument in operators.schema(node.target).arguments:
            value = given.get(argument.name, argument.default_value)
            others: list[Any] = [not value] if isinstance(value, bool) and argument.name != "train" else []
            if isinstance(value, str):
                others = [word for words in _SIBLINGS if value in words for word in words if word != value]
            for other in others:
                yield suspect.with_arguments(
                    "wrong-mode", f"as with {argument.name}={other!r}", node, {argument.name: other}
                )
        for target in _sibling_operators(node.target):
            yield suspect.suppose("wrong-mode", f"as {target} would", node, partial(_as_sibling, target))
        if operators.stem(node.target) == "round":
            yield suspect.suppose("wrong-mode", "with halves rounded away from zero", node, _away_from_zero)
            yield suspect.suppose("wrong-mode", "with halves rounded up", node, lambda a: (a["self"] + 0.5).floor())


def _away_from_zero(given: dict[str, Any]) -> Any:
    return given["self"].sign() * (given["self"].abs() + 0.5).floor()


def _sibling_operators(target: str) -> Iterator[str]:
    namespace, _, overload = target.split(".")
    name = operators.stem(target).lstrip("_")
    bare = name.rstrip("123d") if name[-2:] in ("1d", "2d", "3d") else name
    renamed = (
        f"_{bare}_".replace(f"_{word}_", f"_{other}_").strip("_") + name[len(bare) :]
        for words in _SIBLINGS
        for word in words
        for other in words
        if f"_{word}_" in f"_{bare}_" and other != word
    )
    for sibling in dict.fromkeys(renamed):
        for spelling in (sibling, f"_{sibling}"):
            if overload in getattr(getattr(getattr(torch.ops, namespace), spelling, None), "overloads", list)():
                yield f"{namespace}.{spelling}.{overload}"


def _as_sibling(target: str, given: dict[str, Any]) -> Any:
    signature = operators.schema(target).arguments
    flags = {a.name: False for a in signature if isinstance(a.type, torch.BoolType) and not a.has_default_value()}
    return invoke(target, {**flags, **given, signature[0].name: next(iter(given.values()))})


def other_axes(suspect: Suspect) -> Iterator[Hypothesis]:
    for node in suspect.nodes:
        given = operators.named_arguments(node)
        spec = suspect.graph.nodes[node.reads[0]].spec if node.reads else None
        rank = len(spec.shape) if spec else 0
        for name, value in given.items():
            listed = isinstance(value, list | tuple) and not any(isinstance(item, Ref) for item in value)
            if _is_axis(name) and rank and (isinstance(value, int) or (listed and len(value) == 1)):
                own = (value[0] if listed else value) % rank
                for axis in (axis for axis in range(rank) if axis != own):
                    claim = f"along axis {axis} instead of {own}"
                    yield suspect.with_arguments("layout", claim, node, {name: [axis] if listed else axis})
            elif _is_axis(name) and rank == 4 and listed:
                for order in ((0, 2, 3, 1), (0, 3, 1, 2)):
                    axes = [order[axis] for axis in value]
                    yield suspect.with_arguments("layout", f"along axes {axes} instead of {value}", node, {name: axes})
            elif listed and len(set(value)) > 1:
                yield suspect.with_arguments("layout", f"with {name} in reverse order", node, {name: value[::-1]})
