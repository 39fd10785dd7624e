import sys

from executorch.backends.qualcomm.utils import utils as qnn
from executorch.runtime import Runtime
from steps import exported, run

SOC = qnn.QcomChipset.SM8650


def quantizer():
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    made = QnnQuantizer(soc_model=SOC)
    dtype = QuantDtype["use_" + sys.argv[2].replace("int8", "8a8w")]
    made.set_default_quant_config(dtype, is_conv_per_channel=True, is_linear_per_channel=True)
    return made


program, inputs = exported(quantizer)
specs = qnn.generate_qnn_executorch_compiler_spec(SOC, qnn.generate_htp_compiler_spec(sys.argv[2] == "fp16"))
pte = qnn.to_edge_transform_and_lower_to_qnn(program, None, specs).to_executorch().buffer
loaded = Runtime.get().load_program(pte)
run(loaded.load_method("forward"), inputs)
