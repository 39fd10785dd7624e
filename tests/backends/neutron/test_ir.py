"""The target neutron-ir, on NXP's real lowering and LiteRT."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

import opdrift


def check(cli, model, *flags):
    run = cli("check", model, "--target", "neutron-ir", "--out", "out", *flags)
    return run, opdrift.load("out")


def test_a_healthy_model_is_clean_operator_by_operator(cli, model_file, tmp_path):
    forward = """
        x = self.mix(torch.sin(torch.relu(self.stem(x))))
        x = F.avg_pool2d(x + self.more(x), 2, 2)
        return self.head(x.flatten(1))
    """
    model = model_file(forward, init="self.more = nn.Conv2d(8, 8, 1)\nself.head = nn.Linear(160, 8)")
    run, report = check(cli, model, "--verify")
    assert (run.status, report.watching, report.not_checked) == (0, "unchanged", ())
    assert "NXP's compiler and NPU were not involved" in run.out
    rows = {row.id: row for row in report.operators}
    assert all(row.compared and row.local.error <= 1 for row in rows.values())
    assert [rows[name].segment_size for name in ("conv2d_1", "add", "avg_pool2d", "linear")] == [1, 1, 1, 1]
    assert (rows["sin"].partitions, rows["conv2d"].partitions, rows["add"].became) == ((), (0,), ("ADD",))
    for index in (0, 1):
        assert (tmp_path / f"out/artifacts/partition-{index}_pure.et.tflite").read_bytes()[4:8] == b"TFL3"
    assert "artifacts/model.pte" not in report.files


def test_an_operator_that_leaves_only_its_quantization_is_clean(cli, model_file):
    assert check(cli, model_file("return torch.real(x)"))[1].verdict == "clean"


def test_an_operator_with_a_side_effect_adds_no_input(cli, model_file):
    init = "self.register_buffer('diagonal', 20 * torch.eye(3))"
    model = model_file("return torch.linalg.inv(self.stem(x)[..., :3, :3] + self.diagonal)", init=init)
    assert check(cli, model)[1].verdict == "clean"


def test_a_convolution_before_tanh_is_blamed_with_the_caveat(cli, model_file):
    run, report = check(cli, model_file("x = torch.tanh(self.stem(x))\nreturn self.mix(x)"))
    (finding,) = report.findings
    assert (run.status, finding.stage, finding.cause) == (1, "backend", "fusion")
    assert {node.id for node in finding.nodes} == {"conv2d", "tanh"}
    assert "the NPU may not share this error" in run.out


def test_a_product_whose_inputs_the_quantizer_pins_is_blamed(cli, model_file):
    _, report = check(cli, model_file("x = self.stem(x)\ny = self.mix(x)\nreturn x * y"))
    finding = report.findings[0]
    assert (finding.stage, finding.op, finding.cause) == ("quantize", "aten.mul.Tensor", "clipping")


@pytest.mark.skipif(find_spec("eiq_neutron_sdk") is not None, reason="NXP's SDK is installed")
def test_without_the_sdk_neutron_points_to_neutron_ir(cli, model_file):
    run = cli("check", model_file("return self.stem(x)"), "--target", "neutron")
    assert run.status == 2
    assert "eiq_neutron_sdk" in run.err and "neutron-ir" in run.err


INTERNALS = """
import sys, torch
from opdrift.engine import hooks
from opdrift.engine.lower import lowering
from opdrift.backends.neutron import internals
from opdrift.engine.protocol import backend_for
from opdrift.core.recipe import Override, Recipe

internals.make_importable()
assert "eiq_neutron_sdk" not in sys.modules or hasattr(sys.modules["eiq_neutron_sdk"], "__file__")
for name, path in vars(internals).items():
    if name.isupper() and isinstance(path, str) and ":" in path:
        hooks.locate(path)

layers = [torch.nn.Conv2d(8, 8, 1), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 1)]
inputs = (torch.randn(1, 8, 4, 4),)
program = torch.export.export(torch.nn.Sequential(*layers).eval(), inputs)
backend = backend_for(Recipe("neutron-ir", "int8", overrides=(Override("relu", "cpu"),)))
partitions = lowering.lower({"forward": (program, [inputs])}, backend)["forward"].partitions
delegated = {name for partition in partitions for node in partition.graph.calls for name in node.origin}
assert delegated == {"conv2d", "conv2d_1"}, delegated

from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
tokens = (torch.tensor([2, 0]),)
prepared = prepare_pt2e(torch.export.export(torch.nn.Embedding(3, 8), tokens).module(), backend.quantizer())
backend.before_calibration(prepared)
prepared(*tokens)  # NXP's default observer fails on integers
"""


def test_the_hooked_names_exist_and_an_operator_can_be_kept_on_the_cpu():
    done = subprocess.run([sys.executable, "-c", INTERNALS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
