"""Lowers with Qualcomm's quantizer and partitioner, and runs each partition on the HTP emulator."""

import difflib
import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from executorch.backends.qualcomm.utils import utils as qualcomm
from torch.export import ExportedProgram

from opdrift import backends
from opdrift.backends.protocol import Arithmetic, Backend, Dump, Runner, Script
from opdrift.backends.qnn import etdump, internals, script
from opdrift.backends.target import DEVICE_OPTION
from opdrift.errors import BadInput
from opdrift.graph.operators import Kind
from opdrift.recipe import Recipe
from opdrift.recording import pte
from opdrift.recording.data import Partition
from opdrift.recording.recorder import Sighting

_QUANT_DTYPES = {"int8": "use_8a8w", "16a8w": "use_16a8w", "16a4w": "use_16a4w"}
# The HTP computes 16-bit results to fewer than 16 bits. docs/qualcomm.md has the measurements behind these.
_STEPS: dict[tuple[int, Kind], float] = {
    (16, "move"): 32,
    (16, "reduce"): 128,
    (16, "resize"): 128,
    (16, "norm"): 128,
    (16, "linear"): 256,
    (16, "function"): 256,
    (16, "softmax"): 1024,
}


class QnnBackend(Backend):
    runs_pte = True
    stays_loaded = False
    dumps: ClassVar[bool] = False
    """Whether the .pte itself is compiled to dump."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if "runner" in recipe.options and DEVICE_OPTION not in recipe.options:
            raise BadInput("--runner is for a device. Name that with --device, or leave --runner out.")
        known, name = qualcomm.get_soc_to_chipset_map(), recipe.options.get("soc", "SM8650")
        if name.upper() not in known:
            near = difflib.get_close_matches(name.upper(), known, n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise BadInput(f"Unknown SoC {name!r}.{hint} --soc takes {', '.join(sorted(known))}.")
        self.soc = known[name.upper()]
        self.arch = internals.htp_versions()[self.soc.name]

    @classmethod
    def recognized(cls, partition: Partition, guess: Recipe) -> Recipe:
        if (soc := internals.htp_soc(partition.compile_specs)) is None:
            return replace(guess, target=backends.OTHER.name)
        precision = guess.precision if guess.precision in _QUANT_DTYPES else "fp16"
        return replace(guess, precision=precision, options={"soc": soc})

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(floats=torch.float16, steps=_STEPS, fuses_pointwise=True)

    def quantizer(self) -> Any | None:
        if self.recipe.precision == "fp16":
            return None
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

        quantizer = QnnQuantizer(soc_model=self.soc)
        dtype = QuantDtype[_QUANT_DTYPES[self.recipe.precision]]
        quantizer.set_default_quant_config(dtype, is_conv_per_channel=True, is_linear_per_channel=True)
        return quantizer

    def lower(self, program: ExportedProgram) -> Any:
        options = qualcomm.generate_htp_compiler_spec(use_fp16=self.recipe.precision == "fp16")
        specs = qualcomm.generate_qnn_executorch_compiler_spec(self.soc, options, dump_intermediate_outputs=self.dumps)
        if not self.off_backend:
            return qualcomm.to_edge_transform_and_lower_to_qnn(program, None, specs)
        with internals.withholding(self.kept_on_cpu):
            return qualcomm.to_edge_transform_and_lower_to_qnn(program, None, specs)

    def watch(self, sighting: Sighting) -> AbstractContextManager[Any]:
        return internals.watch(sighting)

    def open(self, partition: Partition, watched: bool) -> Runner:
        if not (partition.interior and (watched or self.only_watched(partition))):
            plain = pte.of_partition(partition)
            return lambda inputs: Dump(pte.Method(plain)(inputs))
        twin: internals.Dumping = partition.interior.detail
        program = pte.of_partition(replace(partition, compile_specs=twin.compile_specs), twin.blob)
        # The runtime logs a delegate's arguments too, and the outputs once more.
        specs = (*partition.inputs, *partition.outputs, *partition.outputs)
        size = etdump.buffer_size([*twin.sizes.values(), *(math.prod(s.shape) * s.dtype.itemsize for s in specs if s)])

        def run(inputs: Sequence[Any]) -> Dump:
            with tempfile.TemporaryDirectory() as folder:
                outputs = etdump.run(program, inputs, size, Path(folder))
                return Dump(outputs, etdump.read(Path(folder))[0].inside)

        return run

    def only_watched(self, partition: Partition) -> str | None:
        if not internals.shares_weights(partition.compile_specs):
            return None
        return "The emulator cannot load a blob with shared weights, so each method was compiled once more on its own."

    def script(self) -> Script:
        return script.lowering(self.soc.name, _QUANT_DTYPES.get(self.recipe.precision))

    def artifacts(self, partition: Partition) -> Mapping[str, bytes]:
        return {".qnn": partition.blob}
