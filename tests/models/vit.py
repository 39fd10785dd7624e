"""google/vit-base-patch16-224 on a photograph."""

import torch
from sklearn.datasets import load_sample_image
from transformers import ViTForImageClassification

_PHOTOGRAPH = torch.tensor(load_sample_image("china.jpg")[100:324, 100:324].copy())

ModelUnderTest = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
ModelInputs = ((_PHOTOGRAPH.permute(2, 0, 1)[None] / 127.5 - 1).contiguous(),)
