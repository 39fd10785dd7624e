"""A fix covers a program of several methods, and changes only the method that needs it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from executorch.runtime import Runtime
from stories import HEALTHY, extended

import opdrift

HEAD = """
import pathlib, torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

torch.manual_seed(0)
torch.set_grad_enabled(False)
"""
TAIL = """
built = to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()]).to_executorch()
pathlib.Path("model.pte").write_bytes(built.buffer)
"""
RESIZES = """
class Resize(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.stem, self.factor = nn.Conv2d(4, 4, 1), factor

    def forward(self, x):
        return F.interpolate(self.stem(x), scale_factor=self.factor, mode="bilinear").tanh()

x = torch.randn(1, 4, 9, 11)
programs = {name: torch.export.export(Resize(factor).eval(), (x,)) for name, factor in (("shrink", 0.8), ("grow", 2))}
"""
CACHE = """
cache = torch.zeros(4, 6)

class Write(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", cache)

    def forward(self, x):
        self.cache.copy_(x * 2)
        return x.sum()

class Read(Write):
    def forward(self, x):
        return x + self.cache

x = torch.randn(4, 6)
programs = {"fill": torch.export.export(Write().eval(), (x,)), "read": torch.export.export(Read().eval(), (x,))}
"""
QUANTIZED = """
class Head(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.box, self.score, self.gain = nn.Linear(16, 8), nn.Linear(16, 8), gain

    def forward(self, x):
        return torch.cat([torch.sigmoid(self.box(x)) * self.gain, torch.sigmoid(self.score(x))], 1)

def quantized(model):
    quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(is_per_channel=True))
    prepared = prepare_pt2e(torch.export.export(model.eval(), (samples[0],)).module(), quantizer)
    for sample in samples:
        prepared(sample)
    return torch.export.export(convert_pt2e(prepared), (samples[0],))

samples, unit, pixels = torch.randn(8, 16, 16), Head(1), Head(900)
programs = {"unit": quantized(unit), "pixels": quantized(pixels)}
"""
SHARED = (
    QUANTIZED.replace('"unit": quantized(unit), "pixels"', '"one"')
    + """
programs["two"] = torch.export.export(programs["one"].module(check_guards=False), (samples[0],))
"""
)
LATE_CRASH = """
ModelUnderTest.up, ModelUnderTest.grouped = nn.ConvTranspose2d(4, 6, 3, 2), nn.ConvTranspose2d(4, 6, 3, 2, groups=2)
Model.other = lambda self, x: self.grouped(x)
ModelMethods = {"other": ModelInputs}
"""
SHRINK = """
Model.shrink = lambda self, x: F.interpolate(self.stem(x), scale_factor=0.8, mode="bilinear")
Model.grow = lambda self, x: F.interpolate(self.stem(x), scale_factor=2, mode="bilinear")
ModelMethods = {"shrink": ModelInputs, "grow": ModelInputs}
"""


def fixed_in_script(cli, body):
    """The fix, once the script has written the very program that was proved, with opdrift and with three lines."""
    Path("export.py").write_text(HEAD + body + TAIL)
    assert cli("run", "--fix", "--out", "out", "export.py").status == 1
    fix = opdrift.load("out").fix
    assert fix.verified
    assert cli("run", "--recipe", "out/recipe.json", "--out", "again", "export.py").status == 0
    assert Path("model.pte").read_bytes() == Path("out/fixed.pte").read_bytes()
    Path("model.pte").unlink()
    Path("export.py").write_text(f"import opdrift\nopdrift.apply_recipe('out/recipe.json')\n{HEAD}{body}{TAIL}")
    subprocess.run([sys.executable, "export.py"], check=True)
    assert Path("model.pte").stat().st_size == fix.after.size_bytes
    return fix


@pytest.mark.fault_of("1.6")
def test_an_operator_leaves_the_backend_in_one_method_and_its_namesake_stays(cli):
    fix = fixed_in_script(cli, RESIZES)
    assert [(each.method, each.change) for each in fix.recipe.overrides] == [("shrink", "cpu")]
    assert {row.method for row in opdrift.load("again").operators if row.on_cpu} == {"shrink"}


@pytest.mark.slow
def test_methods_that_do_not_see_each_others_writes_get_shared_buffers(cli):
    fix = fixed_in_script(cli, CACHE)
    assert fix.recipe.share_buffers and "share_mutable_buffers = True" in fix.snippet
    program, x = Runtime.get().load_program(Path("model.pte").read_bytes()), torch.randn(4, 6)
    fill, read = program.load_method("fill"), program.load_method("read")
    fill.execute([x])
    assert torch.equal(read.execute([x])[0], x + x * 2)


@pytest.mark.slow
def test_the_method_that_quantization_harms_is_quantized_anew(cli):
    fix = fixed_in_script(cli, QUANTIZED)
    assert fix.recipe.lowering.prepares == {"unit": 1, "pixels": 2}
    assert fix.recipe.requantizes and fix.recipe.methods <= {"pixels"}


@pytest.mark.fault_of("1.6")
def test_a_bundle_of_a_model_with_methods_is_fixed_and_compiled_with_its_recipe(check, cli, model_file):
    check(model := extended(model_file(HEALTHY), SHRINK), "xnnpack", "fp32")
    fixing = cli("fix", "out")
    assert fixing.status == 0 and "The other methods are in grow-fixed.pte, shrink-fixed.pte." in " ".join(
        fixing.out.split()
    )
    assert cli("compile", model, "--recipe", "out/recipe.json", "--output", "all.pte").status == 0
    program, x = Runtime.get().load_program(Path("all.pte").read_bytes()), torch.randn(1, 4, 9, 11)
    for name in ("shrink", "grow"):
        proved = Runtime.get().load_program(Path(f"out/{name}-fixed.pte").read_bytes())
        assert torch.equal(*(each.load_method(name).execute([x])[0] for each in (program, proved)))
    assert Path("all.pte").read_bytes().count(b"aten::upsample_bilinear2d") == 1
    refused = cli("check", model_file(HEALTHY), "--recipe", "out/recipe.json")
    assert refused.status == 2 and "has no method 'shrink'" in refused.err


@pytest.mark.slow
def test_methods_of_one_prepared_graph_are_proved_with_the_changes_that_they_share(cli):
    assert fixed_in_script(cli, SHARED).recipe.lowering.prepares == {"one": 1, "two": 1}


@pytest.mark.fault_of("1.6")
def test_a_crash_in_a_later_method_changes_only_that_method(check, cli, model_file):
    model = extended(model_file("return self.up(x)"), LATE_CRASH)
    at_once = check(model, "tosa", "int8", "--fix").fix
    assert cli("fix", "out").status == 0
    for fix in (at_once, opdrift.load("out").fix):
        assert fix.verified and [(each.method, each.change) for each in fix.recipe.overrides] == [("other", "float")]
        assert fix.after.size_bytes == sum(file.stat().st_size for file in Path("out").glob("*fixed.pte"))
    report = check(model, "tosa", "int8", "--set", "float:grouped")
    assert {row.method for row in report.operators if row.on_cpu} == {"other"}
