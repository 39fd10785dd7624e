"""Each remedy on a prepared graph, and the estimate of each scale's noise, without lowering."""

import pytest
import torch
from torch import nn

from opdrift.core.recipe import Recipe
from opdrift.engine.diagnose.noise.attribution import attributed
from opdrift.engine.diagnose.noise.quant_sim import FloatReference, QuantSim, decibels
from opdrift.engine.diagnose.simulation import Simulation
from opdrift.engine.lower import lowering
from opdrift.engine.protocol import backend_for
from opdrift.engine.record.programs import prepared_graph


def bench_of(model, samples, target="xnnpack", **remedies):
    backend, program = backend_for(Recipe(target, "int8").quantized(**remedies)), torch.export.export(model, samples[0])
    with torch.no_grad():
        module = program.module(check_guards=False)
        prepared = lowering.calibrated(module, program, backend.quantizer(), samples, backend=backend)
    return QuantSim(*prepared_graph(prepared), samples, lambda: None)


def sqnr(model, samples, target="xnnpack", part="all", **remedies):
    sim = bench_of(model, samples, target, **remedies)
    scales = {"all": sim.scales, "weights": sim.only(sim.weights), "none": {}}[part]
    actual = torch.cat([outputs[0] for outputs in sim.outputs(scales)])
    with torch.no_grad():
        expected = torch.cat([model(*sample) for sample in samples])
    return float(10 * (expected.square().sum() / (expected - actual).square().sum()).log10())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randoms(*shape, offset=0):
    return [(torch.randn(*shape) + offset,) for _ in range(4)]


@pytest.mark.parametrize("maker", ["norm", "depthwise"])
def test_equalizing_keeps_the_function_and_the_users_weights(maker):
    if maker == "norm":
        model, samples = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 8)), randoms(4, 16)
        model[1].weight.data[:, 3] /= 200
    else:
        model, samples = nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8)), randoms(1, 4, 6, 6)
        model[2].weight.data[3] /= 200
    model[0].weight.data[3] *= 200
    before = [weight.clone() for weight in model.eval().parameters()]
    assert sqnr(model, samples, equalize=True) > sqnr(model, samples) + 15
    assert sqnr(model, samples, part="none", equalize=True) > 100
    assert all(map(torch.equal, before, model.parameters()))


def test_bias_correction_removes_the_mean_error_of_the_weights():
    model, samples = nn.Linear(64, 8).eval(), randoms(8, 64, offset=20)
    assert sqnr(model, samples, part="weights", bias_correction=True) > sqnr(model, samples, part="weights") + 15


def test_weight_ranges_go_below_the_quantizers_floor_and_clip_what_no_input_stirs():
    model, samples = nn.Linear(64, 8, bias=False).eval(), randoms(8, 64)
    model.weight.data /= 100
    assert sqnr(model, samples, part="weights", weight_ranges="minmax") > sqnr(model, samples, part="weights") + 15
    model.weight.data *= 100
    model.weight.data[:, 0] = 0.5
    for (sample,) in samples:
        sample[:, 0] = 0
    clipped, whole = (sqnr(model, samples, part="weights", weight_ranges=kind) for kind in ("mse", "minmax"))
    assert clipped > whole


def test_finer_steps_leave_a_bias_room_in_32_bits():
    model = nn.Linear(8, 2).eval()
    model.weight.data *= 1e-5
    model.bias.data.fill_(100)
    sim = bench_of(model, randoms(2, 8), observer="minmax", weight_ranges="minmax")
    (weight,), first = sim.only(sim.weights).values(), next(iter(sim.without(sim.weights).values()))
    assert 2**29 < float((100 / (weight.scale * first.scale)).max()) < 2**31


@pytest.mark.parametrize("observer", ["percentile", "mse"])
def test_a_clipping_observer_cuts_a_rare_outlier_and_minmax_does_not(observer):
    samples = [(torch.randn(4000, 64),)]
    samples[0][0][0, 0] = 20
    clipping, whole = (bench_of(nn.Linear(64, 2).eval(), samples, observer=kind) for kind in (observer, "minmax"))
    tops = [
        next(float((g.high - g.zero_point) * g.scale) for g in b.without(b.weights).values()) for b in (clipping, whole)
    ]
    assert 3 < tops[0] < 15 < tops[1] == pytest.approx(20, rel=0.01)


class Masked(nn.Module):
    def forward(self, x):
        mask = torch.where(x[:1] > 1, torch.finfo(torch.float32).min / 2, 0.0)
        return (x @ x.T / 4 + mask[:, :8]).softmax(-1)


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_finite_masks_leave_the_scores_their_range(target):
    samples = randoms(8, 16)
    with_masks, without = (sqnr(Masked(), samples, target, observer="minmax", finite_masks=on) for on in (True, False))
    assert without < 10 < 20 < with_masks


def test_a_run_that_reuses_the_last_ones_values_equals_a_fresh_one():
    samples = randoms(4, 8)
    sim = bench_of(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2)).eval(), samples)
    indices = list(sim.scales)
    for scales in (sim.scales, sim.only(indices[-2:]), sim.without(indices[:1]), {}, sim.only(indices[1:2])):
        fresh = Simulation(sim.graph, scales)
        for sample, outputs in zip(samples, sim.outputs(scales), strict=True):
            assert torch.equal(outputs[0], fresh.outputs(fresh.run(sample))[0])


class Rounded(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        return self.third(torch.tanh(self.second((self.first(x) * 3).round())))


def test_each_scales_noise_is_that_of_simulating_it_even_where_gradients_are_zero():
    sim = bench_of(Rounded().eval(), randoms(32, 32), observer="minmax")
    float_reference = FloatReference(sim, 20)
    found = attributed(sim, float_reference, 0, 60)
    assert found.simulated < set(sim.scales)
    for index, noise in found.noise.items():
        assert decibels(noise) == pytest.approx(float_reference.score(sim.outputs(sim.only([index]))).mean_db, abs=3)
