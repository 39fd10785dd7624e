"""`opdrift compile`: its files, and the command line of Arm's compiler."""

import json

import numpy as np
import pytest

from opdrift.core import targets

TINY = {"forward": "return self.stem(x)", "inputs": "torch.randn(1, 4, 5, 6)"}


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_the_program_runs_and_the_aten_graph_loads(cli, model_file, tmp_path):
    import torch
    from executorch.runtime import Runtime

    run = cli("compile", model_file(**TINY), "--target", "xnnpack", "--intermediates", "my files")
    assert run.status == 0 and "1 of 1 operator in 1 partition" in run.out
    program = torch.export.load(tmp_path / "my files" / "model_exported_program.pt2")
    loaded = Runtime.get().load_program(tmp_path / "opdrift-out" / "model-xnnpack" / "model.pte")
    inputs, _ = program.example_inputs
    torch.testing.assert_close(loaded.load_method("forward").execute(inputs)[0], program.module()(*inputs))
    assert "model.partition-0.xnn" in names(tmp_path / "my files")
    assert "return self.stem(x)" in cli("where", "my files", "stem").out


@pytest.mark.parametrize("target", ["neutron-ir", "qnn"])
def test_intermediates_on_other_vendors_targets(cli, model_file, tmp_path, target):
    run = cli("compile", model_file(**TINY), "--target", target, "-i", "files", "-o", "m.pte")
    assert run.status == 0, run.out
    assert any(name.startswith("model.partition-0") for name in names(tmp_path / "files"))
    assert "model_exported_program.pt2" in names(tmp_path / "files")
    assert (tmp_path / "m.pte").exists() != ("yields no .pte" in run.out)


def test_a_new_compilation_removes_only_the_last_ones_files(cli, model_file, tmp_path):
    two = model_file("return torch.sort(x + x).values * x")
    assert cli("compile", two, "-t", "TOSA-1.0+FP", "-o", "out", "--enable_debug_mode", "json").status == 0
    assert {"model.partition-1.tosa", "model.partition-1.debug.json"} <= names(tmp_path / "out")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert cli("compile", model_file("return x + x"), "-t", "tosa", "--precision", "fp32", "-o", "out").status == 0
    assert names(tmp_path / "out") == {"model.pte", "model.partition-0.tosa", "model.compile.json", "notes.txt"}


def test_bundleio_holds_each_sample_and_passes_on_the_runtime(cli, model_file, tmp_path):
    from executorch.devtools.bundled_program.serialize import deserialize_from_flatbuffer_to_bundled_program
    from executorch.runtime import Runtime
    from torch import from_numpy

    samples = np.random.default_rng(0).standard_normal((3, 1, 4, 5, 6), dtype=np.float32)
    np.save(tmp_path / "samples.npy", samples)
    flags = ["--target", "xnnpack", "--bundleio", "--inputs", "samples.npy", "-o", "out"]
    assert cli("compile", model_file(**TINY), *flags).status == 0
    bundled = deserialize_from_flatbuffer_to_bundled_program((tmp_path / "out" / "model.bpte").read_bytes())
    loaded = Runtime.get().load_program(bytes(bundled.program))
    method = loaded.load_method("forward")
    for sample, case in zip(samples, bundled.method_test_suites[0].test_cases, strict=True):
        assert bytes(case.inputs[0].val.data) == sample.tobytes()
        expected = np.frombuffer(bytes(case.expected_outputs[0].val.data), np.float32)
        np.testing.assert_allclose(method.execute([from_numpy(sample)])[0].flatten(), expected, atol=1e-5)


def test_arms_defaults_neither_delegate_nor_quantize(cli, tmp_path):
    import torch

    torch.save(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout()), tmp_path / "net.pt")
    torch.save((torch.ones(1, 3),), tmp_path / "input.pt")
    run = cli("compile", "--model_name", "net.pt", "--model_input", "input.pt")
    assert run.status == 0 and "fp32: 0 of 1 operator in 0 partitions" in run.out
    program = (tmp_path / "net_arm_ethos-u55-128.pte").read_bytes()
    assert b"aten::addmm" in program and b"EthosUBackend" not in program and b"quantize" not in program


def test_a_model_that_arms_compiler_knows_by_name(cli, tmp_path):
    assert cli("compile", "-m", "qadd", "-t", "vgf", "-d", "-i", "files").status == 0
    assert {"qadd_arm_delegate_vgf.pte", "files/output_tag0.tosa.vgf"} <= names(tmp_path)
    assert "cannot be loaded" in cli("compile", "-m", "no_such_model").err


def test_arms_flags_choose_16_bits_and_the_calibration(cli, model_file, tmp_path):
    import torch
    from executorch.devtools.bundled_program.serialize import deserialize_from_flatbuffer_to_bundled_program

    (tmp_path / "data" / "deep").mkdir(parents=True)
    torch.save(torch.linspace(-1, 1, 64)[None], tmp_path / "data" / "a.pt")
    torch.save({"pixel_values": torch.linspace(-20, 20, 64)[None], "label": 1}, tmp_path / "data" / "deep" / "b.pt")
    model = model_file("return x + x", inputs="torch.linspace(-100, 100, 64)[None]")
    flags = ["-d", "-q", "-t", "TOSA-1.0+INT+int16", "--calibration_data", "data", "--bundleio", "-o", "out", "-i", "i"]
    assert cli("compile", "-m", model, *flags, "--enable_debug_mode", "json", "--memory_mode", "Sram_Only").status == 0
    assert {"output_tag0_TOSA-1.0+INT+int16.tosa", "debug.json"} <= names(tmp_path / "i")
    assert json.loads((tmp_path / "i" / "model.compile.json").read_text())["recipe"]["precision"] == "16a8w"
    bundled = (tmp_path / "out" / "model_arm_delegate_TOSA-1.0+INT+int16.bpte").read_bytes()
    (case,) = deserialize_from_flatbuffer_to_bundled_program(bundled).method_test_suites[0].test_cases
    # The expected output is the quantized model's, which clips where the calibration data ended.
    assert np.frombuffer(bytes(case.expected_outputs[0].val.data), np.float32).max() == pytest.approx(40, rel=0.05)
    assert "return x + x" in cli("where", "i", "ADD").out


@pytest.mark.parametrize(
    "flags, message",
    [
        ("model.py -m model.py", "Do not mix them"),
        ("-m model.py --precision int8", "Do not mix them"),
        ("--target tosa", "No model"),
        ("model.py", "No target is given"),
        ("-m model.py --etrecord", "--etrecord of Arm's compiler is unsupported"),
        ("-m model.py -s lib.so", "-s of Arm's compiler is unsupported"),
        ("-m model.py -t cortex-m55", "unsupported"),
        ("-m model.py -t xnnpack", "positional MODEL"),
        ("-m model.py --calibration_data model.py", "without --quantize"),
        ("-m absent.py", "no such model file"),
        ("model.py -t tosa --bundleio -o m.pte", "the output is a .bpte"),
        ("model.py -t tosa -i model.py", "is a file"),
        ("model.py -t tosa -q --precision fp32", "contradicts"),
        ("model.py -t tosa --enable_debug_mode xml", "Choose json or tosa"),
        ("model.py -t xnnpack --enable_debug_mode json", "takes no --enable_debug_mode"),
        ("model.py -t TOSA-9+X", "no TOSA specification"),
        ("model.py -t TOSA-1.0+FP --precision int8", "has no int8"),
    ],
)
def test_misuse_is_refused_and_writes_nothing(cli, model_file, tmp_path, flags, message):
    model_file(**TINY)
    run = cli("compile", *flags.split())
    assert run.status == 2 and message in run.err
    assert names(tmp_path) == {"model.py"}


def test_every_flag_and_target_of_arms_compiler_is_taken_or_named(cli, monkeypatch):
    import argparse

    from executorch.backends.arm.scripts import aot_arm_compiler

    def caught(parser):
        raise LookupError([flag for action in parser._actions for flag in action.option_strings])

    with monkeypatch.context() as patch, pytest.raises(LookupError) as flags:
        patch.setattr(argparse.ArgumentParser, "parse_args", caught)
        aot_arm_compiler._get_args()
    assert "--model_name" in flags.value.args[0]
    for flag in flags.value.args[0]:
        assert "unrecognized" not in cli("compile", flag).err
    assert {t for t in aot_arm_compiler.TARGETS if not t.startswith(("TOSA", "cortex"))} <= targets.installed().keys()


def test_a_failure_keeps_the_log_and_the_old_program(cli, model_file, tmp_path):
    (tmp_path / "model.pte").write_bytes(b"old")
    run = cli("compile", model_file("return x if x.sum() > 0 else -x"), "-t", "xnnpack", "-o", "model.pte")
    assert run.status == 3 and "Failed while exporting" in run.out
    assert "Traceback" in (tmp_path / "model.compile.log").read_text()
    assert (tmp_path / "model.pte").read_bytes() == b"old"
