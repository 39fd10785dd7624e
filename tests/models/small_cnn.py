"""A classifier with two convolutions and random weights."""

import torch
from torch import nn

torch.manual_seed(0)
ModelUnderTest = nn.Sequential(
    nn.Conv2d(3, 16, 3, 2),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, 2),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(32, 10),
).eval()
ModelInputs = (torch.randn(1, 3, 32, 32),)
