"""A short story for each backend. CI runs these on every ExecuTorch release that opdrift supports."""

import json
import platform
from importlib import metadata
from pathlib import Path

import pytest
from stories import HEALTHY, RELEASE, blamed

import opdrift
from opdrift.core import targets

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


@pytest.mark.parametrize(("target", "status"), [("cortex-m", 0), ("vulkan", 4), ("coreml", 4)])
def test_a_target_without_a_simulator_of_its_own_lowers(cli, model_file, target, status):
    inputs = (
        "torch.randn(1, 4, 9, 11).to(memory_format=torch.channels_last)" if status == 0 else "torch.randn(1, 4, 9, 11)"
    )
    result = cli("check", model_file("return self.mix(self.stem(x).relu())", inputs=inputs), "--target", target)
    assert result.status == (2 if targets.find(target).obstacle() else status), result


def test_an_ethos_u_kit_has_probes_and_a_bundled_program(cli, model_file):
    flags = "--target", "ethos-u55-128", "--dump_intermediate_outputs", "-o", "kit"
    assert cli("compile", model_file("return self.mix(self.stem(x).relu())"), *flags).status == 0
    assert Path("kit/bundled/sample-0/probes-0.bpte").exists()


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
