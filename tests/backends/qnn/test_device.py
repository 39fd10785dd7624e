"""The way to a phone. The dumps are the real emulator's; the runner and `adb` are the stand-ins in stand_ins/."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stories import TESTS

import opdrift
from opdrift.backends.qnn import runner, sdk
from opdrift.commands import main

pytestmark = pytest.mark.fault_of("1.6")
STAND_INS = TESTS / "stand_ins"
# fmod runs on the CPU and parts the model in two. The HTP resizes from the nearest centre, unlike PyTorch.
MODEL = """\
import torch
import torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.mix = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        x = self.stem(x).relu().fmod(5)
        return self.mix(F.interpolate(x, size=(13, 17)))

torch.manual_seed({seed})
ModelUnderTest = Model().eval()
ModelInputs = (torch.randn(1, 4, 9, 11),)
"""


def executable(path, script, environment=()):
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in dict(environment).items())
    path.write_text(f'#!/bin/sh\n{variables} exec {shlex.join([sys.executable, str(script)])} "$@"\n')
    path.chmod(0o755)
    return path


def flags(home):
    return ["--target", "qnn", "--precision", "int8", "--inputs", str(home / "samples.npy")]


def compile_kit(home, name, seed):
    (home / f"{name}.py").write_text(MODEL.format(seed=seed))
    command = ["compile", home / f"{name}.py", *flags(home), "--dump_intermediate_outputs", "-o", home / name]
    assert main(list(map(str, command))) == 0
    return home / name


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A model, two samples, its kit, and the folder `dumps` that came back from running a copy of the kit."""
    home = tmp_path_factory.mktemp("qnn device")
    np.save(home / "samples.npy", np.random.default_rng(0).standard_normal((2, 1, 4, 9, 11), dtype=np.float32))
    phone = shutil.copytree(
        compile_kit(home, "kit", seed=0), home / "phone", ignore=shutil.ignore_patterns("artifacts")
    )
    executable(phone / runner.NAME, STAND_INS / "qnn_executor_runner.py", sdk.environment())
    subprocess.run(["sh", phone / "run.sh"], check=True)
    (phone / "dumps").rename(home / "dumps")
    return home


@pytest.fixture(scope="module")
def checked(home):
    assert main(["check", str(home / "kit.py"), *flags(home), "--out", str(home / "checked")]) == 1
    return opdrift.load(home / "checked")


@pytest.fixture
def dumps(home, tmp_path):
    return shutil.copytree(home / "dumps", tmp_path / "dumps")


def essence(report):
    findings = [(f.stage, f.op, f.nodes, f.source, f.cause, f.summary, f.sample) for f in report.findings]
    return report.verdict, findings, report.coverage, [(row.id, row.local, row.partitions) for row in report.operators]


def test_compile_a_run_and_ingest_find_what_check_finds(cli, home, checked):
    assert cli("ingest", home / "kit", home / "dumps", "--out", "bundle").status == 1
    report = opdrift.load("bundle")
    assert [finding.op for finding in checked.findings] == ["aten.upsample_nearest2d.vec"]
    assert {partition for row in checked.operators for partition in row.partitions} == {0, 1}
    assert essence(report) == essence(checked)
    assert (report.samples, report.on_device, report.watching) == (2, True, "not-checked")
    assert "emulator" not in report.executed_on
    assert Path("bundle/artifacts/runner.log").read_text().count("inference took") == 2


def test_a_cpu_kernel_that_is_wrong_on_the_device_is_not_blamed_on_the_delegate(cli, home, dumps, checked):
    from opdrift.backend import etdump

    # Stand in for a faulty kernel: change its result, and the next delegate's copy of it, in the debug buffer.
    file = dumps / "sample-0/debug_output.bin"
    logged = [entry for _, entry in sorted(etdump.read(file.parent).items()) if entry.inside]
    right = logged[1].values[0].numpy().tobytes()
    content = file.read_bytes()
    assert content.count(right) >= 2
    start = content.rindex(right, 0, content.rindex(right))
    wrong = (logged[1].values[0] + 1e-3).numpy().tobytes()
    file.write_bytes(content[:start] + content[start:].replace(right, wrong))
    assert cli("ingest", home / "kit", dumps, "--out", "bundle").status == 1
    found = {(finding.stage, finding.op) for finding in opdrift.load("bundle").findings}
    assert found == {("backend", "aten.upsample_nearest2d.vec"), ("runtime", "aten.fmod.Scalar")}


def cut(name, size):
    return lambda dumps: os.truncate(dumps / "sample-1" / name, size)


def swap(dumps):
    for old, new in (("sample-0", "spare"), ("sample-1", "sample-0"), ("spare", "sample-1")):
        (dumps / old).rename(dumps / new)


def old_libraries(dumps):
    (dumps / "sample-0/etdump.etdp").unlink()
    (dumps / "sample-0/runner.log").write_text("[ERROR] Qnn API version 2.20.0 is not supported.\nAborted\n")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut("etdump.etdp", 700), "etdump.etdp: is cut short"),
        (cut("etdump.etdp", 0), "etdump.etdp: is cut short"),
        (cut("debug_output.bin", 9000), "debug_output.bin: is cut short"),
        (lambda dumps: (dumps / "sample-0/etdump.etdp").write_text("adb: error: no such file"), "is not an ETDump"),
        (lambda dumps: (dumps / "sample-0/debug_output.bin").unlink(), "debug_output.bin: cannot be read"),
        (lambda dumps: shutil.rmtree(dumps / "sample-1"), "1 of the kit's 2 samples have no dump"),
        (swap, "was run on other inputs"),
        (old_libraries, "QNN libraries are of another version"),
    ],
)
def test_a_damaged_dump_is_refused(cli, home, dumps, damage, message):
    damage(dumps)
    result = cli("ingest", home / "kit", dumps, "--out", "bundle")
    assert (result.status, message in result.err) == (2, True), result.err
    assert not Path("bundle").exists()


@pytest.mark.parametrize(
    ("plain_pte", "flag", "message"),
    [
        (False, "", "had no room for the tensors. Run with --dump_intermediate_outputs"),
        (True, "", "holds no tensors. Run with --dump_intermediate_outputs"),
        (True, "--dump_intermediate_outputs ", "was not compiled to dump"),
    ],
)
def test_a_run_without_dumping_is_refused(cli, home, checked, dumps, plain_pte, flag, message):
    phone = shutil.copytree(home / "phone", Path("phone"))
    (phone / "run.sh").write_text((phone / "run.sh").read_text().replace("--dump_intermediate_outputs ", flag))
    if plain_pte:
        shutil.copy(home / "checked/artifacts/model.pte", phone)
    subprocess.run(["sh", phone / "run.sh", "0"], check=False)
    shutil.rmtree(dumps / "sample-0")
    (phone / "dumps/sample-0").rename(dumps / "sample-0")
    result = cli("ingest", home / "kit", dumps)
    assert (result.status, message in result.err) == (2, True), result.err


def test_a_dump_fits_only_a_build_with_the_same_weights(cli, home):
    result = cli("ingest", compile_kit(home, "retrained", seed=1), home / "dumps")
    assert result.status == 2
    assert "comes from another build of the model" in result.err
    assert cli("ingest", compile_kit(home, "again", seed=0), home / "dumps").status == 1


def test_a_kit_from_elsewhere_needs_trust(cli, home):
    kit = shutil.copytree(home / "kit", Path("kit"), ignore=shutil.ignore_patterns("signatures.json"))
    result = cli("ingest", kit, home / "dumps")
    assert result.status == 2
    assert "--trust" in result.err
    assert json.loads(cli("ingest", kit, home / "dumps", "--trust", "--json").out)["verdict"] == "diverged"


def test_a_kit_that_holds_dumps_is_not_replaced(cli, home):
    kit = shutil.copytree(home / "kit", Path("kit"))
    shutil.copytree(home / "dumps", kit / "dumps")
    result = cli("compile", home / "kit.py", *flags(home), "--dump_intermediate_outputs", "-o", kit)
    assert result.status == 2
    assert "no part of a kit" in result.err
    assert (kit / "dumps/sample-0/etdump.etdp").exists()


@pytest.fixture(scope="module")
def bench(home):
    """An `adb`, an Android build and a full SDK, whose Android libraries are empty files."""
    bench = home / "bench"
    empty = [f"sdk/{name}" for name in runner.sdk_libraries(75)] + [f"build/backends/qualcomm/{runner.BACKEND_LIBRARY}"]
    empty += [f"sdk/{name}" for name in runner.sdk_libraries(75, "aarch64-oe-linux-gcc11.2")]
    for name in (*empty, "bin/adb", f"build/examples/qualcomm/executor_runner/{runner.NAME}"):
        (bench / name).parent.mkdir(parents=True, exist_ok=True)
        (bench / name).touch()
    (bench / "sdk" / sdk.HOST_LIBRARIES).symlink_to(Path(sdk.environment()["QNN_SDK_ROOT"], sdk.HOST_LIBRARIES))
    executable(bench / "bin/adb", STAND_INS / "adb.py")
    return bench


@pytest.fixture
def phone(bench, tmp_path_factory, monkeypatch):
    """The same paths for every test, so that the worker stays warm."""
    phone = tmp_path_factory.getbasetemp() / "phone"
    shutil.rmtree(phone, ignore_errors=True)
    (phone / "tmp").mkdir(parents=True)
    (phone / "serial").write_text("R5CX1")
    (phone / "ro.soc.model").write_text("SM8650\n")
    executable(next(bench.rglob(runner.NAME)), STAND_INS / "qnn_executor_runner.py", sdk.environment())
    monkeypatch.setenv("PHONE", str(phone))
    monkeypatch.setenv("PATH", f"{bench / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("QNN_SDK_ROOT", str(bench / "sdk"))
    return phone


@pytest.fixture
def on_phone(cli, home, bench, phone):
    def run(*more, command="check", serial="R5CX1"):
        device = ["--device", serial, "--runner", next(bench.rglob(runner.NAME))]
        return cli(command, home / "kit.py", *flags(home), *device, "--out", "out", *more)

    return run


def test_a_device_gives_the_same_findings_and_is_left_clean(checked, on_phone, phone):
    assert on_phone().status == 1
    report = opdrift.load("out")
    assert essence(report) == essence(checked)
    assert report.executed_on == "device R5CX1 (SM8650)"
    calls = (phone / "calls").read_text()
    assert calls.count("sh run.sh") == 2
    assert all(name in calls for name in ("libQnnHtpV75Skel.so", "libQnnHtpV75Stub.so", runner.BACKEND_LIBRARY))
    assert not list((phone / "tmp").iterdir())


def test_dump_runs_only_the_chosen_sample_on_a_device(on_phone, phone):
    assert on_phone("--sample", "1", command="dump").status == 0
    assert json.loads(Path("out/index.json").read_text())["executed_on"] == "device R5CX1 (SM8650)"
    assert Path("out/sample-1/etdump.etdp").is_file()
    assert (phone / "calls").read_text().count("sh run.sh") == 1


def test_an_absent_device_is_refused_before_anything_is_lowered(on_phone):
    result = on_phone(serial="other")
    assert result.status == 2
    assert "The device other cannot be used (error: device 'other' not found)" in result.err


def test_a_device_with_another_htp_names_the_soc_to_compile_for(on_phone, phone):
    (phone / "ro.soc.model").write_text("SM8750-AB\n")
    result = on_phone()
    assert result.status == 2
    assert "Add --soc SM8750" in result.err


def test_an_sdk_without_the_phones_libraries_is_refused(on_phone, phone):
    (phone / "ro.soc.model").write_text("SM8750\n")
    result = on_phone("--soc", "SM8750")
    assert result.status == 2
    assert "libQnnHtpV79Stub.so is missing" in result.err


def test_a_device_that_drops_off_leaves_no_bundle(on_phone, phone):
    (phone / "drop-at").write_text("run.sh 0")
    result = on_phone()
    assert result.status == 2
    assert "dropped off while running sample 0" in result.err
    assert not Path("out").exists()


def test_a_runner_that_aborts_is_an_error_with_its_last_words(on_phone, bench, phone):
    next(bench.rglob(runner.NAME)).write_text("#!/bin/sh\necho 'Failed to load the skel'; exit 134\n")
    assert on_phone().status == 3
    assert "Failed to load the skel" in opdrift.load("out").findings[0].summary
    assert not list((phone / "tmp").iterdir())


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("no-tracer", "lacks the event tracer"),
        ("QnnDsp <E> Failed to load skel, error: 4000", "error: 4000'. The Hexagon library did not load"),
    ],
)
def test_a_failure_on_a_linux_board_quotes_its_cause_and_keeps_the_log(on_phone, phone, fault, says):
    (phone / "ro.soc.model").unlink()
    (phone / "machine").write_text("QCS9999\n")
    (phone / "fault").write_text(fault)
    assert on_phone().status == 3
    (finding,) = opdrift.load("out").findings
    assert (says in finding.summary, "version" in finding.summary) == (True, False)
    assert "compiled for the SM8650, and the device has an QCS9999" in finding.evidence[0]
    assert "is loaded" in Path("out/artifacts/runner.log").read_text()
    assert "aarch64-oe-linux-gcc11.2/libQnnHtp.so" in (phone / "calls").read_text()


def test_a_device_checks_every_method(cli, home, bench, phone):
    Path("two.py").write_text(
        MODEL.format(seed=0).replace("F.interpolate(x, size=(13, 17))", "x")
        + "Model.zoom = lambda self, y: F.interpolate(self.mix(y), size=(13, 17))\n"
        + "ModelMethods = {'zoom': (torch.randn(1, 8, 9, 11),)}\n"
    )
    device = ["--device", "R5CX1", "--runner", next(bench.rglob(runner.NAME))]
    assert cli("check", "two.py", "--target", "qnn", "--precision", "int8", *device, "--out", "out").status == 1
    report = opdrift.load("out")
    assert [(f.nodes[0].method, f.op) for f in report.findings] == [("zoom", "aten.upsample_nearest2d.vec")]
    assert ({row.method for row in report.operators}, report.on_device) == ({"forward", "zoom"}, True)
    assert (phone / "calls").read_text().count("sh run.sh") == 2


def test_a_device_runs_what_the_users_own_quantizer_made(bench, phone):
    script = f"""
import torch, opdrift
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
quantizer = QnnQuantizer()
quantizer.set_default_quant_config(QuantDtype.use_16a8w)
options = {{"device": "R5CX1", "runner": {str(next(bench.rglob(runner.NAME)))!r}}}
module, inputs = torch.nn.Sigmoid(), (torch.randn(1, 4, 9, 11),)
report = opdrift.check(module, inputs, target="qnn", precision="int8", quantizer=quantizer, options=options)
assert report.on_device and report.scripted, report
assert report.outputs[0].quantized_sqnr_db > 70, report.outputs  # 8 bits leave about 50 dB
"""
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | sdk.environment(), capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:]
