"""A cache of lowerings, so that new samples or tolerances skip quantizing and lowering.

A file appears whole or not at all, so runs at the same time need no lock.
"""

import hashlib
import importlib.util
import itertools
import os
import pickle
import sys
import time
import types
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

import opdrift
from opdrift.bundle import trust
from opdrift.core import reads, targets
from opdrift.core.backports import file_digest
from opdrift.core.errors import BadInput
from opdrift.core.recipe import Reading, Recipe
from opdrift.engine.graph.ir import Sample, as_bytes
from opdrift.engine.record.data import Recording

# Those who write backends edit these in place, and no version number shows it.
_EDITED = ("executorch.backends", "executorch.exir", "torchao", "opdrift")
_LOWERING = ("executorch.backends.", "executorch.exir", "torchao.quantization.pt2e")

FOLDER_VARIABLE = "OPDRIFT_CACHE"
SIZE_VARIABLE = "OPDRIFT_CACHE_GB"
_DEFAULT_GB = 10.0
_ENTRY, _DRAFT = ".lowering", ".lowering-draft"
_ABANDONED_SECONDS = 3600


def key_of(
    program: ExportedProgram,
    recipe: Recipe,
    calibration: Iterable[Sample],
    versions: Mapping[str, str],
    sources: Iterable[Path],
    how: object,
) -> str:
    """A digest of all that a lowering depends on. `sources` are the files whose code ran to make the model."""
    digest, target = hashlib.sha256(), targets.find(recipe.target)
    settings = (
        replace(recipe, calibration=None, reading=Reading(), weights=None),
        how,
        versions,
        target.environment(),
        target.notes,
    )
    files = [
        *sources,
        *(Path(value) for value in (*recipe.options.values(), recipe.weights or "") if Path(value).is_file()),
    ]
    code = code_of(recipe)
    for part in itertools.chain([settings, code], map(Path.read_bytes, files), _program_parts(program), calibration):
        for leaf in part if type(part) is tuple else [part]:
            if isinstance(leaf, torch.Tensor):
                digest.update(repr((leaf.dtype, leaf.shape, leaf.stride())).encode())
                digest.update(as_bytes(leaf).numpy().data)
            else:
                digest.update(repr(leaf).encode())
    return digest.hexdigest()[:32]


def code_of(recipe: Recipe) -> reads.Marks:
    """The state of the packages that lower for its target."""
    target = targets.find(recipe.target)
    specs = filter(None, map(importlib.util.find_spec, (*_EDITED, *target.modules, target.backend.partition(".")[0])))
    places = (place for spec in specs for place in spec.submodule_search_locations or [str(spec.origin)])
    return {place: marked for place in places if (marked := reads.first_mark(place))}


def _program_parts(program: ExportedProgram) -> Iterator[Any]:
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


def is_patched() -> bool:
    """Whether code from outside the installed packages has taken the place of a function of the lowering."""
    homes = (Path(torch.__file__).parents[1], Path(os.__file__).parent, Path(opdrift.__file__).parent)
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


@dataclass(frozen=True)
class LoweringCache:
    folder: Path
    most_bytes: float

    @staticmethod
    def from_environment() -> "LoweringCache | None":
        """None where the cache is turned off, or has no place."""
        named, size = os.environ.get(FOLDER_VARIABLE), os.environ.get(SIZE_VARIABLE) or _DEFAULT_GB
        try:
            most = float(size) * 1e9
        except ValueError:
            raise BadInput(f"{SIZE_VARIABLE} is {size!r}. Give a number of gigabytes, or unset it.") from None
        if not most > 0 or (named or "").lower() in ("off", "0") or trust.signer() is None:
            return None
        try:
            usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opdrift/lowerings"
        except RuntimeError:
            return LoweringCache(Path(named), most) if named else None
        return LoweringCache(Path(named) if named else usual, most)

    def get(self, key: str) -> Recording | None:
        for path in self.folder.glob(f"{key}-*{_ENTRY}"):
            with suppress(OSError), path.open("rb") as file:
                # Loading unpickles, so the name is a signature and not a mere checksum.
                if path.name != _name(key, file):
                    path.unlink()
                    continue
                path.touch()
                file.seek(0)
                with suppress(Exception):  # such as an operator that this process does not have
                    recording: Recording = torch.load(file, weights_only=False)
                    return recording
        return None

    def put(self, key: str, recording: Recording) -> None:
        """A cache that cannot be written costs only time."""
        draft = self.folder / f"{uuid.uuid4().hex}{_DRAFT}"
        with suppress(OSError, RuntimeError, TypeError, AttributeError, pickle.PicklingError):
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            try:
                torch.save(recording, draft, pickle_protocol=pickle.HIGHEST_PROTOCOL)
                if draft.stat().st_size <= self.most_bytes:
                    with draft.open("rb") as file:
                        draft.replace(self.folder / _name(key, file))
            finally:
                draft.unlink(missing_ok=True)
            self._trim()

    def _trim(self) -> None:
        """Drop the entries that were used longest ago."""
        found = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                found.append((path.stat(), path))
        total = 0
        for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
            total += status.st_size if path.suffix == _ENTRY else 0
            abandoned = path.suffix == _DRAFT and time.time() - status.st_mtime > _ABANDONED_SECONDS
            if abandoned or (path.suffix == _ENTRY and total > self.most_bytes):
                path.unlink(missing_ok=True)


def _name(key: str, file: BufferedReader) -> str:
    signer = trust.signer()
    assert signer is not None
    signer.update(key.encode())
    return f"{key}-{file_digest(file, signer)[:32]}{_ENTRY}"
