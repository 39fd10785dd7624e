"""The judge of one operator: rounding is never accused, and what rounding cannot do always is."""

import functools

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from opdrift.backends.arm.backend import HARDWARE
from opdrift.core.recipe import Tolerances
from opdrift.core.words import off_by
from opdrift.engine.diagnose.replay import Replay
from opdrift.engine.diagnose.tolerance import Judge
from opdrift.engine.protocol import Arithmetic
from opdrift.engine.record.recorder import Recorder

quick = settings(derandomize=True, database=None, deadline=None, max_examples=25)
seeds = st.integers(0, 2**16)
FLOAT32, HALF, WIDE_SUMS = Arithmetic(), Arithmetic(torch.float16), Arithmetic(torch.float16, sums=torch.float32)
STEP = 0.05


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def graph_of(function, inputs):
    module = type("One", (torch.nn.Module,), {"forward": lambda self, *given: function(*given)})()
    return Recorder().adopt(torch.export.export(module, inputs))[0]


def verdict(function, calls, arithmetic=FLOAT32, **limits):
    """The deviation that is reported for these pairs of inputs and the backend's result, or None."""
    graph = graph_of(function, calls[0][0])
    replay = Replay(Judge(graph, arithmetic, Tolerances(**limits)))
    for index, (inputs, actual) in enumerate(calls):
        replay.add(index, inputs, {graph.outputs[0].name: actual})
    (outcome,) = replay.outcomes
    return outcome.deviation if outcome.mismatch else None


def judged(function, backend, *inputs, arithmetic=FLOAT32, **limits):
    return verdict(function, [(inputs, backend(*inputs))], arithmetic, **limits)


def half(tensor):
    return tensor.half().float()


def in_half(function):
    return lambda *inputs: (lambda y: half(y) if y.is_floating_point() else y)(function(*map(half, inputs)))


def summed_in_half(x, weight):
    """Rounded after every term, as on a CPU with half-precision arithmetic."""
    total = torch.zeros(len(x), len(weight))
    for term in range(x.shape[1]):
        total = half(total + half(x[:, term, None]) * half(weight[:, term]))
    return total


def on_grid(x, offset=0.0):
    ops = torch.ops.quantized_decomposed
    integers = ops.quantize_per_tensor(x + offset * STEP if offset else x, STEP, 0, -128, 127, torch.int8)
    return ops.dequantize_per_tensor(integers, STEP, 0, -128, 127, torch.int8)


def quantized_sum(x, y):
    return on_grid(x + y)


def biased_calls(count, steps, elements=1):
    drawn = [(torch.randn(elements), torch.randn(elements)) for _ in range(count)]
    return [((x, y), on_grid(x + y, steps)) for x, y in drawn]


BOUNDARIES = {
    "greater or equal at zero": (lambda x: x > 0, lambda x: x >= 0),
    "less at the upper end": (lambda x: x <= 1.5, lambda x: x < 1.5),
    "a root that is NaN at zero": (torch.sqrt, lambda x: x * x.rsqrt()),
    "a sign of one at zero": (torch.sign, lambda x: torch.ones_like(x)),
    "a floor below whole numbers": (torch.floor, lambda x: x.ceil() - 1),
    "halves rounded down": (torch.round, lambda x: (x - 0.5).ceil()),
    "the last of equal maxima": (lambda x: x.argmax(1), lambda x: x.shape[1] - 1 - x.flip(1).argmax(1)),
    "a tie after an exact difference that is not seen": (lambda x: x - 1.5 >= 0, lambda x: x > 1.5),
    "a tie after a ReLU that is not seen": (lambda x: x.relu() > 0, lambda x: x >= 0),
}


@pytest.mark.parametrize("arithmetic", [FLOAT32, HALF], ids=["float32", "half"])
@pytest.mark.parametrize("name", BOUNDARIES)
def test_an_exact_input_at_a_boundary_excuses_nothing(name, arithmetic):
    right, wrong = BOUNDARIES[name]
    x = half(torch.randn(8, 64)).clamp(0, 1.5)
    assert judged(right, right, x, arithmetic=arithmetic) is None
    assert judged(right, wrong, x, arithmetic=arithmetic)


ROUNDED = {
    "a threshold": lambda x: x > 1.0,
    "a floor": lambda x: (x * 100).floor(),
    "a sawtooth": lambda x: (x * 40).frac(),
    "a pole": lambda x: (x * 1.5).tan(),
    "a near tie": lambda x: (1 + x / 2000).argmax(1),
    "equal once rounded": lambda x: x == x * 1.0001,
    "a gate that cancels": lambda x: F.gelu(x - 4),
    "a small variance": lambda x: F.layer_norm(x + 100, (512,)),
    "a long product": lambda x: (
        functools.reduce(torch.mul, (1 + x / 64).unbind(1)) if x.itemsize == 2 else (1 + x / 64).prod(1)
    ),
    "a branch": lambda x: torch.cond(x.abs().max() > 1, lambda x: (x * 21).sin(), lambda x: x * 2, (x,)),
    "sharp attention": lambda x: F.scaled_dot_product_attention(*(x.view(1, 8, 64, 8) * 4,) * 3),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_what_an_operator_makes_of_rounding_is_no_fault(name):
    function, x = ROUNDED[name], torch.randn(8, 512)
    x[0, :8] = 1 + torch.arange(8) * 1e-4
    in_steps = (lambda y: y.float() if y.is_floating_point() else y)(function(x.half()))
    assert not torch.equal(in_steps, function(x))
    assert verdict(function, [((x,), in_steps)], HALF) is None


def test_pytorch_does_not_say_which_of_equal_elements_topk_takes():
    x = torch.tensor([[0.0, 3, 3, 3, 1]])
    assert judged(lambda x: x.topk(2)[1], lambda _: torch.tensor([[3, 1]]), x) is None
    assert judged(lambda x: x.topk(2)[1], lambda _: torch.tensor([[0, 4]]), x * torch.tensor([1, 1, 2, 0, 1]))


@pytest.mark.parametrize("arithmetic", [HALF, WIDE_SUMS], ids=["sums in half", "sums in float32"])
def test_a_long_sum_that_loses_a_few_terms_is_accused(arithmetic):
    x, weight = half(torch.randn(1, 4096)), half(torch.randn(16, 4096) / 64)
    backend = summed_in_half if arithmetic is HALF else in_half(F.linear)
    assert judged(F.linear, backend, x, weight, arithmetic=arithmetic) is None
    assert judged(F.linear, lambda x, w: backend(x[:, :-32], w[:, :-32]), x, weight, arithmetic=arithmetic)


def test_an_edge_filter_may_be_rounded_by_its_large_partial_sums():
    x, weight = 20 + torch.rand(64, 600), torch.tensor([1.0, -1]).repeat_interleave(300).expand(8, -1)
    assert judged(F.linear, summed_in_half, x, weight, arithmetic=HALF) is None
    assert judged(F.linear, summed_in_half, half(x), weight, arithmetic=WIDE_SUMS)


def test_a_depthwise_convolution_may_add_up_in_half_precision_on_any_cpu():
    x, weight = (
        half(torch.rand(1, 1, 36, 36) * 0.2 + 3),
        half(torch.randn(1, 1, 5, 5) / 20 + torch.tensor([1.0, 1, 0, -1, -1])[:, None]),
    )
    seen = summed_in_half(F.unfold(x, 5)[0].T, weight.flatten(1)).reshape(1, 1, 32, 32).repeat(1, 2, 1, 1)
    inputs = x.repeat(1, 2, 1, 1), weight.repeat(2, 1, 1, 1)
    assert verdict(lambda x, w: F.conv2d(x, w, groups=2), [(inputs, seen)], WIDE_SUMS) is None


def test_a_transposed_convolution_adds_up_its_input_channels():
    x, weight = half(torch.randn(1, 1024, 16, 16)), half(torch.randn(1024, 1, 1, 1))
    seen = summed_in_half(x[0].flatten(1).T, weight.reshape(1, -1)).reshape(1, 1, 16, 16)
    assert verdict(F.conv_transpose2d, [((x, weight), seen)], HALF) is None


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda x: x.mean(1), lambda x: x[:, :-128].sum(1) / 4096),
        (lambda x: x.T.cumsum(1), lambda x: x.T.cumsum(1) * 1.02),
        (lambda x: F.pad(x * 0.3, (0, 900), value=-1e4), lambda x: F.pad(x * 0.31, (0, 900), value=-1e4)),
        (lambda x: 1 / (x - 0.5001), lambda x: (1 / (x - 0.5001)).masked_fill(x == 0.5, torch.nan)),
    ],
    ids=["a mean that loses terms", "a short running sum", "beside a padded mask", "NaN near a pole"],
)
def test_half_precision_does_not_explain(right, wrong):
    x = half(torch.rand(16, 4096))
    assert judged(right, in_half(right), x, arithmetic=HALF) is None
    assert judged(right, in_half(wrong), x, arithmetic=HALF)


def test_a_fusing_backend_may_read_another_rounding_of_a_tensor_than_it_shows():
    x = half(torch.randn(4096) * 2)
    graph, gate = graph_of(lambda x: x * (1 + x.tanh()), (x,)), 1 + x.tanh()
    shown = {"tanh": half(x.tanh()), "add": half(1 + half(x.tanh())), "mul": half(x * (gate + 2**-10))}
    for fuses in (True, False):
        replay = Replay(Judge(graph, Arithmetic(torch.float16, fuses_pointwise=fuses), Tolerances()))
        replay.add(0, (x,), shown)
        assert any(outcome.mismatch for outcome in replay.outcomes) != fuses


def test_a_backend_may_round_each_row_by_itself_where_the_reference_has_one_dynamic_scale():
    ops = torch.ops.quantized_decomposed

    def rounded(x):
        scales = (*ops.choose_qparams.tensor(x, -128, 127, 1e-9, torch.int8), -128, 127, torch.int8)
        return ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(x, *scales), *scales)

    x, weight = torch.rand(16, 512) * 0.06, torch.rand(128, 512)
    x[0, 0] = 20  # most other values are less than half a step
    by_row = F.linear(torch.stack(list(map(rounded, x))), weight)
    assert verdict(lambda x, w: F.linear(rounded(x), w), [((x, weight), by_row)]) is None
    x, weight = torch.randn(16, 512), torch.randn(128, 512)
    assert judged(lambda x, w: F.linear(rounded(x), w), lambda x, w: F.linear(x, w) * 1.03, x, weight)


def test_a_backend_need_not_clip_a_tensor_that_it_does_not_store():
    x, y = torch.randn(4096) * 4, torch.randn(4096)
    halved = lambda x, y: on_grid(on_grid(x) / 2 + y)  # noqa: E731
    assert judged(halved, lambda x, y: on_grid(x / 2 + y), x, y) is None
    assert judged(halved, lambda x, y: on_grid(x / 2.2 + y), x, y)
    far_below = lambda x: on_grid(F.hardswish(on_grid(x)))  # noqa: E731
    assert judged(far_below, lambda x: far_below(x) + (x < -20), x * 3)


def test_an_error_at_zero_is_given_as_a_share_of_the_tensors_values():
    assert 0.1 < judged(torch.relu, lambda x: F.leaky_relu(x, 0.1), torch.randn(512) * 50).error < 2


@pytest.mark.parametrize(("steps", "accused"), [(0, False), (-0.5, False), (1, True), (-1, True), (2, True)])
def test_a_steady_bias_of_one_step_is_a_fault_and_truncation_is_not(steps, accused):
    found = verdict(quantized_sum, biased_calls(3, steps, elements=4096))
    assert bool(found) == accused
    if found:
        assert found.error == pytest.approx(abs(steps), abs=0.02)
        assert "LSB in one direction on its own inputs (rounding explains 0.8)" in off_by(found)


def test_more_samples_prove_a_bias_that_one_cannot():
    calls = biased_calls(40, 1)
    assert not any(verdict(quantized_sum, [call]) for call in calls[:5])
    assert verdict(quantized_sum, calls).statistic == "bias"
    assert verdict(quantized_sum, biased_calls(400, -0.5)) is None


def test_errors_that_are_too_many_for_rounding_are_accused_though_they_cancel():
    x, y = torch.randn(2, 4096)
    noisy = on_grid(x + y) + STEP * torch.tensor([2.0, -2]).repeat(2048)
    assert verdict(quantized_sum, [((x, y), noisy)]).statistic == "total"


def test_a_limit_of_the_users_replaces_the_floor():
    assert verdict(quantized_sum, biased_calls(1, 1, elements=4096), max_lsb=1) is None
    assert verdict(quantized_sum, biased_calls(1, 1, elements=4096), max_lsb=0)
    x = torch.randn(64)
    assert judged(torch.exp, lambda x: x.exp() * 1.01, x, rtol=0.02) is None
    assert judged(torch.exp, lambda x: x.exp() * 1.00005, x, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (torch.cos, lambda x: 3e-4 * (1 + x.abs())),
        (torch.sin, lambda x: 6e-4 * x.abs()),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), lambda x: 0.005 * x.abs().max()),
    ],
    ids=["cos", "sin", "resize"],
)
def test_arms_hardware_gets_what_the_tosa_specification_allows_and_no_more(function, error):
    x = torch.randn(1, 2, 16, 16) * 4
    assert judged(function, lambda x: function(x) + error(x), x)
    assert judged(function, lambda x: function(x) + error(x), x, arithmetic=HARDWARE) is None
    assert judged(function, lambda x: function(x) + 3 * error(x), x, arithmetic=HARDWARE)


def gated(x, y):
    return torch.relu(torch.sigmoid(x) + y)


@quick
@given(seeds, st.permutations(range(4)))
def test_a_sample_that_hides_a_fault_does_not_remove_it_in_any_order(seed, order):
    torch.manual_seed(seed)
    samples = [(torch.randn(4, 16), torch.rand(4, 16) - 6 * bool(number)) for number in range(4)]
    replay = Replay(Judge(graph_of(gated, samples[0]), FLOAT32, Tolerances()))
    for index in order:
        x, y = samples[index]
        wrong = torch.sigmoid(x * 1.1)
        replay.add(index, (x, y), {"sigmoid": wrong, "relu": torch.relu(wrong + y)})
    assert [(each.segment.end, each.sample) for each in replay.outcomes if each.mismatch] == [("sigmoid", 0)]


@quick
@given(seeds, st.floats(0, 2.5), st.integers(1, 30), st.randoms())
def test_the_order_of_samples_changes_nothing(seed, steps, count, random):
    torch.manual_seed(seed)
    calls = biased_calls(count, steps, elements=2)
    assert verdict(quantized_sum, calls) == verdict(quantized_sum, random.sample(calls, count))


@quick
@given(seeds, st.sampled_from([1, -1, 2, 5]), st.integers(1, 30))
def test_no_number_of_right_samples_removes_what_one_sample_proves(seed, steps, more):
    torch.manual_seed(seed)
    assert verdict(quantized_sum, biased_calls(1, steps, elements=64) + biased_calls(more, 0, elements=64))


@quick
@given(seeds, st.integers(-30, 30), st.sampled_from([1, 1.005, 0.9]))
def test_scaling_all_inputs_changes_no_verdict(seed, exponent, gain):
    torch.manual_seed(seed)
    inputs = [each * 3.0**exponent for each in (torch.randn(4, 64), torch.randn(8, 64))]
    for function in (F.linear, lambda x, y: x[:, None] - y, lambda x, y: x.sum(1) + y.mean()):
        assert bool(verdict(function, [(tuple(inputs), function(*inputs) * gain)])) == (gain != 1)


@quick
@given(
    seeds, st.sampled_from([-1e4, -65504.0, -1e9, -3e38, -torch.inf]), st.integers(1, 4000), st.sampled_from([1, 1.01])
)
def test_masked_elements_beside_the_others_change_no_verdict(seed, value, masked, gain):
    torch.manual_seed(seed)
    x, weight, mask = torch.randn(2, 32), torch.randn(16 + masked, 32), F.pad(torch.zeros(16), (0, masked), value=value)
    assert bool(verdict(F.linear, [((x, weight, mask), F.linear(x * gain, weight, mask))])) == (gain != 1)
    scores = x @ weight.T
    for arithmetic in (FLOAT32, HALF) if value == -1e4 else (FLOAT32,):
        seen = (half if arithmetic is HALF else torch.clone)(scores * gain + mask)
        assert bool(verdict(torch.add, [((scores, mask), seen)], arithmetic)) == (gain != 1)
