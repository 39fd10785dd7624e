"""The model of the export scripts beside it. Its resize is wrong on XNNPACK, TOSA and QNN."""

import torch
import torch.nn.functional as F
from torch import nn


def shrink(x):
    return F.interpolate(x, scale_factor=0.8, mode="bilinear")  # FAULT


class SmallNet(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.head = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        return self.head(shrink(self.stem(x)))


def batches(count):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(1, 3, 9, 11, generator=generator),) for _ in range(count)]
