"""Lowers a decoder as Qualcomm's Llama example does. It knows nothing of opdrift.

Prefill and decode methods in 16a4w share one blob, and the cache goes in and out as 8-bit integers.
"""

import sys
from pathlib import Path

import torch
from executorch.backends.qualcomm._passes import TagQuantIO
from executorch.backends.qualcomm._passes.build_quant_io import BuildQuantIo
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.builders.utils import is_graph_output
from executorch.backends.qualcomm.quantizer.custom_annotation import annotate_kv_8bit
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from executorch.backends.qualcomm.utils import constants
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from static_decoder import WORDS, Decoder, calls
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

TOKENS_A_CALL = {"kv_forward": 1, "prefill_forward": 8}


def integer_type(node):
    if node.op == "placeholder" and node.name.startswith("cache_"):
        return torch.uint8
    if node.op == "placeholder" and node.name == "mask":
        return torch.uint16
    if node.op == "call_function" and is_graph_output(node):
        return torch.uint16 if node.meta["val"].shape[-1] == WORDS else torch.uint8
    return None


def passes():
    jobs = get_qnn_pass_manager_cls(QnnExecuTorchBackendType.kHtpBackend).get_capture_program_passes()
    jobs[TagQuantIO][constants.QCOM_PASS_ACTIVATE_KEY] = True
    jobs[TagQuantIO][constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY]["get_quant_io_dtype_fn"] = integer_type
    return jobs


modules, examples = {}, {}
with torch.no_grad():
    for method, width in TOKENS_A_CALL.items():
        model = qnn.convert_linear_to_conv2d(Decoder(width)).eval()
        data = list(calls(model, 2))
        quantizer = QnnQuantizer(soc_model=qnn.QcomChipset.SM8650)
        quantizer.set_default_quant_config(QuantDtype.use_16a4w, is_conv_per_channel=True, act_observer=MinMaxObserver)
        quantizer.add_custom_quant_annotations((annotate_kv_8bit,))
        prepared = prepare_pt2e(torch.export.export(model, data[0], strict=True).module(), quantizer)
        for inputs in data:
            prepared(*inputs)
        modules[method], examples[method] = convert_pt2e(prepared), data[0]

options = qnn.generate_htp_compiler_spec(use_fp16=False, use_weight_sharing=True)
specs = qnn.generate_qnn_executorch_compiler_spec(qnn.QcomChipset.SM8650, options, shared_buffer=False)
edge = qnn.to_edge_transform_and_lower_to_qnn(
    modules, examples, dict.fromkeys(modules, specs), passes_job={method: passes() for method in modules}
)
planning = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
built = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning, passes=[BuildQuantIo()]))
Path(sys.argv[1]).write_bytes(built.buffer)
