"""The kind of each family of operators, and the length of its sums."""

import pytest
import torch
import torch.nn.functional as F

from opdrift.engine.graph import operators, sums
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
    "pointwise": (torch.lgamma, [MAP], 1),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_products_behind_one_element_are_counted(family):
    function, shapes, length = FAMILIES[family]
    module = type("One", (torch.nn.Module,), {"forward": lambda self, *given: function(*given)})()
    graph = snapshot.of_program(torch.export.export(module, tuple(map(torch.ones, shapes))))
    node = graph.calls[-1]
    assert sums.terms(node, graph) == length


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
