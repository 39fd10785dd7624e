"""What a user's own lowering was made for, and what another process needs to run its graphs."""

import pkgutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch._library.custom_ops import CustomOpDef

from opdrift import backends
from opdrift.capturing.folder import Manifest
from opdrift.graph.ir import Graph
from opdrift.graph.quantization import precision_of
from opdrift.recipe import Recipe
from opdrift.recording.data import Recording

_BUILT_IN = {"aten", "prims", "higher_order"}


def manifest(recordings: Sequence[Recording], models: dict[str, str]) -> Manifest:
    precision = precision_of(recordings[0].reference)
    recipes: dict[str, Recipe] = {}
    sizes: Counter[str] = Counter()
    for partition in (partition for recording in recordings for partition in recording.partitions):
        sizes[partition.backend_id] += len(partition.graph.calls)
        if partition.backend_id not in recipes:
            target = backends.for_delegate(partition.backend_id)
            guess = Recipe(target.name, precision)
            usable = target.obstacle(running=False) is None
            recipes[partition.backend_id] = (
                pkgutil.resolve_name(target.backend).recognized(partition, guess) if usable else guess
            )
    main = recipes[sizes.most_common(1)[0][0]] if sizes else Recipe(backends.OTHER.name, precision)
    modules = _defining({target.partition(".")[0] for target in targets(recordings)} - _BUILT_IN)
    return Manifest(main, recipes, models, tuple(sys.path), tuple(modules), tuple(sorted(torch.ops.loaded_libraries)))


def targets(recordings: Iterable[Recording]) -> set[str]:
    """The operators that diagnosis may have to run."""
    graphs: list[Graph | None] = []
    for recording in recordings:
        graphs += [recording.exported, recording.prepared, recording.reference, recording.lowered]
        graphs += [p.graph for p in recording.partitions if backends.for_delegate(p.backend_id) is backends.OTHER]
    return {
        node.target
        for graph in filter(None, graphs)
        for node in graph.calls
        if "." in node.target and ":" not in node.target
    }


def _defining(namespaces: set[str]) -> Iterator[str]:
    """The modules that hold a library or a definition of operators in these namespaces."""
    attributes: dict[type, str] = {torch.library.Library: "ns", CustomOpDef: "_namespace"}
    for name, module in list(sys.modules.items()) if namespaces else ():
        values = list(getattr(module, "__dict__", {}).values())
        if name != "__main__" and any(
            type(v) in attributes and getattr(v, attributes[type(v)]) in namespaces for v in values
        ):
            yield name
