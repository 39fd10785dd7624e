"""Names the pass that broke a graph: the first that turns a right graph into one with the very wrong result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase

from opdrift.diagnosis import metrics
from opdrift.graph.interpreter import Interpreter, Values
from opdrift.graph.ir import Graph
from opdrift.hooks import HookMoved, family, hooked
from opdrift.recording import snapshot

# A graph gives a result when it is this much closer to it than the right and wrong results are to each other.
_CLOSER_DB = 20.0


@dataclass(frozen=True)
class Rewrite:
    name: str
    before: Graph
    after: Graph


@contextmanager
def logging_rewrites() -> Iterator[list[Rewrite]]:
    rewrites: list[Rewrite] = []

    def log(original: Any, rewriter: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        before = _plain(module)
        result = original(rewriter, module, *args, **kwargs)
        if before and getattr(result, "modified", False) and (after := _plain(result.graph_module)):
            rewrites.append(Rewrite(type(rewriter).__name__, before, after))
        return result

    with ExitStack() as hooks:
        for kind in {kind for kind in family(PassBase) if "__call__" in vars(kind)}:
            with suppress(HookMoved):
                hooks.enter_context(hooked(f"{kind.__module__}:{kind.__qualname__}.__call__", log))
        yield rewrites


def faulty_pass(rewrites: list[Rewrite], values: Values, expected: list[Any], actual: list[Any]) -> str | None:
    """`values` has the inputs and constants by name, as the passes' graphs know them."""
    close = max(metrics.worst_sqnr(expected, actual), 0) + _CLOSER_DB

    def gives(graph: Graph, wanted: list[Any]) -> bool:
        try:
            interpreter = Interpreter(graph)
            inputs = [values[node.name] if graph.readers[node.name] else None for node in graph.inputs]
            return metrics.worst_sqnr(wanted, interpreter.outputs(interpreter.run(inputs))) >= close
        except Exception:  # many graphs between passes have no meaning in PyTorch
            return False

    first = next((rewrite for rewrite in rewrites if gives(rewrite.after, actual)), None)
    return first.name if first and gives(first.before, expected) else None


def _plain(module: Any) -> Graph | None:
    try:
        return snapshot.of_module(module) if isinstance(module, fx.GraphModule) else None
    except Exception:  # a pass may leave its graph unfinished for the next
        return None
