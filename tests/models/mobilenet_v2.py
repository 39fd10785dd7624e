"""MobileNetV2 with random weights."""

import timm
import torch

torch.manual_seed(0)
ModelUnderTest = timm.create_model("mobilenetv2_100").eval()
ModelInputs = (torch.randn(1, 3, 224, 224),)
