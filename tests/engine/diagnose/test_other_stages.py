"""Faults of the stages before and after the backend."""

import numpy as np
import pytest
from stories import HEALTHY, JOINED_SCALES, RUNNING_SUM, blamed, marked

import opdrift


def test_a_python_value_baked_in_at_export(check, model_file):
    body = """
        x = self.stem(x)
        self.calls.append(None)
        x = x * len(self.calls)  # FAULT
        return self.mix(x)
    """
    model = model_file(body, init="self.calls = __import__('collections').UserList()")
    assert blamed(check(model, "xnnpack", "fp32")) == [("export", marked(model), None)]


@pytest.mark.parametrize("test", ["", "not "])
def test_a_branch_that_only_one_side_takes(check, model_file, test):
    body = f"""
        x = self.stem(x)
        if {test}torch.compiler.is_exporting():
            x = x.flip(2)  # FAULT
        return self.mix(x)
    """
    model = model_file(body)
    assert blamed(check(model, "xnnpack", "fp32")) == [("export", marked(model), None)]


def test_training_mode_is_pointed_out(check, model_file):
    model = model_file("return self.drop(self.stem(x))  # FAULT", init="self.drop = nn.Dropout()")
    model.write_text(model.read_text().replace(".eval()", ""))
    report = check(model, "xnnpack", "fp32")
    assert blamed(report) == [("export", marked(model), "training-mode")]
    assert (report.findings[0].module, report.not_checked[0]) == ("drop", "prepare")

    harmless = model_file(HEALTHY)
    harmless.write_text(harmless.read_text().replace(".eval()", ""))
    report = check(harmless, "xnnpack", "fp32")
    assert (report.verdict, report.complete) == ("clean", True)


def test_the_quantizer_drops_an_argument(check, model_file):
    model = model_file("x = self.stem(x)\nx = torch.rsub(x, 0.5, alpha=3)  # FAULT\nreturn self.mix(x)")
    report = check(model, "tosa", "int8")
    assert blamed(report) == [("prepare", marked(model), "argument-ignored")]
    assert report.findings[0].faulty_pass == "ScalarsToAttributePass"


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_a_shared_scale_wipes_out_a_part_of_a_good_looking_output(check, model_file, target):
    model = model_file(JOINED_SCALES)
    report = check(model, target, "int8")
    assert blamed(report) == [("quantize", marked(model), "range")]
    assert report.outputs[0].sqnr_db > 30


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_a_mask_is_blamed_where_it_widens_the_range(check, model_file, target):
    body = """
        scores = self.stem(x)
        scores = scores + self.mask  # FAULT
        return self.mix(scores.softmax(1))
    """
    model = model_file(body, init='self.register_buffer("mask", torch.tensor([0, -3e4] * 4).view(8, 1, 1))')
    assert blamed(check(model, target, "int8")) == [("quantize", marked(model), "range")]


def test_calibration_data_unlike_the_samples_is_one_finding(check, model_file, tmp_path):
    np.save(tmp_path / "dim.npy", np.random.default_rng(0).standard_normal((3, 4, 9, 11)) / 10)
    report = check(model_file(HEALTHY), "xnnpack", "int8", "--calibration", "dim.npy")
    assert [(finding.stage, finding.cause) for finding in report.findings] == [("quantize", "calibration")]
    assert not any("also calibrated" in note for note in report.notes)


def test_noise_that_is_spread_accuses_no_operator(check, model_file):
    report = check(model_file(HEALTHY), "xnnpack", "int8", "--min-sqnr", "90")
    assert blamed(report) == [("quantize", set(), None)]
    assert report.noisiest


def test_initial_state_is_lost_in_the_pte(check, model_file):
    model = model_file(**RUNNING_SUM)
    assert blamed(check(model, "xnnpack", "fp32")) == [("runtime", marked(model), "state")]


def test_writes_through_a_view_are_followed(check, model_file):
    body = """
        x = self.stem(x)
        x[:, :2] *= 3
        x[:, 5] = 1
        return self.mix(x.relu_())
    """
    report = check(model_file(body), "xnnpack", "fp32")
    assert (report.verdict, report.coverage.compared) == ("clean", report.coverage.operators)


def test_a_sample_in_another_memory_layout_is_read_right():
    import torch

    torch.manual_seed(0)
    model, example = torch.nn.Conv2d(4, 8, 3).eval(), torch.randn(1, 4, 9, 11)
    sample = example.contiguous(memory_format=torch.channels_last)
    report = opdrift.check(model, (example,), target="xnnpack", samples=[(sample,)])
    assert (report.verdict, report.not_checked) == ("clean", ())
    assert report.outputs[0].sqnr_db > 100


@pytest.mark.parametrize(("offset", "findings"), [(1e-7, 0), (1e-5, 1)])
def test_export_may_differ_by_what_a_model_makes_of_its_last_bits(offset, findings):
    import torch

    from opdrift.core.job import Job, Settings, Subject, Workspace
    from opdrift.core.recipe import Recipe
    from opdrift.engine.diagnose.stages.export import check_export
    from opdrift.engine.load import model

    class Touchy(torch.nn.Module):
        def forward(self, x):
            return (x.exp() * (1 if torch.compiler.is_exporting() else 1 + offset) * 700).sin()

    eager = model.eager("touchy", Touchy().eval(), torch.linspace(0, 1, 500))
    job = Job(Subject(), Settings(Recipe("portable", "fp32")), Workspace())
    result = check_export(job, eager, eager.export(), [eager.args])
    assert (35 < result.sqnr_db < 80, len(result.faults)) == (True, findings)


def test_calibration_data_that_holds_the_samples_is_not_called_unlike_them(check, model_file):
    samples = np.random.default_rng(0).standard_normal((8, 4, 9, 11), dtype=np.float32)
    samples[0] *= 300
    np.save("all.npy", samples)
    flags = "--calibration", "all.npy", "--inputs", "all.npy", "--observer", "minmax"
    report = check(model_file(HEALTHY), "xnnpack", "int8", *flags)
    assert {(finding.stage, finding.cause) for finding in report.findings} == {("quantize", "range")}
