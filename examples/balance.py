"""A model that is right in fp16 on x86, and wrong on most phones.

Large terms cancel in `balance`. The result fits into fp16, but the partial sums on the way to it do not.
"""

import torch
from torch import nn


class Balance(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.balance, self.head = nn.Linear(16, 64), nn.Linear(64, 8), nn.Linear(8, 4)
        self.lift.weight.data *= 20
        self.lift.bias.data += 60
        self.balance.weight.data[:, :32] += 50
        self.balance.weight.data[:, 32:] -= 50

    def forward(self, x):
        x = self.lift(x).relu()
        x = self.balance(x)
        return self.head(x * 0.01)


torch.manual_seed(0)
ModelUnderTest = Balance().eval()
ModelInputs = (torch.randn(4, 16),)
