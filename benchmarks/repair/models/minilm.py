"""sentence-transformers/all-MiniLM-L6-v2: the embedding of a sentence of up to 16 tokens."""

import torch
from inputs import SENTENCES
from transformers import AutoModel, AutoTokenizer

_NAME = "sentence-transformers/all-MiniLM-L6-v2"


class MeanPooled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(_NAME, add_pooling_layer=False)

    def forward(self, tokens, present):
        weights = present[..., None].float()
        states = self.encoder(tokens, attention_mask=present)[0]
        return torch.nn.functional.normalize((states * weights).sum(1) / weights.sum(1))


_TEXT = AutoTokenizer.from_pretrained(_NAME)(
    SENTENCES, padding="max_length", max_length=16, truncation=True, return_tensors="pt"
)
SAMPLES = [
    (tokens[None].clone(), present[None].clone())
    for tokens, present in zip(_TEXT.input_ids, _TEXT.attention_mask, strict=True)
]
ModelUnderTest, ModelInputs = MeanPooled().eval(), SAMPLES[0]
