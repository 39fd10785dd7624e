"""What a hypothesis is made from, and what it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opdrift.engine.diagnose.case import Mismatch, Segment
from opdrift.engine.diagnose.tolerance import Judge
from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Node

Call = Callable[[dict[str, Any]], Any]
"""Computes a node's result from the values of its arguments, by their names in the schema."""


@dataclass(frozen=True)
class Hypothesis:
    cause: str
    claim: str
    """Completes "Computed ...", as in "as if alpha were not given"."""
    predict: Callable[[], Any]
    origin: tuple[str, ...] = ()
    """The operators that it is about."""


@dataclass(frozen=True)
class Suspect:
    judge: Judge
    mismatch: Mismatch
    segment: Segment
    ids: tuple[str, ...]

    @property
    def graph(self) -> Graph:
        return self.judge.graph

    @property
    def nodes(self) -> list[Node]:
        """The segment's operators that are under suspicion."""
        nodes = (self.graph.nodes[name] for name in self.segment.nodes)
        return [node for node in nodes if operators.schema(node.target) and not set(node.origin).isdisjoint(self.ids)]

    def run(self, interpreter: Interpreter | None = None, inputs: Mapping[str, Any] | None = None) -> Any:
        return self.judge.expected(self.segment, inputs or self.mismatch.inputs, interpreter)

    def suppose(self, cause: str, claim: str, node: Node, call: Call) -> Hypothesis:
        """The hypothesis that the backend computes this one node as `call` does."""
        return Hypothesis(cause, claim, lambda: self.run(_Instead(self, node, call)), node.origin)

    def with_arguments(self, cause: str, claim: str, node: Node, changed: Mapping[str, Any]) -> Hypothesis:
        return self.suppose(cause, claim, node, lambda given: invoke(node.target, {**given, **changed}))


def invoke(target: str, arguments: Mapping[str, Any]) -> Any:
    signature = operators.schema(target).arguments
    given = {argument.name: arguments[argument.name] for argument in signature if argument.name in arguments}
    # Python has no keyword for `self`, so what comes up to it goes by position.
    first = [given.pop(signature[0].name)] if signature[0].name in given and not signature[0].kwarg_only else []
    if operators.mutates(target):
        first = [first[0].clone()]
    return operators.function(target)(*first, **given)


class _Instead(Interpreter):
    def __init__(self, suspect: Suspect, node: Node, call: Call) -> None:
        super().__init__(suspect.graph, suspect.judge.wide(suspect.segment))
        self._node, self._call = node, call

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node is not self._node:
            return super().call(node, args, kwargs)
        args, kwargs = self.widened((args, kwargs))
        return self._call(operators.named_arguments(replace(node, args=args, kwargs=kwargs)))
