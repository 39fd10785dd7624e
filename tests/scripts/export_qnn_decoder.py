"""A two-layer decoder of Qualcomm's Llama example: prefill and decode methods in 16a4w that share one blob,
with the cache as quantized inputs and outputs. It knows nothing of opdrift."""

import sys
from pathlib import Path

import torch
from executorch.backends.qualcomm._passes import TagQuantIO
from executorch.backends.qualcomm._passes.build_quant_io import BuildQuantIo
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.builders.utils import is_graph_output
from executorch.backends.qualcomm.export_utils import make_quantizer
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from executorch.backends.qualcomm.utils import constants
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.qualcomm.oss_scripts.llama.model.static_llama import LlamaModel
from executorch.examples.qualcomm.oss_scripts.llama.static_llm_quant_recipe import LlamaStories260KQuantRecipe
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

CONTEXT, WORDS, HEAD = 24, 96, 16
TOKENS_A_CALL = {"kv_forward": 1, "prefill_forward": 8}


def decoder(tokens_a_call):
    torch.manual_seed(0)
    sizes = {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2, "n_kv_heads": 2, "head_dim": HEAD}
    settings = ModelArgs(**sizes, vocab_size=WORDS, max_seq_len=CONTEXT, max_context_len=CONTEXT, use_kv_cache=True)
    settings.max_batch_size, settings.kv_io_bit_width = 1, 8
    model = LlamaModel(settings, ar_len=tokens_a_call)
    for layer in model.layers:
        layer.attention.prepare_attention_conv()
        layer.feed_forward.prepare_feedforward_conv()
    return qnn.convert_linear_to_conv2d(model).eval()


def calls(model, count):
    """Consecutive calls on random tokens. Each one's new keys and values go into the next one's cache."""
    tokens, (mask,), _, keys, values = model.get_example_inputs()
    width, generator = model.ar_len, torch.Generator().manual_seed(1)
    for start in range(0, count * width, width):
        tokens = torch.randint(WORDS, tokens.shape, dtype=tokens.dtype, generator=generator)
        positions, mask = torch.arange(start, start + width, dtype=torch.int32)[None], mask.clone()
        mask[..., :start] = 0
        yield (inputs := (tokens, mask, positions, *keys, *values))
        _, new_keys, new_values = model(*inputs)
        keys = [old.slice_scatter(new, -1, start, start + width) for old, new in zip(keys, new_keys, strict=True)]
        values = [old.slice_scatter(new, -2, start, start + width) for old, new in zip(values, new_values, strict=True)]


def integer_type(node):
    if node.op == "placeholder" and node.name.startswith("args_"):
        return torch.uint8
    if node.op == "placeholder" and node.name == "atten_mask":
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
        model = decoder(width)
        data = list(calls(model, 2))
        quantizer = make_quantizer(soc_model="SM8650")
        quantizer.set_recipe(LlamaStories260KQuantRecipe().recipe)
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
