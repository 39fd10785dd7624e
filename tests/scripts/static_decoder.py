"""A two-layer decoder with static shapes: its cache is an input, and the new keys and values are outputs."""

import torch
import torch.nn.functional as F
from torch import nn

CONTEXT, WORDS, WIDTH, HEADS, LAYERS = 24, 96, 32, 2, 2
HEAD = WIDTH // HEADS
MASKED = -255.0


def rotated(x, cos, sin):
    first, second = x[..., : HEAD // 2], x[..., HEAD // 2 :]
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_gate = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.query, self.key, self.value, self.join = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x, cos, sin, mask, keys, values):
        normed = self.before_attention(x)
        query, key, value = (
            project(normed).reshape(1, -1, HEADS, HEAD).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        key = rotated(key, cos, sin).transpose(2, 3)
        scores = rotated(query, cos, sin) @ torch.cat([keys, key], -1) / HEAD**0.5
        read = torch.softmax(scores + mask, -1) @ torch.cat([values, value], -2)
        x = x + self.join(read.transpose(1, 2).reshape(1, -1, WIDTH))
        normed = self.before_gate(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed)), key, value


class Decoder(nn.Module):
    def __init__(self, tokens_a_call):
        super().__init__()
        torch.manual_seed(0)
        self.tokens_a_call = tokens_a_call
        self.words, self.norm = nn.Embedding(WORDS, WIDTH), nn.RMSNorm(WIDTH, 1e-5)
        self.layers, self.head = nn.ModuleList(Layer() for _ in range(LAYERS)), nn.Linear(WIDTH, WORDS, bias=False)
        angles = torch.outer(torch.arange(CONTEXT), 1e4 ** -torch.linspace(0, 1, HEAD // 2))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens, mask, positions, *cache):
        x, cos, sin = self.words(tokens), self.cos[positions][0], self.sin[positions][0]
        keys, values = [], []
        for number, layer in enumerate(self.layers):
            x, key, value = layer(x, cos, sin, mask, cache[number], cache[LAYERS + number])
            keys.append(key)
            values.append(value)
        return self.head(self.norm(x)), keys, values


def calls(model, count):
    """Consecutive calls on random tokens. Each one's new keys and values go into the next one's cache."""
    step, generator = model.tokens_a_call, torch.Generator().manual_seed(1)
    keys = [torch.zeros(1, HEADS, HEAD, CONTEXT - step) for _ in range(LAYERS)]
    values = [torch.zeros(1, HEADS, CONTEXT - step, HEAD) for _ in range(LAYERS)]
    for start in range(0, count * step, step):
        tokens = torch.randint(WORDS, (1, step), dtype=torch.int32, generator=generator)
        mask = torch.full((1, 1, step, CONTEXT), MASKED).triu(CONTEXT - step + 1)
        mask[..., start : CONTEXT - step] = MASKED
        yield (inputs := (tokens, mask, torch.arange(start, start + step, dtype=torch.int32)[None], *keys, *values))
        _, new_keys, new_values = model(*inputs)
        keys = [old.slice_scatter(new, -1, start, start + step) for old, new in zip(keys, new_keys, strict=True)]
        values = [old.slice_scatter(new, -2, start, start + step) for old, new in zip(values, new_values, strict=True)]
