"""A quantized language model is judged by its predictions, and the report says which of its parts harm them."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from language_models import GROUPWISE, TEXT, divergence, load, model_file, on_runtime, windows, write_text

import opdrift
from opdrift.bundle.data import prose
from opdrift.bundle.divergence import Divergence


@pytest.fixture(autouse=True)
def text(cli):
    write_text()


def figures(report):
    return {each.name: each for each in report.measures}


def test_the_figures_are_those_of_the_shipped_program_on_the_text(cli):
    run = cli("check", model := model_file(), *GROUPWISE, *TEXT, "--out", "out")
    report, module, tokens = opdrift.load("out"), load(model), windows(0, 256)
    right, own = module(tokens), on_runtime("out/artifacts/model.pte", tokens)
    kl, found = divergence(right, own), figures(report)
    loss = (torch.nn.functional.cross_entropy(each[:, :-1].mT, tokens[:, 1:]).exp() for each in (own, right))
    assert (found["KL divergence"].target, found["KL divergence"].count) == (pytest.approx(float(kl.mean()), 1e-3), 256)
    assert found["KL divergence at the 99th percentile"].target == pytest.approx(float(kl.quantile(0.99)), 1e-3)
    assert found["top-token agreement"].target == (own.argmax(-1) == right.argmax(-1)).float().mean()
    assert [found["perplexity"].target, found["perplexity"].pytorch] == pytest.approx(list(map(float, loss)), 1e-3)
    assert found["KL divergence"].interval[0] < kl.mean() < found["KL divergence"].interval[1]
    (finding,) = report.findings
    assert (run.status, finding.stage, finding.cause, report.goal[0].bound) == (1, "quantize", "goal", 0.1)
    assert report.harm.kl == pytest.approx(float(kl.mean()), 0.1) and "rests on" not in run.out
    assert cli("check", model, *GROUPWISE, *TEXT, "--max-kl", 2 * float(kl.mean()), "--out", "out").status == 0
    assert opdrift.load("out").outputs[0].sqnr_db < 20


def test_the_layer_that_does_the_harm_is_named_with_its_bytes(cli):
    spoilt = "last = self.blocks[1]; last.down.weight.data.mul_(4)[:, ::32] += 30; last.up.weight.data[::32] = 0"
    spoilt += "; last.up.bias.data[::32] = 0"
    assert cli("check", model_file(spoilt, size=0.3), *GROUPWISE, *TEXT, "--max-kl", 1e-3, "--out", "out").status == 1
    report = opdrift.load("out")
    worst = max(report.harm.parts, key=lambda part: part.kl)
    assert (worst.module, worst.bits, worst.group, worst.bytes) == ("blocks.1.down", 4, 32, 64 * 128 * 9 // 16)
    assert (report.findings[0].module, report.findings[0].op) == ("blocks.1.down", "aten.linear.default")
    assert {"embedding", "head", "activations", "down"} < {part.kind for part in report.harm.parts}
    assert "blocks.1.down  4 bits in groups of 32, 4.6 KB" in cli("show", "out", "--sensitivity").out
    assert 'title="blocks.1.down: 4 bits in groups of 32, 4.6 KB"' in Path("out/report.html").read_text()
    assert cli("pack", "out", "--redact", "--out", "shared.zip").status == 0
    shared = opdrift.load("shared.zip")
    assert shared.harm == report.harm and "artifacts/text.json" in set(report.files) - set(shared.files)


def test_without_text_the_report_says_what_the_figure_rests_on(cli):
    run = cli("check", model_file(), *GROUPWISE, "--out", "out")
    assert run.status == 1 and "rests on 32 predictions alone" in run.out
    assert cli("check", "lm.py", *GROUPWISE, "--min-sqnr", 1, "--out", "out").status == 0
    assert opdrift.load("out").goal == ()


def test_padding_does_not_count_and_a_model_that_sees_ahead_has_no_perplexity():
    module, tokens = load(model_file(causal=False)), windows(0, 32)

    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = module

        def forward(self, tokens, attention_mask):
            return self.inner(tokens * attention_mask)

    report = opdrift.check(Masked().eval(), (tokens, (torch.arange(32) < 20).long()[None]), target="portable")
    assert (report.verdict, figures(report)["KL divergence"].count) == ("clean", 20)
    assert "perplexity" not in figures(report)


def test_a_bundle_keeps_only_the_first_logits_unless_a_measure_needs_them():
    module = torch.nn.Sequential(torch.nn.Embedding(40_000, 8), torch.nn.Linear(8, 40_000)).eval()
    samples = [(torch.randint(40_000, (1, 32)),) for _ in range(6)]
    for flags, kept in (({}, 4), ({"top_k": 1}, 6)):
        report = opdrift.check(module, samples[0], samples=samples, target="xnnpack", out="out", **flags)
        assert sum("output.0.target" in own for own in report.tensors.values()) == kept
        assert figures(report)["KL divergence"].count == 6 * 32


def test_a_classifier_can_be_held_to_a_divergence():
    torch.manual_seed(0)
    module, example = torch.nn.Linear(8, 5).eval(), (torch.randn(16, 8) * 9,)
    reports = [
        opdrift.check(module, example, target="xnnpack", precision="int8", goal={"max_kl": most}) for most in (1, 1e-9)
    ]
    assert [(each.verdict, each.goal[0].measure.count) for each in reports] == [("clean", 16), ("diverged", 16)]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--text", "text.txt"), "needs both --text"),
        (("--text", "none.txt", "--tokenizer", "tokenizer.json"), "none.txt: cannot be read"),
        (("--text", "text.txt", "--tokenizer", "text.txt"), "text.txt: cannot be used as a tokenizer"),
        (("--text", "empty.txt", "--tokenizer", "."), "holds no text"),
        ((*TEXT, "--max-tokens", 5), "takes 32 tokens a call"),
        (("--text", "text.txt", "--tokenizer", "other.json"), "knows 96 tokens"),
        (("--max-kl", 0), "above 0"),
    ],
)
def test_text_that_cannot_be_used_is_refused(cli, flags, said):
    Path("empty.txt").write_text(" \n")
    other = json.loads(Path("tokenizer.json").read_text())
    other["model"]["vocab"] = {word: number + 100 for word, number in other["model"]["vocab"].items()}
    Path("other.json").write_text(json.dumps(other))
    run = cli("check", model_file(), *GROUPWISE, *flags)
    assert run.status == 2 and said in run.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_reads_alike_however_it_was_saved_and_windows_begin_as_the_tokenizer_asks(encoding):
    class Marking:
        def encode(self, text):
            return [1, *text.encode(), 2]

    Path("saved.txt").write_bytes("ab\r\ncd\r\n".encode(encoding))
    text = prose.read("saved.txt", Marking(), 3)
    assert (text.start, bytes(text.measured), bytes(text.spare)) == ((1,), b"ab\n", b"cd")


def test_a_masked_logit_costs_nothing_and_nan_is_never_near():
    right = np.array([[0, 0, -np.inf], [0, 0, -np.inf]])
    (tally := Divergence()).add(0, np.array([[0, math.log(3), -np.inf], [0, np.nan, 0]]), right)
    kl, _, agreement = tally.measures()
    assert (kl.target, agreement.target) == (pytest.approx((math.log(4 / 3) / 2 + 100) / 2), 0.5)


def test_the_interval_covers_the_true_mean_although_neighbours_err_together():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(100):
        shifts = generator.normal(size=64).repeat(8) * 0.1
        (tally := Divergence()).add(0, np.stack([shifts, -shifts], 1), np.zeros((512, 2)))
        low, high = tally.measures()[0].interval
        covered += low < 0.1**2 / 2 < high
    assert 88 <= covered < 100


@pytest.mark.parametrize("labels", [1, 2])
def test_a_classifier_with_a_label_for_each_token_type_is_no_language_model(labels):
    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.types = torch.nn.Embedding(96, 8), torch.nn.Embedding(labels, 8)
            self.head = torch.nn.Linear(8, labels)

        def forward(self, tokens, types):
            return self.head((self.words(tokens) + self.types(types)).mean(1))

    inputs = windows(0, 32), torch.zeros(1, 32, dtype=torch.long)
    report = opdrift.check(Classifier().eval(), inputs, target="xnnpack", precision="int8")
    assert (report.measures, report.goal, bool(report.outputs)) == ((), (), True)


def test_a_model_that_comes_quantized_is_not_said_to_meet_the_goal(cli):
    quantizing = "from torchao import quantization as ao"
    quantizing += "; ao.quantize_(self, ao.Int8DynamicActivationIntxWeightConfig(torch.int4))"
    run = cli("check", model_file(quantizing), "--target", "xnnpack", *TEXT, "--out", "out")
    assert (run.status, opdrift.load("out").measures) == (4, ()) and "comes quantized" in run.out


def test_an_easy_beginning_of_the_text_does_not_put_the_blame_on_the_backend(cli):
    Path("text.txt").write_text("e" * 640 + Path("text.txt").read_text())
    easy = windows(0, 32)[0, 0]
    model = model_file(f"self.tokens.weight.data[{easy}] = 1e4 * self.head.weight.data[0]; self.norm.weight.data *= 3")
    assert cli("check", model, *GROUPWISE, *TEXT, "--max-tokens", 2048, "--out", "out").status == 1
    report = opdrift.load("out")
    assert [finding.stage for finding in report.findings] == ["quantize"]
    assert report.harm.kl == pytest.approx(report.goal[0].measure.target, 0.5)


def test_a_model_that_takes_one_token_a_call_gets_the_text_step_by_step():
    class Stepping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = torch.nn.Embedding(96, 32), torch.nn.Linear(32, 96)
            self.register_buffer("cache", torch.zeros(32, 32))

        def forward(self, token, position):
            self.cache.index_copy_(0, position, self.tokens(token)[0])
            return self.head((self.cache * (torch.arange(32) <= position)[:, None]).sum(0, keepdim=True))

    example, text = (torch.tensor([[3]]), torch.tensor([0])), {"text": "text.txt", "tokenizer": ".", "max_tokens": 64}
    report = opdrift.check(Stepping().eval(), example, target="xnnpack", **text)
    assert (report.verdict, report.complete, report.goal[0].measure.count) == ("clean", True, 64)
