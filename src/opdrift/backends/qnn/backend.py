"""Lowers with Qualcomm's quantizer and partitioner, and runs each partition on the HTP emulator."""

import difflib
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from executorch.backends.qualcomm.utils import utils as qualcomm
from torch.export import ExportedProgram

from opdrift.backend import Arithmetic, Backend, BadInput, Dump, Option, Script, TensorSpec, etdump, operators
from opdrift.backend.hints import Choice, OnCompiled, Partition, Place, Recipe, Runner, Site
from opdrift.backends.qnn import fixes, internals

_QUANT_DTYPES = {"int8": "use_8a8w", "16a8w": "use_16a8w", "16a4w": "use_16a4w"}
# The HTP computes some results to fewer bits than they have. docs/measurements.md has the measurements.
_STEPS: dict[tuple[int, operators.Kind], float] = {
    (8, "softmax"): 4,
    (16, "move"): 32,
    (16, "reduce"): 128,
    (16, "resize"): 128,
    (16, "norm"): 128,
    (16, "linear"): 256,
    (16, "function"): 256,
    (16, "softmax"): 1024,
}

_SETUP = """\
if not os.environ.get("QNN_SDK_ROOT"):  # use the wheel's emulator; the loader reads its path only at start-up
    import onnxruntime_qnn, tempfile
    os.mkdir((sdk := tempfile.mkdtemp()) + "/lib")
    os.symlink(lib := os.path.dirname(onnxruntime_qnn.__file__), sdk + "/lib/x86_64-linux-clang")
    os.execve(sys.executable, sys.orig_argv, {**os.environ, "QNN_SDK_ROOT": sdk, "LD_LIBRARY_PATH": lib})"""

_IMPORTS = """\
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.runtime import Runtime"""

_QUANTIZER = """\
from executorch.backends.qualcomm.quantizer.quantizer import QcomChipset, QnnQuantizer, QuantDtype
quantizer = QnnQuantizer(soc_model=QcomChipset.{soc})
quantizer.set_default_quant_config(QuantDtype.{dtype}, is_conv_per_channel=True, is_linear_per_channel=True)"""

_SETTINGS = """\
from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype
quantizer.set_default_quant_config(QuantDtype.{dtype}, is_conv_per_channel=True, is_linear_per_channel=True)"""
_RUN = """\
specs = qnn.generate_qnn_executorch_compiler_spec(qnn.QcomChipset.{soc}, qnn.generate_htp_compiler_spec({fp16}))
loaded = Runtime.get().load_program(qnn.to_edge_transform_and_lower_to_qnn({subject}, specs).to_executorch().buffer)
outputs = loaded.load_method("forward").execute(inputs)"""


class QnnBackend(Backend):
    runs_pte = True
    stays_loaded = False
    widens_results = widens_both_factors = False
    arithmetic = Arithmetic(floats=torch.float16, steps=_STEPS, fuses_pointwise=True, sums=torch.float32)
    dumps: ClassVar[bool] = False
    """Whether the .pte itself is compiled to dump."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if "runner" in recipe.options and Option.DEVICE not in recipe.options:
            raise BadInput("--runner is for a device. Name that with --device, or leave --runner out.")
        known, name = qualcomm.get_soc_to_chipset_map(), recipe.options.get("soc", "SM8650")
        if name.upper() not in known:
            near = difflib.get_close_matches(name.upper(), known, n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise BadInput(f"Unknown SoC {name!r}.{hint} --soc takes {', '.join(sorted(known))}.")
        self.soc = known[name.upper()]
        self.arch = internals.htp_versions()[self.soc.name]

    @classmethod
    def recognized(cls, compile_specs: Mapping[str, bytes], guess: Recipe) -> Recipe | None:
        if (soc := internals.htp_soc(compile_specs)) is None:
            return None
        precision = guess.precision if guess.precision in _QUANT_DTYPES else "fp16"
        return replace(guess, precision=precision, options={"soc": soc})

    def quantizer(self) -> Any | None:
        if self.recipe.precision == "fp16":
            return None
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

        quantizer = QnnQuantizer(soc_model=self.soc)
        dtype = QuantDtype[_QUANT_DTYPES[self.recipe.precision]]
        quantizer.set_default_quant_config(dtype, is_conv_per_channel=True, is_linear_per_channel=True)
        return quantizer

    def quantizer_lines(self) -> str:
        return _SETTINGS.format(dtype=_QUANT_DTYPES[self.recipe.precision])

    def wide_observer(self) -> Any | None:
        from torchao.quantization.pt2e import MinMaxObserver

        # Qualcomm's own 16-bit activations are unsigned, and are kept in int32 for want of such a dtype.
        return MinMaxObserver(dtype=torch.int32, quant_min=0, quant_max=65535, eps=2**-20)

    def four_bit_group(self) -> int:
        return 0

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        options = qualcomm.generate_htp_compiler_spec(use_fp16=self.recipe.precision == "fp16")
        specs = qualcomm.generate_qnn_executorch_compiler_spec(self.soc, options, dump_intermediate_outputs=self.dumps)
        with internals.withholding(self) if self.off_backend else nullcontext():
            return internals.lowered(programs, specs)

    def watch(self, on_compiled: OnCompiled) -> AbstractContextManager[Any]:
        return internals.watch(on_compiled)

    def open(self, partition: Partition, watched: bool) -> Runner:
        if not (partition.interior and (watched or self.only_watched(partition))):
            return lambda inputs: Backend.open(self, partition, watched=False)(inputs)
        twin: internals.Dumping = partition.interior.detail
        taken, given = (tuple(map(_loggable, specs)) for specs in (partition.inputs, partition.outputs))
        program = self.program_of(
            replace(partition, blob=twin.blob, compile_specs=twin.compile_specs, inputs=taken, outputs=given)
        )
        # The runtime logs a delegate's arguments too, and the outputs once more.
        specs = (*partition.inputs, *partition.outputs, *partition.outputs)
        size = etdump.buffer_size([*twin.sizes.values(), *(spec.nbytes for spec in specs if spec)])

        def run(inputs: Sequence[Any]) -> Dump:
            with tempfile.TemporaryDirectory() as folder:
                outputs = etdump.run(program, _typed(inputs, taken), size, Path(folder))
                return Dump(_typed(outputs, partition.outputs), twin.whole(etdump.read(Path(folder))[0].inside))

        return run

    def only_watched(self, partition: Partition) -> str | None:
        if not internals.shares_weights(partition.compile_specs):
            return None
        return "The emulator cannot load a blob with shared weights, so each method was compiled once more on its own."

    def script(self) -> Script:
        return _script(self.soc.name, _QUANT_DTYPES.get(self.recipe.precision))

    def lines_for(self, choice: Choice) -> Mapping[Place, str] | None:
        return fixes.lines_for(choice)

    def artifacts(self, partition: Partition, sites: Mapping[str, Site] | None = None) -> Mapping[str, bytes]:
        return {".qnn": partition.blob}


def _loggable(spec: TensorSpec | None) -> TensorSpec | None:
    """The delegate takes only a tensor's memory, so the program around it may call 16-bit floats integers."""
    return replace(spec, dtype=torch.int16) if spec and spec.dtype in etdump.UNLOGGED else spec


def _typed(values: Sequence[Any], specs: Sequence[TensorSpec | None]) -> list[Any]:
    pairs = zip(values, specs, strict=True)
    return [value.view(spec.dtype) if spec and value.itemsize == 2 else value for value, spec in pairs]


def _script(soc: str, quant_dtype: str | None) -> Script:
    quantizer = _QUANTIZER.format(soc=soc, dtype=quant_dtype) if quant_dtype else ""
    subject = "program, None" if internals.takes_programs() else "program.module(check_guards=False), inputs"
    run = _RUN.format(subject=subject, soc=soc, fp16=quant_dtype is None)
    return Script(_IMPORTS, quantizer, run, setup=_SETUP)
