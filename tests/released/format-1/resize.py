import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, 1)

    def forward(self, x):
        return F.interpolate(self.stem(x), size=(5, 7))


torch.manual_seed(0)
ModelUnderTest = Model().eval()
ModelInputs = (torch.randn(1, 2, 3, 4),)
