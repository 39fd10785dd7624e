"""All that opdrift needs from the private parts of ExecuTorch's XNNPACK backend.

A delegate shows only its external values. So after lowering, a copy of the graph is serialized in which
the values worth seeing are external outputs too. Adding outputs before lowering would change what is fused.
"""

import copy
import pickle
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import fx

from opdrift.backend import Exposed, Grid, Interior, Layout, Tap, TensorSpec, hooked, operators, provenance
from opdrift.backend.hints import OnCompiled

SERIALIZE = "executorch.backends.xnnpack.xnnpack_preprocess:serialize_xnnpack_binary"
DEFINE_TENSOR = "executorch.backends.xnnpack.operators.node_visitor:NodeVisitor.define_tensor"
ANNOTATE_BATCH_NORM = "executorch.backends.xnnpack.quantizer.xnnpack_quantizer_utils:_do_annotate_conv_bn"

_NHWC_TAG = "XNN_NHWC_NODE"
_EXTERNAL_OUTPUT = 2
_NO_EXTERNAL_ID = 2**32 - 1
_MOST_EXTERNALS = 4096
_DTYPES = {
    "xnn_datatype_fp32": torch.float32,
    "xnn_datatype_fp16": torch.float16,
    "xnn_datatype_bf16": torch.bfloat16,
    "xnn_datatype_qint8": torch.int8,
}


@dataclass(frozen=True)
class ExposedGraph(Exposed):
    source: bytes
    """XNNPACK's own graph behind the blob, and what else it was serialized with, pickled."""


@dataclass
class _Build:
    ids: dict[fx.Node, int] = field(default_factory=dict)
    channels_last: set[int] = field(default_factory=set)


@contextmanager
def watch(on_compiled: OnCompiled) -> Iterator[None]:
    build = _Build()

    def define(original: Any, visitor: Any, node: fx.Node, graph: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        if ids is not build.ids:
            build.ids, build.channels_last = ids, set()
        known = len(graph.xvalues)
        result = original(visitor, node, graph, ids, *args, **kwargs)
        converted = args[0] if args else kwargs.get("convert_to_nhwc")
        if len(graph.xvalues) > known and (converted or node.meta.get(_NHWC_TAG)):
            build.channels_last.add(ids[node])
        return result

    def serialize(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        blob = original(graph, *args, **kwargs)
        on_compiled(blob, lambda: _expose(copy.deepcopy(graph), build, original, args, kwargs))
        return blob

    with hooked(DEFINE_TENSOR, define), hooked(SERIALIZE, serialize), _no_idle_patterns():
        yield


@contextmanager
def _no_idle_patterns() -> Iterator[None]:
    """The quantizer exports twelve patterns with a batch norm for every graph, most of a small lowering's time."""

    def annotate(original: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if any("batch_norm" in str(node.target) for node in module.graph.nodes):
            return original(module, *args, **kwargs)
        module.graph.eliminate_dead_code()
        module.recompile()
        return []

    module, _, name = ANNOTATE_BATCH_NORM.partition(":")
    with hooked(ANNOTATE_BATCH_NORM, annotate) if hasattr(sys.modules.get(module), name) else nullcontext():
        yield


def _expose(graph: Any, build: _Build, serialize: Any, args: Any, kwargs: Any) -> Interior:
    nodes = next(iter(build.ids)).graph
    taps: list[Tap] = []
    outputs: dict[str, TensorSpec] = {}
    for value, holder in provenance.holders(nodes).items():
        node = _as_read(holder)
        if node not in build.ids or graph.num_externs >= _MOST_EXTERNALS:
            continue
        union = graph.xvalues[build.ids[node]].xvalue_union
        tensor, name = getattr(union, "tensor_value", union), str(build.ids[node])
        spec, dtype = TensorSpec.of(node.meta.get("val")), _DTYPES.get(tensor.datatype.name)
        if spec is None or dtype is None or tensor.constant_buffer_idx or (tensor.flags and name not in outputs):
            continue
        if not spec.shape:  # at run time it has no axis or one, and an output of the other rank is an error
            continue
        order = (0, 2, 3, 1) if tensor.id_out in build.channels_last else tuple(range(len(spec.shape)))
        if name not in outputs:
            shape = tuple(spec.shape[axis] for axis in order) if spec.dynamic else tuple(tensor.dims)
            outputs[name] = TensorSpec(
                shape, dtype, tuple(range(len(shape))), frozenset(map(order.index, spec.dynamic))
            )
            tensor.flags, tensor.external_id = _EXTERNAL_OUTPUT, graph.num_externs
            graph.num_externs += 1
            graph.output_ids.append(tensor.id_out)
        layout = Layout(outputs[name].shape).permute((0, 3, 1, 2)) if tensor.id_out in build.channels_last else None
        grid = Grid(union.quant_params.scale, union.quant_params.zero_point, -128, 127) if union is not tensor else None
        taps.append(Tap(value, name, layout, grid))
    exposed = ExposedGraph(serialize(graph, *args, **kwargs), outputs, pickle.dumps((graph, args, kwargs)))
    return Interior(tuple(taps), _became(graph, build, nodes), detail=exposed)


def with_only(whole: Exposed, tensors: Sequence[str]) -> Exposed:
    """The others become inner tensors again."""
    if set(tensors) == set(whole.outputs) or not isinstance(whole, ExposedGraph):
        return whole
    graph, args, kwargs = pickle.loads(whole.source)
    graph.num_externs -= len(whole.outputs)
    for name in whole.outputs:
        union = graph.xvalues[int(name)].xvalue_union
        tensor = getattr(union, "tensor_value", union)
        if name in tensors:
            tensor.external_id, graph.num_externs = graph.num_externs, graph.num_externs + 1
        else:
            tensor.flags, tensor.external_id = 0, _NO_EXTERNAL_ID
            graph.output_ids.remove(tensor.id_out)
    kept = {name: spec for name, spec in whole.outputs.items() if name in tensors}
    return Exposed(resolve_name(SERIALIZE)(graph, *args, **kwargs), kept)


def _as_read(node: fx.Node) -> fx.Node:
    """The quantized form of a value, where its readers get one. A change of layout may come between."""
    copies = [
        user
        for user in node.users
        if user.op == "call_function" and operators.stem(operators.name_of(user.target)) == "_to"
    ]
    candidates = [node, *(user for user in copies if "memory_format" in user.kwargs and not provenance.labels(user))]
    quantizers = filter(None, map(provenance.quantizer_after, candidates))
    # A dynamically quantized tensor cannot be an output.
    return next((found for found in quantizers if len(found.all_input_nodes) == 1), node)


def _became(graph: Any, build: _Build, nodes: fx.Graph) -> dict[str, tuple[str, ...]]:
    origins = provenance.origins(nodes)
    makers = {build.ids[node]: origin for node, origin in reversed(origins.items()) if node in build.ids}
    became: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for operator in (entry.xnode_union for entry in graph.xnodes):
        for origin in makers.get(getattr(operator, "output_id", -1), ()):
            became[origin] += (type(operator).__name__.removeprefix("XNN"),)
    return dict(became)


def withhold(partitioner: Any, unwanted: Callable[[fx.Node], bool]) -> None:
    """Make the partitioner pass over some nodes, also where it would fuse them into a neighbour."""

    def restrict(config: Any) -> None:
        admits, gather = config.check_constraints, config.get_partition
        config.check_constraints = lambda node, program: not unwanted(node) and admits(node, program)
        config.get_partition = lambda node, program: [n for n in gather(node, program) if not unwanted(n)]

    for config in partitioner.target_partitioner_configs.values():
        restrict(config)


def precision_of(blob: bytes) -> str | None:
    """By the types of the tensors in a delegate's blob."""
    from executorch.backends.xnnpack import serialization
    from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
    from executorch.exir._serialize._flatbuffer import _flatc_decompile

    with tempfile.TemporaryDirectory() as folder:
        try:
            header = XNNHeader.from_bytes(blob[: XNNHeader.EXPECTED_LENGTH])
            (file := Path(folder, "graph.bin")).write_bytes(blob[header.flatbuffer_offset :][: header.flatbuffer_size])
            _flatc_decompile(folder, str(resources.files(serialization) / "schema.fbs"), str(file), ["--raw-binary"])
        except (ValueError, subprocess.CalledProcessError):  # another release wrote it
            return None
        kinds = set(re.findall(r"xnn_datatype_(\w+)", file.with_suffix(".json").read_text()))
    if any(kind.startswith("q") for kind in kinds):
        return "quantized"
    return None if "bf16" in kinds else "fp16" if "fp16" in kinds else "fp32"
