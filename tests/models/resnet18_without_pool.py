"""Pretrained ResNet-18 with average pooling after its stem: NXP's converter fails on the max-pool's two readers."""

import torch
from resnet18 import ModelInputs, ModelUnderTest

__all__ = ["ModelInputs", "ModelUnderTest"]

ModelUnderTest.maxpool = torch.nn.AvgPool2d(2, 2)
