"""The target neutron, on ExecuTorch's real code and stand-ins for NXP's compiler and runner."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from stories import TESTS

import opdrift
from opdrift.backends.neutron.nsys import Nsys
from opdrift.core.job import Job, Settings, Subject, blank_report
from opdrift.core.progress import quietly
from opdrift.core.recipe import Recipe, Tolerances
from opdrift.core.report import Finding
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter
from opdrift.engine.diagnose.output_judge import Precision
from opdrift.engine.diagnose.outputs.device_outputs import Comparison, judged
from opdrift.engine.execute.board import exchange_of
from opdrift.engine.protocol import Run
from opdrift.engine.record.snapshot import of_program

STANDINS = TESTS / "stand_ins/neutron"


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """Installs the stand-ins. What is written into the file `fault` makes one of them misbehave."""
    folder = tmp_path_factory.mktemp("nxp tools")
    (folder / "runner").write_text(
        f'#!/bin/sh\nexec {shlex.join([sys.executable, str(STANDINS / "runner.py")])} "$@"\n'
    )
    (folder / "runner").chmod(0o755)
    variables = ("NXP_RUNNER_PATH", "NSYS_PATH", "NSYS_CONFIG_PATH", "NSYS_FIRMWARE_PATH", "STANDIN_FAULT")
    with pytest.MonkeyPatch.context() as patch:
        for variable, name in zip(variables, ("runner", "nsys", "chip.ini", "firmware.elf", "fault"), strict=True):
            (folder / name).touch()
            patch.setenv(variable, str(folder / name))
        patch.setenv("PYTHONPATH", str(STANDINS), prepend=os.pathsep)
        patch.syspath_prepend(STANDINS)
        yield folder


@pytest.fixture
def check(cli, tools, model_file):
    def run(*flags, fault="", model=None):
        (tools / "fault").write_text(fault)
        model = model or model_file("return self.mix(torch.relu(self.stem(x)))")
        return cli("check", model, "--target", "neutron", "--out", "out", *flags), opdrift.load("out")

    return run


def test_a_healthy_model_is_compiled_and_run_on_every_sample(check):
    np.save("samples.npy", np.random.default_rng(0).normal(size=(9, 1, 4, 9, 11)).astype(np.float32))
    run, report = check("--inputs", "samples.npy")
    assert (run.status, report.samples, report.not_checked) == (0, 9, ())
    assert (report.stages[-1].stage, report.stages[-1].own_sqnr_db) == ("runtime", 300)
    assert b"NeutronGraph" in Path("out/artifacts/partition-0_neutron.et.tflite").read_bytes()
    assert b"NeutronGraph" not in Path("out/artifacts/partition-0_pure.et.tflite").read_bytes()
    assert "artifacts/model.pte" in report.files


def test_several_inputs_and_outputs_keep_their_order(check, model_file):
    inputs = "torch.randn(1, 4, 9, 11), torch.randn(1, 8, 9, 11) * 3"
    run, report = check(model=model_file("return self.stem(x), self.mix(y)", arguments="x, y", inputs=inputs))
    assert (run.status, report.stages[-1].stage, report.stages[-1].own_sqnr_db) == (0, "runtime", 300)


def test_a_lone_output_of_booleans_runs(check, model_file):
    run, report = check(model=model_file("return self.stem(x) > -50.0"))
    assert (run.status, report.stages[-1].stage, report.stages[-1].own_sqnr_db) == (0, "runtime", 300)


def test_a_wrong_npu_is_placed_after_the_ir_and_blames_no_operator(check):
    run, report = check("--gather", fault="npu")
    (finding,) = report.findings
    assert (run.status, finding.stage, finding.nodes) == (1, "runtime", ())
    assert "arises after the IR: in NXP's compiler" in finding.evidence[-1]
    gathered = np.fromfile("out/results_npu/0000.bin/0000.bin", np.float32)
    assert np.array_equal(gathered, report.tensors[finding.tensors]["actual"].ravel())


def test_a_channels_last_model_is_gathered_as_nxp_does(cli, model_file):
    example = "torch.randn(1, 4, 9, 11).contiguous(memory_format=torch.channels_last)"
    model = model_file("return self.stem(x)", inputs=example)
    assert cli("check", model, "--target", "neutron-ir", "--gather", "--out", "out").status == 0
    tensors = opdrift.load("out").tensors["sample-0"]
    for file, tensor in (
        ("model_dataset/calibration/0000.bin", tensors["input.0"]),
        ("model_dataset/test/0000.bin", np.moveaxis(tensors["input.0"], 1, -1)),
        ("results_npu/0000.bin/0000.bin", np.moveaxis(tensors["output.0.target"], 1, -1)),
    ):
        assert np.array_equal(np.fromfile(f"out/{file}", np.float32), tensor.ravel()), file


def test_probes_go_through_nxps_compiler_and_runner(cli, tools, model_file):
    (tools / "fault").write_text("")
    model = model_file("return self.mix(torch.tanh(self.stem(x)))")
    assert cli("compile", model, "--target", "neutron", "--dump_intermediate_outputs", "-o", "kit").status == 0
    Path("dumps/sample-0").mkdir(parents=True)
    shutil.copytree("kit/inputs", "sample")
    flags = ["--firmware", tools / "firmware.elf", "--nsys", tools / "nsys", "--nsys_config", tools / "chip.ini"]
    for name in ("model", "probes-0"):
        files = ["--model", f"kit/{name}.pte", "--inputs", "sample", "--output", f"dumps/sample-0/{name}"]
        subprocess.run([tools / "runner", *files, *flags], check=True)
    assert cli("ingest", "kit", "dumps", "--out", "out").status == 1
    report = opdrift.load("out")
    assert ([(f.stage, f.module) for f in report.findings], report.complete) == ([("backend", "stem")], True)


def test_a_wrong_ir_is_placed_before_the_compiler(check, model_file):
    _, report = check(model=model_file("return torch.tanh(self.stem(x))"))
    assert [finding.stage for finding in report.findings] == ["backend"]


@pytest.mark.parametrize("right", ["pytorch", "quantized graph"])
def test_an_npu_that_is_right_where_the_ir_is_wrong_is_not_accused(tmp_path, right):
    """Also where quantization has left so little that the NPU is far from PyTorch."""
    sample = (torch.linspace(-3, 3, 50),)
    exported, given = (of_program(torch.export.export(f, sample)) for f in (torch.nn.Tanh(), torch.nn.Sigmoid()))
    on_npu = sample[0].tanh() if right == "pytorch" else sample[0].sigmoid()
    npu = type("Npu", (Nsys,), {"run": lambda *_: Run([on_npu])})()
    evidence, earlier = ArtifactWriter(tmp_path), Finding("backend", None, (), "", (), None, "The IR is wrong.")
    evidence.tensors("sample-0", {"output.0.target": -on_npu})
    report = replace(blank_report(Job(Subject(), Settings(Recipe("neutron", "int8")))), findings=(earlier,))
    comparison = Comparison(
        "forward",
        exported,
        [sample],
        Precision(None),
        Tolerances(),
        npu,
        exchange_of(exported, sample),
        "target",
        given=given,
    )
    report = judged(report, comparison, evidence, quietly)
    assert report.findings == (earlier,)
    assert ("NSYS does not share the error of the IR" in report.notes[-1]) == (right == "pytorch")


def test_the_pure_ir_is_kept_when_the_compiler_dies(check):
    run, report = check("--gather", fault="compiler")
    assert (run.status, report.verdict) == (3, "error")
    assert Path("out/partition-0_pure.et.tflite").read_bytes()[4:8] == b"TFL3"
    assert not list(Path("out").rglob("*_neutron.et.tflite"))


def test_a_failing_runner_is_an_error_at_the_runtime_stage(check):
    run, report = check(fault="runner")
    assert (run.status, report.findings[0].stage) == (3, "runtime")
    assert "nxp_executor_runner failed" in run.out
    assert report.coverage.compared == 3


def test_a_missing_tool_is_named_with_its_variable(cli, tools, model_file, monkeypatch):
    monkeypatch.delenv("NSYS_CONFIG_PATH")
    run = cli("check", model_file("return self.stem(x)"), "--target", "neutron")
    assert run.status == 2
    assert "neutron-imxrt700.ini" in run.err and "NSYS_CONFIG_PATH" in run.err
