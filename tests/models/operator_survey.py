"""Some forty operators side by side on one convolution's result, for measuring how a backend rounds each."""

import torch
import torch.nn.functional as F
from torch import nn


class Survey(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(16, 32, 3, padding=1)
        depthwise, transposed, linear = (
            nn.Conv2d(32, 32, 3, groups=32),
            nn.ConvTranspose2d(32, 8, 2, 2),
            nn.Linear(24, 96),
        )
        norms = nn.LayerNorm(24), nn.GroupNorm(4, 32), nn.RMSNorm(24), nn.InstanceNorm2d(32, affine=True)
        self.layers = nn.ModuleList([depthwise, transposed, linear, nn.PReLU(32), *norms])

    def forward(self, x):
        x = self.stem(x)
        positive = x.abs() + 0.5
        softmaxes = x.softmax(-1), (x / 4).softmax(1), (x / 9).softmax(-1), x.log_softmax(-1)
        activations = F.sigmoid, F.tanh, F.gelu, F.silu, F.hardswish, F.hardsigmoid, F.elu, F.leaky_relu, torch.sin
        functions = (x / 4).exp(), positive.log(), positive.sqrt(), positive.rsqrt(), x**2, x.clamp(-1, 1)
        binary = x @ x.transpose(2, 3), x / positive, x * positive, x - positive, torch.cat([x, positive * 3], 1)
        reductions = F.avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, 1), x.mean(-1), x.sum(1), x.amax(1)
        doubled = F.interpolate(x, scale_factor=2, mode="bilinear")
        stretched = F.interpolate(x, size=(31, 37), mode="bilinear", align_corners=True)
        applied = [function(x) for function in (*self.layers, *activations)]
        return *applied, *softmaxes, *functions, *binary, *reductions, doubled, stretched, F.pad(x, (1, 1))


torch.manual_seed(0)
ModelUnderTest = Survey().eval()
ModelInputs = (torch.randn(1, 16, 20, 24) * 4,)
