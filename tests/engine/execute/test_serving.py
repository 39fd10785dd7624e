"""The .pte runs on the real runtime on every target, with simulators and Python serving what the runtime lacks."""

from pathlib import Path

import pytest
import torch
from stories import marked

import opdrift

TWO_DELEGATES = "return self.mix(torch.atan2(y := self.stem(x), y.abs() + 1))"
SMOOTHING = """
y = self.stem(x) + self.level
self.level.copy_(y * 0.5)
return self.mix(y)
"""


def level(value):
    return f"self.register_buffer('level', torch.full((1, 8, 9, 11), {value}))"


def partitions(report):
    return {operator.partitions for operator in report.operators}


@pytest.mark.parametrize("target", ["tosa", "neutron-ir"])
def test_several_delegates_are_served_around_a_cpu_kernel(check, model_file, target):
    report = check(model_file(TWO_DELEGATES), target, "int8")
    assert (report.verdict, report.complete, report.not_checked) == ("clean", True, ())
    assert {(), (0,), (1,)} <= partitions(report)
    # That of `neutron-ir` holds the IR, which no device runs.
    assert Path("out/artifacts/model.pte").exists() == (target == "tosa")


@pytest.mark.parametrize("target", ["tosa", "neutron-ir"])
def test_an_operator_with_no_kernel_anywhere_is_a_finding(check, model_file, target):
    model = model_file("y = torch.lgamma(self.stem(x).abs() + 1)  # FAULT\nreturn self.mix(y)")
    (finding,) = check(model, target, "int8").findings
    assert (finding.op, {finding.source[0].line}) == ("aten.lgamma.default", marked(model))


@pytest.mark.parametrize(("initial", "causes"), [(0.0, []), (3.0, ["state"])])
def test_buffers_live_in_the_served_program(check, model_file, initial, causes):
    report = check(model_file(SMOOTHING, init=level(initial)), "tosa", "fp32")
    assert [finding.cause for finding in report.findings] == causes
    assert len(report.steps) == 3


def test_a_served_kernel_runs_in_both_branches_at_every_size(check, model_file):
    model = model_file(
        "op = torch.ops.own.twice\nreturn torch.cond(x.sum() > 0, lambda x: op(x).sin(), lambda x: op(-x), (x,))",
        inputs="torch.rand(3, 5)",
    )
    own = """
library = torch.library.Library("own", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.define("twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
ModelDynamicShapes = ({0: torch.export.Dim("rows", min=2, max=7)},)
"""
    model.write_text(model.read_text() + own)
    report = check(model, "portable", "fp32")
    assert (report.verdict, report.complete) == ("clean", True)
    notes = " ".join(report.notes)
    assert "input 0 negated" in notes and "[7, 5]" in notes


def test_a_branch_that_nothing_enters_leaves_the_check_incomplete(check, cli, model_file):
    model = model_file("return torch.cond((x.sum() - 123.456).abs() < 0.01, torch.sin, torch.cos, (x,))")
    report = check(model, "portable", "fp32")
    assert (report.verdict, report.complete) == ("clean", False)
    assert "no sample enters a branch" in report.missing[0].reason
    assert cli("check", model, "--target", "portable", "--no-strict").status == 0


def test_a_model_with_state_is_checked_call_after_call_unless_asked_otherwise(check, model_file):
    model = model_file(SMOOTHING, init=level(0.0))
    assert check(model, "xnnpack", "fp32").samples == 3
    alone = check(model, "xnnpack", "fp32", "--no-sequence")
    assert (alone.samples, alone.steps, alone.complete) == (1, (), True)


def test_an_experiment_can_fork_after_the_emulator_has_carried_state(check, model_file):
    """The emulator's threads do not survive a fork, in which the next job or experiment would then hang."""
    model = model_file(SMOOTHING, init=level(0.0))
    for _ in range(2):
        report = check(model, "qnn", "fp16", "--timeout", "120")
        # QNN leaves the buffer's memory unset, so the verdict depends on what that held.
        assert (report.verdict != "error", report.samples) == (True, 3)


def test_a_copy_into_a_buffer_is_no_operator_that_went_unseen(check, model_file):
    report = check(model_file(SMOOTHING, init=level(0.0)), "tosa", "int8")
    assert (report.verdict, report.coverage.compared) == ("clean", report.coverage.operators)


@pytest.mark.parametrize(("target", "precision", "lost"), [("tosa", "int8", True), ("xnnpack", "fp32", False)])
def test_an_input_that_the_model_writes_is_a_result(check, model_file, target, precision, lost):
    forward = "y = self.stem(x)\ntotal.add_(y)  # FAULT\nreturn y * total"
    model = model_file(forward, arguments="x, total", inputs="torch.randn(1, 4, 9, 11), torch.randn(1, 8, 9, 11)")
    found = [({each.source[0].line}, each.cause) for each in check(model, target, precision).findings]
    assert found == [(marked(model), "state")] * lost


def test_compare_follows_a_delay_line_beyond_two_samples_and_names_the_state(cli, model_file):
    body = "y = x * 2 + self.older\nself.older.copy_(self.last * 1)\nself.last.copy_(x)\nreturn y"
    init = "self.register_buffer('last', torch.zeros(4, 8))\nself.register_buffer('older', torch.zeros(4, 8))"
    forgetful = model_file("return x * 2", inputs="torch.randn(4, 8)", name="forgetful")
    assert cli("compile", forgetful, "--target", "portable", "-o", "lost.pte").status == 0
    torch.save([torch.randn(4, 8), torch.randn(4, 8)], "two.pt")
    model = model_file(body, init=init, inputs="torch.randn(4, 8)")
    assert cli("compare", model, "--pte", "lost.pte", "--inputs", "two.pt", "--out", "out").status == 1
    assert opdrift.load("out").findings[0].cause == "state"


def test_an_input_that_is_only_scaled_in_place_is_no_result(check, model_file):
    assert check(model_file("x /= 4\nreturn self.stem(x)"), "tosa", "int8").findings == ()


def test_the_calls_that_opdrift_adds_need_no_labels(check, model_file):
    init = "self.register_buffer('seen', torch.zeros(1, 8))"
    model = model_file("self.seen.add_(x)\nreturn x + self.seen", init=init, inputs="torch.randn(1, 8)")
    torch.save([torch.eye(8)[2:3], torch.eye(8)[5:6]], "two.pt")
    Path("labels.txt").write_text("2\n5\n")
    report = check(model, "portable", "fp32", "--inputs", "two.pt", "--labels", "labels.txt")
    assert (report.samples, [(each.target, each.count) for each in report.measures]) == (3, [(1, 2)])
