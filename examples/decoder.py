"""A language model of two layers, with random weights and a few loud channels, as trained ones have.

`python decoder.py FOLDER` writes a text, from Python's own documentation, and a tokenizer for it.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

TOKENS, WIDTH = 96, 64


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.first.weight.data[::9] = 6
        self.second.weight.data[::7] = 6

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).chunk(3, -1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True))
        return x + self.down(F.silu(self.up(self.second(x))))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(TOKENS, WIDTH), nn.Sequential(Layer(), Layer())
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, TOKENS, bias=False)
        self.head.weight.data *= 16

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embedding(tokens))))


torch.manual_seed(0)
ModelUnderTest = Decoder().eval()
ModelInputs = (torch.randint(TOKENS, (1, 32)),)

if __name__ == "__main__":
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer, models, trainers

    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    text = " ".join(topics["import"].split())
    (folder / "text.txt").write_text(text, encoding="utf-8")
    tokenizer = Tokenizer(models.BPE(unk_token="?"))
    trainer = trainers.BpeTrainer(vocab_size=TOKENS, limit_alphabet=60, special_tokens=["?"], show_progress=False)
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
