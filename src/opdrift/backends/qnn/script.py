"""The lowering as source text, for reproducers and fixes."""

from opdrift.backends.protocol import Script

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

_RUN = """\
specs = qnn.generate_qnn_executorch_compiler_spec(qnn.QcomChipset.{soc}, qnn.generate_htp_compiler_spec({fp16}))
loaded = Runtime.get().load_program(qnn.to_edge_transform_and_lower_to_qnn(program, None, specs).to_executorch().buffer)
outputs = loaded.load_method("forward").execute(inputs)"""

# Qualcomm's lowering makes its partitioner itself, so the classes are changed.
_KEEP_OFF = """\
from executorch.backends.qualcomm.partition import qnn_partitioner as qp
supports, preserves = qp.QnnOperatorSupport.is_node_supported, qp.filter_fn
qp.QnnOperatorSupport.is_node_supported = lambda self, _, node: not off_backend(node) and supports(self, _, node)
qp.filter_fn = lambda node: not off_backend(node) and preserves(node)"""


def lowering(soc: str, quant_dtype: str | None) -> Script:
    quantizer = _QUANTIZER.format(soc=soc, dtype=quant_dtype) if quant_dtype else ""
    run = _RUN.format(soc=soc, fp16=quant_dtype is None)
    return Script(_IMPORTS, quantizer, run, _KEEP_OFF, setup=_SETUP, hides_partitioner=True)
