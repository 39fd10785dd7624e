"""Pretrained ResNet-18 on one of the photographs that scikit-learn ships."""

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images


def photographs():
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    pixels = [(torch.tensor(image) / 255 - mean) / std for image in load_sample_images().images]
    resized = [F.interpolate(p.permute(2, 0, 1)[None], size=224, mode="bilinear", antialias=True) for p in pixels]
    return [image.contiguous() for image in resized]


ModelUnderTest = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
ModelInputs = (photographs()[0],)
