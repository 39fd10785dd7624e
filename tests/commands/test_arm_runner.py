"""`compare` with Arm's default runner: inputs go in a .bpte, and outputs come back on the serial line."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.exir import to_edge
from stand_ins.arm_executor_runner import serial_log
from stories import TESTS

import opdrift
from opdrift.bundle.data import serial_log as reader

TWO = "y = self.stem(x) * gain\nreturn y, y > 0"


@pytest.fixture
def bundled(cli, model_file):
    """Builds a model, and bundles it with a sample that is not its example."""

    def make(body=TWO, gain=1.0, example="torch.randn(1, 4, 3, 5)"):
        names = runpy.run_path(str(model_file(body, arguments="x, gain", inputs=f"{example}, {gain}")))
        program = torch.export.export(names["ModelUnderTest"], names["ModelInputs"])
        Path("model.pte").write_bytes(to_edge(program).to_executorch().buffer)
        torch.save([(torch.randn_like(names["ModelInputs"][0]),) for _ in range(2)], "samples.pt")
        result = cli("compare", "model.py", "--pte", "model.pte", "--inputs", "samples.pt", "--write-inputs", "m.bpte")
        assert (result.status, "only the first sample" in result.out) == (0, True), result.err
        return "m.bpte"

    return make


@pytest.fixture
def compare(cli):
    def run(log, *flags):
        Path("uart.log").write_text(log)
        result = cli("compare", "model.py", "--pte", "m.bpte", "--outputs", "uart.log", "--out", "out", *flags)
        return result.err if result.status == 2 else opdrift.load("out")

    return run


@pytest.mark.slow
def test_a_bundled_program_goes_to_the_board_and_its_log_comes_back(cli, bundled, compare, tmp_path_factory):
    last = "torch.randn(1, 4, 3, 5).contiguous(memory_format=torch.channels_last)"
    file = bundled(TWO.replace(" * gain", ""), example=last)
    report = compare(log := serial_log(file))
    assert (report.verdict, report.samples, 100 < report.outputs[0].sqnr_db < 140) == ("clean", 1, True)
    assert np.array_equal(report.tensors["sample-0"]["input.0"], torch.load("samples.pt")[0][0])
    assert compare(serial_log(file, fault=lambda tensor: tensor.roll(1, 1))).findings[0].stage == "runtime"
    assert "has 119 values of output 1" in compare(log[: log.index("Output[1][119]")])
    assert "only the first sample" in compare(log + log, "--inputs", "samples.pt")
    assert compare(log + log).verdict == compare(log[len(log) // 3 :] + log).verdict == "clean"
    assert "status 0x23" in compare("F [executorch:runner.cpp:9 run()] Execution failed with status 0x23\n")
    assert "1 run for 2 samples" in compare(log, "--inputs", "samples.pt")
    assert "ET_LOG_DUMP_OUTPUT" in compare("I [executorch:arm_executor_runner.cpp:1 main()] Program complete\n")

    Path("uart.log").write_text(log)
    np.save("sample.npy", report.tensors["sample-0"]["input.0"])
    assert (
        cli(
            "compare", "model.py", "--pte", file, "--outputs", ".", "--out", tmp_path_factory.mktemp("beside") / "out"
        ).status
        == 0
    )
    board = f"{sys.executable} {TESTS / 'stand_ins/arm_executor_runner.py'} {{bpte}} {{output_dir}}/uart.log"
    assert cli("compare", "model.py", "--pte", file, "--runner", board, "--out", "out").status == 0
    assert opdrift.load("out").samples == 2
    assert cli("compare", "model.py", "--pte", file, "--out", "out").status == 0
    assert (opdrift.load("out").samples, "channels-last" in cli("show", file).out) == (2, True)


def test_six_decimals_neither_accuse_nor_clear_a_small_output(bundled, compare):
    report = compare(serial_log(file := bundled(gain=2e-4)))
    assert (report.verdict, report.outputs[0].sqnr_db < 60) == ("clean", True)
    assert "six decimals" in report.missing[0].reason
    assert compare(
        serial_log(file, fault=lambda tensor: tensor * 1.1 if tensor.is_floating_point() else tensor)
    ).findings

    file = bundled(gain=1e-7)
    assert "prove only 0 of" in compare(serial_log(file)).missing[0].reason
    assert compare(
        serial_log(file, fault=lambda tensor: tensor + 2e-6 if tensor.is_floating_point() else tensor)
    ).findings
    report = compare(serial_log(file, dump_outputs=True))
    assert (report.verdict, report.outputs[0].sqnr_db > 100) == ("clean", True)


def test_a_type_that_is_never_printed_comes_from_the_etdump(bundled, compare):
    file = bundled("return self.stem(x * gain).argmax(1)")
    log = serial_log(file, dump_outputs=True)
    assert compare(log).verdict == "clean"
    assert "prints no int64" in compare(log.replace(">debug_buffer.bin", ">other.bin"))


LOG = "boot\nOutput[0][0]: (float) -0.500000\nOutput[0][1]: (float) -nan\nOutput[1][0]: (bool) true  (0x1)\n"


@pytest.mark.parametrize(
    "content",
    [
        LOG.replace("\n", "\r\n").encode(),
        LOG.replace("\n", "\n[12:00:01.250] \x1b[0mI [executorch:x.cpp:1 f()] NPU idle\n[12:00:01.251] ").encode(),
        b"\0\xff\xfe" + LOG.encode(),
        LOG.encode("utf-16"),
        LOG.encode("utf-8-sig").rstrip(),
    ],
)
def test_a_log_reads_alike_however_it_was_captured(tmp_path, content):
    (file := tmp_path / "uart.log").write_bytes(content)
    (run,) = reader.runs(file)
    assert [(each.dtype, str(list(each.values))) for each in run.printed.values()] == [
        ("float32", "[-0.5, nan]"),
        ("bool", "[1.0]"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("-0.500000", "-0.5000", r"line 2: the value of Output\[0\]\[0\] is cut short"),
        ("(bool) true  (0x1)\n", "(char) 3", r"line 4: the value of Output\[1\]\[0\] is cut short"),
        ("Output[0][0]", "Outp[0][0]", r"line 3: Output\[0\]\[0\] should come here"),
        ("(0x1)", 'echo "QUJD=A" | base64 -d >etdump.bin', "line 4: the base64 text of etdump.bin is damaged"),
    ],
)
def test_lost_characters_are_refused_with_their_line(tmp_path, old, new, says):
    (file := tmp_path / "uart.log").write_text(LOG.replace(old, new))
    with pytest.raises(opdrift.BadInput, match=says):
        reader.runs(file)
