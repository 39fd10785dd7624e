"""`opdrift run` on ExecuTorch's own exporter for language models, with its custom attention and KV cache."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from language_models import TEXT, write_text
from stories import TESTS

import opdrift

EXPORTER = ("-m", "executorch.extension.llm.export.export_llm")
PLANTED = TESTS / "scripts/export_llm_planted.py"
FOUR_BITS = ("quantization.qmode=8da4w", "quantization.group_size=32")
ALL_QUANTIZED = (*FOUR_BITS, 'quantization.embedding_quantize="8,0"', "model.quantize_kv_cache=True")


def arguments(weights, **params):
    torch.save(weights, "model.pth")
    Path("model.json").write_text(json.dumps(params))
    return (
        *("base.checkpoint=model.pth", "base.params=model.json", "backend.xnnpack.enabled=True"),
        *("model.use_kv_cache=True", "model.use_sdpa_with_kv_cache=True"),
        *("export.max_seq_length=32", "export.max_context_length=32", "export.output_name=model.pte"),
    )


def tiny(layers):
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs

    torch.manual_seed(0)
    params = {"dim": 64, "hidden_dim": 128, "n_heads": 2, "n_layers": layers, "vocab_size": 96}
    return arguments(construct_transformer(ModelArgs(**params)).state_dict(), **params)


def smollm2():
    weights, params = runpy.run_path(TESTS / "models/smollm2_checkpoint.py")["weights_and_parameters"]()
    return arguments(weights, **params)


def assert_planted_fault(report, module):
    (finding,) = report.findings
    assert (finding.stage, finding.op, finding.module) == ("backend", "aten.silu.default", module)
    assert (finding.faulty_pass, finding.step) == ("Planted", 0)
    assert report.coverage.compared == report.coverage.operators
    steps = (report.tensors[f"sample-{step.index}"] for step in report.steps)
    differ = [n for n, own in enumerate(steps) if own["output.0.target"].argmax() != own["output.0.pytorch"].argmax()]
    assert ([report.token_change.step] if report.token_change else []) == differ[:1]


def test_a_fault_in_one_layer_is_found_through_prefill_and_decode(cli):
    module = "layers.1.feed_forward"
    assert cli("run", "--out", "out", PLANTED, module, *tiny(layers=2), *ALL_QUANTIZED).status == 1
    assert_planted_fault(report := opdrift.load("out"), module)
    assert (len(report.steps), report.not_checked) == (5, ())


@pytest.mark.fault_of("1.6")
@pytest.mark.slow
def test_a_fault_of_the_backend_gets_a_verified_fix(cli):
    script = TESTS / "scripts/export_llm_resizing.py", *tiny(layers=1), *FOUR_BITS, "backend.xnnpack.extended_ops=True"
    assert cli("run", "--fix", "--out", "out", *script).status == 1
    report = opdrift.load("out")
    assert ([finding.op for finding in report.findings], report.fix.verified) == (
        ["aten.upsample_bilinear2d.vec"],
        True,
    )


@pytest.mark.slow
def test_text_goes_through_prefill_and_decode_and_the_exporter_gets_better_weights(cli):
    write_text()
    flags, command = (*TEXT, "--max-kl", "0.0003"), (*EXPORTER, *tiny(layers=1), *ALL_QUANTIZED)
    assert cli("run", *flags, "--fix", "--out", "out", *command).status == 1
    report = opdrift.load("out")
    assert report.goal[0].measure.count == 8 * 25 + 7  # a window has a prompt of 7 tokens, and 24 more
    assert report.harm.kl == pytest.approx(report.goal[0].measure.target, 0.1) and report.fix.verified
    parts = {part.kind: part for part in report.harm.parts}
    assert 0 < parts["KV cache"].kl < parts["head"].kl and (parts["embedding"].bits, parts["wq"].group) == (8, 32)
    assert cli("run", *flags, "--recipe", "out/recipe.json", "--out", "again", *command).status == 0
    assert Path("model.pte").read_bytes() == Path("out/fixed.pte").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), FOUR_BITS, ALL_QUANTIZED, ("quantization.pt2e_quantize=xnnpack_dynamic",)])
def test_a_healthy_export_is_clean(cli, more):
    assert cli("run", "--strict", "--decode", "8", "--out", "out", *EXPORTER, *tiny(layers=1), *more).status == 0
    report = opdrift.load("out")
    assert (len(report.steps), report.coverage.compared) == (9, report.coverage.operators)


@pytest.mark.slow
def test_the_failure_in_bfloat16_is_put_on_a_linear_layer_that_the_backend_leaves(cli):
    assert cli("run", "--out", "out", *EXPORTER, *tiny(layers=1), *FOUR_BITS, "model.dtype_override=bf16").status == 3
    finding = opdrift.load("out").findings[0]
    assert (finding.cause, finding.op, finding.module) == ("crash", "aten.linear.default", "layers.0.attention.wq")


@pytest.mark.slow
def test_a_fault_in_one_layer_of_a_pretrained_model_is_found(cli):
    module = "layers.17.feed_forward"
    assert cli("run", "--out", "out", PLANTED, module, *smollm2()).status == 1
    assert_planted_fault(opdrift.load("out"), module)
