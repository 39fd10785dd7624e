"""The kind of each family of operators, the length of its sums, and the limit that follows from them."""

import math

import pytest
import torch
import torch.nn.functional as F

from opdrift.core.recipe import Tolerances
from opdrift.engine.diagnose.case import Segment
from opdrift.engine.diagnose.tolerance import Judge
from opdrift.engine.graph import operators, sums
from opdrift.engine.protocol import Arithmetic
from opdrift.engine.record import snapshot

MAP = (2, 6, 8, 10)
FAMILIES = {
    "linear with a long bias": (F.linear, [(2, 16), (4096, 16), (4096,)], 16),
    "addmm": (torch.addmm, [(500,), (2, 7), (7, 500)], 7),
    "matmul": (torch.matmul, [(3, 2, 5), (5, 900)], 5),
    "baddbmm": (torch.baddbmm, [(90,), (2, 3, 4), (2, 4, 90)], 4),
    "bilinear": (F.bilinear, [(2, 3), (2, 5), (70, 3, 5)], 15),
    "einsum": (lambda a, b: torch.einsum("...ij,ijk->...k", a, b), [(2, 3, 4), (3, 4, 99)], 12),
    "tensordot": (torch.tensordot, [(2, 3, 4), (3, 4, 99)], 12),
    "grouped convolution": (lambda x, w: F.conv2d(x, w, groups=2), [MAP, (40, 3, 3, 3)], 27),
    "transposed convolution": (F.conv_transpose2d, [MAP, (6, 1, 3, 3)], 54),
    "average pool": (lambda x: F.avg_pool2d(x, 2), [MAP], 4),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, 1), [MAP], 80),
    "mean over one axis": (lambda x: x.mean(1), [MAP], 6),
    "sum over all": (torch.sum, [MAP], 960),
    "cumulative sum": (lambda x: x.cumsum(2), [MAP], 8),
    "softmax": (lambda x: x.softmax(0), [(300, 2)], 300),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 4), (1, 50, 4), (1, 50, 4)], 50),
    "layer norm": (lambda x: F.layer_norm(x, (8, 10)), [MAP], 80),
    "group norm": (lambda x: F.group_norm(x, 3), [MAP], 160),
    "batch norm": (lambda x, m, v: F.batch_norm(x, m, v), [MAP, (6,), (6,)], 1),
    "variance": (lambda x: x.var(2), [MAP], 8),
    "pointwise": (torch.lgamma, [MAP], 1),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_limit_in_half_precision_follows_the_length_of_the_sum(family):
    function, shapes, length = FAMILIES[family]
    module = type("One", (torch.nn.Module,), {"forward": lambda self, *given: function(*given)})()
    graph = snapshot.of_program(torch.export.export(module, tuple(map(torch.ones, shapes))))
    node = graph.calls[-1]
    assert sums.terms(node, graph) == length
    judge = Judge(graph, Arithmetic(floats=torch.float16), Tolerances())
    # An element is relative to itself plus the mean, which makes two.
    limit = judge.allowance(Segment(node.name, (node.name,), node.reads), torch.full((1,), 500.0)) / 1000
    assert float(limit) == pytest.approx(2**-10 * (4 + math.sqrt(length)), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("function", "lgamma digamma xlogy hardsigmoid remainder fmod"),
        ("linear", "conv1d conv_transpose2d addmm leaky_relu amax max add_"),
        ("move", "max_pool2d constant_pad_nd relu6 clamp_min view_copy"),
        ("reduce", "adaptive_avg_pool2d cumsum logsumexp"),
        ("norm", "native_layer_norm var_mean"),
        ("softmax", "_log_softmax scaled_dot_product_attention"),
    ],
)
def test_a_kind_goes_by_whole_words(kind, names):
    assert {name: operators.kind(f"aten.{name}.default") for name in names.split()} == dict.fromkeys(
        names.split(), kind
    )


def test_only_an_operator_that_draws_in_eval_mode_is_random():
    names = ("randn", "bernoulli", "multinomial", "dropout", "scaled_dot_product_attention", "relu")
    assert [name for name in names if operators.is_random(f"aten.{name}.default")] == list(names[:3])
