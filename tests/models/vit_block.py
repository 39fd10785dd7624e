"""One block of ViT-Tiny with random weights."""

import torch
from timm.models.vision_transformer import Block

torch.manual_seed(0)
ModelUnderTest = Block(dim=192, num_heads=3, qkv_bias=True).eval()
ModelInputs = (torch.randn(1, 197, 192),)
