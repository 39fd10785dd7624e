"""Lowers with OpenVINO's quantizer and partitioner, for this machine's CPU."""

import sys
from collections.abc import Mapping
from typing import Any

from executorch.exir.backend.backend_details import CompileSpec
from torch.export import ExportedProgram

from opdrift.backend import Arithmetic, Backend, Script
from opdrift.backend.hints import Choice, Place, Recipe

# OpenVINO and NNCF report home as they are imported, unless importing this package fails.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

_EMIT = """\
partitioner = OpenvinoPartitioner([CompileSpec("device", b"CPU"), CompileSpec("inference_precision", b"f32")])
pte = to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer"""
SCRIPT = Script(
    setup='sys.modules["openvino_telemetry"] = None  # no report home',
    imports="""\
from executorch.backends.openvino import OpenvinoPartitioner, OpenVINOQuantizer
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend.backend_details import CompileSpec
from executorch.runtime import Runtime""",
    quantizer="quantizer = OpenVINOQuantizer()",
    convert="convert_pt2e(prepared, fold_quantize=False)",
    emit=_EMIT,
    run=f'{_EMIT}\nloaded = Runtime.get().load_program(pte)\noutputs = loaded.load_method("forward").execute(inputs)',
)
_SPECS = {"device": b"CPU", "inference_precision": b"f32"}


class OpenvinoBackend(Backend):
    runs_pte = True
    mixes_floats = True
    saturates = True
    folds_weights = False
    stays_loaded = False
    # It averages the integers of a quantized tensor, and gives integers on the same scale.
    arithmetic = Arithmetic(on_input_grid=frozenset({"avg", "mean"}))

    def quantizer(self) -> Any | None:
        from executorch.backends.openvino import OpenVINOQuantizer

        return OpenVINOQuantizer() if self.recipe.quantizes else None

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        from executorch.backends.openvino import OpenvinoPartitioner

        return self.lowered_by(programs, OpenvinoPartitioner([CompileSpec(*each) for each in _SPECS.items()]))

    @classmethod
    def recognized(cls, compile_specs: Mapping[str, bytes], guess: Recipe) -> Recipe | None:
        """Another device or precision rounds in a way that was not measured."""
        return guess if all(compile_specs.get(key, own) == own for key, own in _SPECS.items()) else None

    def script(self) -> Script:
        return SCRIPT

    def lines_for(self, choice: Choice) -> Mapping[Place, str] | None:
        # The partitioner's `op_names_to_skip` has no effect on an operator that it supports.
        return choice.withheld()
