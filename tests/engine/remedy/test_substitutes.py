"""Other operators for the same result: they cure a backend's fault without the CPU, or save an NPU's time."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from stories import TWO_CLAMPS

from opdrift import BadInput
from opdrift.engine.lower.substitutes import substitute
from opdrift.engine.record.recorder import Recorder

SAME = {
    "a mean over an image": lambda x: x.mean((2, 3)),
    "that with its axes kept": lambda x: x.mean((-1, -2), keepdim=True),
    "a sum with alpha": lambda x: torch.add(x, x, alpha=-2),
    "a difference with alpha": lambda x: torch.sub(x, 3, alpha=0.5),
    "a reversed difference": lambda x: torch.rsub(x, 1, alpha=3),
    "celu": lambda x: F.celu(x, 0.5),
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "a hard swish": F.hardswish,
}
# One channel is 100 times as loud as the others, before a function that no factor can be moved across.
UNEVEN = """
    self.stem, self.mix = nn.Conv2d(4, 32, 3), nn.Conv2d(32, 256, 3)
    gains = torch.ones(32).index_fill(0, torch.tensor([0]), 100)
    self.stem.weight.data *= gains[:, None, None, None]
    self.mix.weight.data /= gains[:, None, None]
"""


def rewritten(function, dynamic=False):
    module = type("One", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    shapes = ({0: torch.export.Dim.DYNAMIC},) if dynamic else None
    program = torch.export.export(module, (torch.randn(2, 3, 4, 5),), dynamic_shapes=shapes)
    _, sites = Recorder().adopt(program)
    before = program.graph_module.code
    substitute(program.graph_module, frozenset(sites))
    program.validate()
    assert program.graph_module.code != before
    return program


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", SAME)
def test_the_pieces_compute_the_same(name, dynamic):
    x, program = torch.randn(7 if dynamic else 2, 3, 4, 5), rewritten(SAME[name], dynamic)
    torch.testing.assert_close(program.module()(x), SAME[name](x))


@pytest.mark.parametrize("function", [lambda x: x.mean(1), lambda x: x + x, torch.sin], ids=["mean", "sum", "sin"])
def test_an_operator_without_a_substitute_is_refused(function):
    with pytest.raises(BadInput, match="no other way to compute"):
        rewritten(function)


@pytest.mark.fault_of("1.6")
def test_a_rewrite_comes_before_the_cpu(check, model_file):
    fix = check(model_file("return torch.rsub(self.stem(x).tanh(), 1, alpha=3)  # FAULT"), "tosa", "int8", "--fix").fix
    assert (fix.verified, fix.recipe.nodes("rewrite"), fix.after.cpu_operators) == (True, {"rsub"}, 0)


def test_a_search_pays_for_its_bits_with_an_average_pool(check, model_file):
    model = model_file("return self.wide(x).mean((2, 3))", init="self.wide = nn.Conv2d(4, 256, 1)")
    fix = check(model, "ethos-u85-256", "int8", "--min-sqnr", "48", "--fix").fix
    assert fix.recipe.nodes("rewrite") == {"mean"} and fix.after.cycles < fix.before.cycles


@pytest.mark.parametrize(("function", "evened"), [("hardswish", "hardswish"), ("silu", "silu"), ("elu", "conv2d_1")])
def test_uneven_channels_are_evened_out_across_any_function(check, model_file, function, evened):
    model = model_file(f"return self.mix(F.{function}(self.stem(x)))", init=UNEVEN)
    fix = check(model, "ethos-u85-256", "int8", "--fix").fix
    assert fix.verified and evened in fix.recipe.nodes("equalize")
    assert (fix.after.cost.macs["16-bit"], fix.after.cpu_operators) == (0, 0)


def test_operators_that_go_wrong_together_are_parted_by_the_partitioners_own_option(check, model_file):
    fix = check(model_file(TWO_CLAMPS), "xnnpack", "fp32", "--fix").fix
    assert (fix.verified, fix.after.cpu_operators) == (True, 0)
    assert fix.snippet.endswith("partitioner.per_op_mode = True")


def test_a_gate_whose_scale_is_shared_with_a_flattened_tensor_is_left_whole(check, model_file):
    init = UNEVEN + "    self.head = nn.Linear(32 * 7 * 9, 16)\n    self.head.weight.data[:, : 7 * 9] /= 100\n"
    fix = check(
        model_file("return self.head(F.hardswish(self.stem(x)).flatten(1))", init=init), "tosa", "int8", "--fix"
    ).fix
    assert fix.verified and "hardswish" not in fix.recipe.nodes("equalize")
    assert "Traceback" not in Path("out/artifacts/worker.log").read_text()
