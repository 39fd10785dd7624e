"""Arm's targets cannot sort, so this model has a partition on each side of that line. Its sigmoid is a TABLE."""

import torch
from torch import nn


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(8, 6, 1)

    def forward(self, x):
        x = self.mix(x)
        return torch.tanh(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(4, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.head = Head()

    def forward(self, x):
        x = self.stem(x)
        x = self.norm(x)
        gate = torch.sigmoid(x)
        x = x * gate
        x = torch.topk(x, x.shape[-1]).values
        return self.head(x)


torch.manual_seed(0)
ModelUnderTest = Model().eval()
ModelInputs = (torch.randn(1, 4, 9, 11) * 4,)
