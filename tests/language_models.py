"""A small language model with loud channels, as real ones have, and a text with its tokenizer."""

import runpy
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch

GROUPWISE = ("--target", "xnnpack", "--precision", "int8", "--scheme", "groupwise")
TEXT = ("--text", "text.txt", "--tokenizer", "tokenizer.json", "--max-tokens", "256")
MODEL = """\
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(64), nn.RMSNorm(64)
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.gate, self.up, self.down = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 64)
        self.first.weight.data[::9], self.first.bias.data[::5], self.second.weight.data[::7] = 6, 0.5, 6

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).chunk(3, -1)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal={causal}))
        y = self.second(x)
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(96, 64), nn.Sequential(Block(), Block())
        self.norm, self.head = nn.RMSNorm(64), nn.Linear(64, 96, bias=False)
        self.head.weight.data *= 8 * {size}
        {init}

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.tokens(tokens))))

torch.manual_seed(0)
ModelUnderTest, ModelInputs = Model().eval().requires_grad_(False), (torch.randint(96, (1, 32)),)
"""


def model_file(init="", causal=True, size=1, name="lm.py"):
    Path(name).write_text(MODEL.format(init=init, causal=causal, size=size))
    return name


def write_text():
    Path("text.txt").write_text(" ".join(topics["import"].split()))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=96, limit_alphabet=60, special_tokens=["?"], show_progress=False
    )
    tokenizer.train(["text.txt"], trainer)
    tokenizer.save("tokenizer.json")


def windows(start, count, length=32):
    tokens = tokenizers.Tokenizer.from_file("tokenizer.json").encode(Path("text.txt").read_text()).ids
    return torch.tensor(tokens[start : start + count]).view(-1, length)


def on_runtime(pte, tokens):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(str(pte))
    method = program.load_method("forward")
    return torch.cat([method.execute([each[None].clone()])[0].clone() for each in tokens])


def divergence(right, own):
    return (right.softmax(-1) * (right.log_softmax(-1) - own.log_softmax(-1))).sum(-1)


def load(file):
    return runpy.run_path(file)["ModelUnderTest"]
