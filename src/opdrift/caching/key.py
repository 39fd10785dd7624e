"""All that a lowering depends on, as one digest."""

import functools
import hashlib
import importlib.util
import itertools
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift import backends
from opdrift.inputs.samples import Sample
from opdrift.recipe import Reading, Recipe

# Those who write backends edit these in place, and no version number shows it.
_EDITED = ("executorch.backends", "executorch.exir", "torchao", "opdrift")
_LOWERING = ("executorch.backends.", "executorch.exir", "torchao.quantization.pt2e")


def of(
    program: ExportedProgram,
    recipe: Recipe,
    calibration: Iterable[Sample],
    versions: Mapping[str, str],
    sources: Iterable[Path],
    sequence: bool,
) -> str:
    """`sources` are the files whose code ran to make the model: they may have set up more than that."""
    digest, target = hashlib.sha256(), backends.find(recipe.target)
    settings = (
        replace(recipe, calibration=None, reading=Reading()),
        sequence,
        versions,
        target.environment(),
        target.notes,
    )
    files = [*sources, *(Path(value) for value in recipe.options.values() if Path(value).is_file())]
    code = [_installed(name) for name in (*_EDITED, *target.modules, target.backend.partition(".")[0])]
    for part in itertools.chain([settings, code], map(Path.read_bytes, files), _described(program), calibration):
        for leaf in part if type(part) is tuple else [part]:
            if isinstance(leaf, torch.Tensor):
                digest.update(repr((leaf.dtype, leaf.shape, leaf.stride())).encode())
                digest.update(leaf.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
            else:
                digest.update(repr(leaf).encode())
    return digest.hexdigest()[:32]


def _described(program: ExportedProgram) -> Iterator[Any]:
    yield str(program.graph_signature), str(program.range_constraints), str(program.call_spec)
    # An axis without a bound is planned at the example's size.
    yield [
        (v.shape, v.stride()) if isinstance(v, torch.Tensor) else v for v in pytree.tree_leaves(program.example_inputs)
    ]
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            traced = pytree.tree_leaves(node.meta.get("val"))
            types_ = [(v.dtype, v.shape, v.stride()) if isinstance(v, torch.Tensor) else str(v) for v in traced]
            meta = [node.meta.get(name) for name in ("stack_trace", "nn_module_stack", "custom")]
            yield node.name, node.op, str(node.target), repr(node.args), repr(node.kwargs), types_, meta
    yield from {**program.state_dict, **program.constants}.items()


@functools.cache
def _installed(package: str) -> str:
    """The state of a package's files, as of when this process first asked: it runs the code that it loaded."""
    spec = importlib.util.find_spec(package)
    digest = hashlib.sha256()
    for root in (spec.submodule_search_locations or ()) if spec else ():
        for folder, children, names in os.walk(root):
            children[:] = sorted(child for child in children if child != "__pycache__")
            for name in sorted(names):
                with suppress(FileNotFoundError):  # a broken link
                    status = Path(folder, name).stat()
                    digest.update(f"{folder}/{name} {status.st_size} {status.st_mtime_ns}".encode(errors="replace"))
    return digest.hexdigest()


def is_patched() -> bool:
    """Whether code from outside the installed packages has taken the place of a function of the lowering."""
    homes = (Path(torch.__file__).parents[1], Path(os.__file__).parent, Path(__file__).parents[1])
    installed = (*map(str, homes), "<")
    for name, module in list(sys.modules.items()):
        if not name.startswith(_LOWERING):
            continue
        own = (*installed, str(getattr(module, "__file__", None)).rpartition(name.partition(".")[0])[0] or "<")
        values = list(vars(module).values())
        for kind in [value for value in values if isinstance(value, type) and value.__module__ == name]:
            values += (
                getattr(v, "__func__", v) if type(v) in (staticmethod, classmethod) else v for v in vars(kind).values()
            )
        if any(type(v) is types.FunctionType and not v.__code__.co_filename.startswith(own) for v in values):
            return True
    return False
