"""`opdrift pack`, redaction, and bundles that arrive damaged."""

import json
import resource
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import opdrift
from opdrift import bundle
from opdrift.commands import main

MODEL = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(4, 8, 3, padding=1)

    def forward(self, x):
        patented_trick = self.stem(x)  # not for our competitors
        return torch.tanh(patented_trick)

torch.manual_seed(0)
ModelUnderTest = Model().eval()
ModelInputs = (torch.randn(1, 4, 9, 11) * 4,)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with a model, and its gathered bundle, which has a finding."""
    folder = tmp_path_factory.mktemp("sharing") / "Project Nightjar"
    folder.mkdir()
    (folder / "model.py").write_text(MODEL)
    np.save(folder / "data.npy", runpy.run_path(str(folder / "model.py"))["ModelInputs"][0].numpy())
    flags = ["--target", "neutron-ir", "--calibration", str(folder / "data.npy"), "--gather", "--keep-tensors"]
    assert main(["check", str(folder / "model.py"), *flags, "--out", str(folder / "out")]) == 1
    return folder


@pytest.fixture
def copy(project, tmp_path):
    return Path(shutil.copytree(project / "out", tmp_path / "out"))


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        return b"\n".join(name.encode() + archive.read(name) for name in archive.namelist())


def edit(folder, **changes):
    (folder / "report.json").write_text(json.dumps(json.loads((folder / "report.json").read_text()) | changes))


def test_a_zip_holds_the_bundle_and_nothing_else(cli, copy):
    (copy / "private notes.txt").write_text("mine")
    run = cli("pack", "out")
    assert run.status == 0 and "--redact" in run.out
    report = opdrift.load("out.zip")
    assert report == opdrift.load("out") and report.tensors["finding-1"]["actual"].shape == (1, 8, 9, 11)
    with zipfile.ZipFile("out.zip") as archive:
        assert {n: archive.read(n) for n in archive.namelist()} == {n: (copy / n).read_bytes() for n in report.files}


def test_a_redacted_zip_has_no_weights_samples_source_or_paths(cli, project):
    model = runpy.run_path(str(project / "model.py"))
    weight, sample = model["ModelUnderTest"].stem.weight.detach().numpy(), model["ModelInputs"][0].numpy()
    scales = np.abs(weight).max(axis=(1, 2, 3), keepdims=True) / 127.5
    quantized = np.clip(np.round(weight / scales), -127, 127).astype(np.int8).transpose(0, 2, 3, 1)
    ir = (project / "out/partition-0_pure.et.tflite").read_bytes()
    pieces = [quantized.tobytes()[start : start + 8] for start in range(0, quantized.size, 8)]
    secrets = [piece for piece in pieces if piece in ir]
    assert secrets
    for tensor in (weight, sample):
        secrets += [tensor.tobytes()[start : start + 8] for start in range(0, tensor.nbytes, 8)]
    secrets += [f"{value:.9g}".encode() for value in sample.ravel()[:20]]
    secrets += [b"patented_trick", b"competitors", b"torch.tanh(", b"Nightjar", str(project.parent).encode()]

    run = cli("pack", project / "out.zip", "--redact", "--out", "safe.zip")
    whole, safe = unpacked(project / "out.zip"), unpacked("safe.zip")
    assert all(secret in whole for secret in secrets)
    assert [secret for secret in secrets if secret in safe] == []

    report, before = opdrift.load("safe.zip"), opdrift.load(project / "out")
    assert sorted(zipfile.ZipFile("safe.zip").namelist()) == list(report.files)
    assert all(name in run.out for name in report.files) and not report.tensors
    assert (report.findings[0].summary, report.findings[0].nodes) == (
        before.findings[0].summary,
        before.findings[0].nodes,
    )
    assert "model.py:10" in cli("show", "safe.zip", "--operators").out


def test_pack_replaces_only_a_zipped_bundle(cli, copy):
    Path("mine.zip").write_text("mine")
    assert cli("pack", "out").status == cli("pack", "out").status == 0
    before = Path("out.zip").read_bytes()
    for arguments in (
        ("out", "--out", "mine.zip"),
        ("out", "--out", "out/inside.zip"),
        ("out", "--out", "mine.zip/below.zip"),
        ("out.zip", "--redact", "--out", "out.zip"),
    ):
        assert cli("pack", *arguments).status == 2
    assert (Path("mine.zip").read_text(), Path("out.zip").read_bytes()) == ("mine", before)


def test_an_incomplete_bundle_is_not_packed(cli, copy, tmp_path):
    (copy / "tensors/sample-0.safetensors").unlink()
    run = cli("pack", "out")
    assert run.status == 2 and "incomplete" in run.err
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_zip_that_does_not_fit_leaves_nothing(copy, tmp_path):
    done = subprocess.run(
        [sys.executable, "-B", "-m", "opdrift", "pack", copy],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
    )
    assert done.returncode == 2 and b"Free some space" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_link_out_of_the_bundle_is_not_followed(cli, copy, tmp_path):
    (tmp_path / "elsewhere").write_text("mine")
    (copy / "artifacts/worker.log").unlink()
    (copy / "artifacts/worker.log").symlink_to(tmp_path / "elsewhere")
    assert "points outside" in cli("pack", "out").err


@pytest.mark.parametrize("command", ["show", "pack"])
class TestRefusals:
    def refusal(self, cli, command, path):
        run = cli(command, path, *(["--redact"] if command == "pack" else []))
        assert run.status == 2 and str(path) in run.err
        return run.err

    def test_a_cut_zip(self, cli, project, command):
        whole = (project / "out.zip").read_bytes()
        Path("cut.zip").write_bytes(whole[: len(whole) // 2])
        assert "not a whole zip" in self.refusal(cli, command, "cut.zip")

    def test_a_newer_format(self, cli, copy, command):
        edit(copy, format=99)
        assert "Upgrade opdrift" in self.refusal(cli, command, "out")

    @pytest.mark.parametrize("name", ["../up", "/root", "a\\..\\..\\up", "C:/drive"])
    def test_a_path_that_points_outside(self, cli, project, copy, command, name):
        with zipfile.ZipFile(shutil.copy(project / "out.zip", "odd.zip"), "a") as archive:
            archive.writestr(name, "")
        assert "points outside" in self.refusal(cli, command, "odd.zip")
        edit(copy, files=[name])
        assert "points outside" in self.refusal(cli, command, "out")

    @pytest.mark.parametrize("limit", ["MAX_BUNDLE_BYTES", "MAX_REPORT_BYTES"])
    def test_a_zip_that_unpacks_past_a_limit(self, cli, project, command, monkeypatch, limit):
        monkeypatch.setattr(bundle, limit, 1000)
        assert "the limit is" in self.refusal(cli, command, project / "out.zip")
