"""The runner for Arm's FVP, on stand-ins for the FVP and for the script that builds its program."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from stand_ins import ethos_u_board, fvp
from stories import RESIZE, TESTS, blamed, extended, marked

import opdrift

BUILD, TOOLS = (
    "checkout/backends/arm/scripts/build_executor_runner.sh",
    "checkout/examples/arm/arm-scratch/setup_path.sh",
)
CHAIN = "x = self.stem(x).relu()\nx = self.mix(x).relu()\nreturn self.mix(x).sigmoid()"


@pytest.fixture
def builds(cli, tmp_path, monkeypatch):
    """Makes the folder `checkout`, and gives the settings of each build so far."""
    stand_in = f"PYTHONPATH={TESTS} VELA={tmp_path} exec {sys.executable} -m stand_ins.fvp"
    names = ("FVP_Corstone_SSE-300_Ethos-U55", "FVP_Corstone_SSE-320")
    texts = {BUILD: f'{stand_in} build "$@"', TOOLS: f"export PATH=$PATH:{tmp_path}/bin"}
    for name, text in (texts | {f"bin/{name}": f'{stand_in} {name} "$@"' for name in names}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: list(map(json.loads, Path("builds").read_text().splitlines()))


def test_one_runner_is_built_in_the_programs_memory_mode_and_shows_its_tensors(check, model_file, builds):
    model = extended(model_file(RESIZE), ethos_u_board.NOTING)
    report = check(model, "ethos-u85-256", "int8", "--runner", "fvp checkout")
    assert ([each[:2] for each in blamed(report)], report.on_device) == ([("backend", marked(model))], True)
    (built,) = builds()
    assert (built["target"], built["memory_mode"]) == ("ethos-u85-256", "Sram_Only")

    # The script's own default is another mode, which the stand-in refuses.
    flags = [f"--{name}={built[name]}" for name in ("pte", "target", "output", "select_ops_list", "extra_build_flags")]
    subprocess.run([BUILD, *flags], check=True)
    failure = check(model, "ethos-u85-256", "int8", "--runner", "fvp checkout").findings[0]
    assert "Check that the runner has the program's Ethos-U and memory mode." in failure.evidence


@pytest.mark.slow
def test_probes_fit_the_scratch_pool_unasked_and_are_split_on_a_smaller_one(check, model_file, builds):
    large = extended(model_file(CHAIN, inputs="torch.randn(1, 4, 224, 224)"), ethos_u_board.NOTING)
    report = check(large, "ethos-u55-128", "int8", "--runner", "fvp checkout")
    log = Path("out/artifacts/runner.log").read_text()
    assert (report.verdict, report.complete, log.count("$ ") > 2, "Failed" in log) == ("clean", True, True, False)

    small = extended(model_file(CHAIN, inputs="torch.randn(1, 4, 32, 32)"), ethos_u_board.NOTING)
    report = check(small, "ethos-u55-128", "int8", "--runner", f"fvp checkout -D{fvp.SCRATCH}=36000")
    assert (report.verdict, report.complete) == ("clean", True)
    assert "Failed to allocate scratch buffer" in Path("out/artifacts/runner.log").read_text()


def test_a_second_method_is_put_first(cli, model_file, builds):
    model = model_file("return x", inputs="torch.randn(2, 6)")
    Path("export.py").write_text(
        f"{model.read_text()}from executorch.exir import to_edge\n"
        "own = torch.export.export(ModelUnderTest, ModelInputs)\n"
        "decoy = torch.export.export(nn.Tanh(), ModelInputs)\n"
        "open('model.pte', 'wb').write(to_edge({'decoy': decoy, 'forward': own}).to_executorch().buffer)"
    )
    subprocess.run([sys.executable, "export.py"], check=True)
    assert cli("compare", model, "--pte", "model.pte", "--runner", "fvp checkout", "--out", "out").status == 0
    assert (opdrift.load("out").samples, builds()[0]["target"]) == (1, "cortex-m55")


def test_a_folder_without_arms_tools_is_refused_at_once(cli, model_file, builds):
    flags = "check", model_file(CHAIN), "--target", "ethos-u55-128", "--runner"
    assert "Name a checkout of ExecuTorch" in cli(*flags, "fvp .").err
    Path(TOOLS).unlink()
    assert "Run examples/arm/setup.sh" in cli(*flags, "fvp checkout").err


@pytest.mark.slow
def test_a_cortex_m_program_runs_on_a_runner_for_its_core(check, model_file, builds):
    model = model_file(
        "return self.stem(x).relu()", inputs="torch.randn(1, 4, 9, 11).to(memory_format=torch.channels_last)"
    )
    report = check(model, "cortex-m", "int8", "--cpu", "m4", "--runner", "fvp checkout")
    assert (report.verdict, report.complete, report.on_device) == ("clean", True, True)
    assert [each["target"] for each in builds()] == ["cortex-m4"]


def test_the_self_test_runs_on_the_board_that_failed(cli, model_file, builds):
    Path("bin/FVP_Corstone_SSE-320").unlink()
    result = cli("check", model_file(CHAIN), "--target", "ethos-u85-256", "--runner", "fvp checkout")
    assert (result.status, "FVP_Corstone_SSE-320" in result.err, len(builds())) == (2, True, 1)
