"""Pretrained ResNet-50 on one of the photographs that scikit-learn ships."""

import timm
import torch
from sklearn.datasets import load_sample_image

ModelUnderTest = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
ModelInputs = (
    (
        torch.tensor(load_sample_image("china.jpg")[100:324, 100:324].copy()).permute(2, 0, 1)[None] / 64 - 2
    ).contiguous(),
)
