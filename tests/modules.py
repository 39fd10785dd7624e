"""Small modules and quantizers for the tests of the Python interface."""

import torch
import torch.nn.functional as F
from torch import nn


class Resizing(nn.Module):
    def __init__(self, factor=0.8):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head, self.factor = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 1), factor

    def forward(self, x):
        return self.head(F.interpolate(self.stem(x), scale_factor=self.factor, mode="bilinear"))


IMAGE = torch.randn(1, 4, 9, 11, generator=torch.Generator().manual_seed(0))


RESIZE_OP = "aten.upsample_bilinear2d.vec"


def found(report):
    return [(finding.stage, finding.op) for finding in report.findings]


def xnnpack_quantizer(**settings):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq

    return xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(**settings))


ROWS = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [3], [0.2], [1], [8]])


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)).eval()
