"""The module and source lines behind each exported operator."""

import linecache
import re
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from opdrift.graph.ir import Graph
from opdrift.graph.operators import is_computing
from opdrift.hooks import hooked
from opdrift.recording import snapshot
from opdrift.recording.data import Site
from opdrift.report import Source

FILTER_FRAMES = "torch.fx.proxy:TracerBase._filter_traceback_frames"

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in (?P<function>.*)(?:\n(?!\s*File ")(?P<text>.*))?')
_OWN_PACKAGES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))
# A .pt2 names the files of the machine that exported it.
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]torch[/\\]")


def is_users(file: str) -> bool:
    generated = file.startswith(("<eval_with_key>", "<frozen "))
    return not (generated or file.startswith(_OWN_PACKAGES) or _INSTALLED.search(file))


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
