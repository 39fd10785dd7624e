"""One transformer encoder block, with seeded random weights."""

import torch

torch.manual_seed(0)
ModelUnderTest = torch.nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True).eval()
ModelInputs = (torch.randn(1, 32, 128),)
