"""Each step runs in a process of its own, and uses nothing of opdrift.

A .pte is measured on ExecuTorch's runtime. A peer is measured in PyTorch, with only its weights rounded.
"""

import json
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = runpy.run_path(str(Path(__file__).parents[2] / "tests/models/smollm2_checkpoint.py"))
NAME, WINDOW = MODEL["NAME"], 127


def prose(*names):
    return " ".join(" ".join(topics[name] for name in names).split())


GIVEN = prose("import", "execmodel", "objects", "types")
UNSEEN = {"near": prose("calls", "exceptions"), "far": prose("formatstrings")}


def windows(text, start, count):
    tokens = AutoTokenizer.from_pretrained(NAME)(text).input_ids[start:]
    return torch.tensor(tokens[: count * WINDOW]).view(count, WINDOW)


def calibration():
    """What `opdrift fix` calibrates on."""
    return windows(GIVEN, 1024, 17)


def load():
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), False)
    return model


def divergences(logits):
    model, found = load(), {}
    for name, text in UNSEEN.items():
        pairs = ((model(each[None]).logits[0].log_softmax(-1), logits(each)) for each in windows(text, 0, 8))
        kl = [(right.exp() * (right - own.log_softmax(-1))).sum(-1).mean() for right, own in pairs]
        found[name] = round(float(sum(kl) / len(kl)), 4)
    return found


def prepare():
    weights, parameters = MODEL["weights_and_parameters"]()
    torch.save(weights, "model.pth")
    Path("model.json").write_text(json.dumps(parameters))
    Path("text.txt").write_text(GIVEN)


def decoder(file):
    import executorch.extension.llm.custom_ops.custom_ops
    import executorch.kernels.quantized  # noqa: F401
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(file)
    method = program.load_method("forward")

    def logits(window, _=program):
        steps = ((token.reshape(1, 1).clone(), torch.tensor([place])) for place, token in enumerate(window))
        return torch.cat([method.execute(each)[0].clone() for each in steps])

    return logits


def program(file):
    return {"bytes": Path(file).stat().st_size} | divergences(decoder(file))


def speed(*files):
    """The programs take turns, so that a busy moment harms all."""
    decoders, window, rates = {file: decoder(file) for file in files}, calibration()[0], {file: [] for file in files}
    for _ in range(9):
        for file, logits in decoders.items():
            start = time.perf_counter()
            logits(window)
            rates[file].append(WINDOW / (time.perf_counter() - start))
    return {file: round(statistics.median(each), 1) for file, each in rates.items()}


def linears(model):
    return [each for each in model.modules() if isinstance(each, torch.nn.Linear)]


def with_8_bit_embedding(model, size):
    table = model.get_input_embeddings().weight
    scales = table.abs().amax(1, keepdim=True) / 127
    table.copy_((table / scales).round() * scales)
    return model, size + table.numel() + 4 * len(table)


def torchao_awq():
    """Its `convert` step takes no format that ExecuTorch lowers, so the factors that it finds are applied here."""
    from torchao.prototype.awq import AWQConfig
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    model, base = load(), IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32))
    quantize_(model, AWQConfig(base, step="prepare"))
    model(calibration())
    for layer, result in zip(linears(model), linears(rounded := load()), strict=True):
        factors = layer.act_obs.calculate_qparams()
        scaled = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
        scaled.weight.data = result.weight * factors
        quantize_(scaled, base)
        result.weight.copy_(scaled.weight.dequantize() / factors)
    return with_8_bit_embedding(rounded, sum(each.weight.numel() for each in linears(rounded)) * 9 // 16)


def torchao_gptq():
    from torchao.prototype.gptq import GPTQConfig
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    model, base = load(), Int4WeightOnlyConfig(group_size=32)
    quantize_(model, GPTQConfig("observe", base))
    model(calibration())
    quantize_(model, GPTQConfig("convert", base))
    return with_8_bit_embedding(model, sum(each.weight.numel() for each in linears(model)) * 5 // 8)


def nncf(ratio):
    """With AWQ and scale estimation. `ratio` is the share of the weights that get 4 bits."""
    import nncf

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = load()

        def forward(self, tokens):
            return self.model(input_ids=tokens, use_cache=False).logits

    compressed = nncf.compress_weights(
        Logits(),
        mode=nncf.CompressWeightsMode.INT4_SYM,
        group_size=32,
        ratio=ratio,
        dataset=nncf.Dataset(calibration()[:, None]),
        awq=True,
        scale_estimation=True,
        all_layers=ratio == 1,
    )
    return compressed, sum(each.nbytes for each in compressed.state_dict().values())


def llama_cpp(kind):
    """With an importance matrix. It stores the tied embedding and head once, in 8 bits."""
    import gguf

    if not Path("imatrix.gguf").exists():
        write_gguf(gguf, "float.gguf")
        Path("calibration.txt").write_text(AutoTokenizer.from_pretrained(NAME).decode(calibration().flatten()))
        words = ["llama-imatrix", "-m", "float.gguf", "-f", "calibration.txt", "-c", "128", "-o", "imatrix.gguf"]
        subprocess.run(words, check=True, capture_output=True)
    words = ["llama-quantize", "--imatrix", "imatrix.gguf", "float.gguf", f"{kind}.gguf", kind]
    subprocess.run(words, check=True, capture_output=True)
    model, tensors = load(), {each.name: each for each in gguf.GGUFReader(f"{kind}.gguf").tensors}
    for name, weight, order in gguf_weights(gguf, model):
        weight[order] = torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type))
    model.lm_head.weight.copy_(model.get_input_embeddings().weight)
    return model, int(sum(each.n_bytes for each in tensors.values()))


def gguf_weights(gguf, model):
    """Each with its name there, and the order of its rows there: llama.cpp rotates neighbouring channels."""
    names, size = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers), model.config.head_dim
    for name, weight in model.model.named_parameters(prefix="model"):
        order = torch.arange(len(weight))
        order = (
            order.view(-1, 2, size // 2).transpose(1, 2).flatten()
            if name.split(".")[-2] in ("q_proj", "k_proj")
            else order
        )
        yield names.get_name(name, try_suffixes=(".weight",)), weight, order


def write_gguf(gguf, file):
    model, tokenizer = load(), json.loads(AutoTokenizer.from_pretrained(NAME).backend_tokenizer.to_str())["model"]
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["merges"]])
    writer.add_add_bos_token(False)
    for name, weight, order in gguf_weights(gguf, model):
        writer.add_tensor(name, weight[order].numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peer(name):
    known = {"torchao-awq": torchao_awq, "torchao-gptq": torchao_gptq}
    known |= {"nncf": lambda: nncf(1), "nncf-mixed": lambda: nncf(0.8)}
    model, size = known[name]() if name in known else llama_cpp(name)
    return {"bytes": size} | divergences(lambda window: getattr(out := model(window[None]), "logits", out)[0])


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
