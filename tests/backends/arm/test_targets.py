"""Ethos-U through Vela, VGF on Vulkan, and 16-bit activations."""

import json
from pathlib import Path

import pytest

from opdrift import load

pytestmark = pytest.mark.fault_of("1.6")
RESIZE = """
x = self.stem(x)
x = F.interpolate(x, scale_factor=1.5, mode="bilinear")
return torch.sigmoid(x)
"""
HEALTHY = """
x = self.stem(x)
return x + torch.sigmoid(x)
"""


@pytest.mark.parametrize("target, precision", [("vgf", "int8"), ("vgf", "fp32"), ("ethos-u85-256", "int8")])
def test_a_wrong_resize_is_found_and_a_healthy_model_passes(cli, model_file, target, precision):
    models = model_file(RESIZE, name="wrong"), model_file(HEALTHY, name="healthy")
    assert cli("check", *models, "--target", target, "--precision", precision, "--out", "out").status == 1
    (finding,) = load("out/wrong").findings
    assert finding.stage == "backend" and "F.interpolate" in finding.source[0].text
    healthy = load("out/healthy")
    assert (healthy.verdict, healthy.coverage.compared, healthy.watching) == ("clean", 3, "unchanged")
    assert healthy.coverage.largest_segment == 1


@pytest.mark.parametrize("target", ["tosa", "ethos-u55-128", "vgf"])
def test_16_bit_activations(cli, model_file, target):
    model = model_file("return x + torch.sigmoid(x)")
    assert cli("check", model, "--target", target, "--precision", "16a8w", "--out", "out").status == 0
    report = load("out")
    assert report.outputs[0].sqnr_db > 60  # 8 bits leave about 40 dB
    assert report.coverage.compared == 2 and not any(operator.on_cpu for operator in report.operators)


def test_a_16_bit_table_passes_unless_it_is_worse_than_8_bits(cli, model_file):
    model = model_file("y = F.silu(x)\nz = torch.floor(x)\nreturn y, z")
    assert cli("check", model, "--target", "tosa", "--precision", "16a8w", "--out", "out").status == 1
    (finding,) = (finding for finding in load("out").findings if finding.stage == "backend")
    assert "floor" in finding.op and "513 points" in " ".join(finding.evidence)


@pytest.mark.parametrize("change", ["cpu", "float"])
def test_a_recipe_keeps_an_operator_off_the_npu(cli, model_file, tmp_path, change):
    recipe = {"target": "ethos-u85-256", "precision": "int8", "overrides": [{"node": "sigmoid", "change": change}]}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    run = cli("compile", model_file("return torch.sigmoid(x + x)"), "--recipe", "recipe.json")
    assert run.status == 0 and "On the CPU, 1 of 2 operators:\n   aten.sigmoid" in run.out


@pytest.mark.parametrize(
    ("body", "lacking"),
    [
        ("return self.stem(x).sort()[0]", True),
        ("return torch.cond(x.sum() > 0, lambda t: t.sort()[0], lambda t: t.cos(), (self.stem(x),))", True),
        ("return self.stem(x).topk(2)[0]", False),
    ],
)
def test_an_operator_on_the_cpu_that_has_no_kernel_is_a_finding(cli, model_file, body, lacking):
    result = cli("check", model_file(body), "--target", "tosa", "--precision", "fp32")
    assert (result.status, "'aten::sort.values' not found" in result.out) == (3 * lacking, lacking)


def test_without_vulkan_vgf_compiles_and_says_how_to_run(cli, model_file, monkeypatch, tmp_path):
    from opdrift.backends.arm import vulkan

    monkeypatch.setattr(vulkan, "prefix", lambda: tmp_path / "nowhere")
    (row,) = (row for row in json.loads(cli("targets", "--json").out) if row["name"] == "vgf")
    assert "micromamba create" in row["obstacle"] and "mesa-lavapipe" in row["obstacle"]
    model = model_file("return x + x")
    assert "mesa-lavapipe" in cli("check", model, "--target", "vgf").err
    assert cli("compile", model, "--target", "vgf", "--precision", "fp32", "-i", "files").status == 0
    assert (tmp_path / "files" / "model.partition-0.vgf").read_bytes().startswith(b"VGF1")


@pytest.fixture
def vela_ini(tmp_path):
    """Arm's configuration with a memory mode that is too small, in a folder with a space."""
    from ethosu.vela.architecture_features import CONFIG_FILES_PATH

    path = tmp_path / "my board" / "board.ini"
    path.parent.mkdir()
    tiny = "\n[Memory_Mode.Tiny]\ninherit=Memory_Mode.Shared_Sram\narena_cache_size=256\n"
    path.write_text(Path(CONFIG_FILES_PATH, "Arm", "vela.ini").read_text() + tiny)
    return path


def test_a_memory_mode_that_is_too_small_is_pointed_out(cli, model_file, vela_ini):
    flags = ["--config", vela_ini, "--memory_mode", "Tiny"]
    run = cli("compile", model_file("return self.stem(x)"), "--target", "ethos-u55-128", *flags)
    assert run.status == 0 and "does not fit" in run.out and "offers 256" in run.out
    assert "100.0%" in run.out and "return self.stem(x)" in run.out and "not from an NPU" in run.out


def test_arms_default_board_is_too_small(cli, model_file):
    run = cli("compile", "-m", model_file("return x + x", inputs="torch.randn(1, 16, 400, 400)"), "-d", "-q")
    assert run.status == 2 and "does not fit ethos-u55-128" in run.err and "2097152" in run.err


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--memory_mode Roomy", "Give --memory_mode one of Sram_Only, Shared_Sram"),
        ("--system_config Mine", "Give --system_config one of Ethos_U55"),
        ("--system_config Ethos_U85_SYS_DRAM_Mid", "does not fit ethos-u55-128"),
        ("--memory_mode Dedicated_Sram", "must be Sram or Dram"),
        ("--config absent.ini", "no such Vela configuration"),
        ("--config garbage.ini", "Vela cannot use"),
    ],
)
def test_a_bad_vela_configuration_is_refused(cli, model_file, tmp_path, flags, message):
    (tmp_path / "garbage.ini").write_text("not a configuration")
    run = cli("check", model_file("return x + x"), "--target", "ethos-u55-128", *flags.split())
    assert run.status == 2 and message in run.err


def test_executorchs_private_names_are_where_they_were():
    from opdrift.backends.arm import internals
    from opdrift.engine.hooks import locate

    paths = [value for name, value in vars(internals).items() if name.isupper() and isinstance(value, str)]
    assert len(paths) > 10
    for path in paths:
        locate(path)
