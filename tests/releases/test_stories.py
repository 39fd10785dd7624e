"""A short story for each backend. CI runs these on every ExecuTorch release that opdrift supports."""

import json
import platform
from importlib import metadata

import pytest
from stories import HEALTHY, RELEASE, blamed

import opdrift

RESIZED = 'return self.mix(F.interpolate(self.stem(x).relu(), scale_factor=1.5, mode="bilinear"))'


@pytest.mark.fault_of("1.4", "1.5", "1.6")
@pytest.mark.parametrize(("target", "precision"), [("xnnpack", "fp32"), ("tosa", "int8"), ("ethos-u85-256", "int8")])
def test_a_wrong_resize_is_located(check, model_file, target, precision):
    model = model_file(RESIZED)
    report = check(model, target, precision, *["--reduce", "--fix"] * (target == "xnnpack"))
    line = next(n for n, text in enumerate(model.read_text().splitlines(), 1) if "interpolate" in text)
    assert blamed(report) == [("backend", {line}, "argument-ignored")]
    assert not any("This release" in note or "untested" in note for note in report.notes)
    assert target != "xnnpack" or (report.fix.verified and report.findings[0].reproducer)


@pytest.mark.parametrize("target", ["neutron-ir", "vgf"])
def test_a_healthy_model_runs_on_the_backend_and_is_clean(check, cli, model_file, target):
    model = model_file("return self.mix(self.stem(x).relu()).permute(0, 2, 3, 1).softmax(-1)")
    if (target, RELEASE) == ("vgf", "1.5") and tuple(map(int, platform.libc_ver()[1].split("."))) < (2, 38):
        refused = cli("check", model, "--target", target)
        assert (refused.status, "needs GLIBC_2.38" in refused.err) == (2, True)
        return
    report = check(model, target, "int8")
    assert (report.findings, report.complete, any(row.on_cpu for row in report.operators)) == ((), True, False)
    assert report.coverage.largest_segment <= 3


def test_qualcomm_works_or_names_the_sdk_that_it_needs(cli, model_file):
    (row,) = (row for row in json.loads(cli("targets", "--json").out) if row["name"] == "qnn")
    result = cli("check", model_file(HEALTHY), "--target", "qnn", "--out", "out")
    if RELEASE in ("1.4", "1.5"):
        assert (result.status, "version 2.37" in row["obstacle"], row["obstacle"] in result.err) == (2, True, True)
    else:
        assert (result.status, row["obstacle"], opdrift.load("out").complete) == (0, None, True)
    assert f"ExecuTorch {metadata.version('executorch')}" in cli("targets").out


def test_the_fixture_works_with_this_pytest(opdrift):
    import torch

    opdrift.assert_matches(torch.nn.Linear(8, 8).eval(), torch.randn(2, 8), target="xnnpack")
