"""The target qnn, on Qualcomm's HTP emulator."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stories import TESTS

import opdrift
from opdrift.backends.qnn import sdk

pytestmark = pytest.mark.fault_of("1.6")
MODELS = TESTS / "models"
RESIZE = "return self.mix(F.interpolate(self.stem(x).relu(), size=(13, 17)))"


def check(cli, model, *flags):
    result = cli("check", model, "--target", "qnn", "--out", "out", *flags)
    return result.status, opdrift.load("out")


@pytest.mark.parametrize("precision", ["fp16", "int8", "16a8w", "16a4w"])
def test_a_healthy_model_is_clean(cli, model_file, precision):
    # The HTP clamps the convolution's accumulator, which is several of the clamp's steps from the tensor it shows.
    body = "x = F.hardtanh(self.mix(self.stem(x).relu()), 0, 1.5)\nreturn (x * 4).softmax(-1) + x.sigmoid()"
    status, report = check(cli, model_file(body), "--precision", precision, "--min-sqnr", "10")
    assert (status, report.findings, report.not_checked) == (0, (), ())
    assert report.coverage.compared == report.coverage.operators == 8
    assert report.watching != "not-checked"
    assert "Conv2d" in report.operators[0].became
    assert bool(report.noisiest) == (precision != "fp16")


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_a_wrong_resize_is_found_in_the_second_partition_and_confirmed_alone(cli, model_file, precision):
    np.save("samples.npy", np.random.default_rng(0).standard_normal((3, 1, 4, 9, 11), dtype=np.float32))
    model = model_file(RESIZE.replace(".relu()", ".relu().fmod(5)"))
    status, report = check(cli, model, "--precision", precision, "--inputs", "samples.npy", "--soc", "sm8750")
    (finding,) = report.findings
    assert (status, finding.stage, finding.op) == (1, "backend", "aten.upsample_nearest2d.vec")
    assert "It is wrong too when lowered on its own." in finding.evidence
    assert (report.samples, report.partitions) == (3, 2)


def test_an_operator_that_reads_memory_is_not_blamed_for_the_layout_of_a_dumped_tensor(cli, model_file):
    model = model_file("return self.stem(x).as_strided((3, 4), (1, 2), 0).relu()")
    status, report = check(cli, model, "--precision", "fp16")
    assert (status, report.findings, report.coverage.compared) == (0, (), 3)


@pytest.mark.parametrize(
    ("precision", "body", "blamed"),
    [
        ("fp16", "gate = x.sigmoid()\nreturn ((gate * x).tanh() - gate).abs()", []),
        ("int8", "return F.normalize(x, dim=None)", []),
        ("int8", "gate = x.sigmoid()\nreturn torch.cat([gate, gate * 2]).tanh()", []),
        ("fp16", "return self.stem(x.sigmoid() * x).relu()", ["aten.conv2d.default"]),
        ("fp16", "return (x.sigmoid() + self.shift).tanh() * x", ["aten.add.Tensor"]),
        ("int8", "return x.flatten(1).relu()", ["aten.flatten.using_ints"]),
        ("int8", "return x.sigmoid().repeat(2, 1, 1, 1).tanh()", ["aten.repeat.default"]),
        ("int8", "return x.sigmoid().repeat(2, 1, 1, 1).erf()", ["aten.repeat.default"]),
        ("int8", "return x.sigmoid().erf()", []),
    ],
)
def test_a_misread_channels_last_input_is_charged_to_the_operator_that_needs_its_order(
    cli, model_file, precision, body, blamed
):
    image = "torch.randn(1, 4, 9, 11).contiguous(memory_format=torch.channels_last)"
    model = model_file(body, init="self.shift = nn.Parameter(torch.randn(1, 4, 1, 1))", inputs=image)
    _, report = check(cli, model, "--precision", precision)
    assert [(finding.op, finding.cause) for finding in report.findings] == [(op, "layout") for op in blamed]
    assert report.coverage.compared == report.coverage.operators


def test_float16_at_a_delegates_boundary_is_checked_and_refused_only_for_a_dump(cli, model_file):
    body = RESIZE.replace("(x)", "(x.float())") + ".half()"
    model = model_file(body, inputs="torch.randn(1, 4, 9, 11).half()")
    status, report = check(cli, model, "--precision", "fp16")
    assert (status, [finding.op for finding in report.findings]) == (1, ["aten.upsample_nearest2d.vec"])
    assert not any("only partition boundaries" in note for note in report.notes)
    refusal = cli("dump", model, "--target", "qnn", "--precision", "fp16", "--out", "tensors")
    assert refusal.status == 2
    assert "float16 tensors outside its delegates" in refusal.err


def test_an_input_that_quantization_rounds_out_of_a_domain_is_pointed_out(cli, model_file):
    model = model_file("return x.asin()", inputs="torch.linspace(-0.9999, 0.9995, 400).repeat(2, 1)")
    _, report = check(cli, model, "--precision", "int8")
    (finding,) = report.findings
    assert finding.op is None
    assert any("PyTorch gives NaN for some elements of asin," in note for note in report.notes)
    survey = cli("survey", "--like", model, "--target", "qnn", "--precision", "int8", "--per-operator", "1")
    assert "1 lost to quantization" in survey.out


def test_a_survey_does_not_hold_the_rounding_to_float16_against_the_backend(cli):
    survey = cli("survey", "--ops", "tan", "--target", "qnn", "--precision", "fp16", "--per-operator", "1", "--strict")
    assert (survey.status, "1 lost to quantization" in survey.out) == (0, True)


@pytest.mark.slow
def test_the_fix_and_the_reproducer_work_without_an_sdk(cli, model_file):
    _, report = check(cli, model_file(RESIZE), "--fix", "--reduce")
    assert [(override.node, override.change) for override in report.fix.recipe.overrides] == [
        ("upsample_nearest2d", "cpu")
    ]
    bare = {name: value for name, value in os.environ.items() if name != "QNN_SDK_ROOT"}
    (script,) = Path("out/repro").rglob("*.py")
    ran = subprocess.run([sys.executable, script], env=bare, capture_output=True, text=True, check=False)
    assert (ran.returncode, "Traceback" in ran.stderr) == (1, False), ran.stderr[-2000:]


def test_a_model_that_the_backend_cannot_compile_costs_only_itself(cli, model_file):
    broken = model_file("return F.adaptive_avg_pool2d(self.stem(x), (4, 5))", name="broken")
    result = cli("check", broken, model_file("return self.stem(x)"), "--target", "qnn", "--json")
    assert result.status == 3
    assert [report["verdict"] for report in json.loads(result.out)] == ["error", "clean"]


def test_an_unknown_soc_is_refused(cli, model_file):
    result = cli("check", model_file("return self.stem(x)"), "--target", "qnn", "--soc", "SM8651")
    assert result.status == 2
    assert "Unknown SoC 'SM8651'. Did you mean SM8650?" in result.err


def test_the_users_sdk_wins_and_its_version_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    linked = Path(sdk.environment()["QNN_SDK_ROOT"], sdk.HOST_LIBRARIES)
    assert (linked / "libQnnHtp.so").is_file()
    assert (sdk.version(), sdk.notes()) == ("2.51.0", ())

    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert "which has no lib/x86_64-linux-clang/libQnnHtp.so" in sdk.lacks()
    (tmp_path / "lib").mkdir()
    (tmp_path / sdk.HOST_LIBRARIES).symlink_to(linked)
    (tmp_path / "sdk.yaml").write_text("product: QAIRT\nversion: 2.37.0\n")
    assert sdk.lacks() is None
    assert sdk.environment()["LD_LIBRARY_PATH"].startswith(str(tmp_path))
    assert "is QNN 2.37.0, but ExecuTorch 1.6 is built for 2.51" in sdk.notes()[0]


def test_the_emulator_is_found_without_a_writable_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert Path(sdk.environment()["QNN_SDK_ROOT"], sdk.HOST_LIBRARIES, "libQnnHtp.so").is_file()


def test_executorch_still_has_what_the_hooks_need():
    from executorch.backends.qualcomm.utils import constants, utils

    from opdrift.backends.qnn import internals
    from opdrift.engine import hooks

    paths = [value for value in vars(internals).values() if isinstance(value, str) and value.startswith("executorch.")]
    assert len(paths) == 6
    for path in paths:
        hooks.locate(path)
    assert (constants.QCOM_AXIS_ORDER, constants.QCOM_TENSOR_NAME, constants.QCOM_QNN_COMPILE_SPEC) == (
        internals._AXIS_ORDER,
        internals._TENSOR_NAMES,
        internals._SPEC_KEY,
    )
    assert internals.htp_versions().keys() >= utils.get_soc_to_chipset_map().keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "precision"),
    [("resnet18", precision) for precision in ("fp16", "int8", "16a8w", "16a4w")]
    + [("encoder_block", precision) for precision in ("fp16", "16a8w")],
)
def test_real_models_are_compared_throughout_and_only_rightly_accused(cli, model, precision):
    _, report = check(cli, MODELS / f"{model}.py", "--precision", precision)
    assert report.coverage.compared >= 0.95 * report.coverage.operators > 0
    # At 16 bits the HTP saturates the dead channels of these two layers, also in a plain run of each alone.
    dead = (
        {"conv2d", "batch_norm", "conv2d_1", "batch_norm_1"} if (model, precision[:2]) == ("resnet18", "16") else set()
    )
    accused = [{node.id for node in finding.nodes} for finding in report.findings if finding.stage != "quantize"]
    assert len(accused) == len(dead) // 2
    assert all(ids and ids <= dead for ids in accused)
