"""Lowers with Core ML's quantizer and partitioner. That works on Linux too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import coremltools as ct
import torch
from executorch.backends.apple.coreml import compiler
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from torch.export import ExportedProgram

from opdrift.backend import Arithmetic, Backend, Script
from opdrift.backend.hints import Choice, Place, Recipe

_IMPORTS = """\
import coremltools as ct
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime"""
_STATIC = {"quantization_scheme": "symmetric"}
_QUANTIZER = f"""\
from coremltools.optimize.torch.quantization import LinearQuantizerConfig
from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer
quantizer = CoreMLQuantizer(LinearQuantizerConfig.from_dict({{"global_config": {_STATIC}}}))"""
_EMIT = """\
partitioner = CoreMLPartitioner(compile_specs=CoreMLBackend.generate_compile_specs({}), take_over_mutable_buffer=False)
pte = to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer"""
_RUN = 'loaded = Runtime.get().load_program(pte)\noutputs = loaded.load_method("forward").execute(inputs)'
# Quantized activations need iOS 17.
_SETTINGS: Mapping[str, Mapping[str, Any]] = {
    "fp32": {"compute_precision": ct.precision.FLOAT32},
    "int8": {"minimum_deployment_target": ct.target.iOS17},
}
_SPELLED = {"fp32": "compute_precision=ct.precision.FLOAT32", "int8": "minimum_deployment_target=ct.target.iOS17"}


class CoreMLBackend(Backend):
    runs_pte = True
    mixes_floats = True
    survives_fork = False

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.arithmetic = Arithmetic(None if recipe.precision == "fp32" else torch.float16)

    def quantizer(self) -> Any | None:
        if not self.recipe.quantizes:
            return None
        from coremltools.optimize.torch.quantization import LinearQuantizerConfig
        from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

        return CoreMLQuantizer(LinearQuantizerConfig.from_dict({"global_config": _STATIC}))

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        specs = compiler.CoreMLBackend.generate_compile_specs(**_SETTINGS.get(self.recipe.precision, {}))
        # By default it takes a model's state too, and then fails for any target before iOS 18.
        return self.lowered_by(programs, CoreMLPartitioner(compile_specs=specs, take_over_mutable_buffer=False))

    @classmethod
    def recognized(cls, compile_specs: Mapping[str, bytes], guess: Recipe) -> Recipe | None:
        """Core ML computes a float32 model in fp16, unless it is told not to."""
        half = compile_specs.get("model_compute_precision") != ct.precision.FLOAT32.value.encode()
        return replace(guess, precision="fp16") if half and guess.precision == "fp32" else guess

    def script(self) -> Script:
        emit = _EMIT.format(_SPELLED.get(self.recipe.precision, ""))
        return Script(_IMPORTS, _QUANTIZER, f"{emit}\n{_RUN}", emit=emit)

    def lines_for(self, choice: Choice) -> Mapping[Place, str] | None:
        if choice.change == "cpu" and choice.operators:
            return {"partitioner": f"partitioner.skip_ops_for_coreml_delegation += {list(choice.operators)}"}
        return choice.withheld()
