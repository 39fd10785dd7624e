"""The module and source lines behind each exported operator."""

import linecache
import re
import traceback
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import fx

from opdrift.graph.ir import Graph
from opdrift.graph.operators import is_computing
from opdrift.hooks import hooked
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
        if is_users(frame["file"])
    )
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    plain = graph.nodes[node.name]
    return Site(plain.origin[-1], plain.target, modules[-1] if modules else "", stack, is_computing(plain, graph))


def whole_stacks() -> AbstractContextManager[None]:
    """Make torch.export keep the frames of helper functions too; by itself it keeps only those named `forward`."""

    def keep(original: Any, tracer: Any, stack: traceback.StackSummary) -> Any:
        kept = original(tracer, stack)
        first = next((index for index, frame in enumerate(stack) if kept and frame is kept[0]), len(stack))
        chosen = set(map(id, kept))
        return traceback.StackSummary.from_list(
            [frame for frame in stack[first:] if id(frame) in chosen or is_users(frame.filename)]
        )

    return hooked(FILTER_FRAMES, keep)
