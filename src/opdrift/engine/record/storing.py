"""Keeps a recording in a safetensors file, with its structure as JSON. Unlike a pickle, that outlasts moved code."""

import dataclasses
import json
import pkgutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch

from opdrift.engine.graph.ir import TensorSpec, as_bytes

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "list": list, "frozenset": frozenset, "set": set}


class Unstorable(Exception):
    pass


def save(value: Any, file: Path) -> None:
    entries, blobs = list[list[Any]](), dict[str, torch.Tensor]()
    numbers: dict[int, tuple[int, Any]] = {}

    def blob(data: torch.Tensor) -> str:
        blobs[name := str(len(blobs))] = data.clone()
        return name

    def entry(item: Any) -> list[Any]:
        if dataclasses.is_dataclass(item):
            own = {each.name: stored(getattr(item, each.name)) for each in dataclasses.fields(item) if each.init}
            return ["class", type(item).__module__, type(item).__name__, own]
        if isinstance(item, torch.Tensor) and (spec := TensorSpec.of(item)):
            return ["tensor", stored(spec), blob(as_bytes(item.permute(spec.dim_order)))]
        if isinstance(item, bytes | bytearray):
            return ["bytes", blob(torch.frombuffer(bytearray(item) + b"\0", dtype=torch.uint8))]
        if isinstance(item, Mapping):
            return ["dict", [[stored(key), stored(each)] for key, each in item.items()]]
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
            return ["torch", str(item).removeprefix("torch.")]
        if isinstance(item, torch.device | complex):
            return [type(item).__name__, str(item)]
        for name, kind in _COLLECTIONS.items():
            if isinstance(item, kind):
                return [name, list(map(stored, item))]
        raise Unstorable(f"it holds a {type(item).__name__}")

    def stored(item: Any) -> Any:
        """A plain value, or the number of an entry. Graphs share tensors, and are told apart by identity."""
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if id(item) not in numbers:
            entries.append(entry(item))
            numbers[id(item)] = len(entries) - 1, item
        return [numbers[id(item)][0]]

    stored(value)
    blobs["entries"] = torch.frombuffer(bytearray(json.dumps(entries).encode()), dtype=torch.uint8)
    file.write_bytes(safetensors.torch.save(blobs))


def load(file: Path, homes: Iterable[ModuleType]) -> Any:
    """opdrift's classes are found by name alone in `homes`, and a backend's where they were."""
    blobs, made = safetensors.torch.load_file(file), list[Any]()
    classes = {name: kind for home in homes for name, kind in vars(home).items() if dataclasses.is_dataclass(kind)}

    def value(item: Any) -> Any:
        return made[item[0]] if isinstance(item, list) else item

    def built(kind: str, *parts: Any) -> Any:
        if kind == "class":
            module, name, fields = parts
            found = classes.get(name) or pkgutil.resolve_name(f"{module}:{name}")
            if not dataclasses.is_dataclass(found):
                raise ValueError(f"{name} is no plain data")
            return found(**{key: value(item) for key, item in fields.items()})  # type: ignore[operator]
        if kind == "tensor":
            spec: TensorSpec = value(parts[0])
            return spec.decode(blobs[parts[1]].numpy().tobytes())
        if kind == "bytes":
            return blobs[parts[0]][:-1].numpy().tobytes()
        if kind == "dict":
            return {value(key): value(item) for key, item in parts[0]}
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(value, parts[0]))
        return (
            getattr(torch, parts[0])
            if kind == "torch"
            else {"device": torch.device, "complex": complex}[kind](parts[0])
        )

    for entry in json.loads(blobs["entries"].numpy().tobytes()):
        made.append(built(*entry))
    return made[-1]
