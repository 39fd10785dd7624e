"""A classifier of striped images that is right in float and poor in int8. It trains in a second, when it is imported.

`python classifier.py FOLDER` writes its calibration data, test samples and labels.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

CLASSES = 8


def stripes(count):
    """Noisy images of 12 x 12 pixels, and the direction of the stripes in each."""
    labels = torch.randint(CLASSES, (count,))
    angle = (labels * torch.pi / CLASSES).view(-1, 1, 1, 1)
    across = torch.arange(12) * angle.cos() + torch.arange(12).view(-1, 1) * angle.sin()
    return torch.sin(across + 2 * torch.pi * torch.rand_like(angle)) + 0.3 * torch.randn_like(across), labels


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 8, 3)
        self.body = nn.Conv2d(8, 16, 3, stride=2)
        self.head = nn.Linear(16, CLASSES)

    def forward(self, image):
        features = self.stem(image).relu()
        features = self.body(features).relu()
        return self.head(features.mean((2, 3)))


def trained():
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with torch.enable_grad():
        for _ in range(60):
            images, labels = stripes(32)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    # Large trained networks often have one channel far louder than the rest. In float, this changes no output.
    model.stem.weight.data[0] *= 300
    model.stem.bias.data[0] *= 300
    model.body.weight.data[:, 0] /= 300
    return model.eval()


torch.manual_seed(0)
ModelUnderTest = trained()
ModelInputs = (stripes(1)[0],)

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = stripes(64)
    np.save(folder / "test.npy", images.numpy())
    np.save(folder / "labels.npy", labels.numpy())
    np.save(folder / "calibration.npy", stripes(32)[0].numpy())
