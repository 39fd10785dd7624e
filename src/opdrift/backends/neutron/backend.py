"""Lowers with NXP's quantizer, passes, partitioner and converter, and runs each partition's IR on LiteRT."""

import importlib
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar

from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import fx
from torch.export import ExportedProgram

from opdrift.backend import Arithmetic, Backend, Device, Exposed, Script, TensorSpec, operators
from opdrift.backend.hints import Choice, OnCompiled, Partition, Place, Recipe, Runner, Site
from opdrift.backends.neutron import internals, ir, nsys, sdk
from opdrift.backends.neutron.script import NAMING_SOURCES, SCRIPT

PURE, COMPILED = "_pure.et.tflite", "_neutron.et.tflite"

_FUSING = {"conv1d", "conv2d", "convolution", "linear", "addmm", "mm"}
_FUSED = ("tanh", "sigmoid")

_MOST_OUTPUTS = 255  # a delegate counts them in one byte


class IrBackend(Backend):
    ships: ClassVar[bool] = False
    arithmetic = Arithmetic(steps={(8, "linear"): 1, (8, "move"): 1})
    on_devices = Arithmetic()

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        internals.make_importable()

    def chip(self) -> Any:
        from executorch.backends.nxp.backend.neutron_target_spec import NeutronTargetSpec

        return NeutronTargetSpec(sdk.CHIP)

    def quantizer(self) -> Any:
        from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer

        return internals.for_any_export(NeutronQuantizer(self.chip()))

    def before_calibration(self, prepared: fx.GraphModule) -> None:
        internals.observe_integers(prepared)

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        with internals.without_compiler():
            return self.partitioned(programs)

    def partitioned(self, programs: dict[str, ExportedProgram]) -> Any:
        from executorch.backends.nxp import nxp_backend
        from executorch.backends.nxp.edge_passes import remove_additional_quantize_dequantize_nodes_pass as tidying
        from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager
        from executorch.backends.nxp.neutron_partitioner import NeutronPartitioner

        partitioner = NeutronPartitioner(
            nxp_backend.generate_neutron_compile_spec(sdk.CHIP),
            self.chip(),
            post_quantization_state_dict={k: v for program in programs.values() for k, v in program.state_dict.items()},
            preserve_ops=internals.preserved(),
        )
        config = EdgeCompileConfig(
            _check_ir_validity=False, _core_aten_ops_exception_list=nxp_backend.core_aten_ops_exception_list
        )
        with internals.withholding(self.kept_on_cpu) if self.off_backend else nullcontext():
            manager = to_edge_transform_and_lower(
                programs,
                transform_passes=NeutronEdgePassManager(),
                partitioner=[self.decomposing(partitioner)],
                compile_config=config,
            )
        return manager.transform(NeutronEdgePassManager([tidying.RemoveAdditionalQDQClustersPass()]))

    def to_executorch(self, manager: Any, **config: Any) -> Any:
        # The quantizing and dequantizing around each delegate needs these kernels, and they need the runtime.
        for module in ("executorch.extension.pybindings.portable_lib", "executorch.kernels.quantized"):
            importlib.import_module(module)
        return super().to_executorch(manager, extract_delegate_segments=False)

    def watch(self, on_compiled: OnCompiled) -> AbstractContextManager[Any]:
        return internals.watch(on_compiled)

    def open(self, partition: Partition, watched: bool) -> Runner:
        taps = partition.interior.taps if watched and partition.interior else ()
        return ir.runner(self.ir_of(partition), [tap.tensor for tap in taps])

    def ir_of(self, partition: Partition) -> ir.Ir:
        return partition.interior.detail if partition.interior else internals.payload_ir(partition.blob)

    def script(self) -> Script:
        preserved = ", ".join(f"torch.ops.{operator}" for operator in internals.preserved())
        quantizer = SCRIPT.quantizer + NAMING_SOURCES * internals.BEFORE_1_6
        return replace(SCRIPT, quantizer=quantizer, run=SCRIPT.run.replace("PRESERVED", preserved))

    def lines_for(self, choice: Choice) -> Mapping[Place, str] | None:
        if choice.change != "cpu" or not choice.by_marks:
            return None
        flag = "from executorch.backends.nxp.neutron_partitioner import NXP_DO_NOT_DELEGATE"
        return {"partitioner": f"{flag}\n{choice.sparing('NXP_DO_NOT_DELEGATE')}"}

    def for_experiment(self, partitioner: Any, piece: ExportedProgram | None) -> None:
        if piece is not None:
            partitioner.post_quantization_state_dict = piece.state_dict
        for spec in partitioner.delegation_spec.compile_specs:
            spec.value = b"None" if spec.key == "intermediates_dir" else spec.value

    def artifacts(self, partition: Partition, sites: Mapping[str, Site] | None = None) -> Mapping[str, bytes]:
        found = self.ir_of(partition)
        return {PURE: found.flatbuffer} | ({COMPILED: found.compiled} if found.compiled else {})

    def remarks(self, blamed: Sequence[str]) -> Sequence[str]:
        stems = set(map(operators.stem, blamed))
        return [
            f"The IR gives the tensor before {activation} the scale of {activation}'s output, so LiteRT clips it. "
            "NXP's compiler is meant to fuse the two operators, so the NPU may not share this error."
            for activation in _FUSED
            if activation in stems and stems & _FUSING
        ]


class SdkBackend(IrBackend):
    """The same, and NXP's compiler and simulator after it. Operators are still judged on the IR."""

    ships = True

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._converted: list[ir.Ir] = []
        self._payloads: list[bytes] = []

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        self._converted, self._payloads = [], []
        with internals.converting(self._converted.append), internals.packing(self._payloads.append):
            return self.partitioned(programs)

    def ir_of(self, partition: Partition) -> ir.Ir:
        if partition.interior is None and partition.blob in self._payloads:
            return self._converted[self._payloads.index(partition.blob)]
        return super().ir_of(partition)

    def probes(self, partition: Partition) -> Mapping[str, TensorSpec]:
        known, taps = ir.tensors(self.ir_of(partition)), partition.interior.taps if partition.interior else ()
        return {tap.tensor: known[tap.tensor] for tap in taps if tap.tensor in known}

    def probe_room(self, partition: Partition) -> tuple[float, float]:
        return math.inf, _MOST_OUTPUTS - len(partition.outputs)

    def exposed(self, partition: Partition, tensors: Sequence[str]) -> Exposed:
        specs, blob = self.probes(partition), internals.compiled(ir.with_outputs(self.ir_of(partition), tensors))
        return Exposed(blob, {name: specs[name] for name in tensors})

    def salvaged(self) -> Mapping[str, bytes]:
        return {f"partition-{index}{PURE}": made.flatbuffer for index, made in enumerate(self._converted)}

    def device(self) -> AbstractContextManager[Device]:
        return nullcontext(nsys.Nsys())
