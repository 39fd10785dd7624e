"""A second calibration gives the same graph but for last bits. Anything more is another graph."""

import pytest
import torch

from opdrift.engine.graph.likeness import equal_but_for_last_bits
from opdrift.engine.record.recorder import Recorder


class Scaled(torch.nn.Module):
    def __init__(self, scale=0.3, weight=1.0, swapped=False):
        super().__init__()
        self.scale, self.weight, self.swapped = scale, torch.nn.Parameter(torch.full((4,), weight)), swapped

    def forward(self, x):
        first, second = x * self.scale, x * self.weight
        return second - first if self.swapped else first - second


def graph_of(**changes):
    return Recorder().adopt(torch.export.export(Scaled(**changes), (torch.ones(4),)))[0]


@pytest.mark.parametrize(
    ("changes", "alike"),
    [({"scale": 0.3000001}, True), ({"scale": 0.301}, False), ({"weight": 1.001}, False), ({"swapped": True}, False)],
)
def test_only_last_bits_may_differ(changes, alike):
    assert equal_but_for_last_bits(graph_of(), graph_of(**changes)) == alike
