"""The runners for ssh and adb. The server is a real one, and adb a stand-in. Behind both is the aarch64 runtime."""

import getpass
import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from stories import OVERFLOW, TESTS, blamed, marked

import opdrift
from opdrift.backends.xnnpack import qemu

HALF = ("--target", "xnnpack", "--precision", "fp16")
SUMMING = {
    "forward": "self.seen.copy_(self.seen * 0.5 + self.layer(x))\nreturn self.seen.cumsum(1)",
    "init": 'self.layer = nn.Linear(6, 6)\nself.register_buffer("seen", torch.zeros(2, 6))',
    "inputs": "torch.randn(2, 6)",
}
TWO_METHODS = """
from executorch.exir import ExecutorchBackendConfig, to_edge
class Decoy(nn.Module):
    def forward(self, x):
        return x.neg()
programs = {n: torch.export.export(m, ModelInputs) for n, m in {"decoy": Decoy(), "forward": ModelUnderTest}.items()}
built = to_edge(programs).to_executorch(ExecutorchBackendConfig(external_constants=lambda node: node.name))
open("model.pte", "wb").write(built.buffer)
built.write_tensor_data_to_file(".")
"""


def script(path, text):
    Path(path).write_text(f"#!/bin/sh\n{text}\n")
    Path(path).chmod(0o755)
    return path


def runtime(before=""):
    return script("executor_runner", f'{before}\nexec {shlex.join(qemu.command("cortex-a76"))} "$@"')


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    """The arguments that reach it."""
    home = tmp_path_factory.mktemp("sshd")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = f"ListenAddress=127.0.0.1 Port={port} HostKey={home}/host AuthorizedKeysFile={home}/user.pub"
    settings += " StrictModes=no PidFile=none PasswordAuthentication=no KbdInteractiveAuthentication=no UsePAM=no"
    (home / "known").write_text(f"[127.0.0.1]:{port} {(home / 'host.pub').read_text()}")
    (home / "config").write_text(f"UserKnownHostsFile {home}/known\nIdentitiesOnly yes\nPort {port}\n")
    command = ["/usr/sbin/sshd", "-D", "-e", "-f", os.devnull, *(f"-o{each}" for each in settings.split())]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        for _ in range(200):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.05)
        yield f"{getpass.getuser()}@127.0.0.1 -F {home}/config -i {home}/user"
        server.terminate()


@pytest.fixture
def ssh(cli, sshd, tmp_path):
    return lambda program, more="": ("--runner", f"ssh {sshd} {program} --folder '{tmp_path}/a board' {more}")


@pytest.fixture
def adb(cli, tmp_path, monkeypatch):
    (phone := tmp_path / "phone/tmp").mkdir(parents=True)
    (phone.parent / "serial").write_text("R5CX1")
    Path("bin").mkdir()
    script("bin/adb", f'PHONE={phone.parent} exec {sys.executable} -S {TESTS}/stand_ins/adb.py "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return lambda program, more="": ("--runner", f"adb {program} {more}")


def test_over_ssh_the_overflow_is_located_and_fixed(cli, model_file, ssh, tmp_path):
    model = model_file(**OVERFLOW)
    assert cli("check", model, *HALF, *ssh(runtime()), "--reduce", "--fix", "--out", "out").status == 1
    report = opdrift.load("out")
    assert blamed(report) == [("backend", marked(model), "overflow")]
    assert (report.on_device, report.fix.verified, report.fix.after.sqnr_db > 30) == (True, True, True)
    assert report.findings[0].reproducer
    assert [each.name for each in (tmp_path / "a board").iterdir()] == ["opdrift-files"]
    assert len(list((tmp_path / "a board/opdrift-files").iterdir())) <= 10


def test_the_method_and_its_weights_arrive_and_are_sent_once(cli, model_file, ssh):
    model = model_file("return self.layer(x)", init="self.layer = nn.Linear(6, 6)", inputs="torch.randn(2, 6)")
    Path("export.py").write_text(model.read_text() + TWO_METHODS)
    subprocess.run([sys.executable, "export.py"], check=True)
    np.save("x.npy", np.random.default_rng(0).normal(size=(3, 2, 6)).astype(np.float32))
    data = [word for file in Path().glob("*.ptd") for word in ("--ptd", file)]
    assert len(data) == 4
    runner = ssh(runtime("echo a line of the log"))
    assert cli("compare", model, "--pte", "model.pte", *data, "--inputs", "x.npy", *runner, "--out", "out").status == 0
    log = Path("out/artifacts/runner.log").read_text().splitlines()
    sent = [line for line in log if line.startswith("Sent")]
    assert sent == ["Sent the inputs, executor_runner, model.pte, model.ptd", "Sent the inputs", "Sent the inputs"]
    assert log.count("a line of the log") == 3


def test_a_broken_set_up_is_told_from_a_broken_model(cli, model_file, ssh, sshd):
    model = model_file("return self.stem(x)")

    def checked(*runner):
        return cli("check", model, "--target", "xnnpack", *runner, "--out", "out")

    lacking = "grep -q XnnpackBackend model.pte && { echo 'E Backend XnnpackBackend is not registered.'; exit 1; }"
    assert checked(*ssh(runtime(lacking))).status == 3
    evidence = " ".join(opdrift.load("out").findings[0].evidence)
    assert "Build the runner with that backend." in evidence and "does run a trivial model" in evidence

    stranger = ssh(runtime())[1].replace("/user ", "/host ")
    for runner, way_out in {
        ssh(script("other", "exec ./missing")): "fault is in the set-up",
        ("--runner", stranger): "cannot type a password",
        ssh("absent"): "absent: no such file",
        ("--runner", "ssh"): "EXECUTOR_RUNNER",
    }.items():
        assert ((result := checked(*runner)).status, way_out in result.err) == (2, True), result


@pytest.mark.parametrize("command", ["check", "compare"])
def test_consecutive_calls_run_on_one_loaded_program(cli, model_file, adb, command):
    model = model_file(**SUMMING)
    np.save("x.npy", np.random.default_rng(0).normal(size=(3, 2, 6)).astype(np.float32))
    flags = command, model, "--target", "xnnpack", "--inputs", "x.npy", "--out", "out"
    assert cli(*flags, *adb(runtime())).status == 0

    # This one loads the program anew for each call.
    once = f'{shlex.join(qemu.command("cortex-a76"))} "$1" "$2" "$3" "$4" "$5" "$6"'
    forgetful = script("forgetful", f'[ "$7" ] || exec {once}\nwhile read -r _; do {once} </dev/null; done')
    assert cli(*flags, *adb(forgetful)).status == 1
    assert [finding.cause for finding in opdrift.load("out").findings] == ["state"]


def test_arm_cores_carry_state_too(check, model_file):
    np.save("x.npy", np.random.default_rng(0).normal(size=(3, 2, 6)).astype(np.float32))
    report = check(model_file(**SUMMING), "xnnpack-arm64", "fp32", "--inputs", "x.npy")
    assert (report.verdict, report.complete, report.samples) == ("clean", True, 3)


def test_over_adb_a_device_that_runs_out_of_memory_gets_fewer_probes(cli, model_file, adb):
    model = model_file(**OVERFLOW)
    full = "echo 'E Memory allocation failed: 9B requested (adjusted for alignment), 0B available'; exit 134"
    whole = Path(runtime()).absolute()
    small = script("small", f'{whole} "$@"\n[ ! -e out/out-4.bin ] || {{ {full}; }}')
    assert cli("check", model, *HALF, *adb(small, "-s R5CX1"), "--out", "out").status == 1
    assert blamed(opdrift.load("out")) == [("backend", marked(model), "overflow")]
    assert "Memory allocation failed" in Path("out/artifacts/runner.log").read_text()

    killed = script("killed", f'{whole} "$@"\n[ ! -e out/out-4.bin ] || kill -9 $$')
    assert cli("check", model, *HALF, *adb(killed), "--out", "out").status == 1
    assert "give --runner to try it there" in cli("reduce", "out").out

    absent = cli("check", model, *HALF, *adb(small, "-s OTHER"))
    assert (absent.status, "`adb devices` lists" in absent.err) == (2, True)


def test_qualcomms_runner_gets_its_own_flags_and_its_libraries(cli, model_file, adb):
    model = model_file(**SUMMING)
    np.save("x.npy", np.random.default_rng(0).normal(size=(2, 2, 6)).astype(np.float32))
    Path("libQnnHtp.so").touch()
    needs = '[ -e "$ADSP_LIBRARY_PATH/libQnnHtp.so" ] || { echo "CANNOT LINK EXECUTABLE: libQnnHtp.so"; exit 1; }'
    runner = script(
        "qnn_executor_runner", f'{needs}\nexec {sys.executable} {TESTS}/stand_ins/qnn_executor_runner.py "$@"'
    )
    flags = "compare", model, "--target", "portable", "--inputs", "x.npy"
    assert cli(*flags, *adb(runner, "--push libQnnHtp.so")).status == 0
    assert "--push" in cli(*flags, *adb(runner)).err


def test_a_run_that_is_given_up_ends_on_the_device_and_leaves_its_log(cli, model_file, ssh, tmp_path):
    hanging = script("hanging", f"echo loading the model\necho $$ >{tmp_path}/pid\nexec sleep 100")
    flags = "--target", "portable", "--timeout", "8", "--out", "out"
    assert cli("check", model_file("return x + 1"), *flags, *ssh(hanging)).status == 3
    assert "loading the model" in Path("out/artifacts/runner.log").read_text().splitlines()
    with suppress(psutil.NoSuchProcess):
        assert not psutil.wait_procs([psutil.Process(int(Path("pid").read_text()))], 10)[1]
    assert [each.name for each in (tmp_path / "a board").iterdir()] == ["opdrift-files"]


def test_a_run_keeps_its_files_when_another_check_empties_the_store(cli, model_file, adb, tmp_path):
    stand_in = Path("bin/adb").read_text()
    Path("bin/adb").write_text(
        stand_in.replace("\n", f'\n[ "$1" != push ] || rm -f {tmp_path}/phone/tmp/opdrift-files/*\n', 1)
    )
    assert cli("check", model_file("return x + 1"), "--target", "portable", *adb(runtime())).status == 0
