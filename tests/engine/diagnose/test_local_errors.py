"""Local replay on tensors that a backend could have given: small faults are kept, and rounding is not accused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opdrift.core.recipe import Tolerances
from opdrift.core.words import off_by
from opdrift.engine.diagnose.replay import Replay
from opdrift.engine.diagnose.tolerance import Judge
from opdrift.engine.protocol import Arithmetic
from opdrift.engine.record.recorder import Recorder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def replay_of(module, x, **observed):
    """On a backend that computes in half precision."""
    graph, _ = Recorder().adopt(torch.export.export(module.eval(), (x,)))
    replay = Replay(Judge(graph, Arithmetic(floats=torch.float16), Tolerances()))
    replay.add(0, (x,), {name: value.half().float() for name, value in observed.items()})
    return replay


def replayed(module, x, **observed):
    """The accused values and the misread ones."""
    replay = replay_of(module, x, **observed)
    return [outcome.segment.end for outcome in replay.outcomes if outcome.mismatch], replay.misread


def test_a_fault_is_kept_though_the_next_segment_would_pass_without_it():
    model = nn.Sequential(nn.Linear(16, 512), nn.Linear(512, 64), nn.ReLU())
    x = torch.randn(8, 16)
    wrong = model[0](x)
    wrong[:, 3] += 0.1
    assert replayed(model, x, linear=wrong, relu=model[1:](wrong)) == (["linear"], set())


def test_a_tensor_that_holds_a_fused_activation_is_not_accused():
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.MaxPool1d(2))
    x = torch.randn(8, 16)
    # The pool is exact on this tensor, and so closer with it than without.
    fused = model[:2](x)
    assert replayed(model, x, linear=fused, max_pool1d=model[2](fused)) == ([], {"linear"})


def summed_in_half(x, linear):
    """As kernels do on a CPU with half-precision arithmetic: rounded after every term."""
    x, weight = x.half().double(), linear.weight.half().double()
    total = linear.bias.half().expand(len(x), -1)
    for term in range(x.shape[1]):
        total = (total.double() + x[:, term, None] * weight[:, term]).half()
    return total.float()


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand, torch.ones], ids=["signed", "positive", "constant"])
def test_sums_that_are_rounded_at_every_term_are_not_accused(rows, draw):
    model = nn.Sequential(nn.Linear(1536, 96), nn.ReLU())
    model[0].bias -= 0.4
    x = draw(rows, 1536)
    assert replayed(model, x, relu=summed_in_half(x, model[0]).relu()) == ([], set())


def test_a_long_sum_that_is_one_percent_too_small_is_accused():
    model, x = nn.Sequential(nn.Linear(1536, 96)), torch.randn(32, 1536)
    (outcome,) = replay_of(model, x, linear=summed_in_half(x, model[0]) * 0.99).outcomes
    assert outcome.mismatch and outcome.deviation.error == pytest.approx(0.01, rel=0.1)
    assert "% in scale on its own inputs" in off_by(outcome.deviation)


def test_gelu_may_round_its_gate_but_not_be_a_relu():
    model, x = nn.Sequential(nn.GELU()), torch.linspace(-6, -1, 2000)
    rounded = x * (1 + torch.erf(x / 2**0.5).half().float()) / 2
    assert replayed(model, x, gelu=rounded) == ([], set())
    assert replayed(model, x, gelu=F.relu(x)) == (["gelu"], set())
