"""Keeps opdrift's tags out of what a script saves or prints of a graph."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import fx

from opdrift.engine.hooks import Wrapper
from opdrift.engine.record import provenance

SAVE_NODE = "torch._export.serde.serialize:GraphModuleSerializer.serialize_metadata"
RECORD_NODE = "executorch.exir.serde.export_serialize:GraphModuleSerializer.serialize_metadata"
PRINT = "torch.fx:Graph.python_code"

_keeping = ContextVar("keeping", default=False)


@contextmanager
def _untagged(nodes: Iterable[fx.Node]) -> Iterator[None]:
    tagged = {node: node.meta["custom"] for node in nodes if node.meta.get("custom")}
    for node, custom in tagged.items():
        node.meta["custom"] = provenance.without_tags(custom)
    try:
        yield
    finally:
        for node, custom in tagged.items():
            node.meta["custom"] = custom


@contextmanager
def tags_kept() -> Iterator[None]:
    """For what opdrift saves for itself."""
    before = _keeping.set(True)
    try:
        yield
    finally:
        _keeping.reset(before)


def _save(original: Any, serializer: Any, node: fx.Node) -> Any:
    with _untagged([] if _keeping.get() else [node]):
        return original(serializer, node)


def _print(original: Any, graph: fx.Graph, *args: Any, **kwargs: Any) -> Any:
    with _untagged(graph.nodes if kwargs.get("verbose") else ()):
        return original(graph, *args, **kwargs)


UNTAGGING: dict[str, Wrapper] = {SAVE_NODE: _save, RECORD_NODE: _save, PRINT: _print}
