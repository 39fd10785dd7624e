"""The plugin, in real runs of pytest."""

import json
import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from stories import NO_OUT_VARIANT

import opdrift
from opdrift.pytest_plugin.index import FolderNames

pytestmark = pytest.mark.fault_of("1.6")
MODELS = """
import pytest
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self, step=torch.relu):
        super().__init__()
        self.stem, self.mix, self.step = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 1), step
        self.eval()

    def forward(self, x):
        return self.mix(self.step(self.stem(x)))

def image():
    return torch.randn(1, 4, 9, 11) * 4
"""


@dataclass
class Session:
    folder: Path
    out: str
    outputs: Path

    @property
    def cases(self):
        return {case.get("name"): case for case in ElementTree.parse(self.folder / "junit.xml").iter("testcase")}

    @property
    def index(self):
        return json.loads((self.outputs / "index.json").read_text())["opdrift_bundles"]

    def failure(self, name):
        assert self.cases[name].find("error") is None, self.out
        failure = self.cases[name].find("failure")
        return None if failure is None else failure.text

    def summary(self, name):
        return yaml.safe_load((self.outputs / name / "summary.yaml").read_text())


def run_pytest(folder, tests, *flags, outputs=".outputs"):
    (folder / "test_suite.py").write_text(MODELS + tests, encoding="utf-8")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_XDIST")}
    command = [sys.executable, "-m", "pytest", "--junitxml=junit.xml", *flags]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return Session(folder, done.stdout, folder / outputs)


DEBUG_SUITE = """
def test_passes(opdrift):
    torch.manual_seed(23)
    samples = [image(), image()]
    opdrift.assert_matches(Net(), samples[0], target="neutron-ir", samples=samples, compare=opdrift.AllClose(atol=0.2))

def test_diverges(opdrift):
    opdrift.assert_matches(Net(torch.tanh), image(), target="neutron-ir")

def test_is_complete_before_it_fails(opdrift):
    with pytest.raises(AssertionError, match="sample 0, output 0(.|\\\\n)*sample 1, output 0"):
        exact, samples = opdrift.AllClose(atol=0, rtol=0), [image(), image()]
        opdrift.assert_matches(Net(), image(), target="xnnpack", precision="fp16", samples=samples, compare=exact)
    assert __import__("opdrift").load(".outputs/test_is_complete_before_it_fails.zip").samples == 2

def test_tolerates(opdrift):
    opdrift.assert_matches(Net(torch.tanh), image(), target="neutron-ir", compare=opdrift.ErrorStats(max_mse=9))

def test_crashes(opdrift):
    model = Net(lambda x: torch.cat([(x + 1).split([3, 5], 1)[1], x[:, :3]], 1))
    opdrift.assert_matches(model, image(), target="neutron-ir", compare=opdrift.AllClose(atol=99))
"""


@pytest.fixture(scope="module")
def debug(tmp_path_factory):
    folder = tmp_path_factory.mktemp("debug")
    for command in (
        "init -q -b trunk",
        "-c user.name=t -c user.email=t -c commit.gpgsign=0 commit -q --allow-empty -m t",
    ):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return run_pytest(folder, DEBUG_SUITE, "--log-level=DEBUG")


def test_a_passing_test_at_debug_leaves_nxps_layout(debug):
    assert debug.failure("test_passes") is None
    folder, files = debug.outputs / "test_passes", {"partition-0_pure.et.tflite", "summary.yaml", "report.json"}
    results = ("results_cpu", "results_npu", "diff_cpu_npu_results")
    for sample in ("0000", "0001"):
        stems = [f"model_dataset/calibration/{sample}", f"model_dataset_quant/{sample}"]
        stems += [f"{side}/{sample}.bin/0000" for side in results]
        files |= {stem + suffix for stem in stems for suffix in (".bin", ".txt")}
        cpu, npu, difference = (np.fromfile(folder / f"{side}/{sample}.bin/0000.bin", np.float32) for side in results)
        assert cpu.size == 8 * 9 * 11 and cpu.any() and np.array_equal(difference, np.abs(cpu - npu))
    assert all((folder / name).is_file() for name in files)
    assert files <= set(zipfile.ZipFile(debug.outputs / "test_passes.zip").namelist())
    summary = debug.summary("test_passes")
    assert {"date_time", "eiq_neutron_sdk_version", "eiq_nsys_version"} <= summary.keys()
    assert (summary["test_name"], summary["git_branch"], len(summary["git_commit"])) == ("test_passes", "trunk", 7)
    assert (summary["seed"], summary["outcome"]) == (23, "passed")
    assert summary["comparator"] == "AllClose(atol=0.2, rtol=1e-05)" and "executorch" in summary["versions"]


def test_the_failure_message_is_the_diagnosis(debug):
    message = debug.failure("test_diverges")
    assert "AssertionError: DIVERGED" in message and "1. backend  aten.conv2d" in message
    assert "return self.mix(self.step(self.stem(x)))" in message and str(debug.outputs / "test_diverges") in message
    assert debug.summary("test_diverges")["outcome"] == "failed"
    sides = ("results_cpu", "results_npu", "diff_cpu_npu_results")
    cpu, npu, difference = (np.fromfile(debug.outputs / f"test_diverges/{s}/0000.bin/0000.bin", "f4") for s in sides)
    assert difference.any() and np.array_equal(difference, np.abs(cpu - npu))


def test_the_bundle_is_complete_before_the_assertion_fails(debug):
    assert debug.failure("test_is_complete_before_it_fails") is None


def test_findings_that_a_comparator_tolerates_are_a_warning(debug):
    assert debug.failure("test_tolerates") is None
    assert "holds, but the diagnosis has findings" in debug.out


def test_a_crash_fails_any_comparator_and_leaves_what_existed(debug):
    assert "ERROR" in debug.failure("test_crashes")
    files = opdrift.load(debug.outputs / "test_crashes.zip").files
    assert {"model_dataset/calibration/0000.txt", "artifacts/exported_program.pt2", "artifacts/worker.log"} <= set(
        files
    )


NAMES = ["a/../../b", "a.b", "a b", "A_B", "größe"]
PLAIN_SUITE = f"""
def check(opdrift, **arguments):
    return opdrift.assert_matches(nn.Linear(4, 4).eval(), torch.randn(2, 4), target="tosa", **arguments)

def test_passes(opdrift):
    assert check(opdrift).recipe.target == "xnnpack"

@pytest.mark.parametrize("name", {NAMES!r})
def test_größe(opdrift, name):
    check(opdrift)
    pytest.fail("after the check")

class TestOne:
    def test_same(self, opdrift):
        check(opdrift)
        check(opdrift)
        pytest.fail("after two checks")

class TestOther:
    def test_same(self, opdrift):
        check(opdrift)
        pytest.fail("after the check")

def test_other_precision(opdrift):
    check(opdrift, precision="16a8w")

@pytest.mark.filterwarnings("error:opdrift")
def test_cannot_write(opdrift, caplog):
    caplog.set_level("DEBUG")
    check(opdrift)
"""


@pytest.fixture(scope="module")
def parallel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    (folder / "evidence").mkdir()
    (folder / "evidence/test_cannot_write_xnnpack").write_text("mine")
    flags = ("-n", "2", "--opdrift-target", "xnnpack", "--opdrift-out", "evidence")
    return run_pytest(folder, PLAIN_SUITE, *flags, outputs="evidence")


def test_by_default_only_failing_tests_are_gathered_each_in_its_own_folder(parallel):
    assert parallel.failure("test_passes[xnnpack]") is None
    names = [entry["bundle"] for entry in parallel.index]
    assert len({name.casefold() for name in names}) == len(NAMES) + 3
    expected = {*names, *(f"{name}.zip" for name in names), "index.json", "test_cannot_write_xnnpack"}
    assert {path.name for path in parallel.outputs.iterdir()} == expected
    for entry in parallel.index:
        summary = parallel.summary(entry["bundle"])
        assert entry["test"].endswith(summary["test_name"])
        assert (summary["outcome"], summary["git_commit"], summary["target"]) == ("failed", None, "xnnpack")
    assert f"{len(names)} bundles, listed in" in parallel.out


def test_long_names_and_repeated_ids_get_folders_of_their_own():
    class Item:
        def __init__(self, name):
            self.name, self.nodeid = name, f"test_suite.py::{name}"

    items, names = [Item(name) for name in ("試" * 300, "試" * 301, "twice", "twice", "once")], FolderNames()
    for item in items:
        names.expect(item)
    folders = [names.of(item) for item in items]
    assert len(set(folders)) == 5 and folders[-1] == "once"
    assert all(len(folder.encode()) < 120 for folder in folders)


def test_junit_has_every_bundles_path(parallel):
    found = [p.get("value") for p in ElementTree.parse(parallel.folder / "junit.xml").iter("property")]
    assert sorted(found) == sorted(str(parallel.outputs / entry["bundle"]) for entry in parallel.index)


def test_a_target_without_the_tests_precision_is_skipped(parallel):
    assert "xnnpack has no precision 16a8w" in parallel.cases["test_other_precision[xnnpack]"][0].get("message")


def test_a_bundle_that_cannot_be_written_is_only_a_warning(parallel):
    assert parallel.failure("test_cannot_write[xnnpack]") is None
    assert "The evidence was not gathered" in parallel.out
    assert (parallel.outputs / "test_cannot_write_xnnpack").read_text() == "mine"


def test_a_suite_that_does_not_use_the_plugin_imports_nothing_for_it(tmp_path):
    (tmp_path / "test_light.py").write_text(
        "import sys\ndef test():\n"
        "    assert 'opdrift.pytest_plugin' in sys.modules\n"
        "    assert not {'torch', 'numpy', 'msgspec', 'opdrift.api'} & set(sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "--log-level=DEBUG"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout
    assert not (tmp_path / ".outputs").exists()


def test_an_unknown_target_is_a_usage_error(tmp_path):
    done = subprocess.run([sys.executable, "-m", "pytest", "--opdrift-target=tossa"], cwd=tmp_path, capture_output=True)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and b"Did you mean tosa?" in done.stderr


ALL_BACKENDS_SUITE = """
STEPS = {
    "relu": torch.relu,
    "pool": lambda x: F.avg_pool2d(x, 2, 2),
    "tanh": torch.tanh,
    "resize": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "masked": lambda x: (x - 1e4 * (x < -4)).softmax(-1),
}

@pytest.mark.parametrize("step", STEPS)
def test_step(opdrift, step):
    opdrift.assert_matches(Net(STEPS[step]), image(), precision="int8")
"""


@pytest.mark.slow
def test_twenty_tests_on_four_backends_give_the_same_bundles_in_parallel(tmp_path):
    flags = ("--opdrift-target=xnnpack,tosa,qnn,neutron-ir", "--log-level=DEBUG")
    alone, both = (
        run_pytest(tmp_path, ALL_BACKENDS_SUITE, *flags, f"--opdrift-out={name}", *more, outputs=name)
        for name, more in (("alone", ()), ("both", ("-n", "2")))
    )
    assert alone.index == both.index and len(alone.index) == 20
    assert {entry["outcome"] for entry in alone.index} == {"passed", "failed"}
    for entry in alone.index:
        first, second = (session.outputs / entry["bundle"] for session in (alone, both))
        report = opdrift.load(first)
        # Arm's passes do not always give a tensor the same name, which changes the size of the .pte.
        assert report == replace(opdrift.load(second), size_bytes=report.size_bytes)
        for name in report.files:
            if name.startswith(("model_dataset", "results_", "diff_", "tensors/")):
                assert (first / name).read_bytes() == (second / name).read_bytes(), first / name


OWN_SUITE = """
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq

def shrink(x):
    return F.interpolate(x, scale_factor=0.8, mode="bilinear")

def test_own(opdrift):
    quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config())
    opdrift.assert_matches(Net(shrink), image(), target="xnnpack", quantizer=quantizer, fix=True)

@pytest.mark.parametrize("strict", [False, None])
def test_incomplete(opdrift, strict):
    opdrift.assert_matches(Net(no_out_variant), image(), target="tosa", precision="fp32", strict=strict)
"""


@pytest.mark.slow
def test_a_quantizer_of_the_test_s_own_gets_a_fix_and_an_incomplete_check_warns(tmp_path):
    session = run_pytest(tmp_path, NO_OUT_VARIANT + OWN_SUITE)
    assert "Fix, verified" in session.failure("test_own") and "fix.txt" in session.failure("test_own")
    assert session.failure("test_incomplete[False]") is None and "check is incomplete" in session.out
    assert "The check is incomplete: no .pte could be made" in session.failure("test_incomplete[None]")


GATE = """
import json

def test_gate(opdrift):
    model, example = Net(), image()
    on_cpu = {"target": "xnnpack", "precision": "fp32", "overrides": [{"node": "relu", "change": "cpu"}]}
    json.dump(on_cpu, open("recipe.json", "w"))
    __import__("opdrift").check(model, (example,), target="xnnpack", out="baseline")
    report = opdrift.assert_matches(model, example, recipe="recipe.json", baseline="baseline")
    assert [each.id for each in report.operators if each.on_cpu] == ["relu"]
    opdrift.assert_matches(model, example, recipe="recipe.json", baseline="baseline", allowed={"max_more_on_cpu": 0})

def test_known(opdrift):
    model, example = Net(lambda x: F.interpolate(x, scale_factor=0.8, mode="bilinear")), image()
    assert __import__("opdrift").check(model, (example,), target="xnnpack", out="known").findings
    assert opdrift.assert_matches(model, example, target="xnnpack", baseline="known").findings

def test_no_baseline(opdrift):
    opdrift.assert_matches(Net(), image(), target="xnnpack", allowed={"max_more_on_cpu": 0})
"""


def test_the_fixture_takes_a_recipe_and_fails_on_a_regression_from_its_baseline(tmp_path):
    session = run_pytest(tmp_path, GATE)
    assert "Against the baseline, operators on the CPU went from 0 to 1." in session.failure("test_gate")
    assert session.failure("test_known") is None and "Give baseline=" in session.failure("test_no_baseline")
