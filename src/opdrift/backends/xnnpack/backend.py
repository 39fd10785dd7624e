"""Lowers with XNNPACK's quantizer and partitioner, and runs each partition as a .pte of its own."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch.export import ExportedProgram

from opdrift.backend import Arithmetic, Backend, Exposed, Script
from opdrift.backend.hints import Choice, OnCompiled, Partition, Place, Site
from opdrift.backends.xnnpack import internals, qemu

_EMIT = "pte = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer"
SCRIPT = Script(
    emit=_EMIT,
    imports="""\
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime""",
    quantizer="""\
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(is_per_channel=True))""",
    run=f"""\
{_EMIT}
loaded = Runtime.get().load_program(pte)
outputs = loaded.load_method("forward").execute(inputs)""",
)

_CONFIG = """\
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import get_symmetric_quantization_config
quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True{dynamic}))"""
_WITHOUT_CONFIG = "partitioner.target_partitioner_configs.pop({!r}, None)  # as if `configs` left it out"
_SPARING = """\
class Sparing:
    def __init__(self, config):
        self.config = config
    def __getattr__(self, name):  # a copy has no config at first
        return getattr(vars(self).get("config"), name)
    def check_constraints(self, node, program):
        return not marked(node, "cpu") and self.config.check_constraints(node, program)
    def get_partition(self, node, program):
        return [each for each in self.config.get_partition(node, program) if not marked(each, "cpu")]
partitioner.target_partitioner_configs = {n: Sparing(c) for n, c in partitioner.target_partitioner_configs.items()}"""

_MOST_EXTERNALS = 4096
# XNNPACK keeps all sums in half precision on every CPU that has such arithmetic.
_SUMS_IN_HALF = torch.cpu.get_capabilities().get("avx512_fp16", True)


class XnnpackBackend(Backend):
    runs_pte = True
    mixes_floats = True
    weight_groups = (32, 64, 128)
    arithmetic = Arithmetic(steps={(8, "linear"): 1, (8, "move"): 1}, sums=None if _SUMS_IN_HALF else torch.float32)
    on_devices = Arithmetic()

    def quantizer(self) -> Any | None:
        if self.recipe.precision != "int8":
            return None
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer

        config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=self._dynamic)
        return xnnpack_quantizer.XNNPACKQuantizer().set_global(config)

    @property
    def _dynamic(self) -> bool:
        return self.recipe.quantization.scheme != "static"

    def quantizer_lines(self) -> str:
        return _CONFIG.format(dynamic=", is_dynamic=True" * self._dynamic)

    def four_bit_group(self) -> int | None:
        return 32 if self._dynamic else None

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        partitioner = XnnpackPartitioner(per_op_mode=bool(self.recipe.nodes("apart")))
        if self.off_backend:
            internals.withhold(self.decomposing(partitioner), self.kept_on_cpu)
        return to_edge_transform_and_lower(programs, partitioner=[partitioner])

    def watch(self, on_compiled: OnCompiled) -> AbstractContextManager[Any]:
        return internals.watch(on_compiled)

    def probe_room(self, partition: Partition) -> tuple[float, float]:
        return math.inf, _MOST_EXTERNALS - len(partition.inputs) - len(partition.outputs)

    def exposed(self, partition: Partition, tensors: Sequence[str]) -> Exposed:
        return internals.with_only(super().exposed(partition, tensors), tensors)

    def script(self) -> Script:
        return replace(
            SCRIPT, quantizer=SCRIPT.quantizer.replace("=True", "=True" + ", is_dynamic=True" * self._dynamic)
        )

    def lines_for(self, choice: Choice) -> Mapping[Place, str] | None:
        if choice.change == "apart":
            return {"partitioner": "partitioner.per_op_mode = True"}
        if choice.change != "cpu" or not (choice.operators or choice.by_marks):
            return None
        lines = (_WITHOUT_CONFIG.format(name.removeprefix("aten.")) for name in choice.operators)
        return {"partitioner": "\n".join(lines) or _SPARING}

    def artifacts(self, partition: Partition, sites: Mapping[str, Site] | None = None) -> Mapping[str, bytes]:
        return {".xnn": partition.blob}


class Arm64Backend(XnnpackBackend):
    """The same lowering, on the kernels that a phone's cores run."""

    def runner(self) -> Sequence[str]:
        flags = "--model_path {pte} --method_name {method} --calls {calls} --output_file {output_dir}/out"
        return [*qemu.command(self.recipe.options["core"]), *flags.split()]
