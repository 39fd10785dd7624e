"""Sequences of calls, language models with a KV cache, and models whose layers repeat."""

import pytest
import torch
import torch.nn.functional as F
from stories import RUNNING_SUM, blamed, marked
from torch import nn

import opdrift

DELAYED = {
    "forward": """
        late = F.interpolate(self.last, scale_factor=0.8, mode="bilinear")  # FAULT
        self.last.copy_(self.stem(x))
        return self.mix(late)
    """,
    "init": 'self.register_buffer("last", torch.zeros(1, 8, 9, 11))',
}


@pytest.fixture
def frames(tmp_path):
    torch.save(list(torch.randn(3, 1, 4, 9, 11, generator=torch.Generator().manual_seed(0))), tmp_path / "frames.pt")
    return "--inputs", "frames.pt"


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_a_fault_that_needs_an_earlier_call_names_its_step(model_file, check, cli, frames, target):
    model = model_file(**DELAYED)
    report = check(model, target, "fp32", *frames, "--sequence")
    assert (blamed(report), report.findings[0].step) == ([("backend", marked(model), "argument-ignored")], 1)
    assert [step.sqnr_db > 80 for step in report.steps] == [True, False, False]
    assert all(step.buffer == "last" and step.buffer_sqnr_db > 80 for step in report.steps)
    for form, last in (([], "step 2: output"), (["--html"], f"step 2: {report.steps[2].sqnr_db:.1f} dB")):
        assert "It first shows at step 1." in (shown := cli("show", "out", *form).out) and last in shown


def test_from_fresh_state_that_fault_does_not_show(model_file, check, frames):
    report = check(model_file(**DELAYED), "xnnpack", "fp32", *frames, "--no-sequence")
    assert (report.verdict, report.steps) == ("clean", ())


def test_a_healthy_running_sum_in_int8(model_file, check, frames):
    model = model_file(
        "self.seen.add_(self.stem(x))\nreturn self.mix(self.seen)", init=DELAYED["init"].replace("last", "seen")
    )
    report = check(model, "xnnpack", "int8", *frames, "--sequence")
    assert (report.verdict, len(report.steps), report.not_checked) == ("clean", 3, ())


def test_a_lost_initial_value_shows_at_the_first_step(model_file, check, frames):
    model = model_file(**RUNNING_SUM)
    report = check(model, "xnnpack", "fp32", *frames, "--sequence")
    assert (blamed(report), report.findings[0].step) == ([("runtime", marked(model), "state")], 0)


class Remembering(nn.Module):
    """A language model whose logits read the cache through a resize. By 0.8 that is wrong on XNNPACK."""

    def __init__(self, factor):
        super().__init__()
        torch.manual_seed(0)
        self.factor, self.words = factor, nn.Embedding(50, 11)
        self.register_buffer("cache", torch.zeros(1, 2, 9, 11))
        self.head = nn.Linear(2 * int(9 * factor) * int(11 * factor), 50, bias=False)

    def forward(self, tokens, positions):
        self.cache.index_copy_(2, positions, self.words(tokens)[:, None].repeat(1, 2, 1, 1))
        return self.head(F.interpolate(self.cache, scale_factor=self.factor, mode="bilinear").flatten(1))


def decoded(model, **settings):
    length = torch.export.Dim("length", max=8)
    prompt = (torch.tensor([[3, 7]]), torch.arange(2))
    return opdrift.check(model.eval(), prompt, target="xnnpack", dynamic_shapes=({1: length}, {0: length}), **settings)


def test_the_first_wrong_token_and_the_operator_behind_it():
    report = decoded(model := Remembering(0.8), decode=6)
    tokens = [model(torch.tensor([[3, 7]]), torch.arange(2)).argmax()]
    for position in range(2, 8):
        tokens.append(model(tokens[-1].reshape(1, 1), torch.tensor([position])).argmax())
    assert [step.tokens[0] for step in report.steps] == tokens

    change, (finding,) = report.token_change, report.findings
    assert change.step == next(step.index for step in report.steps if len(set(step.tokens)) > 1)
    assert (change.stage, change.nodes, finding.op) == ("backend", finding.nodes, "aten.upsample_bilinear2d.vec")


def test_a_token_that_quantization_changes_is_charged_to_that():
    from modules import xnnpack_quantizer

    report = decoded(Remembering(1.0), decode=6, quantizer=xnnpack_quantizer(weight_qmin=-1, weight_qmax=1))
    assert (report.token_change.stage, [node.id for node in report.token_change.nodes]) == ("quantize", ["linear"])


def test_decoding_past_the_cache_is_refused():
    with pytest.raises(opdrift.BadInput, match=r"decode step 8 fails.*make the cache longer"):
        decoded(Remembering(1.0), decode=9)


def test_only_a_language_model_decodes(model_file, cli):
    result = cli("check", model_file(**DELAYED), "--target", "xnnpack", "--decode", "2")
    assert (result.status, "--sequence" in result.err) == (2, True)


LAYERS = {
    "forward": "return self.layers(self.stem(x))",
    "init": """
        class Layer(nn.Conv2d):
            def forward(self, x):
                x = super().forward(x)
                return F.interpolate(x, scale_factor=0.8, mode="bilinear")  # FAULT
        self.layers = nn.Sequential(*(Layer(8, 8, 1) for _ in range(3)))
    """,
    "inputs": "torch.randn(1, 4, 23, 27)",
}


@pytest.mark.parametrize(("target", "precision"), [("xnnpack", "fp32"), ("tosa", "int8")])
def test_each_step_has_the_error_of_each_layer(model_file, check, frames, target, precision):
    init = (
        DELAYED["init"]
        + """
self.layers = nn.Sequential(nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU()), nn.Conv2d(8, 8, 1))"""
    )
    forward = (
        DELAYED["forward"]
        .replace("self.mix(late)", "self.layers(late)")
        .replace("self.stem(x)", "self.mix(self.stem(x)).abs()")
    )
    report = check(model_file(forward, init=init), target, precision, *frames, "--sequence")
    assert all(list(step.layers) == ["stem", "mix", "layers.0", "layers.1"] for step in report.steps)
    assert [step.layers["mix"] > 30 for step in report.steps] == [True, True, True]
    assert [step.layers["layers.0"] > 30 for step in report.steps] == [True, False, False]
    assert [step.layers["layers.1"] for step in report.steps] == pytest.approx(
        [s.sqnr_db for s in report.steps], abs=0.2
    )


def test_a_fault_in_every_layer_is_one_finding_and_one_fix(model_file, check, cli):
    model = model_file(**LAYERS)
    report = check(model, "xnnpack", "fp32", "--fix")
    assert blamed(report) == [("backend", marked(model), "argument-ignored")]
    assert sorted(place.module for place in report.findings[0].instances) == ["layers.0", "layers.1", "layers.2"]
    assert (report.fix.verified, report.fix.attempts, len(report.fix.recipe.overrides)) == (True, 1, 3)
    assert cli("show", "out", "--operators").out.count("finding 1") == 3


@pytest.mark.parametrize(("target", "precision"), [("xnnpack", "fp32"), ("tosa", "int8")])
def test_modules_compares_one_part_and_says_so(model_file, check, target, precision):
    report = check(model_file(**LAYERS), target, precision, "--modules", "layers.1")
    assert [(finding.module, finding.instances) for finding in report.findings] == [("layers.1", ())]
    assert [row.module for row in report.operators if row.compared] == ["layers.1"] * 2
    assert report.coverage.operators == 7


def test_a_fault_outside_the_modules_is_unlocated_and_a_wrong_name_refused(model_file, check, cli):
    model = model_file(**LAYERS)
    assert [finding.op for finding in check(model, "xnnpack", "fp32", "--modules", "stem").findings] == [None]
    result = cli("check", model, "--target", "xnnpack", "--modules", "layer.1")
    assert (result.status, "layers.1" in result.err) == (2, True)
