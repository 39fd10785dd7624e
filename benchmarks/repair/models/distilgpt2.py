"""distilbert/distilgpt2: the scores for each next token of 14, without a cache."""

import torch
from inputs import SENTENCES
from transformers import AutoModelForCausalLM, AutoTokenizer

_NAME = "distilbert/distilgpt2"


class Scores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(_NAME)

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


_TOKENS = AutoTokenizer.from_pretrained(_NAME)(" ".join(SENTENCES * 2), return_tensors="pt").input_ids
SAMPLES = [(part.clone(),) for part in _TOKENS[:, : 14 * len(SENTENCES)].split(14, dim=1)]
ModelUnderTest, ModelInputs = Scores().eval(), SAMPLES[0]
