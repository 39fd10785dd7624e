"""The edits that cost nothing at run time: they leave the float function alone, and lose less to rounding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opdrift.core import targets
from opdrift.engine.graph import metrics
from opdrift.engine.lower.lowerer import Lowerer
from opdrift.engine.record.recorder import Recorder
from opdrift.engine.remedy.requantizing.calibrator import Calibrator, Data


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def builds(model, draw, target="xnnpack", sequence=False, **base):
    """A function from remedies to the SQNR on other samples: in float, with only the weights rounded, and in all."""
    samples = [(draw(),) for _ in range(24)]
    graph, _ = Recorder().adopt(torch.export.export(model.eval(), samples[0]))
    recipe = targets.recipe_for(target, "int8").quantized(**base)
    prepared = Lowerer(recipe.quantized()).prepared(graph, samples[0])
    calibrator = Calibrator(prepared, Data(samples[:16], samples[16:], sequence), lambda: None)
    exact = torch.stack([own for (own,) in calibrator.built(recipe)[0].outputs({})])

    def kept(**remedies):
        sim = calibrator.built(recipe.quantized(**remedies))[0]
        ways = ({}, sim.only(sim.weights), sim.scales)
        return [metrics.sqnr(exact, torch.stack([own for (own,) in sim.outputs(scales)])) for scales in ways]

    return kept


def smooth(*shape):
    """Neighbouring elements and channels are alike, as in real data."""
    return lambda: torch.randn(shape[0], *[1] * (len(shape) - 1)) + torch.randn(shape) / 8


LAYERS = {
    "linear": (lambda: nn.Linear(200, 24), (16, 200)),
    "strided": (lambda: nn.Conv2d(16, 8, 3, stride=2, padding=1, dilation=2), (4, 16, 12, 12)),
    "grouped": (lambda: nn.Conv2d(16, 8, 3, groups=2), (4, 16, 12, 12)),
    "depthwise": (lambda: nn.Conv2d(16, 16, 5, groups=16, padding=2), (4, 16, 12, 12)),
    "one axis": (lambda: nn.Conv1d(16, 8, 5), (4, 16, 40)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gptq_loses_less_to_rounding_on_other_data(name):
    make, shape = LAYERS[name]
    kept = builds(nn.Sequential(make()), smooth(*shape))
    assert kept(gptq=True)[1] > kept()[1] + 4


def test_gptq_helps_groupwise_weights():
    kept = builds(nn.Sequential(nn.Linear(256, 24)), smooth(16, 256), scheme="groupwise")
    assert kept(gptq=True)[1] > kept()[1] + 4


class Blocks(nn.Module):
    """One channel of the residual stream is a hundred times the others."""

    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 5)
        self.gate = nn.Conv2d(8, 8, 1)
        for maker in (self.first, self.inner):
            maker.weight[0] *= 100
        for reader in (self.inner, self.gate, self.last):
            reader.weight[:, 0] /= 100

    def forward(self, x):
        x = self.first(x).relu()
        x = (x + self.inner(x)).relu()
        x = x * self.gate(F.adaptive_avg_pool2d(x, 1)).sigmoid()
        return self.last(F.adaptive_avg_pool2d(F.max_pool2d(x, 2), 1).flatten(1))


def test_equalizing_crosses_a_residual_sum_a_gate_and_pools():
    kept = builds(Blocks(), lambda: torch.randn(2, 4, 8, 8), observer="minmax")
    in_float, _, rounded = kept(equalize=True)
    assert in_float > 100 and rounded > kept()[2] + 10


class Blocked(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.last, self.between = nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 1), between
        self.first.weight[0] *= 100

    def forward(self, x):
        return self.last(self.between(self.first(x)))


@pytest.mark.parametrize(
    "between",
    [
        F.hardswish,
        lambda x: x + 1,
        lambda x: x * x,
        lambda x: x * x.relu(),
        lambda x: x.transpose(1, 2),
        lambda x: x + x.mean(1, keepdim=True),
        lambda x: x.relu() + x.sigmoid(),
        lambda x: x.mean((2, 3), keepdim=True) + x,
    ],
)
def test_equalizing_never_changes_what_the_model_computes(between):
    assert builds(Blocked(between), lambda: torch.randn(2, 4, 8, 8))(equalize=True)[0] > 100


@pytest.mark.parametrize("after", [F.hardswish, F.gelu])
def test_a_range_leaves_out_what_its_reader_ignores(after):
    model = Blocked(after)
    model.first.weight[0] /= 100
    model.first.bias[0] = -60
    kept = builds(model, lambda: torch.randn(2, 4, 8, 8), "tosa", observer="minmax")
    in_float, _, rounded = kept(trim_ranges=True)
    assert in_float > 100 and rounded > kept()[2] + 6


def test_a_sum_that_shares_its_range_with_a_relu_keeps_no_room_for_negative_values():
    model, sample = Blocked(lambda x: F.max_pool2d((x + x.flip(2)).relu(), 2)), (torch.randn(2, 4, 8, 8),)
    graph, _ = Recorder().adopt(torch.export.export(model, sample))
    recipe = targets.recipe_for("tosa", "int8")
    calibrator = Calibrator(Lowerer(recipe).prepared(graph, sample), Data([sample], [sample], False), lambda: None)
    for trims in (False, True):
        sim = calibrator.built(recipe.quantized(trim_ranges=trims))[0]
        (group,) = (n for n, members in sim.members.items() if any(m.reads[0].startswith("add") for m in members))
        assert (int(sim.scales[group].zero_point) == -128) == trims


def test_a_mean_over_the_channels_is_no_pool():
    model = Blocked(lambda x: x.relu().mean((1, 2)))
    model.last = nn.Linear(8, 4)
    assert builds(model, lambda: torch.randn(2, 4, 8, 8))(equalize=True)[0] > 100


def test_equalizing_leaves_a_buffer_that_the_model_writes_alone():
    model = Blocked(None)
    model.register_buffer("total", torch.ones(1, 8, 1, 1))
    model.between = lambda x: model.total.add_(x)
    assert builds(model, lambda: torch.randn(1, 4, 1, 1), sequence=True)(equalize=True)[0] > 100
