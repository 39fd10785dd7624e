"""The command line and the API: statuses, bundles, bad input and failures."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from stories import HEALTHY, RELEASED, RESIZE, TESTS, marked

import opdrift
from opdrift.core import job, targets

XNNPACK = ("--target", "xnnpack")
FORMAT_1 = RELEASED / "bundle"


def test_the_terminal_report_show_and_json_tell_the_same(cli, model_file):
    model = model_file(RESIZE)
    checked = cli("check", model, *XNNPACK)
    assert (checked.status, checked.out.split()[0]) == (1, "DIVERGED")
    line = f"model.py:{min(marked(model))}   x = F.interpolate("
    shown = cli("show", "opdrift-out/model", "--operators")
    assert line in checked.out
    assert line in shown.out
    assert any(row.startswith("upsample_bilinear2d") and "finding 1" in row for row in shown.out.splitlines())
    written = json.loads(Path("opdrift-out/model/report.json").read_text(), parse_constant=pytest.fail)
    assert json.loads(cli("show", "opdrift-out/model", "--json").out) == written
    # The second run replaces the first one's bundle.
    assert json.loads(cli("check", model, *XNNPACK, "--json").out)["findings"] == written["findings"]
    assert torch.export.load("opdrift-out/model/artifacts/exported_program.pt2").example_inputs


def test_the_api_and_its_tensors(tmp_path):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 4, 1), torch.nn.Upsample(scale_factor=1.5, mode="bilinear")]
    model, samples = torch.nn.Sequential(*layers).eval(), list(torch.randn(3, 1, 3, 5, 7))
    report = opdrift.check(model, samples[0], target="xnnpack", samples=samples, out=tmp_path / "b", keep_tensors=True)
    (finding,) = report.findings
    assert (finding.module, finding.source, report.samples, report.not_checked) == ("1", (), 3, ())
    loaded = opdrift.load(tmp_path / "b")
    assert loaded == report
    expected = model(samples[finding.sample]).detach()
    assert np.allclose(loaded.tensors[finding.tensors]["expected"], expected, atol=1e-5)
    assert np.allclose(loaded.tensors["sample-2"]["value.conv2d.target"], layers[0](samples[2]).detach(), atol=1e-5)
    with pytest.raises(opdrift.BadInput, match=r"samples\[1\]: has the shape"):
        opdrift.check(model, samples[0], target="xnnpack", samples=[samples[0], torch.zeros(2)])


def test_a_pt2_with_a_dynamic_axis(check, tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 4, 1)).eval()
    shapes = ({2: torch.export.Dim("height", min=4, max=20)},)
    torch.export.save(torch.export.export(model, (torch.randn(1, 3, 8, 8),), dynamic_shapes=shapes), "model.pt2")
    torch.save([torch.randn(1, 3, height, 8) for height in (5, 17)], "samples.pt")
    report = check("model.pt2", "xnnpack", "int8", "--inputs", "samples.pt")
    assert (report.verdict, report.samples, report.coverage.compared, report.not_checked) == (
        "clean",
        2,
        3,
        ("export",),
    )


def test_neighbouring_files_of_two_models_are_kept_apart(cli, tmp_path):
    for name, factor in (("a", 2.0), ("b", 1.5)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "layers.py").write_text(f"import torch\nup = torch.nn.Upsample(None, {factor}, 'bilinear')")
        (tmp_path / name / f"{name}.py").write_bytes(
            "\ufeffimport torch, layers\r\nModelUnderTest = layers.up.eval()\r\n"
            "ModelInputs = (torch.randn(1, 2, 5, 5),)\r\n".encode()
        )
    reports = json.loads(cli("check", "a/a.py", "b/b.py", *XNNPACK, "--json").out)
    assert [report["verdict"] for report in reports] == ["clean", "diverged"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("def broken(:", "SyntaxError"),
        ("import no_such_package", "no_such_package"),
        ("raise SystemExit(0)", "SystemExit"),
        ("x = 1", "defines no ModelUnderTest"),
        ("import torch\nModelUnderTest, ModelInputs = torch.nn.ReLU, ()", "not a torch.nn.Module"),
        (
            "import torch\nModelUnderTest, ModelInputs = torch.nn.Linear(2, 2), (torch.ones(3),)",
            "raises on its example",
        ),
    ],
)
def test_a_broken_model_file(cli, tmp_path, text, cause):
    (tmp_path / "broken.py").write_text(text)
    result = cli("check", "broken.py", *XNNPACK, "--out", "out")
    assert result.status == 2
    assert "broken.py" in result.err
    assert cause in result.err
    assert "Traceback" not in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["broken.py"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.py --target xnnpack", "absent.py: no such model file"),
        ("cut.pt2 --target xnnpack", "cut.pt2: torch.export.load cannot open it"),
        ("model.py", "No target is given"),
        ("model.py --target xnpack", "Did you mean xnnpack?"),
        ("model.py --target xnnpack --precision 16a4w", "Choose fp32 or fp16 or int8"),
        ("model.py --target xnnpack --inputs absent", "absent: no such file"),
        ("model.py --target xnnpack --inputs small.npy", "small.npy: has the shape [3]"),
        ("model.py --target xnnpack --precision int8 --calibration nan.npy", "nan.npy: holds NaN"),
        ("model.py --target xnnpack --out mine", "holds thesis.txt"),
        ("model.py --target xnnpack --out nan.npy", "is a file"),
        ("model.py --target xnnpack --min-sqnr nan", "invalid number"),
        ("model.py ./model.py --target xnnpack", "2 models would be written"),
        ("model.py --recipe cut.pt2", "cannot be read as a recipe"),
    ],
)
def test_bad_input(cli, model_file, tmp_path, arguments, cause):
    model_file(HEALTHY)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.txt").write_text("years of work")
    (tmp_path / "cut.pt2").write_bytes(b"PK")
    np.save("small.npy", np.zeros(3, "float32"))
    np.save("nan.npy", np.full((1, 4, 9, 11), np.nan, "float32"))
    result = cli("check", *arguments.split())
    assert (result.status, cause in result.err) == (2, True), result.err
    assert (tmp_path / "mine/thesis.txt").read_text() == "years of work"


def test_a_missing_extra_names_its_install_command(cli, model_file, monkeypatch):
    monkeypatch.setitem(targets.installed(), "tosa", replace(targets.find("tosa"), modules=("not_installed",)))
    refused = cli("check", model_file(HEALTHY), "--target", "tosa")
    assert (refused.status, "pip install" in refused.err, "[tosa]" in refused.err) == (2, True, True)
    rows = {row.split()[0]: row for row in cli("targets").out.splitlines()}
    assert "[tosa]" in rows["tosa"]
    assert "ready" in rows["xnnpack"]


def test_an_untested_executorch_is_pointed_out(cli, model_file, monkeypatch):
    version = job.metadata.version
    monkeypatch.setattr(job.metadata, "version", lambda name: "9.9.0a0" if name == "executorch" else version(name))
    assert (
        "9.9.0a0 is untested"
        in job.blank_report(job.Job(job.Subject(), job.Settings(targets.recipe_for("xnnpack")))).notes[0]
    )


def sabotaged(model, action):
    """Makes the model's file break the backend for as long as that model is checked."""
    hook = f"""
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
import ctypes, os, time
def preprocess(*_):
    print("vendor says", flush=True)
    {action}
XnnpackBackend.preprocess = preprocess
"""
    model.write_text(model.read_text() + hook)
    return model


def test_a_backend_that_segfaults_costs_only_its_model(cli, model_file):
    crashing = sabotaged(model_file(HEALTHY, name="crashing"), "ctypes.string_at(0)")
    result = cli("check", crashing, "absent.py", model_file(HEALTHY), *XNNPACK, "--out", "out")
    assert (result.status, result.out.splitlines()[-1]) == (3, "1 clean, 1 refused, 1 failed.")
    report = opdrift.load("out/crashing")
    # It fails on any model, so no operator is accused.
    assert (report.verdict, report.findings[0].op, report.coverage.operators) == ("error", None, 0)
    assert "SIGSEGV" in report.findings[0].summary
    assert "vendor says" in Path("out/crashing/artifacts/worker.log").read_text()


def test_a_backend_that_hangs(check, model_file):
    assert check(model_file(HEALTHY), "xnnpack", "fp32").verdict == "clean"  # the worker is warm now
    report = check(sabotaged(model_file(HEALTHY), "time.sleep(600)"), "xnnpack", "fp32", "--timeout", "8")
    assert (report.verdict, report.findings[0].cause) == ("error", "timeout")
    assert "in preprocess" in Path("out/artifacts/worker.log").read_text()


def test_ctrl_c_leaves_no_bundle_and_no_worker(model_file, tmp_path):
    model = model_file(HEALTHY)
    model.write_text(
        "import os, time\nopen('new', 'w').write(str(os.getpid()))\nos.rename('new', 'pid')\ntime.sleep(600)"
    )
    command = [sys.executable, "-m", "opdrift", "check", model, *XNNPACK, "--out", "out"]
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=default) as process:
        while not (tmp_path / "pid").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("opdrift: interrupted.\n", 130)
    # The job ran in a fork of the worker, which the system reaps a moment later.
    with suppress(psutil.NoSuchProcess):
        psutil.Process(int((tmp_path / "pid").read_text())).wait(30)
    assert {path.name for path in tmp_path.iterdir()} == {"model.py", "pid"}


def test_a_full_disk_keeps_the_old_bundle(cli, model_file, tmp_path):
    cli("check", model_file(HEALTHY), *XNNPACK, "--out", "out")
    before = Path("out/report.json").read_bytes()
    model = model_file(HEALTHY, init="self.big = nn.Linear(600, 600)")
    command = [sys.executable, "-m", "opdrift", "check", model, *XNNPACK, "--out", "out"]
    small_files = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))  # noqa: E731
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=small_files)
    assert (result.returncode, "Free some space" in result.stderr) == (2, True), result.stderr
    assert Path("out/report.json").read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} == {"model.py", "out"}


@pytest.mark.parametrize("arguments", [["--help"], ["check", "--help"], ["targets"], ["show", FORMAT_1, "--operators"]])
def test_no_torch_is_imported(arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "opdrift", *arguments], capture_output=True)
    imported = {line.rpartition(b"|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, b"opdrift.commands" in imported, b"torch" in imported) == (0, True, False)


def test_source_text_stays_text_in_the_terminal(cli, tmp_path):
    written = json.loads((FORMAT_1 / "report.json").read_text())
    written["findings"][0]["source"][0]["text"] = "x[bold]y\x1b[2J"
    (tmp_path / "report.json").write_text(json.dumps(written))
    assert r"x[bold]y\x1b[2J" in cli("show", tmp_path).out


def test_a_wheel_and_a_git_url_run_the_main_job(tmp_path, model_file):
    """Installed without their dependencies, which this environment has."""
    root, uv = TESTS.parent, [sys.executable, "-m", "uv"]
    subprocess.run([*uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, root], check=True)
    model = model_file(RESIZE)
    for name, source in {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+file://{root}"}.items():
        site = tmp_path / name
        subprocess.run(
            [*uv, "pip", "install", "-q", "-p", sys.executable, "--no-deps", "--target", site, source], check=True
        )
        environment = os.environ | {"PYTHONPATH": str(site)}
        where = [sys.executable, "-c", "import opdrift; print(opdrift.__file__)"]
        assert subprocess.check_output(where, cwd=tmp_path, env=environment, text=True).startswith(str(site))
        run = subprocess.run([site / "bin/opdrift", "check", model, *XNNPACK], cwd=tmp_path, env=environment)
        assert run.returncode == 1
        assert opdrift.load(tmp_path / "opdrift-out/model").findings[0].source[0].line in marked(model)


def test_a_log_gets_a_line_of_progress_now_and_then(cli, model_file, monkeypatch):
    monkeypatch.setattr("opdrift.commands.output.BEAT_SECONDS", 0.01)
    result = cli("check", model_file("return self.stem(x)"), "--target", "xnnpack", "--json")
    assert "s so far)" in result.err and json.loads(result.out)["verdict"] == "clean"
