"""SmolLM2-135M as ExecuTorch's `export_llm` takes it."""

import torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def weights_and_parameters():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    names = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn": "attention"}
    names |= {f"{letter}_proj": f"w{letter}" for letter in "qkvo"} | {"mlp": "feed_forward"}
    names |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    weights = model.state_dict()
    for old, new in names.items():
        weights = {name.replace(old, new): value for name, value in weights.items()}
    sizes = {"dim": 576, "hidden_dim": 1536, "n_heads": 9, "n_kv_heads": 3, "n_layers": 30, "vocab_size": 49152}
    return weights, sizes | {"rope_theta": model.config.rope_parameters["rope_theta"], "use_hf_rope": True}
