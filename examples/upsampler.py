"""A small image upsampler that is right in PyTorch and wrong once lowered.

15 * 1.5 is no whole number. PyTorch then places its samples by the scale factor, and backends by the sizes.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.refine = nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, features):
        features = F.interpolate(features, scale_factor=1.5, mode="bilinear")
        return torch.tanh(self.refine(features))


class Upsampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.decoder = Decoder()

    def forward(self, image):
        return self.decoder(self.encoder(image))


torch.manual_seed(1)
ModelUnderTest = Upsampler().eval()
ModelInputs = (torch.randn(1, 3, 15, 21),)
