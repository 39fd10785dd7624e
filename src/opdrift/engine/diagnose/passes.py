"""Finds the pass that made a graph wrong, by running the graphs between passes in PyTorch."""

import ast
import inspect
import linecache
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import pass_base, pass_manager
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase

from opdrift.core.errors import chain_of
from opdrift.core.report import Source
from opdrift.core.thresholds import DECISIVE_DB
from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import Graph, copied
from opdrift.engine.hooks import family, hooked, if_there
from opdrift.engine.record import sites, snapshot

MANAGER = "executorch.exir.pass_manager:ExportedProgramPassManager.__call__"

_BASES = (PassBase, getattr(pass_base, "ExportedProgramPassBase", PassBase))
_MANAGERS = (pass_manager.PassManager, getattr(pass_manager, "ExportedProgramPassManager", pass_manager.PassManager))


@dataclass(frozen=True)
class NamedPass:
    name: str
    source: Source | None

    @staticmethod
    def of(rewriter: Any) -> "NamedPass":
        code = code_of(rewriter)
        found = definition(code)
        return NamedPass(code.__name__, found and sites.source(found[0], found[1].lineno, code.__name__))


@dataclass
class PassRewrite:
    rewriter: Any
    """The pass: an object or a function."""
    before: Graph | None
    on_edge: bool
    after: Graph | None = None
    """None if the pass changed nothing, or has not returned."""


def code_of(rewriter: Any) -> Any:
    """Its function or class."""
    return inspect.unwrap(rewriter) if inspect.isfunction(rewriter) else type(rewriter)


def functions_of(code: Any) -> list[Any]:
    members = vars(code).values() if isinstance(code, type) else [code]
    plain = (inspect.unwrap(getattr(member, "__func__", member)) for member in members if callable(member))
    return [member for member in plain if inspect.isfunction(member)]


def definition(code: Any) -> tuple[str, ast.ClassDef | ast.FunctionDef] | None:
    """The file and syntax of a class or function. `inspect` cannot find those that came out of a script."""
    places = [(each.__code__.co_filename, each.__code__.co_firstlineno) for each in functions_of(code)]
    with suppress(TypeError, OSError):
        places.append((inspect.getfile(code), inspect.getsourcelines(code)[1]))
    for file, line in places:
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == code.__name__:
                    first = min(each.lineno for each in (node, *node.decorator_list))
                    if first <= line <= (node.end_lineno or 0):
                        return file, node
    return None


@contextmanager
def logging_rewrites() -> Iterator[list[PassRewrite]]:
    """Every pass that runs, in the order in which they end. One that runs others comes after those."""
    rewrites: list[PassRewrite] = []

    def log(original: Any, rewriter: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
        module = subject.graph_module if isinstance(subject, ExportedProgram) else subject
        rewrite = PassRewrite(rewriter, _plain(module), _is_edge(module))
        try:
            result = original(rewriter, subject, *args, **kwargs)
        finally:
            rewrites.append(rewrite)
        # A user's pass may not say that it has changed the graph.
        if getattr(result, "modified", True) or not sites.is_vendors(code_of(rewriter)):
            rewrite.after = _plain(getattr(getattr(result, "exported_program", result), "graph_module", module))
        return result

    def manage(original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        def logged(function: Any) -> Any:
            return lambda module: log(lambda own, subject: own(subject), function, module)

        own = manager.passes
        manager.passes = [logged(each) if _is_function(each) else each for each in own]
        try:
            return original(manager, *args, **kwargs)
        finally:
            manager.passes = own

    with ExitStack() as hooks:
        for kind in {kind for base in _BASES for kind in family(base) if "__call__" in vars(kind)}:
            hooks.enter_context(if_there(hooked(f"{kind.__module__}:{kind.__qualname__}.__call__", log)))
        hooks.enter_context(if_there(hooked(MANAGER, manage)))
        yield rewrites


def faulty_pass(
    rewrites: list[PassRewrite], values: Values, expected: list[Any], actual: list[Any]
) -> NamedPass | None:
    """The first pass that turns a right graph into one with the very wrong result.

    `values` has the inputs and constants by name, as the passes' graphs know them.
    """
    close = max(metrics.worst_sqnr(expected, actual), 0) + DECISIVE_DB

    def gives(graph: Graph | None, wanted: list[Any]) -> bool:
        if graph is None:
            return False
        try:
            interpreter = Interpreter(graph)
            inputs = [values[node.name] if graph.readers[node.name] else None for node in graph.inputs]
            return metrics.worst_sqnr(wanted, interpreter.outputs(interpreter.run(inputs))) >= close
        except Exception:  # many graphs between passes have no meaning in PyTorch
            return False

    first = next((rewrite for rewrite in rewrites if gives(rewrite.after, actual)), None)
    return NamedPass.of(first.rewriter) if first and gives(first.before, expected) else None


def raising_pass(error: BaseException) -> NamedPass | None:
    """The innermost pass that was running when the exception arose."""
    error = chain_of(error)[-1]
    running = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((NamedPass.of(each) for each in reversed(running) if isinstance(each, _BASES)), None)


def _is_function(rewriter: Any) -> bool:
    """Whether it is a pass of the user's that derives from none of the hooked classes."""
    return not isinstance(inspect.unwrap(rewriter), (*_BASES, *_MANAGERS)) and not sites.is_vendors(code_of(rewriter))


def _is_edge(module: Any) -> bool:
    nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
    return any(type(node.target).__module__.startswith("executorch.") for node in nodes)


def _plain(module: Any) -> Graph | None:
    try:
        graph = snapshot.of_module(module) if isinstance(module, fx.GraphModule) else None
    except Exception:  # a pass may leave its graph unfinished for the next
        return None
    # A pass may change the weights in place.
    return graph and replace(graph, constants=copied(dict(graph.constants)))
