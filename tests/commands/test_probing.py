"""A fault that only a device has is named by its operator: with a runner, with a kit, and under QEMU."""

import os
import pickle
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from stand_ins import arm_executor_runner, ethos_u_board
from stories import OVERFLOW, RESIZE, blamed, marked

import opdrift
from opdrift.backends.xnnpack import qemu

HALF = ("--target", "xnnpack", "--precision", "fp16")
EXPORTING = """
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower as lower
from model import *
"""
HALVED = """
program = torch.export.export(ModelUnderTest.half(), (ModelInputs[0].half(),))
lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
"""


@pytest.fixture
def phone(tmp_path):
    """A plain command for the real aarch64 runtime, which counts its runs."""
    script = tmp_path / "phone"
    script.write_text(f'#!/bin/sh\necho >>{tmp_path}/runs\nexec {shlex.join(qemu.command("cortex-a76"))} "$@"\n')
    script.chmod(0o755)
    return script


def through(phone):
    return "--runner", f"{phone} --model_path {{pte}} --inputs {{inputs}} --output_file {{output_dir}}/out"


def overflow_in(model):
    return [("backend", marked(model), "overflow")]


def test_an_overflow_of_partial_sums_shows_on_arm_cores_alone(check, cli, model_file):
    model = model_file(**OVERFLOW)
    on_x86 = check(model, "xnnpack", "fp16")
    assert (on_x86.verdict, any("xnnpack-arm64" in note for note in on_x86.notes)) == ("clean", True)
    report = check(model, "xnnpack-arm64", "fp16", "--fix")
    assert (blamed(report), report.complete, report.watching) == (overflow_in(model), True, "unchanged")
    assert (report.fix.verified, [each.node for each in report.fix.recipe.overrides]) == (True, ["linear_1"])
    assert check(model, "xnnpack-arm64", "fp16", "--core", "cortex-a53").verdict == "clean"
    assert "cortex-a76" in cli("check", model, "--target", "xnnpack-arm64", "--core", "pentium").err


def test_compare_goes_on_to_the_operator_and_proves_its_remedies_through_the_runner(cli, model_file, phone):
    model = model_file(**OVERFLOW)
    assert cli("compare", model, *HALF, *through(phone), "--out", "out").status == 1
    assert (blamed(opdrift.load("out")), len(Path("runs").read_text())) == (overflow_in(model), 3)
    assert "give --runner" in cli("fix", "out").out

    assert cli("compare", model, *HALF, *through(phone), "--reduce", "--fix", "--out", "out").status == 1
    report = opdrift.load("out")
    assert (report.on_device, report.fix.verified, report.fix.after.sqnr_db > 30) == (True, True, True)
    assert str(phone) in Path("out", report.findings[0].reproducer).read_text()
    assert not any("x86" in note for note in report.notes)


def test_a_small_device_gets_several_programs(cli, model_file, phone):
    model = model_file(**OVERFLOW)
    assert cli("compare", model, *HALF, *through(phone), "--probe-bytes", "512", "--out", "out").status == 1
    assert (blamed(opdrift.load("out")), len(Path("runs").read_text()) > 3) == (overflow_in(model), True)
    assert cli("compare", model, *HALF, *through(phone), "--probe-bytes", "8", "--out", "out").status == 1
    assert "has no room for a delegate's result" in opdrift.load("out").notes[-1]


def test_a_probe_that_hides_the_fault_is_left_out(cli, model_file, phone, tmp_path):
    # This device has the old core's kernels whenever a program returns the wrong tensor itself.
    other = shlex.join(qemu.command("cortex-a53"))
    again = f'[ -n "$(find "${{6%/*}}" -size 96c)" ] && exec {other} "$@"\nexit 0\n'
    phone.write_text(phone.read_text().replace("exec ", "") + again)
    body = OVERFLOW["forward"].replace("self.head(x * 0.01)", "self.head(x[:, :8])")
    init = OVERFLOW["init"].replace("Linear(64, 8)", "Linear(64, 12)")
    model = model_file(body, init=init, inputs=OVERFLOW["inputs"])
    assert cli("compare", model, *HALF, *through(phone), "--out", "out").status == 1
    report = opdrift.load("out")
    assert (report.findings[0].module, any("hid the fault" in note for note in report.notes)) == ("balance", True)


def test_a_script_runs_on_the_device(cli, model_file, phone):
    model = model_file(**OVERFLOW)
    Path("export.py").write_text(EXPORTING + HALVED)
    assert cli("run", *through(phone), "--fix", "--out", "out", "export.py").status == 1
    assert (blamed(report := opdrift.load("out")), report.fix.verified) == (overflow_in(model), True)


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        (
            "return self.last(self.first(x.view(-1, 16).cumsum(0)).cumsum(1).view(2, 2, 16).cumsum(0))",
            "torch.randn(64)",
        ),
        ("x.add_(self.first(x).detach())\nreturn self.last(x.cumsum(0))", "torch.randn(4, 16)"),
        (
            "x = self.first(torch.cond(x.sum() > 0, lambda t: t.cos(), lambda t: t.sin(), (x,)))\n"
            "return self.last(torch.cond(x.sum() > 0, lambda t: t.exp(), lambda t: t.neg(), (x,)))",
            "torch.randn(4, 16)",
        ),
    ],
    ids=["views", "an input changed in place", "branches"],
)
def test_tensors_that_share_their_memory_are_probed_rightly(check, model_file, body, inputs):
    model = model_file(body, init="self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 4)", inputs=inputs)
    report = check(model, "xnnpack-arm64", "fp32")
    assert (report.findings, report.complete, report.watching) == ((), "cond" not in body, "unchanged")


def test_a_delegates_result_is_probed_before_a_kernel_overwrites_it(cli, model_file, phone):
    model_file(
        "viewed = x.cumsum(0).view(16, 4).index_put((self.rows,), x[:2, :4]).cumsum(1)\n"
        "return self.last(self.first(x).index_put((self.rows,), x[:2])), viewed",
        init="self.first, self.last, self.rows = nn.Linear(16, 16), nn.Linear(16, 4), torch.tensor([1, 2])",
        inputs="torch.randn(4, 16)",
    )
    Path("export.py").write_text(
        f"{EXPORTING}program = torch.export.export(ModelUnderTest, ModelInputs)\n"
        "program = lower(program, partitioner=[XnnpackPartitioner()])\n"
        "program = program.to_executorch(ExecutorchBackendConfig(run_reinplace_pass=True))\n"
        "assert b'index_put_' in program.buffer\n"
    )
    assert cli("run", *through(phone), "--out", "out", "export.py").status == 0
    assert ((report := opdrift.load("out")).complete, report.watching) == (True, "unchanged")


def test_a_probing_program_that_goes_wrong_by_itself_blames_no_operator(cli, model_file, phone):
    # This device has the old core's kernels for the plain program, which has one output.
    other = shlex.join(qemu.command("cortex-a53"))
    phone.write_text(phone.read_text().replace("exec ", "") + f'[ -e "$6-1.bin" ] || exec {other} "$@"\n')
    model_file(**OVERFLOW)
    Path("export.py").write_text(EXPORTING + HALVED)
    result = cli("run", *through(phone), "--out", "out", "export.py")
    assert "the probing program is wrong" in result.err + result.out
    assert (result.status, "balance" in result.out) == (2, False)


def test_a_kit_finds_it_without_a_connection_and_refuses_what_does_not_fit(cli, model_file, phone):
    model = model_file(**OVERFLOW)
    np.save("samples.npy", np.random.default_rng(0).standard_normal((2, 4, 16), dtype=np.float32))
    kit = ("compile", model, *HALF, "--inputs", "samples.npy", "--dump_intermediate_outputs", "--probe-bytes", "700")
    assert cli(*kit, "-o", "kit").status == 0
    assert not list(Path("kit").rglob("*.pickle"))
    subprocess.run(
        ["sh", shutil.copytree("kit", "device") + "/run.sh"], env={**os.environ, "RUNNER": str(phone)}, check=True
    )
    assert cli("ingest", "kit", "device/dumps", "--out", "out").status == 1
    assert (blamed(report := opdrift.load("out")), report.samples, report.complete) == (overflow_in(model), 2, True)

    def refusal(damage):
        shutil.rmtree("dumps", ignore_errors=True)
        damage(Path(shutil.copytree("device/dumps", "dumps")))
        result = cli("ingest", "kit", "dumps", "--out", "refused")
        assert result.status == 2
        return result.err

    def swap(dumps):
        shutil.copytree(dumps / "sample-0", dumps / "sample-1", dirs_exist_ok=True)

    def swap_plain(dumps):
        np.ones(16, np.float16).tofile(dumps / "sample-1/model/out-0.bin")

    def restamp(dumps):
        max((dumps / "sample-0/probes-0").glob("*.bin")).write_bytes(bytes(8))

    assert "other values of x" in refusal(swap)
    assert "another build" in refusal(restamp)
    assert "another build or other inputs" in refusal(swap_plain)
    assert "another build or other inputs" in refusal(lambda d: (swap_plain(d), shutil.rmtree(d / "sample-1/marked")))
    assert "drops outputs" in refusal(lambda dumps: (dumps / "sample-1/probes-0/out-1.bin").unlink())
    assert "cut short" in refusal(lambda dumps: os.truncate(dumps / "sample-1/probes-0/out-1.bin", 10))
    assert "no outputs of probes-1.pte" in refusal(lambda dumps: shutil.rmtree(dumps / "sample-0/probes-1"))


def test_what_is_missing_for_arm_cores_comes_with_its_command(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (line,) = (line for line in cli("targets").out.splitlines() if line.startswith("xnnpack-arm64"))
    assert "apt-get install g++-aarch64-linux-gnu qemu-user-static && " in line and "manylinux_2_28_aarch64" in line


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_an_ethos_u_kit_comes_back_as_serial_logs(check, cli, model_file, target):
    # An Ethos-U55 leaves the wrong resize to the CPU.
    body = RESIZE if "u85" in target else "x = self.stem(x).relu()\nreturn self.mix(x).sigmoid()"
    model = model_file(body)
    checked = check(model, target, "int8")
    model.write_text(model.read_text() + ethos_u_board.NOTING)
    assert cli("compile", model, "--target", target, "--dump_intermediate_outputs", "-o", "kit").status == 0
    tosa_of = dict(pickle.loads(file.read_bytes()) for file in Path().glob("*.vela"))
    for file in Path("kit/bundled").rglob("*.bpte"):
        outputs = ethos_u_board.execute(*arm_executor_runner.opened(file), tosa_of)
        (log := Path("dumps", file.parent.name, f"{file.stem}.log")).parent.mkdir(parents=True, exist_ok=True)
        log.write_text("".join(f"{line}\r\n" for line in arm_executor_runner.printed(outputs)))
    assert cli("ingest", "kit", "dumps", "--out", "ingested").status == bool(checked.findings)
    report = opdrift.load("ingested")
    assert (blamed(report), report.coverage, report.watching) == (blamed(checked), checked.coverage, "unchanged")
    # Hardware is allowed more than the simulator.
    errors = ([replace(row.local, tolerance=None) for row in each.operators] for each in (report, checked))
    assert next(errors) == next(errors)
    assert bool(checked.findings) == ("u85" in target)
