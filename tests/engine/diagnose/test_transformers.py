"""Transformers: small ones with random weights, and in the slow suite the pretrained ones."""

import pytest
import torch
from stories import TESTS

import opdrift

MODELS = TESTS / "models"


def small(kind):
    import transformers as hf

    torch.manual_seed(0)
    if kind == "vit":
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        return hf.ViTForImageClassification(hf.ViTConfig(**sizes, image_size=16, patch_size=8)), (
            torch.randn(1, 3, 16, 16),
        )
    if kind == "whisper":
        sizes = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
        config = hf.WhisperConfig(**sizes, num_mel_bins=8, max_source_positions=6)
        return hf.models.whisper.modeling_whisper.WhisperEncoder(config), (torch.randn(1, 8, 12),)
    config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50, n_positions=8)
    return hf.GPT2LMHeadModel(config), {"input_ids": torch.randint(50, (1, 6)), "use_cache": False}


@pytest.mark.parametrize(("kind", "precision"), [("vit", "fp32"), ("whisper", "int8"), ("gpt2", "fp32")])
def test_a_small_transformer_is_compared_whole_and_not_accused(kind, precision):
    model, inputs = small(kind)
    report = opdrift.check(model.eval(), inputs, target="xnnpack", precision=precision)
    assert (report.findings, report.not_checked) == ((), ())
    assert report.coverage.compared == report.coverage.operators > 15


def test_a_small_llama_with_its_static_cache_decodes_as_generate_does():
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=50, num_hidden_layers=1, initializer_range=0.5)).eval()
    prompt, length = torch.tensor([[5, 9, 4]]), torch.export.Dim("length", max=7)
    generated = model.generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=None)[0, 3:].tolist()
    model.generation_config.update(use_cache=True, cache_implementation="static")
    report = opdrift.check(
        TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=8).eval(),
        {"input_ids": prompt, "cache_position": torch.arange(3)},
        target="xnnpack",
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        decode=3,
    )
    assert (report.verdict, report.not_checked) == ("clean", ())
    assert [step.tokens for step in report.steps] == [(token, token) for token in generated]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "target", "precision"),
    [
        *(
            (model, "xnnpack", precision)
            for model in ("vit", "whisper_encoder", "distilgpt2")
            for precision in ("fp32", "int8")
        ),
        ("distilgpt2", "tosa", "fp32"),
        ("distilgpt2", "qnn", "fp16"),
    ],
)
def test_a_pretrained_transformer(check, cli, model, target, precision):
    report = check(MODELS / f"{model}.py", target, precision)
    assert report.coverage.compared >= 0.95 * report.coverage.operators > 0
    if any(finding.stage == "backend" for finding in report.findings):
        cli("reduce", "out", "--budget", "1800")
        assert all(finding.reproducer for finding in opdrift.load("out").findings if finding.stage == "backend")


@pytest.mark.slow
def test_a_pretrained_language_model_decodes_sixteen_steps(check):
    report = check(MODELS / "smollm2.py", "xnnpack", "fp32", "--decode", "16")
    assert (report.verdict, len(report.steps), report.token_change) == ("clean", 17, None)
    assert report.coverage.compared == report.coverage.operators
