"""Real faults of the backends are found, and healthy models are left alone."""

import numpy as np
import pytest
from stories import HEALTHY, RESIZE, TESTS, TWO_CLAMPS, blamed, marked

CONFIGURATIONS = [("xnnpack", "fp32"), ("xnnpack", "fp16"), ("xnnpack", "int8"), ("tosa", "fp32"), ("tosa", "int8")]


@pytest.mark.parametrize(("target", "precision"), CONFIGURATIONS)
def test_a_resize_is_the_only_operator_blamed(check, model_file, target, precision):
    model = model_file(RESIZE)
    report = check(model, target, precision)
    assert blamed(report) == [("backend", marked(model), "argument-ignored")]
    assert report.findings[0].op == "aten.upsample_bilinear2d.vec"
    assert (report.coverage.compared, report.coverage.operators, report.watching) == (4, 4, "unchanged")
    # The operators after the fault drift, but are right on their own inputs.
    last = report.operators[-1]
    assert last.cumulative.sqnr_db < 25 < last.local.sqnr_db
    assert report.not_checked == ()


@pytest.mark.parametrize(("target", "precision"), CONFIGURATIONS)
def test_a_transformer_block_is_clean_and_covered(check, model_file, target, precision):
    model = model_file(
        """
        q, k, v = self.qkv(self.norm(x)).reshape(1, 8, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        attended = ((q @ k.transpose(-2, -1)) * 0.35).softmax(-1) @ v
        x = x + self.out(attended.transpose(1, 2).reshape(1, 8, 16))
        return F.gelu(x).mean(1)
        """,
        init="self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)",
        inputs="torch.randn(1, 8, 16)",
    )
    report = check(model, target, precision)
    assert blamed(report) == []
    assert [row.id for row in report.operators if not row.compared] == []


@pytest.mark.parametrize(("target", "precision"), [("xnnpack", "fp32"), ("tosa", "int8")])
def test_equal_axes_do_not_hide_a_layout(check, model_file, target, precision):
    body = """
        x = torch.relu(self.mix(x)).permute(0, 2, 3, 1)
        x = torch.sigmoid(x) + x.amax(1, keepdim=True)
        return F.max_pool2d(self.mix(x[:, :, 1:]), 2)
    """
    report = check(model_file(body, inputs="torch.randn(1, 8, 8, 8)"), target, precision)
    assert (report.verdict, report.coverage.compared) == ("clean", report.coverage.operators)


@pytest.mark.parametrize(("target", "precision"), [("xnnpack", "int8"), ("tosa", "fp32")])
def test_partitions_cpu_operators_and_several_inputs_and_outputs(check, model_file, target, precision):
    body = """
        x = self.stem(x)
        top, index = torch.atan2(x, y.abs() + 1).topk(5)
        x = F.interpolate(self.mix(top), scale_factor=1.3, mode="bilinear")  # FAULT
        return {"image": x, "index": index}
    """
    model = model_file(body, arguments="x, y", inputs="torch.randn(1, 4, 9, 11), torch.randn(1, 8, 9, 11)")
    report = check(model, target, precision, "--min-sqnr", "0")
    assert blamed(report) == [("backend", marked(model), "argument-ignored")]
    rows = {row.id: row for row in report.operators}
    assert (rows["atan2"].partitions, rows["atan2"].compared) == ((), True)
    assert rows["conv2d"].partitions != rows["conv2d_1"].partitions
    assert len(report.outputs) == 2


def test_a_fusion_fault_names_what_is_right_apart(check, model_file):
    model = model_file(TWO_CLAMPS)
    report = check(model, "xnnpack", "fp32")
    assert blamed(report) == [("backend", marked(model), "fusion")]
    assert report.findings[0].op == "aten.hardtanh.default"


def test_a_segment_is_narrowed_to_the_operator_with_the_same_error(check, model_file):
    # XNNPACK fuses the clamp into the product, so the two have one tensor.
    model = model_file("y = x * x  # FAULT\nreturn torch.relu(y)", inputs="torch.randn(2, 16) * 900")
    (finding,) = check(model, "xnnpack", "fp16").findings
    assert ([node.id for node in finding.nodes], finding.cause) == (["mul"], "overflow")


def test_one_run_finds_two_faults(check, model_file):
    body = """
        x = F.interpolate(self.stem(x), scale_factor=0.8, mode="bilinear")  # FAULT
        return self.mix(x).softmax(-1)  # FAULT
    """
    model = model_file(body)
    first, second = sorted(marked(model))
    assert sorted(blamed(check(model, "xnnpack", "fp32")), key=lambda found: min(found[1])) == [
        ("backend", {first}, "argument-ignored"),
        ("backend", {second}, "layout"),
    ]


@pytest.mark.parametrize(("target", "precision"), [("portable", "fp32"), ("xnnpack", "fp16")])
def test_an_infinity_that_a_decomposition_discards_is_not_blamed(check, model_file, target, precision):
    model = model_file("return F.softplus(x, 3)", inputs="torch.linspace(-5, 200, 640)")
    report = check(model, target, precision)
    assert (report.verdict, blamed(report)) == ("clean", [])


def test_overflow_is_blamed_where_it_arises_and_only_on_its_sample(check, model_file, tmp_path):
    body = """
        square = x * x  # FAULT
        return x * torch.rsqrt(square.mean(-1, keepdim=True) + 1)
    """
    model = model_file(body, inputs="torch.randn(2, 16)")
    samples = np.random.default_rng(0).standard_normal((12, 2, 16)).astype("float32")
    samples[9] *= 700
    np.save(tmp_path / "samples.npy", samples)
    report = check(model, "xnnpack", "fp16", "--inputs", "samples.npy")
    assert blamed(report) == [("backend", marked(model), "overflow")]
    assert (report.samples, report.findings[0].sample) == (12, 9)
    assert np.isinf(report.tensors[report.findings[0].tensors]["actual"]).any()


def test_a_faulty_decomposition_is_not_its_own_reference(check, model_file):
    model = model_file("return torch.asinh(x.abs() * -500 - 900)  # FAULT")
    assert blamed(check(model, "tosa", "fp32")) == [("backend", marked(model), None)]


def test_the_line_is_the_innermost_one_even_in_a_helper(check, model_file):
    body = """
        def shrink(x):
            return F.interpolate(x, scale_factor=0.8, mode="bilinear")  # FAULT
        return self.mix(shrink(self.stem(x)))
    """
    model = model_file(body)
    report = check(model, "xnnpack", "fp32")
    assert blamed(report)[0][1] == marked(model)
    assert [frame.function for frame in report.operators[1].stack] == ["forward", "shrink"]


def test_flags_override_the_derived_tolerances(check, model_file):
    assert check(model_file(RESIZE), "xnnpack", "int8", "--max-lsb", "255", "--min-sqnr", "0").verdict == "clean"
    strict = check(model_file(HEALTHY), "xnnpack", "fp32", "--rtol", "0")
    assert "aten.conv2d.default" in {finding.op for finding in strict.findings}


def test_a_wrong_output_with_no_operator_to_blame_is_an_unlocated_finding(check, model_file):
    report = check(model_file(RESIZE), "xnnpack", "fp32", "--rtol", "1000", "--min-sqnr", "40")
    assert blamed(report) == [("backend", set(), None)]


def test_repeating_accuses_neither_a_random_operator_nor_a_healthy_one(check, model_file):
    model = model_file("x = self.stem(x)\nreturn self.mix(x + torch.rand(x.shape))")
    assert blamed(check(model, "tosa", "fp32", "--repeat", "3")) == []
    assert check(model_file(HEALTHY), "xnnpack", "int8", "--repeat", "3").verdict == "clean"


@pytest.mark.slow
@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_pretrained_resnet18(check, tmp_path, target, precision):
    from models.resnet18 import photographs

    np.save(tmp_path / "photographs.npy", np.stack(photographs()))
    models = TESTS / "models"
    healthy = check(models / "resnet18.py", target, precision, "--inputs", "photographs.npy")
    assert blamed(healthy) == []
    assert healthy.coverage.compared >= 0.95 * healthy.coverage.operators
    resized = check(models / "resnet18_resized.py", target, precision)
    assert blamed(resized) == [("backend", marked(models / "resnet18_resized.py"), "argument-ignored")]
