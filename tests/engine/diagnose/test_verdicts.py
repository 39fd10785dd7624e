"""Models that are easily called clean when they are not, or accused when they are right."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from stories import HEALTHY, TWO_CLAMPS, blamed, extended, marked

from opdrift.engine.diagnose import output_parts
from opdrift.engine.graph import metrics

BATCH = "ModelDynamicShapes = ({0: torch.export.Dim('n', min=1, max=7)},)\n"
PAIR = "torch.randn(2, 4, 8, 8)"
# A runtime whose `erf` kernel fails from some batch on.
FROM_A_SIZE = """
from opdrift.engine.execute.serving import ServedProgram
def execute(self, method, inputs, original=ServedProgram.__call__):
    if len(inputs[0]) > 4 and b"aten::erf" in self._content:
        raise SystemExit("no room")
    return original(self, method, inputs)
ServedProgram.__call__ = execute
"""
# A delegate that is right only while its inner tensors are exposed.
SHY = """
from opdrift.backend import Dump
from opdrift.backends.arm.backend import TosaBackend
def opened(self, partition, watched, original=TosaBackend.open):
    run = original(self, partition, watched)
    return run if watched else lambda inputs: Dump([output * 1.02 for output in run(inputs).outputs])
TosaBackend.open = opened
"""


def test_scores_beside_a_mask_are_judged_without_it(check, model_file):
    forward = "return self.stem(x).mean((2, 3)) - 3e4 * (torch.arange(8) % 3 == 0)  # FAULT"
    model = model_file(forward, inputs="torch.randn(6, 4, 3, 3) * 4")
    report = check(model, "tosa", "int8")
    assert report.outputs[0].sqnr_db > 30
    assert blamed(report)[0] == ("quantize", marked(model), "range")
    assert "without its outliers" in report.findings[0].evidence[0]


def test_small_parts_are_outliers_and_small_channels_and_nothing_in_ordinary_outputs():
    values = torch.randn(50, 6, generator=torch.Generator().manual_seed(0))
    for ordinary in (values, values.relu(), values.softmax(1), values.exp(), values[:1], values * 1e-9):
        assert output_parts.small_parts(ordinary) == []
    boxes = values * torch.tensor([300, 300, 300, 300, 1, 300])
    part, sqnr = output_parts.worst_part(boxes, (boxes / 8).round() * 8, 20)
    assert (part.name.format(0), sqnr) == ("index 4 of axis 1 of output 0", 0)
    assert output_parts.worst_part(boxes, (boxes * 8).round() / 8, 20) is None


def test_scores_under_two_masks_are_judged_without_either():
    scores = torch.linspace(-1, 1, 64) - 1e4 * (torch.arange(64) > 9) - 1e4 * (torch.arange(64) > 30)
    assert output_parts.outliers(scores).tolist() == (torch.arange(64) > 9).tolist()


def test_a_small_channel_of_a_batch_of_one_is_judged_over_the_samples(check, model_file):
    forward = "return self.stem(x).mean((2, 3)) * torch.tensor([900.0] * 7 + [1.0])"
    np.save("samples.npy", np.random.default_rng(0).normal(size=(6, 1, 4, 2, 2)) * 4)
    report = check(model_file(forward, inputs="torch.randn(1, 4, 2, 2)"), "xnnpack", "int8", "--inputs", "samples.npy")
    assert (report.outputs[0].sqnr_db > 20, report.findings[0].stage) == (True, "quantize")
    assert "Index 7 of the last axis of output 0" in " ".join(
        (report.findings[0].summary, *report.findings[0].evidence)
    )


def test_a_fault_of_the_samples_is_not_found_again_at_other_sizes(check, model_file):
    shapes = "ModelDynamicShapes = ({0: 2 * torch.export.Dim('n', min=1, max=4)},)\n"
    model = extended(model_file(TWO_CLAMPS, inputs="torch.randn(4, 4, 9, 11)"), shapes)
    report = check(model, "xnnpack", "fp32")
    assert [finding.sample for finding in report.findings] == [0]
    assert any("x [2, 4, 9, 11]; x [8, 4, 9, 11]" in note for note in report.notes)


def test_declared_sizes_are_run_and_named(check, model_file):
    report = check(extended(model_file(HEALTHY, inputs=PAIR), BATCH), "xnnpack", "fp32")
    assert report.verdict == "clean"
    assert any("x [1, 4, 8, 8]; x [7, 4, 8, 8]; x [5, 4, 8, 8]" in note for note in report.notes)


def test_the_operator_that_freezes_an_axis_is_named(check, model_file):
    forward = """
        count = x.shape[0]
        x = self.stem(x).reshape(count * 8, 8, 8).softmax(1).reshape(count, 64, 8)
        top, rest = x.split([60, 4], dim=1)  # FAULT
        return top.sum(1) * rest.sum(1)
    """
    model = extended(model_file(forward, inputs=PAIR), BATCH)
    report = check(model, "xnnpack", "fp32")
    assert blamed(report) == [("backend", marked(model), "frozen-axis")]
    assert "declared for 1 to 7" in report.findings[0].summary


def test_the_operator_that_fails_at_a_declared_size_is_named(check, model_file):
    forward = """
        x = self.stem(x).relu()
        x = torch.erf(x)  # FAULT
        return self.mix(x)
    """
    model = extended(model_file(forward, inputs=PAIR), BATCH + FROM_A_SIZE)
    report = check(model, "xnnpack", "fp32")
    assert blamed(report) == [("runtime", marked(model), "size")]
    assert "x [7, 4, 8, 8]" in report.findings[0].summary


def test_a_delegate_that_is_right_only_when_watched_is_a_finding(check, model_file):
    report = check(extended(model_file(HEALTHY), SHY), "tosa", "fp32")
    assert blamed(report) == [("backend", set(), None)]
    assert "wrong as it ships" in report.findings[0].summary


def test_a_dropped_nan_is_located_and_put_on_the_right_side(check, model_file):
    model = model_file("y = torch.sqrt(x)\nreturn torch.minimum(y, x)  # FAULT")
    report = check(model, "xnnpack", "fp32")
    assert blamed(report) == [("backend", marked(model), "nan-dropped")]
    assert report.outputs[0].unlike == "a number where PyTorch has NaN"


def test_another_shape_is_located_with_both_shapes(check, model_file):
    forward = """
        x = x.abs().unsqueeze(1)
        return F.max_pool3d(x, 3, stride=2, padding=1, dilation=(1, 2, 1), ceil_mode=True)  # FAULT
    """
    model = model_file(forward, inputs="torch.randn(1, 6, 6, 5)")
    report = check(model, "qnn", "fp16")
    assert blamed(report) == [("backend", marked(model), "shape")]
    assert "has [1, 1, 4, 3, 3]" in report.findings[0].summary


@pytest.mark.parametrize("result", ["early - late, early", "early - late + 1e-6 * torch.rand(1), torch.rand(3)"])
def test_a_branch_that_overwrites_the_result_of_another_is_named(check, model_file, result):
    forward = """
        x = self.stem(x)
        gate = x.abs().sum() > 0
        early = torch.cond(gate, lambda t: t.sin(), lambda t: t.cos(), (x,))  # FAULT
        late = torch.cond(gate, lambda t: t.exp(), lambda t: t.neg(), (early,))  # FAULT
        return {result}
    """
    model = model_file(forward.format(result=result))
    assert blamed(check(model, "xnnpack", "fp32")) == [("runtime", marked(model), "aliasing")]


@pytest.mark.parametrize(
    ("forward", "inputs", "target", "said"),
    [
        ("return (x - 512) + 512", "torch.randn(3, 5).bfloat16()", "xnnpack", "on the CPU, bfloat16"),
        ("return self.stem(x) * torch.rand(1, 8, 1, 1)", None, "xnnpack", "random by design (rand)"),
        ("return x", None, "xnnpack", "Compared 0 of 0"),
        ("return x", None, "tosa", "Compared 0 of 0"),
        ("return self.stem(x).masked_fill(x[:, :1] > 4, -torch.inf).softmax(-1)", None, "qnn", "HTP"),
        ("return self.stem(x).sum()", None, "neutron-ir", "Compared"),
    ],
)
def test_what_is_right_is_clean(cli, model_file, forward, inputs, target, said):
    result = cli("check", model_file(forward, **({"inputs": inputs} if inputs else {})), "--target", target)
    assert (result.status, said in result.out, "changed the result" in result.out) == (0, True, False), result.out


def test_only_a_true_infinity_may_become_the_largest_half():
    expected = torch.tensor([-torch.inf, -3.4e38, -1e6, torch.inf, -torch.inf])
    actual = torch.tensor([-65536.0, -65504, -65504, -65504, -100])
    assert (metrics.difference(expected, actual) > 0).tolist() == [False, False, True, True, True]


@pytest.mark.parametrize("target", ["xnnpack", "tosa", "qnn", "neutron-ir"])
@pytest.mark.parametrize("change", ["minmax", "histogram", "float", "16bit"])
def test_every_override_leaves_a_healthy_model_clean(cli, model_file, target, change):
    overrides = [{"node": "conv2d" if change != "16bit" else "conv2d_1", "change": change}]
    Path("recipe.json").write_text(json.dumps({"target": target, "precision": "int8", "overrides": overrides}))
    result = cli("check", model_file("return self.mix(self.stem(x))"), "--recipe", "recipe.json")
    assert result.status == (2 if change == "16bit" and target not in ("tosa", "qnn") else 0), result.out + result.err


def test_an_observer_that_averages_is_not_taken_for_unlike_data(check, model_file):
    quiet = np.random.default_rng(0).normal(size=(12, 1, 4, 9, 11)).astype("float32")
    loud = quiet[-1:] * 30
    np.save("calibration.npy", np.concatenate([quiet, loud]))
    np.save("quiet.npy", quiet)
    np.save("loud.npy", loud)
    model = model_file("return self.stem(x)")
    alike = check(model, "qnn", "int8", "--inputs", "loud.npy", "--calibration", "calibration.npy").findings[0]
    assert (alike.cause, "observer chose" in " ".join(alike.evidence)) == ("clipping", True)
    assert "in the input x" in alike.summary
    unlike = check(model, "qnn", "int8", "--inputs", "loud.npy", "--calibration", "quiet.npy").findings[0]
    assert unlike.cause == "calibration"


def test_a_write_that_quantizing_loses_is_not_put_down_to_coarse_steps(check, model_file):
    forward = """
        y = self.stem(x).sigmoid()
        y[:, :4] = y[:, :4] * 3  # FAULT
        return y
    """
    model = model_file(forward)
    assert blamed(check(model, "tosa", "int8")) == [("quantize", marked(model), "lost-write")]


def test_a_tensor_that_holds_the_next_operators_result_is_set_aside_and_reported(check, model_file):
    forward = """
        scores = self.query(x) @ x.transpose(1, 2) / 3
        return scores.masked_fill(self.later, -torch.inf).softmax(-1) @ x
    """
    init = "self.query = nn.Linear(8, 8)\nself.register_buffer('later', torch.ones(5, 5).triu(1).bool())"
    report = check(model_file(forward, init=init, inputs="torch.randn(1, 5, 8)"), "tosa", "int8")
    assert "backend" not in {finding.stage for finding in report.findings}
    assert any("for matmul" in note and "set aside" in note for note in report.notes)


def test_wrong_indices_are_put_on_the_operator_that_made_them(check, model_file):
    forward = """
        best = x.sum(1).topk(3).indices  # FAULT
        return x[best] * 2, best
    """
    model = model_file(forward, inputs="torch.randn(6, 4)")
    report = check(model, "qnn", "fp16")
    assert (report.verdict, blamed(report)[0][:2]) == ("diverged", ("backend", marked(model)))


def test_a_buffer_that_starts_with_garbage_is_the_only_finding(check, model_file):
    dirty = "import ctypes\nctypes.CDLL(None).mallopt(-6, 0x3C)  # glibc then fills new memory with a pattern\n"
    forward = "self.keys.index_copy_(1, at, x * 2)  # FAULT\nreturn x @ self.keys.transpose(1, 2)"
    init, inputs = "self.register_buffer('keys', torch.zeros(1, 5, 8))", "torch.randn(1, 2, 8), torch.arange(2)"
    model = extended(model_file(forward, init=init, inputs=inputs, arguments="x, at"), dirty)
    assert blamed(check(model, "qnn", "fp16")) == [("backend", marked(model), "state")]
