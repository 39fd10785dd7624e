"""The module and source lines behind each exported operator."""

import difflib
import importlib
import linecache
import re
import runpy
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import torchao
from torch import fx
from torch.export import ExportedProgram

import opdrift
from opdrift.core.errors import BadInput
from opdrift.core.report import Source
from opdrift.engine.graph.ir import Graph
from opdrift.engine.graph.operators import is_computing
from opdrift.engine.hooks import hooked
from opdrift.engine.record import snapshot
from opdrift.engine.record.data import Site

FILTER_FRAMES = "torch.fx.proxy:TracerBase._filter_traceback_frames"

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in (?P<function>.*)(?:\n(?!\s*File ")(?P<text>.*))?')
_VENDORS = ("torch", "torchao", "executorch")
_OWN_PACKAGES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, opdrift.__file__, torchao.__file__))
# A .pt2 names the files of the machine that exported it.
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]torch(ao)?[/\\]")


def is_users(file: str) -> bool:
    generated = file.startswith(("<eval_with_key>", "<frozen "))
    return not (generated or file.startswith(_OWN_PACKAGES) or _INSTALLED.search(file))


def is_vendors(code: Any) -> bool:
    """Whether a class or function is part of PyTorch or ExecuTorch."""
    return str(code.__module__).partition(".")[0] in _VENDORS


def is_vendors_file(file: str) -> bool:
    packages = (importlib.import_module(name) for name in _VENDORS)
    return any(Path(file).is_relative_to(folder) for package in packages for folder in package.__path__)


def as_without_opdrift(error: BaseException) -> str:
    """An exception's traceback, less the frames of opdrift's hooks and of what started the script."""
    whole = traceback.TracebackException.from_exception(error)
    pending = [whole]
    while pending:
        each = pending.pop()
        each.stack[:] = (
            f
            for f in each.stack
            if not f.filename.startswith((_OWN_PACKAGES[1], "<opdrift>", "<frozen runpy>", runpy.__file__))
        )
        pending += filter(None, (each.__cause__, each.__context__))
    return "".join(whole.format())


def source(file: str, line: int, function: str) -> Source:
    return Source(file, line, function, linecache.getline(file, line).strip())


def site(node: fx.Node, graph: Graph) -> Site:
    frames = _FRAME.finditer(node.meta.get("stack_trace") or "")
    stack = tuple(
        Source(frame["file"], int(frame["line"]), frame["function"], (frame["text"] or "").strip())
        for frame in frames
        if is_users(frame["file"]) and (frame["file"], frame["function"]) != ("<string>", "<lambda>")
    )
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    plain = graph.nodes[node.name]
    return Site(plain.origin[-1], plain.target, modules[-1] if modules else "", stack, is_computing(plain, graph))


def calls(module: fx.GraphModule) -> Iterator[tuple[str, fx.Node]]:
    """The operators with their ids. Those in the body of a branch or loop have its name before theirs."""
    for path, body in module.named_modules():
        for node in body.graph.nodes if isinstance(body, fx.GraphModule) else ():
            if node.op == "call_function":
                yield f"{path}.{node.name}".lstrip("."), node


def of_program(program: ExportedProgram) -> dict[str, Site]:
    """The sites of a program that has no tags."""
    graph = snapshot.of_program(program)
    graph = replace(graph, nodes={name: replace(node, origin=(name,)) for name, node in graph.nodes.items()})
    return {node.name: site(node, graph) for node in program.graph.nodes if node.op == "call_function"}


def whole_stacks(usual: dict[str, str] | None = None) -> AbstractContextManager[None]:
    """Make torch.export keep the frames of helper functions too; by itself it keeps only those named `forward`.

    `usual` is filled with the text that each whole stack would have had.
    """

    def keep(original: Any, tracer: Any, stack: traceback.StackSummary) -> Any:
        kept = original(tracer, stack)
        first = next((index for index, frame in enumerate(stack) if kept and frame is kept[0]), len(stack))
        chosen = set(map(id, kept))
        whole = traceback.StackSummary.from_list(
            [frame for frame in stack[first:] if id(frame) in chosen or is_users(frame.filename)]
        )
        if usual is not None and len(whole) > len(kept):
            usual["".join(whole.format()).strip()] = "".join(kept.format()).strip()
        return whole

    return hooked(FILTER_FRAMES, keep)


def require_modules(patterns: Sequence[str], modules: Iterable[str], flag: str = "--modules") -> None:
    known = sorted(set(filter(None, modules)))
    for pattern in patterns:
        if not any(_is_in(pattern, module) for module in known):
            near = ", ".join(difflib.get_close_matches(pattern, known, n=3, cutoff=0)) or "none"
            raise BadInput(f"{flag} {pattern}: no module has such a name. The nearest are: {near}.")


def outside_modules(patterns: Sequence[str], sites: Mapping[str, Site]) -> frozenset[str]:
    """The operators in none of the modules that the patterns name."""
    return frozenset(s.id for s in sites.values() if patterns and not any(_is_in(p, s.module) for p in patterns))


def _is_in(pattern: str, module: str) -> bool:
    return fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*")
