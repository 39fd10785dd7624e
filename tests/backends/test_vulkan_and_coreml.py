"""Two targets that lower here and run elsewhere."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from stories import HEALTHY, RESIZE, TESTS, blamed, marked, slow

import opdrift
from opdrift.core import targets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Mac runs Core ML")

LOUD = """
    x = self.stem(x)
    energy = (x * 200).square()  # FAULT
    return self.mix(energy.sqrt())
"""
# XNNPACK plays a backend that does not survive a fork, in a worker that cannot load a program.
UNFORKABLE = """
from opdrift.backends.xnnpack.backend import XnnpackBackend
from opdrift.engine.execute import serving
from opdrift.engine.record import pte
XnnpackBackend.survives_fork = False
serving._loaded = pte.LoadedMethod = None
"""


@pytest.mark.parametrize(
    ("target", "precision"), [("vulkan", "fp32"), ("vulkan", "int8"), ("coreml", "fp16"), slow("coreml", "int8")]
)
def test_without_a_runtime_the_check_is_incomplete_and_says_what_to_supply(cli, target, precision):
    result = cli("check", TESTS / "models/small_cnn.py", "--target", target, "--precision", precision, "--out", "out")
    assert (result.status, result.out.split()[0], targets.find(target).runs_with in result.out) == (
        4,
        "INCOMPLETE",
        True,
    )
    assert (opdrift.load("out").partitions, Path("out/artifacts/model.pte").exists()) == (1, True)


@pytest.mark.parametrize(
    ("target", "precision", "named"), [("coreml", "fp16", 1), ("coreml", "fp32", 0), ("vulkan", "fp16", 1)]
)
def test_values_that_leave_the_range_of_fp16_are_named(check, model_file, target, precision, named):
    report = check(model := model_file(LOUD), target, precision)
    loud = [row for row in report.operators if row.metrics.get("peak_beyond_fp16", 0) > 65504]
    assert (report.findings, [{row.source.line} for row in loud]) == ((), [marked(model)] * named)
    assert sum(f"aten.square.default (model.py:{min(marked(model))}) reaches" in note for note in report.notes) == named


@pytest.mark.parametrize("target", ["vulkan", "coreml"])
def test_an_operator_can_be_kept_on_the_cpu_and_a_kit_probes_the_delegate(check, cli, model_file, target):
    report = check(model := model_file(HEALTHY), target, "fp32", "--set", "cpu:mix")
    assert [row.module for row in report.operators if row.on_cpu] == ["mix"]
    assert cli("compile", model, "--target", target, "--dump_intermediate_outputs", "-o", "kit").status == 0
    assert len(cli("show", "kit/probes-0.pte").out.split("float32")) > 6


def test_a_script_for_core_ml_is_known_to_compute_in_fp16(model_file, tmp_path):
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    given = runpy.run_path(str(model_file(LOUD)))
    with opdrift.capture(tmp_path / "out") as reports:
        program = torch.export.export(given["ModelUnderTest"], given["ModelInputs"])
        to_edge_transform_and_lower(program, partitioner=[CoreMLPartitioner()]).to_executorch()
    assert (reports[0].recipe.precision, reports[0].complete) == ("fp16", False)
    assert any("aten.square.default" in note for note in reports[0].notes)


@pytest.mark.slow
def test_a_runtime_that_does_not_survive_a_fork_never_starts_in_the_worker(check, model_file):
    model = model_file(RESIZE)
    model.write_text(model.read_text() + UNFORKABLE)
    report = check(model, "xnnpack", "fp32", "--fix")
    assert (blamed(report), report.fix.verified) == ([("backend", marked(model), "argument-ignored")], True)


def test_core_ml_lowers_a_model_with_state(check, model_file):
    init = 'self.register_buffer("seen", torch.zeros(1, 8, 9, 11))'
    report = check(
        model_file("self.seen.copy_(self.seen * 0.5 + self.stem(x))\nreturn self.seen.tanh()", init=init),
        "coreml",
        "fp16",
    )
    assert (report.verdict, report.partitions) == ("clean", 1)
