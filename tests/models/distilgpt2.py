"""distilbert/distilgpt2 on one sentence, without a cache."""

from transformers import AutoModelForCausalLM, AutoTokenizer

_NAME = "distilbert/distilgpt2"
_TEXT = "A model that is right on the desk and wrong on the board costs its owner days."

ModelUnderTest = AutoModelForCausalLM.from_pretrained(_NAME).eval()
ModelInputs = {
    "input_ids": AutoTokenizer.from_pretrained(_NAME)(_TEXT, return_tensors="pt").input_ids,
    "use_cache": False,
}
