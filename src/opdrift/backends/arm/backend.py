"""Lowers with Arm's quantizer and partitioner, and runs each partition on the TOSA reference model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.operator_support import create_op_support

from opdrift.backend import Arithmetic, Backend, BadInput, Exposed, Script, TensorSpec, operators, provenance
from opdrift.backend.cli import one_line
from opdrift.backend.hints import Choice, OnCompiled, Partition, Place, Recipe, Runner, Site
from opdrift.backends.arm import DEBUG_MODE, SPECIFICATION, debug_mode, flatbuffer, internals, reference_model
from opdrift.backends.arm.interior import compiled

EDGE_CONFIG = EdgeCompileConfig(_check_ir_validity=False)

# See docs/tolerances.md. At 16 bits a function is a table of 513 entries, and a scale may have only 15 bits.
_STEPS_16: dict[tuple[int, operators.Kind], float] = {
    (16, "function"): 256,
    (16, "softmax"): 256,
    (16, "norm"): 256,
    (16, "linear"): 8,
    (16, "reduce"): 8,
    (16, "resize"): 8,
}
HARDWARE = Arithmetic(
    steps=_STEPS_16,
    # The error bounds of COS, SIN and RESIZE in the TOSA specification 1.0.2.
    specified={
        "cos": lambda x: 3.5e-4 * (1 + x.abs()),
        "sin": lambda x: 7e-4 * x.abs(),
        "upsample_bilinear2d": lambda x: 0.006 * x.abs().max(),
    },
)
_DTYPES = {"BOOL": torch.bool, "INT8": torch.int8, "INT16": torch.int16, "INT32": torch.int32, "FP32": torch.float32}
_CONFIGS = {"int8": "get_symmetric_quantization_config", "16a8w": "get_symmetric_a16w8_quantization_config"}
_IMPORTS = """\
from executorch.backends.arm.test.runner_utils import TosaReferenceModelDispatch
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower"""
_QUANTIZER = """\
from executorch.backends.arm import quantizer as arm
quantizer = arm.TOSAQuantizer(TosaCompileSpec({spec!r})).set_global(arm.{config}(is_per_channel=True))"""
_RUN = """\
partitioner, config = TOSAPartitioner(TosaCompileSpec({spec!r})), EdgeCompileConfig(_check_ir_validity=False)
lowered = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config).exported_program()
with TosaReferenceModelDispatch():
    outputs = torch.utils._pytree.tree_leaves(lowered.module(check_guards=False)(*inputs))"""
_EMIT = """\
{partitioner}
config = EdgeCompileConfig(_check_ir_validity=False)
pte = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config).to_executorch().buffer"""
_CHECKS = "partitioner.additional_checks = [*(partitioner.additional_checks or ()), {}]"
_NO_OPERATORS = """\
from executorch.exir.backend.operator_support import DontPartition
from executorch.exir.dialects._ops import ops as exir_ops
"""
_NO_MODULES = "from executorch.exir.backend.operator_support import DontPartitionModule\n"
_UNMARKED = """\
from torch.fx.passes.operator_support import create_op_support
only_unmarked = create_op_support(lambda _, node: not marked(node, "cpu"))
"""
_MARKED_FLOATS = """\
from executorch.backends.arm.quantizer.arm_quantizer_utils import NodeFinder
class InFloat(NodeFinder):
    def find_nodes(self, model):
        return (node for node in model.graph.nodes if marked(node, "float"))
quantizer.set_node_finder(None, InFloat())"""
_EXTENSIONS = {"16bit": "int16", "16bit-result": "int16", "equalize": "int16", "4bit": "int4"}
_EXTENDED = """\
if not partitioner.tosa_spec.support_extension("{0}"):
    extended = type(partitioner.compile_spec)(f"{{partitioner.tosa_spec}}+{0}")
    partitioner = type(partitioner)(extended, partitioner.additional_checks)"""


@dataclass(frozen=True)
class _MadeOf:
    """Finds nodes for Arm's quantizer by their ids, which outlast its renaming passes."""

    ids: frozenset[str]

    def find_nodes(self, model: fx.GraphModule) -> Iterator[fx.Node]:
        return (node for node in model.graph.nodes if not self.ids.isdisjoint(provenance.origin(node)))


class TosaBackend(Backend):
    """Also the base of the targets that compile the TOSA further."""

    deliverables: ClassVar[tuple[str, ...]] = (".tosa", ".debug.json")
    transparent: ClassVar[bool] = True
    on_cortex_m: ClassVar[bool] = True
    """Whether Arm's compiler takes the CPU beside this target for a Cortex-M."""
    entry: ClassVar[str] = internals.TOSA
    partitioner_class: ClassVar[Any] = TOSAPartitioner
    quantizer_class: ClassVar[str] = "TOSAQuantizer"
    arithmetic = Arithmetic(steps={**_STEPS_16, (8, "linear"): 1, (8, "move"): 1})
    on_devices = HARDWARE

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.as_upstream = False
        """Whether to take the defaults of Arm's compiler, and its leniency."""

    def remarks(self, blamed: Sequence[str]) -> Sequence[str]:
        if self.recipe.precision != "16a8w" or "function" not in map(operators.kind, blamed):
            return ()
        return (
            "At 16 bits, TOSA computes a function by interpolating between 513 points of its input's range, "
            "so one that is steep or has steps is off between them. A narrower range helps.",
        )

    @property
    def specification(self) -> str:
        wide = "+int16" if self.recipe.precision == "16a8w" or self.recipe.widened else ""
        narrow = "+int4" if self.recipe.nodes("4bit") else ""
        usual = "TOSA-1.0+FP" if self.recipe.precision == "fp32" else f"TOSA-1.0+INT{wide}{narrow}"
        return self.recipe.options.get(SPECIFICATION.name, usual)

    def compile_spec(self) -> Any:
        try:
            spec = TosaCompileSpec(self.specification)
        except (ValueError, RuntimeError) as error:
            raise BadInput(
                f"{self.specification} is no TOSA specification ({one_line(error)}). Give one like TOSA-1.0+INT."
            ) from None
        tosa, precision = spec.tosa_spec, self.recipe.precision
        fits = {"fp32": tosa.support_float(), "int8": tosa.support_integer(), "16a8w": tosa.support_extension("int16")}
        if not fits[precision] and not self.as_upstream:
            raise BadInput(f"{self.specification} has no {precision}. Choose another specification or precision.")
        return spec

    def quantizer(self) -> Any | None:
        if self.recipe.precision == "fp32":
            return None
        from executorch.backends.arm import quantizer as arm

        quantizer = getattr(arm, self.quantizer_class)(self.compile_spec())
        quantizer.set_global(getattr(arm, _CONFIGS[self.recipe.precision])(is_per_channel=True))
        if floats := self.recipe.nodes("float"):
            quantizer.set_node_finder(None, _MadeOf(floats))
        return quantizer

    def wide_observer(self) -> Any | None:
        from executorch.backends.arm.quantizer import get_symmetric_a16w8_quantization_config
        from torchao.quantization.pt2e import MinMaxObserver

        spec = get_symmetric_a16w8_quantization_config().input_activation
        limits = {"quant_min": spec.quant_min, "quant_max": spec.quant_max}
        # Arm's own observer has no step below 2**-12, which leaves a tensor within 1 of zero only 13 bits.
        return MinMaxObserver(dtype=spec.dtype, qscheme=spec.qscheme, eps=2**-23, **limits)

    def four_bit_group(self) -> int | None:
        return 0 if self.recipe.precision == "int8" else None

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        allowed = create_op_support(lambda _, node: not self.kept_on_cpu(node))
        partitioner = self.decomposing(self.partitioner_class(self.compile_spec(), [allowed]))
        return to_edge_transform_and_lower(programs, partitioner=[partitioner], compile_config=EDGE_CONFIG)

    def watch(self, on_compiled: OnCompiled) -> AbstractContextManager[Any]:
        return internals.watch(on_compiled, self.entry)

    def open(self, partition: Partition, watched: bool) -> Runner:
        taps = partition.interior.taps if watched and partition.interior else ()
        return reference_model.runner(self.tosa(partition), partition, [tap.tensor for tap in taps])

    def probes(self, partition: Partition) -> Mapping[str, TensorSpec]:
        taps = partition.interior.taps if partition.interior else ()
        known, own = flatbuffer.tensors(tosa := self.tosa(partition)), flatbuffer.output_names(tosa)
        found = {tap.tensor: known[tap.tensor] for tap in taps if tap.tensor not in own}
        return {
            name: TensorSpec.plain(shape, _DTYPES[kind]) for name, (shape, kind) in found.items() if kind in _DTYPES
        }

    def exposed(self, partition: Partition, tensors: Sequence[str]) -> Exposed:
        tosa, specs = self.tosa(partition), self.probes(partition)
        watched = flatbuffer.with_outputs(tosa, [*flatbuffer.output_names(tosa), *tensors])
        return Exposed(self.compiled_further(watched, partition), {name: specs[name] for name in tensors})

    def compiled_further(self, tosa: bytes, partition: Partition) -> bytes:
        """The blob that the target makes of a TOSA flatbuffer, with the partition's settings."""
        return tosa

    def tosa(self, partition: Partition) -> bytes:
        return partition.blob if self.entry == internals.TOSA else compiled(partition).tosa

    def script(self) -> Script:
        """On every Arm target it lowers to that target's TOSA, and runs the reference model."""
        spec, config = str(self.compile_spec().tosa_spec), _CONFIGS.get(self.recipe.precision, _CONFIGS["int8"])
        quantizer, run = _QUANTIZER.format(spec=spec, config=config), _RUN.format(spec=spec)
        return Script(_IMPORTS, quantizer, run, emit=_EMIT.format(partitioner=self.partitioner_lines()))

    def partitioner_lines(self) -> str:
        """They bind the target's own `partitioner`."""
        return f"partitioner = TOSAPartitioner(TosaCompileSpec({self.specification!r}))"

    def lines_for(self, choice: Choice) -> Mapping[Place, str] | None:
        if choice.change in _EXTENSIONS and choice.by_marks:
            return (
                {} if self.entry == internals.ETHOS_U else {"partitioner": _EXTENDED.format(_EXTENSIONS[choice.change])}
            )
        if choice.change == "float":
            modules = [f"quantizer.set_module_name({path!r}, None)" for path in choice.modules]
            kinds = [f"quantizer.set_node_target(torch.ops.{name}, None)" for name in choice.operators]
            return {"prepare": "\n".join(modules or kinds or [_MARKED_FLOATS])}
        if choice.change != "cpu":
            return None
        if choice.modules:
            checks = (f"DontPartitionModule(instance_name={path!r})" for path in choice.modules)
            return {"partitioner": _NO_MODULES + _CHECKS.format(", ".join(checks))}
        if choice.operators:
            targets = ", ".join(f"exir_ops.edge.{name}" for name in choice.operators)
            return {"partitioner": _NO_OPERATORS + _CHECKS.format(f"DontPartition({targets})")}
        return {"partitioner": f"{_UNMARKED}{_CHECKS.format('only_unmarked')}\n{choice.sparing()}"}

    @classmethod
    def recognized(cls, compile_specs: Mapping[str, bytes], guess: Recipe) -> Recipe:
        given = compile_specs.get("tosa_spec", b"").decode()
        own = given and guess.target == "tosa" and guess.precision in ("fp32", *_CONFIGS)
        usual = own and given == str(TosaCompileSpec(cls(guess).specification).tosa_spec)
        return replace(guess, options={SPECIFICATION.name: given}) if own and not usual else guess

    def for_experiment(self, partitioner: Any, piece: ExportedProgram | None) -> None:
        internals.write_no_intermediates(partitioner)

    def artifacts(self, partition: Partition, sites: Mapping[str, Site] | None = None) -> Mapping[str, bytes]:
        embedded = self.recipe.options.get(DEBUG_MODE.name) == "tosa"
        traced = sites is not None and partition.interior is not None
        records = debug_mode.files(compiled(partition), sites or {}, embedded) if traced else {}
        return {".tosa": self.tosa(partition), **records}
