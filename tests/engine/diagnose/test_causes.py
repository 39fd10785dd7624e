"""Hypotheses and tolerances, with a Python function in the backend's place. Real faults are tested with the stages."""

from types import SimpleNamespace

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

from opdrift.core.recipe import Tolerances
from opdrift.engine.diagnose.case import Fault
from opdrift.engine.diagnose.explain import causes
from opdrift.engine.diagnose.replay import Replay
from opdrift.engine.diagnose.tolerance import Judge
from opdrift.engine.execute import trace
from opdrift.engine.protocol import Arithmetic
from opdrift.engine.record import snapshot
from opdrift.engine.record.recorder import Recorder

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(1, 4, 7, 9, generator=GENERATOR) * 3
WEIGHT, BIAS = torch.randn(4, 4, 3, 3, generator=GENERATOR), torch.randn(4, generator=GENERATOR)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def diagnosed(right, backend, x=X):
    graph, sites = Recorder().adopt(torch.export.export(Function(right), (x,)))
    replay = Replay(Judge(graph, Arithmetic(), Tolerances()))
    replay.add(0, (x,), {graph.outputs[0].name: backend(x)})
    (outcome,) = replay.outcomes
    fault = Fault("backend", tuple(sites), "", mismatch=outcome.mismatch)
    return causes.explained(fault, replay.judge) if outcome.mismatch else None


def grid(x, scale=0.1, zero_point=3):
    operators = torch.ops.quantized_decomposed
    arguments = (scale, zero_point, -128, 127, torch.int8)
    return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *arguments), *arguments)


def edited(tensor, index, by):
    tensor = tensor.clone()
    tensor[index] += by
    return tensor


@pytest.mark.parametrize(
    ("right", "backend", "cause", "claim"),
    [
        (lambda x: F.leaky_relu(x, 0.3), F.leaky_relu, "argument-ignored", "negative_slope"),
        (lambda x: F.instance_norm(x, eps=2.0), F.instance_norm, "argument-ignored", "eps"),
        (lambda x: F.conv2d(x, WEIGHT, BIAS), lambda x: F.conv2d(x, WEIGHT), "argument-ignored", "bias"),
        (F.gelu, lambda x: F.gelu(x, approximate="tanh"), "wrong-mode", "tanh"),
        (
            lambda x: F.interpolate(x, (10, 11)),
            lambda x: F.interpolate(x, (10, 11), mode="nearest-exact"),
            "wrong-mode",
            "nearest_exact",
        ),
        (
            lambda x: F.avg_pool2d(x, 3, 1, 1),
            lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
            "wrong-mode",
            "count_include_pad",
        ),
        (lambda x: x.cumsum(2), lambda x: x.cumsum(3), "layout", "axis 3"),
        (lambda x: F.conv2d(x, WEIGHT), lambda x: F.conv2d(x, WEIGHT.mT), "layout", "weight"),
        (torch.sin, lambda x: x.sin().permute(0, 2, 3, 1).reshape(x.shape), "layout", "[0, 2, 3, 1]"),
        (lambda x: x.sin().relu(), torch.sin, "operator-dropped", "relu"),
        (lambda x: grid(x * 2), lambda x: grid(x * 2.5), "wrong-scale", "1.25"),
        (lambda x: grid(x * 2), lambda x: grid(x * 2 + 0.7), "wrong-zero-point", "off by 7"),
        (lambda x: x.long() * 3_000_000_001, lambda x: (x.long() * 3_000_000_001).int().long(), "overflow", "int32"),
    ],
)
def test_a_cause_is_the_hypothesis_that_predicts_the_wrong_tensor(right, backend, cause, claim):
    fault = diagnosed(right, backend)
    assert fault.cause == cause
    assert claim in fault.evidence[0]


@pytest.mark.parametrize(
    ("backend", "shape"),
    [
        (lambda x: edited(x.sin(), (slice(None), 2), 1), "only at index 2 of axis 1"),
        (lambda x: edited(x.sin() + 1, (..., slice(1, -1), slice(1, -1)), -1), "borders"),
        (lambda x: x.sin().roll(1, 3), "shifted by +1 along axis 3"),
        (lambda x: x.sin() + 0.25, "off by about 0.25"),
        (torch.cos, "spread over"),
    ],
)
def test_without_a_match_the_error_is_described(backend, shape):
    fault = diagnosed(torch.sin, backend)
    assert fault.cause is None
    assert shape in fault.evidence[0]


@pytest.mark.parametrize("limit", [65504, 131008])
def test_half_precision_that_saturates(limit):
    fault = diagnosed(lambda x: x * x, lambda x: (x.float() ** 2).clamp(max=limit), (X * 200).half())
    assert (fault.cause, "saturate" in fault.evidence[0]) == ("overflow", True)


def test_a_hypothesis_that_explains_only_most_of_the_error_is_not_stated():
    assert diagnosed(lambda x: F.leaky_relu(x, 0.5), lambda x: F.leaky_relu(x, 0.03)).cause is None


def test_a_discontinuous_operator_may_flip_at_its_boundary_and_only_there():
    multiples = torch.arange(1, 200) * 0.3
    assert diagnosed(lambda x: (x / 0.3).floor(), lambda x: (x * 3.333333).floor(), multiples) is None
    assert diagnosed(lambda x: (x / 0.3).floor(), lambda x: (x / 0.3).floor() - 1, multiples + 0.1) is not None


def test_exact_halves_have_one_right_rounding():
    assert diagnosed(torch.round, lambda x: (x + 0.5).floor(), torch.arange(-8, 8) / 2).cause == "wrong-mode"


def test_a_float_may_be_handed_on_unrounded():
    graph, _ = Recorder().adopt(torch.export.export(Function(lambda x: grid(grid(x * 2, 1.0).sin(), 0.01)), (X,)))
    for result, accused in (((X * 2).sin(), False), ((X * 2).cos(), True)):
        replay = Replay(Judge(graph, Arithmetic(), Tolerances()))
        replay.add(0, (X,), {"mul": X * 2, "sin": result})
        assert [outcome.mismatch is not None for outcome in replay.outcomes] == [False, accused]


@pytest.mark.parametrize(("steps", "accused"), [(2, False), (3, True)])
def test_a_quantized_result_may_be_two_steps_off(steps, accused):
    fault = diagnosed(lambda x: grid(x.sin()), lambda x: edited(grid(x.sin()), (0, 0, 0, 0), 0.1 * steps))
    assert (fault is not None) == accused


def test_integers_that_are_handed_on_to_another_scale():
    rescaled = lambda x: grid(grid(x, 0.1, 3).flip(-1), 0.08, -9)  # noqa: E731
    graph, sites = Recorder().adopt(torch.export.export(Function(rescaled), (X,)))
    replay = Replay(Judge(graph, Arithmetic(), Tolerances()))
    replay.add(0, (X,), {"x": grid(X), "flip": ((grid(X) / 0.1 + 3).round().flip(-1) + 9) * 0.08})
    fault = causes.explained(Fault("backend", tuple(sites), "", mismatch=replay.outcomes[-1].mismatch), replay.judge)
    assert (fault.cause, "integers were on the result's scale" in fault.evidence[0]) == ("wrong-scale", True)


@pytest.mark.parametrize(("gain", "accused"), [(1.0, False), (1.3, True)])
@pytest.mark.parametrize("large", [False, True])
def test_a_dynamic_scale_may_be_chosen_for_each_row(gain, accused, large):
    operators, rows, weight = torch.ops.quantized_decomposed, X.reshape(-1, 9), WEIGHT.reshape(-1, 9)
    if large:  # among so many elements, some are far out, above all in a channel with large weights
        generator = torch.Generator().manual_seed(1)
        rows, weight = torch.randn(200, 64, generator=generator), torch.randn(1000, 64, generator=generator)
        weight[::50] *= 10

    def dynamic(x):
        scale = (*operators.choose_qparams.tensor(x, -128, 127, 1e-8, torch.int8), -128, 127, torch.int8)
        return operators.dequantize_per_tensor.tensor(operators.quantize_per_tensor.tensor(x, *scale), *scale)

    fault = diagnosed(
        lambda x: F.linear(dynamic(x), weight), lambda x: F.linear(torch.stack([*map(dynamic, x)]), weight) * gain, rows
    )
    assert (fault is not None) == accused


@pytest.mark.parametrize("axis", [0, 1])
def test_the_quick_dequantization_of_weights_gives_torch_s_very_bits(axis):
    from opdrift.engine.graph.quantization import dequantized_per_channel

    integers = torch.randint(-128, 128, (64, 64, 3), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    scales = torch.linspace(1e-4, 3, 64)
    for given in (scales, scales.double()):
        arguments = (integers, given, torch.arange(64) - 9, axis, -128, 127, torch.int8)
        assert torch.equal(
            dequantized_per_channel(*arguments), torch.ops.quantized_decomposed.dequantize_per_channel(*arguments)
        )
    assert dequantized_per_channel(integers, scales.double() / 3, None, axis) is None


def test_a_reference_that_is_partly_nan_does_not_end_the_search_for_a_cause():
    assert diagnosed(lambda x: grid(grid(x).sqrt()), lambda x: grid(x.abs() / 3)).cause is None


def test_integers_in_place_of_a_float_output_are_not_taken_for_quantized_ones():
    graph = snapshot.of_program(torch.export.export(torch.nn.ReLU(), (torch.ones(3),)))
    (output,) = trace.from_target(SimpleNamespace(reference=graph), [torch.ones(3, dtype=torch.int64)])
    assert output.dtype == torch.int64
