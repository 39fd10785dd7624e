"""The target `openvino`, on the real runtime."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from stories import HEALTHY, TESTS, blamed, marked

import opdrift

ON_ANY_CPU = "--set", "7bit:*"
SATURATES = platform.machine() == "x86_64" and "vnni" not in Path("/proc/cpuinfo").read_text()


@pytest.mark.parametrize("flags", [("fp32",), ("int8", *ON_ANY_CPU)])
def test_a_healthy_cnn_is_clean(check, flags):
    report = check(TESTS / "models/small_cnn.py", "openvino", *flags)
    assert (report.verdict, report.complete, report.coverage.largest_segment) == ("clean", True, 1)


def test_whole_8_bit_weights_are_wrong_only_without_vnni_and_7_bits_fix_that(check):
    report = check(TESTS / "models/small_cnn.py", "openvino", "int8", "--fix")
    assert any("VNNI" in note for note in report.notes)
    assert report.verdict == ("diverged" if SATURATES else "clean")
    if SATURATES:
        assert report.fix.verified and {each.change for each in report.fix.recipe.overrides} == {"7bit"}


def test_an_average_that_is_rounded_to_its_inputs_scale_is_no_fault(check, model_file):
    body = "x = F.avg_pool2d(self.mix(self.stem(x).relu()), 2, ceil_mode=True)\nreturn x + x.sigmoid()"
    assert check(model_file(body), "openvino", "int8", *ON_ANY_CPU).verdict == "clean"


def test_its_quantized_average_pads_wrongly_and_is_reduced_and_fixed(check, model_file):
    body = "x = self.mix(self.stem(x).relu())\nx = F.avg_pool2d(x, 3, 2, 1)  # FAULT\nreturn x + x.sigmoid()"
    report = check(model := model_file(body), "openvino", "int8", *ON_ANY_CPU, "--reduce", "--fix")
    assert [each[:2] for each in blamed(report)] == [("backend", marked(model))]
    assert (bool(report.findings[0].reproducer), report.fix.verified) == (True, True)


def test_a_planted_fault_is_located_in_a_script_and_fixed(cli):
    script = TESTS / "scripts/openvino_export.py"
    assert cli("run", "--fix", "--out", "out", script).status == 1
    report = opdrift.load("out")
    assert ([each[:2] for each in blamed(report)], report.complete) == ([("backend", marked(script))], True)
    assert cli("run", "--recipe", "out/recipe.json", "--out", "fixed", script).status == 0


def test_the_telemetry_package_is_not_imported_where_it_is_installed(model_file, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "openvino_telemetry.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')\nraise ImportError")
    flags = model_file(HEALTHY), "--target", "openvino", "--precision", "int8", *ON_ANY_CPU, "--out", tmp_path / "out"
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-m", "opdrift", "check", *flags], env=environment, check=True)
    assert not Path(tmp_path, "imported").exists()
    subprocess.run([sys.executable, "-c", "import openvino"], env=environment, check=True)
    assert Path(tmp_path, "imported").exists()
