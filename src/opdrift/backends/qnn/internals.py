"""All that opdrift needs from the private parts of ExecuTorch's Qualcomm backend.

A partition shows its tensors only if it was compiled for that, and the HTP then fuses less. So each partition
is compiled twice: as it was asked for, and as a twin that dumps.
"""

import copy
import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from operator import getitem
from typing import Any

import torch
from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option, option_to_flatbuffer
from executorch.backends.qualcomm.utils import utils
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import fx
from torch.export import ExportedProgram

from opdrift.backend import Backend, Grid, Interior, Layout, Tap, hooked, provenance
from opdrift.backend.hints import OnCompiled

PREPROCESS_ALL = "executorch.backends.qualcomm.qnn_preprocess:QnnBackend.preprocess_multimethod"
BUILD = "executorch.backends.qualcomm.qnn_preprocess:QnnBackend._build_op_wrappers"
VISITORS = "executorch.backends.qualcomm.qnn_preprocess:get_node_visitors"
EXPORT = "torch.export:export"
PARTITIONER = "executorch.backends.qualcomm.utils.utils:QnnPartitioner"
SUPPORTS = "executorch.backends.qualcomm.partition.qnn_partitioner:QnnOperatorSupport.is_node_supported"
TENSOR_NAME = "executorch.backends.qualcomm.builders.node_visitor:NodeVisitor.get_tensor_name"

_SPEC_KEY = "qnn_compile_spec"
_AXIS_ORDER = "axis_order"
_TENSOR_NAMES = "qnn_tensor_name"
_RANGES = {
    "QNN_DATATYPE_UFIXED_POINT_8": (0, 255),
    "QNN_DATATYPE_SFIXED_POINT_8": (-128, 127),
    "QNN_DATATYPE_UFIXED_POINT_16": (0, 65535),
    "QNN_DATATYPE_SFIXED_POINT_16": (-32768, 32767),
}


@dataclass(frozen=True)
class Dumping:
    """A partition, compiled to dump its tensors."""

    blob: bytes
    compile_specs: tuple[tuple[str, bytes], ...]
    sizes: Mapping[str, int]
    """The bytes of each tensor that a run dumps."""

    def whole(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The runtime logs a type that it does not know, such as float16, as one byte for each element."""
        return {name: tensor for name, tensor in tensors.items() if tensor.nbytes == self.sizes.get(name)}


@dataclass
class _Build:
    """The QNN graph of one partition."""

    graph: fx.Graph | None = None
    tensors: Mapping[str, Mapping[int, Any]] = field(default_factory=dict)
    """By node and index of its result."""
    operators: Sequence[Any] = ()


@contextmanager
def watch(on_compiled: OnCompiled) -> Iterator[None]:
    builds: list[_Build] = []

    def build(original: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        builds.append(_Build())
        builds[-1].operators = original(program, *args, **kwargs)
        return builds[-1].operators

    def define(original: Any, node: fx.Node, tensors: Any) -> Any:
        builds[-1].graph, builds[-1].tensors = node.graph, tensors
        return original(node, tensors)

    def visitors(original: Any, *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        for visitor in made.values():
            visitor.define_node = functools.partial(define, visitor.define_node)
        return made

    def twin(compile_all: Any, method: str, program: Any, specs: Sequence[Any]) -> Interior:
        dumping = _dumping(specs)
        result = compile_all({method: [program]}, {method: [dumping]})[method][0]
        return replace(_interior(builds.pop(), result.processed_bytes, dumping), method=method)

    def preprocess_all(original: Any, edge_programs: Any, compile_specs: Any) -> Any:
        specs = next(iter(compile_specs.values()))[0]
        dumps = _options(specs).dump_intermediate_outputs
        # The backend's passes change the programs in place.
        spares = edge_programs if dumps else {name: [*map(copy.deepcopy, each)] for name, each in edge_programs.items()}
        builds.clear()
        results = original(edge_programs, compile_specs)
        # Several methods share one blob, which cannot dump. Each gets a twin of its own.
        made = list(builds)
        for position, method in enumerate(results):
            for result, spare, seen in zip(
                results[method], spares[method], made[position :: len(results)], strict=True
            ):
                blob = result.processed_bytes
                describe = functools.partial(_interior, seen, blob, specs)
                on_compiled(blob, describe if dumps else functools.partial(twin, original, method, spare, specs))
        builds.clear()
        return results

    with hooked(VISITORS, visitors), hooked(BUILD, build), hooked(PREPROCESS_ALL, preprocess_all):
        yield


def _options(specs: Sequence[Any]) -> Any:
    return flatbuffer_to_option(next(spec.value for spec in specs if spec.key == _SPEC_KEY))


def htp_soc(specs: Mapping[str, bytes]) -> str | None:
    """The SoC that a partition was compiled for; None if not for its HTP."""
    options = flatbuffer_to_option(specs[_SPEC_KEY])
    return str(options.soc_info.soc_model.name) if options.backend_options.backend_type.name == "kHtpBackend" else None


def shares_weights(specs: Sequence[tuple[str, bytes]]) -> bool:
    return bool(flatbuffer_to_option(dict(specs)[_SPEC_KEY]).backend_options.htp_options.use_weight_sharing)


def _dumping(specs: Sequence[Any]) -> list[Any]:
    options = option_to_flatbuffer(replace(_options(specs), dump_intermediate_outputs=True))
    return [CompileSpec(spec.key, options) if spec.key == _SPEC_KEY else spec for spec in specs]


def _interior(build: _Build, blob: bytes, specs: Sequence[Any]) -> Interior:
    from executorch.backends.qualcomm.python.PyQnnManagerAdaptor import PyQnnTensorWrapper

    assert build.graph is not None
    names = {
        node: PyQnnTensorWrapper(tensor).GetName()
        for node in build.graph.nodes
        if (tensor := build.tensors.get(node.name, {}).get(0)) is not None
    }
    origins = provenance.origins(build.graph)
    makers = {name: origins.get(node, ()) for node, name in reversed(names.items())}
    dumped: dict[str, _Tensor] = {}
    became: dict[str, tuple[str, ...]] = defaultdict(tuple)
    pending: tuple[str, ...] = ()
    for operator in build.operators:
        config = operator.GetOpWrapper().GetOpConfig()
        results = [result.v2 for result in config["outputTensors"]]
        dumped |= {r.name: _described(r) for r in results if r.type.name == "QNN_TENSOR_TYPE_APP_READ"}
        # A builder may make several operators of one node. The last of them gives the node's tensor.
        pending += (config["typeName"],)
        if (origin := next((makers[r.name] for r in results if r.name in makers), None)) is not None:
            for name in origin:
                became[name] += pending
            pending = ()

    taps = []
    for value, holder in provenance.holders(build.graph).items():
        node = provenance.quantizer_after(holder) or holder
        if (tensor := dumped.get(names.get(node, ""))) is not None:
            taps.append(Tap(value, names[node], _layout(node, tensor.shape), tensor.grid))
    sizes = {name: tensor.size for name, tensor in dumped.items()}
    twin = Dumping(bytes(blob), tuple((spec.key, bytes(spec.value)) for spec in specs), sizes)
    return Interior(tuple(taps), dict(became), detail=twin)


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[int, ...]
    size: int
    grid: Grid | None


def _described(tensor: Any) -> _Tensor:
    shape, kind, grid = tuple(map(int, tensor.dimensions)), tensor.dataType.name, None
    parameters = tensor.quantizeParams
    if kind in _RANGES and parameters.quantizationEncoding.name == "QNN_QUANTIZATION_ENCODING_SCALE_OFFSET":
        grid = Grid(parameters.scaleOffsetEncoding.scale, -parameters.scaleOffsetEncoding.offset, *_RANGES[kind])
    return _Tensor(shape, math.prod(shape) * int(kind.rpartition("_")[2]) // 8, grid)


def _layout(node: fx.Node, shape: tuple[int, ...]) -> Layout | None:
    """A tensor has the order of axes that the operator which makes it works in."""
    maker = node.all_input_nodes[0] if node.target is getitem else node
    order = maker.meta.get(_AXIS_ORDER)
    if order is None or len(shape) < 2:
        return None
    return Layout(shape).permute(tuple(order.index(axis) for axis in range(len(order))))


def takes_programs() -> bool:
    """Whether Qualcomm's entry point does. Before 1.6 it takes only modules, and exports them."""
    return "ExportedProgram" in str(inspect.signature(utils.to_edge_transform_and_lower_to_qnn))


def lowered(programs: Mapping[str, ExportedProgram], specs: Any) -> Any:
    def export(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        return module if isinstance(module, ExportedProgram) else original(module, *args, **kwargs)

    with nullcontext() if takes_programs() else hooked(EXPORT, export):
        return utils.to_edge_transform_and_lower_to_qnn(programs, None, specs)


@contextmanager
def withholding(backend: Backend) -> Iterator[None]:
    """Make Qualcomm's lowering pass over some nodes. Its own list of nodes to skip takes names that passes change."""

    def supports(original: Any, support: Any, modules: Any, node: fx.Node) -> bool:
        return not backend.kept_on_cpu(node) and original(support, modules, node)

    def partitioner(original: Any, *args: Any, **kwargs: Any) -> Any:
        return backend.decomposing(original(*args, **kwargs))

    with hooked(SUPPORTS, supports), hooked(PARTITIONER, partitioner):
        yield


@contextmanager
def stamping(stamp: str) -> Iterator[None]:
    """End every tensor's name with the stamp. Names are all that a dump keeps of the program that made it."""

    def name(original: Any, visitor: Any, node: fx.Node, wrapper_idx: int = 0) -> str:
        stamped = f"{original(visitor, node, wrapper_idx)}_{stamp}"
        if visitor.enable_tensor_dump:
            node.meta[_TENSOR_NAMES][wrapper_idx] = stamped
        return stamped

    with hooked(TENSOR_NAME, name):
        yield


def htp_versions() -> dict[str, int]:
    """By the name of the SoC."""
    return {soc.name: int(info.htp_info.htp_arch) for soc, info in _soc_info_table.items()}


def plan_of(pte: bytes, method: str) -> tuple[Any, list[bytes]]:
    """A method's execution plan, and the blob of each of its delegates."""
    program = deserialize_pte_binary(pte).program
    plan = next(plan for plan in program.execution_plan if plan.name == method)
    return plan, [bytes(program.backend_delegate_data[delegate.processed.index].data) for delegate in plan.delegates]
