"""The benchmark's models and their data. They are cut short, since every case runs on a simulator.

A transformer gets as many tokens as another of its axes has elements, so that a wrong order of axes can keep its shape.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

PIXELS = 64
MASK = -1e4
VIT = "google/vit-base-patch16-224"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

Draw = Callable[[np.random.Generator], torch.Tensor]


@dataclass(frozen=True)
class Model:
    module: nn.Module
    draw: Draw
    """Gives a new input."""


def _crops(mean: Sequence[float], std: Sequence[float]) -> Draw:
    """Random squares of scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images

    pixels = [
        (torch.tensor(image) / 255 - torch.tensor(mean)) / torch.tensor(std) for image in load_sample_images().images
    ]

    def draw(random: np.random.Generator) -> torch.Tensor:
        photograph, side = pixels[random.integers(2)].permute(2, 0, 1), random.integers(128, 400)
        top, left = (random.integers(size - side) for size in photograph.shape[1:])
        crop = photograph[None, :, top : top + side, left : left + side]
        return F.interpolate(crop, size=PIXELS, mode="bilinear", antialias=True).contiguous()

    return draw


def resnet(max_pool: bool = True) -> Model:
    """ResNet-18's stem and first two stages, and its final pool."""
    import timm

    whole = timm.create_model("resnet18.a1_in1k", pretrained=True)
    pool = whole.maxpool if max_pool else nn.AvgPool2d(2)
    module = nn.Sequential(whole.conv1, whole.bn1, whole.act1, pool, whole.layer1, whole.layer2, whole.global_pool)
    return Model(module.eval(), _crops(whole.pretrained_cfg["mean"], whole.pretrained_cfg["std"]))


def bottlenecks() -> Model:
    """ResNet-50's stem, its first two blocks and its final pool."""
    import timm

    whole = timm.create_model("resnet50.a1_in1k", pretrained=True)
    module = nn.Sequential(whole.conv1, whole.bn1, whole.act1, whole.maxpool, whole.layer1[:2], whole.global_pool)
    return Model(module.eval(), _crops(whole.pretrained_cfg["mean"], whole.pretrained_cfg["std"]))


class _Masked(nn.Module):
    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.head = head
        head.bias.data[head.out_features // 2 :] = MASK

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        capped = features.clamp(0, 1)
        gates = (capped > 0, capped <= 0, capped >= 1, capped < 1)
        return self.head(sum((0.01 * n * gate.to(capped.dtype) for n, gate in enumerate(gates, 1)), capped)).softmax(-1)


def masked() -> Model:
    """ResNet-18's classifier with half of its classes masked, after comparisons that meet exact zeros and ones."""
    import timm

    whole = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    crop = _crops(whole.pretrained_cfg["mean"], whole.pretrained_cfg["std"])

    def draw(random: np.random.Generator) -> torch.Tensor:
        with torch.no_grad():
            return whole.forward_features(crop(random)).flatten(2)[0].T.contiguous()

    return Model(_Masked(whole.fc).eval(), draw)


class _Encoder(nn.Module):
    def __init__(self, layers: nn.ModuleList) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


def minilm() -> Model:
    """MiniLM's first encoder layer, on its own embeddings of random passages of this project's licence."""
    from transformers import AutoModel, AutoTokenizer

    whole = AutoModel.from_pretrained(MINILM, attn_implementation="eager").eval()
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    words = (Path(__file__).parents[2] / "LICENSE").read_text().split()
    tokens = whole.config.hidden_size // whole.config.num_attention_heads

    def draw(random: np.random.Generator) -> torch.Tensor:
        start = random.integers(len(words) - tokens)
        passage = " ".join(words[start : start + tokens])
        with torch.no_grad():
            return whole.embeddings(
                tokenizer(passage, truncation=True, max_length=tokens, return_tensors="pt").input_ids
            )

    return Model(_Encoder(whole.encoder.layer[:1]).eval(), draw)


def vit() -> Model:
    """ViT-Base's first layer, on its own embeddings of crops: the class token and the first patches."""
    from transformers import AutoModel

    whole = AutoModel.from_pretrained(VIT, attn_implementation="eager", add_pooling_layer=False).eval()
    crop, tokens = _crops(mean=(0.5,) * 3, std=(0.5,) * 3), whole.config.num_attention_heads

    def draw(random: np.random.Generator) -> torch.Tensor:
        with torch.no_grad():
            return whole.embeddings(crop(random), interpolate_pos_encoding=True)[:, :tokens].contiguous()

    return Model(_Encoder(whole.layers[:1]).eval(), draw)


class _Tiny(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        nn.init.normal_(self.first.bias)
        nn.init.normal_(self.second.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = torch.relu(self.first(x))
        return F.adaptive_avg_pool2d(x + self.second(x), 1)


def tiny() -> Model:
    """Random weights, for testing the benchmark itself."""
    torch.manual_seed(0)
    return Model(_Tiny().eval(), lambda random: torch.tensor(random.uniform(-2, 2, (1, 8, 8, 8))).float())


MODELS: dict[str, Callable[[], Model]] = {
    "resnet": resnet,
    "resnet-avg": lambda: resnet(max_pool=False),
    "masked": masked,
    "bottlenecks": bottlenecks,
    "vit": vit,
    "minilm": minilm,
    "tiny": tiny,
}
