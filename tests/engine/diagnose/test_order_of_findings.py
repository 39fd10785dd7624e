"""One fault gives one finding, on the model's own line, and the most harmful finding comes first."""

import numpy as np
import pytest
from stories import TESTS, blamed, extended, marked

import opdrift

UNEVEN_4_BITS = """
from torchao import quantization as ao
uneven = {"weight_mapping_type": ao.MappingType.ASYMMETRIC}
ao.quantize_(ModelUnderTest, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32), **uneven))
"""
TAGGER = """
import torch
from executorch.exir import to_edge_transform_and_lower
from torch.export._patches import register_lstm_while_loop_decomposition

class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.rnn = torch.nn.Linear(3, 6), torch.nn.LSTM(6, 5, batch_first=True)

    def forward(self, x):
        x = self.before(x)
        x, _ = self.rnn(x)  # FAULT
        return x.tanh()

length = torch.export.Dim("length", min=2, max=8)
with register_lstm_while_loop_decomposition():
    program = torch.export.export(Tagger().eval(), (torch.randn(1, 4, 3),), dynamic_shapes=({1: length},))
to_edge_transform_and_lower(program).to_executorch()
"""


@pytest.mark.parametrize("weights", [(1, 0.01), (0.01, 1)])
def test_the_fault_that_harms_the_output_most_comes_first(check, model_file, weights):
    body = f"""
        x = self.stem(x)
        resized = F.interpolate(x, scale_factor=0.8, mode="bilinear")  # FAULT
        odds = self.mix(x).softmax(-1)  # FAULT
        return resized * {weights[0]} + odds[..., :7, :8] * {10 * weights[1]}
    """
    model = model_file(body)
    lines = [min(lines) for _, lines, _ in blamed(check(model, "xnnpack", "fp32"))]
    assert lines == sorted(marked(model), reverse=weights[0] < weights[1])


def test_the_scale_that_harms_the_output_most_comes_first(check, model_file):
    body = """
        phase = self.stem(x) * 9
        return torch.remainder(phase, x[:, :1].abs() / 4 + 0.2)  # FAULT
    """
    model = model_file(body)
    first, *others = blamed(check(model, "tosa", "int8"))
    assert first[:2] == ("quantize", marked(model)) and others


def test_the_reader_of_a_wrong_tensor_is_no_second_finding(check, model_file):
    body = """
        x = self.stem(x)
        first = F.elu(x)
        second = F.celu(x, 2.0)  # FAULT
        return first + second
    """
    model = model_file(body)
    report = check(model, "ethos-u55-128", "int8")
    assert blamed(report) == [("backend", marked(model), None)]
    assert "add, which reads its result, is wrong too" in " ".join(report.findings[0].evidence)


def test_an_operator_in_two_wrong_segments_is_one_finding(cli, model_file, tmp_path):
    body = """
        x = self.mix(self.stem(x)).softmax(-1)  # FAULT
        return x + torch.sigmoid(x)
    """
    model = model_file(body)
    cli("run", "--out", "out", TESTS / "scripts/export_model.py", model, "xnnpack", "int8")
    ((stage, lines, cause),) = blamed(opdrift.load(tmp_path / "out"))
    assert (stage, cause) == ("backend", "layout") and marked(model) <= lines


def test_a_layer_that_torchao_rewrote_is_named_by_the_models_line(check, model_file):
    model = model_file("return self.fc(x)  # FAULT", init="self.fc = nn.Linear(64, 32)", inputs="torch.randn(5, 64)")
    report = check(extended(model, UNEVEN_4_BITS), "xnnpack", "int8")
    assert blamed(report) == [("backend", marked(model), None)]
    assert report.findings[0].source[0].file == str(model)


@pytest.mark.parametrize("before", ["self.before(x)", "torch.cat([x, x], 2)"], ids=["the script fails", "it ends"])
def test_an_lstm_that_freezes_its_length_is_named(cli, tmp_path, before):
    (script := tmp_path / "tagger.py").write_text(TAGGER.replace("self.before(x)", before))
    cli("run", "--out", "out", script)
    assert blamed(opdrift.load(tmp_path / "out"))[0] == ("backend", marked(script), "frozen-axis")


@pytest.mark.parametrize("gates", [(0, 1), (1, 0)])
def test_a_sample_that_hides_a_faults_harm_does_not_decide_its_place(check, model_file, tmp_path, gates):
    body = """
        x = self.stem(x)
        resized = F.interpolate(x, scale_factor=0.8, mode="bilinear")  # FAULT
        odds = self.mix(x).softmax(-1)  # FAULT
        return resized * gate + odds[..., :7, :8] * 0.1 + 1
    """
    model = model_file(body, inputs="torch.randn(1, 4, 9, 11), torch.ones(1)", arguments="x, gate")
    (tmp_path / "samples").mkdir()
    image = np.random.default_rng(0).normal(size=(1, 4, 9, 11)).astype("float32")
    for number, gate in enumerate(gates):
        np.savez(tmp_path / f"samples/{number}.npz", x=image, gate=np.full(1, gate, "float32"))
    report = check(model, "xnnpack", "fp32", "--inputs", "samples")
    assert [min(lines) for _, lines, _ in blamed(report)] == sorted(marked(model))
