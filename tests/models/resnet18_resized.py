"""ResNet-18 with a bilinear resize between two stages. Backends compute it from the sizes, not the factor."""

import torch
import torch.nn.functional as F
from resnet18 import ModelInputs, ModelUnderTest


class Resized(torch.nn.Module):
    def __init__(self, stage):
        super().__init__()
        self.stage = stage

    def forward(self, x):
        x = F.interpolate(x, scale_factor=0.8, mode="bilinear")  # FAULT
        return self.stage(x)


ModelUnderTest.layer3 = Resized(ModelUnderTest.layer3).eval()
__all__ = ["ModelInputs", "ModelUnderTest"]
