"""Lowers with Cortex-M's quantizer and passes, which put its kernels in the place of quantized operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.ops import operators
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.backends.cortex_m.target_config import CortexM, CortexMTargetConfig
from executorch.exir import to_edge
from torch.export import ExportedProgram

from opdrift.backend import Backend, Script
from opdrift.backend.hints import Choice, Place, Recording

_IMPORTS = """\
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.backends.cortex_m.target_config import CortexM, CortexMTargetConfig
from executorch.exir import to_edge
from executorch.runtime import Runtime"""
_LOWER = """\
passes = CortexMPassManager(target_config=CortexMTargetConfig(CortexM.{}))
edge = to_edge(program, compile_config=cortex_m_edge_compile_config()).transform(passes)
in_python = edge.exported_program().module()
pte = edge.to_executorch().buffer"""
_RUN = """\
loaded = None if b"cortex_m::" in pte else Runtime.get().load_program(pte)  # this runtime lacks those kernels
outputs = loaded.load_method("forward").execute(inputs) if loaded else in_python(*inputs)"""
_QUANTIZED = "_arm_annotation_info"
_UNMARKING = f"""\
for node in program.graph.nodes:
    if marked(node, "cpu"):
        node.meta["custom"].pop({_QUANTIZED!r}, None)"""
_IN_FLOAT = "{} of {} convolutions stay in float. Cortex-M quantizes them only if the inputs are channels-last."


class _Functional:
    """`torch.nn.functional` for the Python kernels. PyTorch cannot dilate a convolution of integers."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.nn.functional, name)

    def conv2d(self, *tensors: torch.Tensor | None, **settings: Any) -> torch.Tensor:
        exact: list[Any] = [each if each is None else each.double() for each in tensors]
        return torch.nn.functional.conv2d(*exact, **settings).to(torch.int32)


operators.F = _Functional()


class CortexMBackend(Backend):
    runs_pte = True
    delegates = False

    @property
    def _cpu(self) -> str:
        return self.recipe.options.get("cpu", "m55").upper()

    def quantizer(self) -> Any:
        return CortexMQuantizer()

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        floats = (n for program in programs.values() for n in program.graph.nodes if self.kept_on_cpu(n))
        for node in floats:  # the passes quantize any operator between two quantized ones that has this mark
            node.meta["custom"] = {key: value for key, value in node.meta["custom"].items() if key != _QUANTIZED}
        passes = CortexMPassManager(target_config=CortexMTargetConfig(CortexM[self._cpu]))
        # This partitions nothing, and lets the recorder mark the values before the passes fuse them.
        return to_edge(programs, compile_config=cortex_m_edge_compile_config()).to_backend({}).transform(passes)

    def lines_for(self, choice: Choice) -> Mapping[Place, str] | None:
        return {"program": _UNMARKING} if choice.change == "cpu" and choice.by_marks else None

    def notes(self, recording: Recording) -> Sequence[str]:
        own = [node for node in recording.lowered.calls if "conv" in node.target and node.spec]
        floats = [n for n in own if n.spec and n.spec.dtype.is_floating_point and n.spec.is_contiguous]
        return [_IN_FLOAT.format(len(floats), len(own))] if floats else []

    def script(self) -> Script:
        emit = _LOWER.format(self._cpu)
        return Script(_IMPORTS, "quantizer = CortexMQuantizer()", f"{emit}\n{_RUN}", emit=emit)
