import os
import shutil
import textwrap
from dataclasses import dataclass

import pytest
from stories import RELEASE

import opdrift
from opdrift.commands import main
from opdrift.core import targets, worker

# A test must not pass on what an earlier one left behind.
os.environ["OPDRIFT_CACHE"] = "off"
worker.most_warm = 3

HEADER = """\
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
{init}

    def forward(self, {arguments}):
{forward}

ModelUnderTest = Model().eval()
ModelInputs = ({inputs},)
"""


def require_fault_of(*releases):
    if RELEASE not in releases:
        pytest.skip(f"rests on a fault of ExecuTorch {', '.join(releases)}")


def pytest_runtest_setup(item):
    """Skips what needs another release, or a program that pip cannot install. CI installs those programs."""
    if marker := item.get_closest_marker("fault_of"):
        require_fault_of(*marker.args)
    if os.environ.get("CI"):
        return
    if "browser" in item.fixturenames and not any(map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))):
        pytest.skip("needs Chromium: run .ci/install-browser")
    if item.path.name in ("test_probing.py", "test_shell.py") and targets.find("xnnpack-arm64").obstacle():
        pytest.skip("needs QEMU: run .ci/install-arm64")
    if item.path.name == "test_openvino.py" and targets.find("openvino").obstacle():
        pytest.skip("needs OpenVINO: run .ci/install-openvino")
    if "sshd" in item.fixturenames and not shutil.which("/usr/sbin/sshd"):
        pytest.skip("needs an ssh server: run .ci/install-ssh")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("target") == "vgf" and targets.find("vgf").obstacle():
        pytest.skip("needs a Vulkan driver: run .ci/install-vgf")


@dataclass
class Run:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in the test's folder. All tests of a process share its warm workers."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Run(status, *capsys.readouterr())

    return run


@pytest.fixture
def model_file(tmp_path):
    """Writes a model file from the body of its `forward`. It has the layers `stem` (4 to 8 channels) and `mix`."""

    def write(forward, *, init="", inputs="torch.randn(1, 4, 9, 11) * 4", arguments="x", name="model"):
        if "# FAULT" in forward + init:
            require_fault_of("1.6")
        layers = "self.stem = nn.Conv2d(4, 8, 3, padding=1)\nself.mix = nn.Conv2d(8, 8, 1)\n" + textwrap.dedent(init)
        bodies = {"init": layers, "forward": textwrap.dedent(forward)}
        indented = {key: textwrap.indent(body.strip("\n"), " " * 8) for key, body in bodies.items()}
        path = tmp_path / f"{name}.py"
        path.write_text(HEADER.format(inputs=inputs, arguments=arguments, **indented))
        return path

    return write


@pytest.fixture
def check(cli, tmp_path):
    """Checks one model file into `out`, and returns the report that was written."""

    def run(model, target, precision, *flags):
        result = cli("check", model, "--target", target, "--precision", precision, "--out", "out", *flags)
        assert result.status != 2, result.err
        report = opdrift.load(tmp_path / "out")
        assert result.status == {"clean": 0 if report.complete else 4, "diverged": 1, "error": 3}[report.verdict]
        return report

    return run
