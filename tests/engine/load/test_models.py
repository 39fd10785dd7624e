"""Models as users have them: nested inputs and outputs, several methods, control flow, their own quantization."""

import textwrap
from dataclasses import dataclass

import pytest
import torch
from modules import IMAGE, RESIZE_OP, ROWS, Resizing, found, perceptron, xnnpack_quantizer
from stories import RESIZE, blamed, marked

import opdrift


def extend(path, code):
    path.write_text(path.read_text() + textwrap.dedent(code))
    return path


def test_keyword_nested_and_integer_inputs_with_a_dictionary_of_outputs(model_file, check):
    forward = """
        x = self.stem(pair["image"]) * times + self.table(ids).reshape(1, 8, 1, 1)
        x = F.interpolate(x, scale_factor=0.8, mode="bilinear")  # FAULT
        return {"map": self.mix(x) + shift, "extra": [pair["more"][0] * 2, None]}
    """
    inputs = '{"image": torch.randn(1, 4, 9, 11), "more": [torch.randn(3)]}, 3'
    model = model_file(
        forward, init="self.table = nn.Embedding(5, 4)", arguments="pair, times, *, ids, shift", inputs=inputs
    )
    report = check(
        extend(model, 'ModelKwargs = {"shift": torch.ones(1), "ids": torch.tensor([1, 4])}'), "xnnpack", "int8"
    )
    assert blamed(report) == [("backend", marked(model), "argument-ignored")]
    assert report.not_checked == ()


@dataclass
class Detections:
    boxes: torch.Tensor
    scores: torch.Tensor


def test_a_dataclass_of_outputs_reaches_a_worker_that_does_not_know_it():
    class Detector(Resizing):
        def forward(self, x):
            return Detections(super().forward(x), x.sigmoid())

    report = opdrift.check(Detector().eval(), {"x": IMAGE}, target="xnnpack", samples=[{"x": IMAGE * 2}])
    assert (found(report), len(report.outputs), report.not_checked) == ([("backend", RESIZE_OP)], 2, ())


@pytest.mark.parametrize(("factor", "findings"), [(2.0, []), (0.8, [("backend", RESIZE_OP)])])
def test_a_model_that_was_exported_channels_last(factor, findings):
    image = IMAGE.contiguous(memory_format=torch.channels_last)
    report = opdrift.check(Resizing(factor).eval(), (image,), target="xnnpack", samples=[(image,), (IMAGE,)])
    assert (found(report), report.samples) == (findings, 2)


def test_samples_for_one_dictionary_argument():
    class Batched(torch.nn.Module):
        def forward(self, batch):
            return batch["image"] - batch["mask"]

    batch = {"image": IMAGE, "mask": -IMAGE}
    assert opdrift.check(Batched(), (batch,), target="xnnpack", samples=[batch, batch]).samples == 2


def test_each_sample_runs_at_its_own_size(model_file, check, tmp_path):
    model = model_file("return self.mix(torch.relu(self.stem(x)))")
    extend(model, 'ModelDynamicShapes = {"x": {2: torch.export.Dim("height", min=3, max=20)}}')
    torch.save([torch.randn(1, 4, height, 11) for height in (3, 20)], tmp_path / "samples.pt")
    report = check(model, "xnnpack", "int8", "--inputs", "samples.pt")
    assert (report.verdict, report.coverage.compared) == ("clean", 3)
    assert [report.tensors[f"sample-{n}"]["output.0.target"].shape[2] for n in (0, 1)] == [3, 20]


def test_a_fault_in_a_second_method_names_that_method(model_file, check, cli):
    model = model_file("return self.stem(x)")
    body = RESIZE.replace("self.stem", "self")
    code = f"def shrink(self, x):{body}\nModel.shrink = shrink\nModelMethods = {{'shrink': ModelInputs}}\n"
    report = check(extend(model, code), "xnnpack", "fp32")
    assert blamed(report) == [("backend", marked(model), "argument-ignored")]
    assert report.findings[0].nodes[0].method == "shrink"
    assert [row.method for row in report.operators] == ["forward"] + ["shrink"] * 4
    assert "expected" in report.tensors[report.findings[0].tensors]
    assert "of the method shrink" in cli("show", "out").out


@pytest.mark.slow
def test_a_crash_in_a_second_method_is_located_there(model_file, check):
    code = """
        def shifted(self, x):
            return self(x) + x.sum()  # FAULT
        Model.shifted, ModelMethods = shifted, {"shifted": ModelInputs}
    """
    model = extend(model_file("return self.stem(x)"), code)
    report = check(model, "xnnpack", "int8")
    assert (blamed(report), report.findings[0].nodes[0].method) == ([("backend", marked(model), "crash")], "shifted")


CONTROL_FLOW = ("--tosa_spec", "TOSA-1.0+FP+cf")


def test_a_fault_inside_a_branch_names_its_own_operator(model_file, check):
    forward = """
        def small(y):
            return F.interpolate(y * 2, scale_factor=0.8, mode="bilinear")
        def plain(y):
            return y[:, :, :7, :8].clone()
        return torch.cond(x.abs().sum() > 0, small, plain, (self.stem(x),))  # FAULT
    """
    model = model_file(forward)
    (finding,) = check(model, "tosa", "fp32", *CONTROL_FLOW).findings
    assert (finding.op, [source.line for source in finding.source]) == (RESIZE_OP, sorted(marked(model)))


def test_a_healthy_loop(model_file, check):
    forward = """
        def body(count, y):
            return count + 1, torch.tanh(self.mix(y))
        return torch.while_loop(lambda count, y: count < 3, body, (torch.tensor(0), self.stem(x)))[1]
    """
    report = check(model_file(forward), "tosa", "fp32", *CONTROL_FLOW)
    assert (report.verdict, report.outputs[0].sqnr_db > 80) == ("clean", True)


def test_a_quantizer_of_the_users_own_is_the_one_that_is_diagnosed():
    coarse = xnnpack_quantizer(act_qmin=-2, act_qmax=1)
    report = opdrift.check(Resizing(2.0).eval(), IMAGE, target="xnnpack", quantizer=coarse)
    assert {finding.stage for finding in report.findings} == {"quantize"}
    assert all(finding.source for finding in report.findings)
    assert (report.recipe.precision, report.not_checked, report.scripted) == ("int8", (), True)


def test_a_graph_from_quantization_aware_training_is_lowered_as_it_is():
    from torchao.quantization.pt2e import move_exported_model_to_eval
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

    prepared = prepare_qat_pt2e(torch.export.export(Resizing(), (IMAGE,)).module(), xnnpack_quantizer(is_qat=True))
    prepared(IMAGE).square().mean().backward()
    torch.optim.SGD(prepared.parameters(), lr=0.1).step()
    report = opdrift.check(move_exported_model_to_eval(convert_pt2e(prepared)), IMAGE, target="xnnpack")
    assert (found(report), report.findings[0].deviation.unit) == ([("backend", RESIZE_OP)], "LSB")
    assert (report.recipe.precision, report.not_checked) == ("int8", ("prepare", "quantize"))
    assert "It is wrong too when lowered on its own." in report.findings[0].evidence


@pytest.mark.parametrize("scheme", ["weight-only", "dynamic"])
def test_torchao_s_quantized_weights(scheme):
    from torchao import quantization as ao

    settings = {"weight_dtype": torch.int4}
    configs = {
        "weight-only": ao.IntxWeightOnlyConfig(**settings, granularity=ao.PerGroup(32)),
        "dynamic": ao.Int8DynamicActivationIntxWeightConfig(**settings, weight_granularity=ao.PerGroup(32)),
    }
    ao.quantize_(model := perceptron(), configs[scheme])
    report = opdrift.check(model, ROWS, target="xnnpack")
    assert (report.verdict, report.findings) == ("clean", ())
    assert report.coverage.compared == report.coverage.operators >= 3


def test_dynamic_quantization_by_a_quantizer_is_not_accused():
    quantizer = xnnpack_quantizer(is_dynamic=True, is_per_channel=True)
    report = opdrift.check(perceptron(), ROWS, target="xnnpack", quantizer=quantizer)
    assert (report.findings, report.coverage.compared) == ((), 3)
