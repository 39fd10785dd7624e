"""All that opdrift needs from the private parts of ExecuTorch's NXP backend.

The converter makes one tensor for each node, and then renames and merges them. So tensors are followed as
objects, from the moment when they still have their nodes' names.
"""

import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

import msgspec
import torch
from torch import fx

from opdrift.backend import BackendFailed, Grid, Interior, Layout, Tap, hooked, provenance
from opdrift.backend.hints import OnCompiled
from opdrift.backends.neutron.ir import Ir, IrPort
from opdrift.backends.neutron.sdk import CHIP, MODULE

_NXP = "executorch.backends.nxp"
PREPROCESS = f"{_NXP}.nxp_backend:NeutronBackend.preprocess"
PAYLOAD = f"{_NXP}.nxp_backend:PayloadComposer.get_binary_payload"
BEFORE_1_6 = find_spec(f"{_NXP}.backend.neutron_compiler_manager") is None
COMPILE = (
    f"{_NXP}.backend.neutron_converter_manager:NeutronConverterManager.convert"
    if BEFORE_1_6
    else f"{_NXP}.backend.neutron_compiler_manager:NeutronCompilerManager.compile"
)
FORMATS = f"{_NXP}.backend.data_format:DataFormat"
CONVERT = f"{_NXP}.backend.edge_program_converter:EdgeProgramToIRConverter.convert_program"
APPEND_TENSORS = f"{_NXP}.backend.edge_program_converter:EdgeProgramToIRConverter.append_placeholders_and_tensors"
FINISH = f"{_NXP}.backend.ir.converter.builder.model_builder:ModelBuilder.finish"
OPERATOR_CODES = f"{_NXP}.backend.ir.lib.tflite.BuiltinOperator:BuiltinOperator"
SUPPORTS = f"{_NXP}.neutron_partitioner:NeutronSupportedOperators._is_node_supported_compute"
INTEGER_OBSERVERS = f"{_NXP}.quantizer.utils:_replace_histogram_observers_for_integer_inputs"


def make_importable() -> None:
    """NXP's open code asks the SDK for a few facts about the chip. Without the SDK, it gets them from here."""
    importer = COMPILE.partition(":")[0]
    if importer in sys.modules or find_spec(MODULE) is not None:
        return
    chip = SimpleNamespace(name=CHIP, subsystem=False, hwVersion=2, numMacs=8, numPipes=8, numUnits=1)
    sys.modules[MODULE] = facts = ModuleType(MODULE)
    vars(facts).update(
        dict.fromkeys(("neutron_compiler", "neutron_converter"), SimpleNamespace(getNeutronTarget=lambda _: chip)),
        neutron_library_utils=SimpleNamespace(isNeutronTarget=CHIP.__eq__, getNeutronTargets=lambda: [chip]),
    )
    try:
        importlib.import_module(importer)
    finally:
        del sys.modules[MODULE]  # nothing else may take the SDK for installed


def for_any_export(quantizer: Any) -> Any:
    """Before 1.6 it passes over any operator without a `source_fn_stack`, which only strict export records."""
    usual = quantizer.annotate

    def annotate(module: fx.GraphModule) -> Any:
        for node in module.graph.nodes:
            node.meta.setdefault("source_fn_stack", [(node.name, node.target)])
        return usual(module)

    if BEFORE_1_6:
        quantizer.annotate = annotate
    return quantizer


def observe_integers(prepared: fx.GraphModule) -> None:
    """The step of NXP's `calibrate_and_quantize` between preparing and calibrating. 1.4 has none."""
    module, _, name = INTEGER_OBSERVERS.partition(":")
    if step := getattr(importlib.import_module(module), name, None):
        step(prepared)


def preserved() -> list[Any]:
    """The operators that NXP's flow does not decompose. Before 1.6 it lists them only in its tests."""
    from executorch.backends.nxp import neutron_partitioner, nxp_backend

    converted = {operator._op for operator in neutron_partitioner.supported_ops if hasattr(operator, "_op")}
    usual = (getattr(torch.ops.aten, name).default for name in ("hardswish", "pad", "prelu"))
    return getattr(nxp_backend, "default_preserve_ops", None) or [each for each in usual if each in converted]


def withholding(unwanted: Callable[[fx.Node], bool]) -> AbstractContextManager[None]:
    """Make the partitioner pass over some nodes. It takes or leaves a Q/DQ cluster whole."""

    def supports(original: Any, support: Any, node: fx.Node) -> bool:
        cluster = support.qdq_clusters.get(node.meta.get("cluster"))
        return not any(map(unwanted, cluster.ops if cluster else [node])) and original(support, node)

    return hooked(SUPPORTS, supports)


def converting(made: Callable[[Ir], None]) -> AbstractContextManager[None]:
    """Hand over each partition's IR before the compiler gets it."""

    def convert(original: Any, converter: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(converter, program, *args, **kwargs)
        signature, formats = program.graph_signature, result[1]
        inputs = tuple(IrPort(name, formats["inputs"][name].is_channels_last()) for name in signature.user_inputs)
        outputs = tuple(IrPort(name, formats["outputs"][name].is_channels_last()) for name in signature.user_outputs)
        made(Ir(bytes(result[0]), inputs, outputs))
        return result

    return hooked(CONVERT, convert)


def packing(packed: Callable[[bytes], None]) -> AbstractContextManager[None]:
    """Hand over each partition's payload, once it has compiled."""

    def payload(original: Any, *args: Any, **kwargs: Any) -> Any:
        packed(blob := original(*args, **kwargs))
        return blob

    return hooked(PAYLOAD, payload)


@contextmanager
def without_compiler() -> Iterator[None]:
    """Make each delegate's payload its IR, which `payload_ir` reads back."""
    made: list[Ir] = []
    with (
        converting(made.append),
        hooked(COMPILE, lambda *_, **__: b""),
        hooked(PAYLOAD, lambda *_: msgspec.msgpack.encode(made.pop())),
    ):
        yield


def compiled(ir: Ir) -> bytes:
    """The payload that NXP's compiler makes of an IR."""
    formats = resolve_name(FORMATS)
    microcode = _method(COMPILE)(ir.flatbuffer, CHIP, "probes")
    sides = {
        side: {port.name: formats.CHANNELS_LAST if port.channels_last else formats.FORMATLESS for port in ports}
        for side, ports in (("inputs", ir.inputs), ("outputs", ir.outputs))
    }
    return bytes(_method(PAYLOAD)(sides, microcode))


def _method(path: str) -> Any:
    """Of a new instance of its class."""
    owner, _, name = path.rpartition(".")
    return getattr(resolve_name(owner)(), name)


def payload_ir(blob: bytes) -> Ir:
    try:
        return msgspec.msgpack.decode(blob, type=Ir)
    except msgspec.DecodeError:
        raise BackendFailed("the partition's IR was not recorded, and its microcode cannot run on LiteRT") from None


@dataclass
class _Build:
    nodes: list[fx.Node] = field(default_factory=list)
    tensors: dict[fx.Node, Any] = field(default_factory=dict)
    builder: Any = None
    operands: dict[Any, Any] = field(default_factory=dict)
    """Each operator's first input before the IR was optimized."""
    ir: Ir | None = None


@contextmanager
def watch(on_compiled: OnCompiled) -> Iterator[None]:
    build = _Build()

    def append(original: Any, nodes: Any, context: Any) -> Any:
        result = original(nodes, context)
        build.nodes, build.builder = list(nodes), context.tflite_builder
        build.tensors = {n: build.builder.tensor_for_name(n.name) for n in nodes if build.builder.tensor_exists(n.name)}
        return result

    def finish(original: Any, builder: Any) -> Any:
        build.operands = {operator: operator.tmp_inputs[0] for operator in builder.get_operators().vector}
        return original(builder)

    def converted(ir: Ir) -> None:
        build.ir = ir

    def compile_(original: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        build.ir = build.ir and replace(build.ir, compiled=bytes(compiled))
        return compiled

    def preprocess(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        on_compiled(result.processed_bytes, lambda: _interior(build))
        return result

    with (
        hooked(APPEND_TENSORS, append),
        hooked(FINISH, finish),
        converting(converted),
        hooked(COMPILE, compile_),
        hooked(PREPROCESS, preprocess),
    ):
        yield


def _interior(build: _Build) -> Interior:
    graph, operators = build.nodes[0].graph, _named_operators(build.builder)
    # To save a transposition before a linear layer, the optimizer lets a reshape flatten in another order.
    computed = {
        tensor
        for operator, name in operators.items()
        for tensor in operator.tmp_outputs
        if name != "RESHAPE" or _shape(operator.tmp_inputs[0]) == _shape(build.operands.get(operator))
    }
    taps = []
    for value, holder in provenance.holders(graph).items():
        tensor = build.tensors.get(provenance.quantizer_after(holder) or holder)
        while tensor in build.builder._skipped_output_map:
            tensor = build.builder._skipped_output_map[tensor]
        if tensor in computed:
            taps.append(_tap(value, tensor))
    return Interior(tuple(taps), _became(operators, provenance.origins(graph)), detail=build.ir)


def _tap(value: str, tensor: Any) -> Tap:
    shape, layout, grid = _shape(tensor), None, None
    if tensor.tensor_format.is_channels_last():
        layout = Layout(shape).permute((0, len(shape) - 1, *range(1, len(shape) - 1)))
    if tensor.quantization is not None and len(tensor.quantization.scale.vector) == 1:
        grid = Grid(
            float(tensor.quantization.scale.vector[0]), int(tensor.quantization.zero_point.vector[0]), -128, 127
        )
    return Tap(value, str(tensor.tmp_index), layout, grid)


def _shape(tensor: Any) -> tuple[int, ...]:
    return () if tensor is None else tuple(map(int, tensor.shape.vector))


def _became(operators: Mapping[Any, str], origins: Mapping[fx.Node, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    by_handle = {
        node.meta["debug_handle"]: origin
        for node, origin in origins.items()
        if node.meta.get("debug_handle") is not None and not provenance.converts(node)
    }
    became: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for operator, name in operators.items():
        for origin in by_handle.get(getattr(operator, "tmp_edge_debug_handle", None), ()):
            became[origin] += (name,)
    return dict(became)


def _named_operators(builder: Any) -> dict[Any, str]:
    names = {number: name for name, number in vars(resolve_name(OPERATOR_CODES)).items() if name.isupper()}
    codes = builder.get_operator_codes().vector
    return {operator: names[codes[operator.opcode_index].builtin_code] for operator in builder.get_operators().vector}
