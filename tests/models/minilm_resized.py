"""all-MiniLM-L6-v2, which int8 harms, with a second output that has a resize in float which XNNPACK gets wrong."""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME, add_pooling_layer=False)

    def forward(self, ids, mask, image):
        hidden = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return hidden.mean(1), F.interpolate(image, scale_factor=1.5, mode="bilinear")


tokens = AutoTokenizer.from_pretrained(NAME)(["The ferry leaves when the tide has turned."], return_tensors="pt")
torch.manual_seed(0)
ModelUnderTest = Embedder().eval()
ModelInputs = (tokens.input_ids, tokens.attention_mask, torch.randn(1, 2, 7, 9))
