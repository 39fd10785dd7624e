"""Lowers with the Vulkan backend's quantizer and partitioner."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from torch.export import ExportedProgram

from opdrift.backend import Arithmetic, Backend, Script
from opdrift.backend.hints import Choice, Place, Recipe

_IMPORTS = """\
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime"""
_QUANTIZER = """\
from executorch.backends.vulkan.quantizer import vulkan_quantizer as vq
quantizer = vq.VulkanQuantizer().set_global(vq.get_symmetric_quantization_config())"""
_EMIT = "pte = to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner({})]).to_executorch().buffer"
_RUN = 'loaded = Runtime.get().load_program(pte)\noutputs = loaded.load_method("forward").execute(inputs)'
_BLOCKED = "partitioner.operator_blocklist |= {{{}}}"
_EDGE = "from executorch.exir.dialects._ops import ops as exir_ops"


class VulkanBackend(Backend):
    runs_pte = True
    mixes_floats = True
    survives_fork = False

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        half = recipe.precision == "fp16"
        self._options = {"force_fp16": True} if half else {}
        # Vulkan's specification, "Precision of GLSL.std.450 Instructions".
        waves = partial(torch.full_like, fill_value=2.0 ** (-7 if half else -11))
        self.arithmetic = Arithmetic(torch.float16 if half else None, specified={"sin": waves, "cos": waves})

    def quantizer(self) -> Any | None:
        from executorch.backends.vulkan.quantizer import vulkan_quantizer

        config = vulkan_quantizer.get_symmetric_quantization_config()
        return vulkan_quantizer.VulkanQuantizer().set_global(config) if self.recipe.quantizes else None

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        return self.lowered_by(programs, VulkanPartitioner(self._options))

    @classmethod
    def recognized(cls, compile_specs: Mapping[str, bytes], guess: Recipe) -> Recipe | None:
        if not any(compile_specs.get("force_fp16", b"")):
            return guess
        return None if guess.quantizes else replace(guess, precision="fp16")  # no precision is both

    def script(self) -> Script:
        emit = _EMIT.format(self._options or "")
        return Script(_IMPORTS, _QUANTIZER, f"{emit}\n{_RUN}", emit=emit)

    def lines_for(self, choice: Choice) -> Mapping[Place, str] | None:
        if choice.change == "cpu" and choice.operators:
            blocked = _BLOCKED.format(", ".join(f"exir_ops.edge.{name}" for name in choice.operators))
            return {"partitioner": f"{_EDGE}\n{blocked}"}
        return choice.withheld()
