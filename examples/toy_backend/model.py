"""A model that meets the toy accelerator's fault."""

import torch


class Mix(torch.nn.Module):
    def forward(self, x):
        y = torch.relu(x * x)
        y = torch.add(y, x, alpha=3)  # FAULT
        return torch.tanh(y * x)


ModelUnderTest = Mix().eval()
ModelInputs = (torch.randn(4, 8),)
