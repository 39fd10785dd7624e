"""The search for a language model's weights ends in a file to ship, and in a recipe that any script can take."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from language_models import GROUPWISE, TEXT, divergence, load, model_file, on_runtime, windows, write_text

import opdrift
from opdrift.engine.graph import weighted
from opdrift.engine.record import snapshot
from opdrift.engine.remedy.reweighting.options import WeightCandidate
from opdrift.engine.remedy.reweighting.search import chosen

SCRIPT = """\
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
from executorch.exir import to_edge_transform_and_lower
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from lm import ModelInputs as example, ModelUnderTest as model
{quantizing}
lowered = to_edge_transform_and_lower(torch.export.export(model, example), partitioner=[XnnpackPartitioner()])
open("lm.pte", "wb").write(lowered.to_executorch().buffer)
"""
QUANTIZE = "ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))"
PT2E = """\
config = xq.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7)
model = prepare_pt2e(torch.export.export(model, example).module(), xq.XNNPACKQuantizer().set_global(config))
model(*example)
model = convert_pt2e(model)"""


@pytest.fixture(autouse=True)
def model(cli):
    write_text()
    return model_file()


def on_other_text(pte):
    tokens = windows(4500, 512)
    return float(divergence(load("lm.py")(tokens), on_runtime(pte, tokens)).mean())


@pytest.mark.slow
def test_the_least_size_within_the_goal_and_then_the_least_divergence_within_a_size(cli):
    assert cli("check", "lm.py", *GROUPWISE, *TEXT, "--fix", "--out", "out").status == 1
    report, default = opdrift.load("out"), on_other_text("out/artifacts/model.pte")
    assert report.fix.verified and not report.fix.flattered and report.fix.size < report.size_bytes
    assert on_other_text("out/fixed.pte") < 0.11 < default
    assert cli("fix", "out", "--max-size", f"{report.size_bytes}B").status == 0
    report = opdrift.load("out")
    assert 0.97 * report.size_bytes <= Path("out/fixed.pte").stat().st_size <= report.size_bytes
    assert on_other_text("out/fixed.pte") < default / 5
    assert [name for name in report.files if name.startswith("weights")] == [report.fix.recipe.weights]

    shutil.move("out", "moved")
    assert cli("check", "lm.py", "--recipe", "moved/recipe.json", *TEXT, "--out", "again").status == 0
    assert Path("again/artifacts/model.pte").read_bytes() == Path("moved/fixed.pte").read_bytes()
    trained = model_file("self.blocks[0].out.weight.data[3] *= 1.1", name="trained.py")
    run = cli("check", trained, "--recipe", "again/recipe.json")
    assert run.status == 2 and "blocks.0.out has other weights" in run.err
    run = cli("check", model_file("self.blocks.append(Block())", name="deep.py"), "--recipe", "again/recipe.json")
    assert run.status == 2 and "blocks.2.qkv is new" in run.err
    assert cli("check", "lm.py", "--recipe", "again/recipe.json", "--set", "float:head").status == 2
    shutil.copy("again/recipe.json", ".")
    run = cli("check", "lm.py", "--recipe", "recipe.json")
    assert run.status == 2 and "needs its weights" in run.err


def test_a_size_that_no_build_has_ends_in_the_smallest_and_a_proof_on_calibration_data_is_called_flattered(cli):
    Path("text.txt").write_text(Path("text.txt").read_text()[:300])
    assert cli("check", "lm.py", *GROUPWISE, *TEXT, "--fix", "--max-size", "10KB", "--out", "out").status == 1
    report = opdrift.load("out")
    assert report.fix.size < 0.85 * report.size_bytes and report.fix.flattered and not report.fix.verified


@pytest.mark.parametrize("quantizing", [QUANTIZE, PT2E], ids=["quantize_", "pt2e"])
@pytest.mark.slow
def test_the_unchanged_script_writes_the_very_file_that_was_proved(cli, quantizing):
    Path("export.py").write_text(SCRIPT.format(quantizing=quantizing))
    assert cli("run", *TEXT, "--out", "out", "export.py").status == 1
    assert opdrift.load("out").harm.kl == pytest.approx(on_other_text("lm.pte"), 0.3)
    assert cli("fix", "out").status == 0
    assert cli("run", "--recipe", "out/recipe.json", *TEXT, "--out", "again", "export.py").status == 0
    assert Path("lm.pte").read_bytes() == Path("out/fixed.pte").read_bytes()
    Path("lm.pte").unlink()
    lines = f"import opdrift\nopdrift.apply_recipe('out/recipe.json')\n{Path('export.py').read_text()}"
    subprocess.run([sys.executable, "-c", lines], check=True, capture_output=True)
    assert Path("lm.pte").read_bytes() == Path("out/fixed.pte").read_bytes() and on_other_text("lm.pte") < 0.11


def test_bytes_go_where_they_remove_most_divergence():
    table = {
        "large": [WeightCandidate("8", 200, 0), WeightCandidate("4", 100, 0.5)],
        "small": [WeightCandidate("8", 20, 0), WeightCandidate("fine", 12, 0.09), WeightCandidate("4", 10, 0.1)],
    }
    picks = (chosen(table, *limits) for limits in ((115, 0), (210, 0), (220, 0), (1e9, 0.5)))
    formats = [[option.format for option in pick.values()] for pick in picks]
    assert formats == [["4", "fine"], ["4", "8"], ["8", "8"], ["4", "8"]]


def test_a_layer_whose_result_is_only_written_in_place_is_found():
    class Caching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.key = torch.nn.Linear(4, 4)
            self.register_buffer("cache", torch.zeros(4))

        def forward(self, x):
            torch.add(self.key(x), 1, out=self.cache)
            return self.cache * 2

    with torch.no_grad():
        graph = snapshot.of_program(torch.export.export(Caching(), (torch.randn(4),)))
    assert graph.aliased and list(weighted.layers(graph)) == ["key"]
