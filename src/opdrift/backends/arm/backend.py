"""Lowers with Arm's quantizer and partitioner, and runs each partition on the TOSA reference model."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram
from torch.fx.passes.operator_support import create_op_support

from opdrift.backends.arm import internals, reference_model
from opdrift.backends.partitioning import decompose_too
from opdrift.backends.protocol import Backend, Runner
from opdrift.recording.data import Partition
from opdrift.recording.recorder import Sighting


class TosaBackend(Backend):
    def compile_spec(self) -> Any:
        return TosaCompileSpec("TOSA-1.0+FP" if self.recipe.precision == "fp32" else "TOSA-1.0+INT")

    def quantizer(self) -> Any | None:
        if self.recipe.precision == "fp32":
            return None
        from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config

        quantizer = TOSAQuantizer(self.compile_spec())
        quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
        return quantizer

    def lower(self, program: ExportedProgram) -> Any:
        allowed = create_op_support(lambda _, node: not self.kept_on_cpu(node))
        partitioner = decompose_too(TOSAPartitioner(self.compile_spec(), [allowed]), self.kept_on_cpu)
        config = EdgeCompileConfig(_check_ir_validity=False)
        return to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)

    def watch(self, sighting: Sighting) -> AbstractContextManager[Any]:
        return internals.watch(sighting)

    def open(self, partition: Partition, watched: bool) -> Runner:
        taps = partition.interior.taps if watched and partition.interior else ()
        return reference_model.runner(partition.blob, partition, [tap.tensor for tap in taps])

    def artifacts(self, partition: Partition) -> Mapping[str, bytes]:
        return {".tosa": partition.blob}
