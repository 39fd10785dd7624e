"""HuggingFaceTB/SmolLM2-135M-Instruct with a static KV cache, for `--decode`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = AutoTokenizer.from_pretrained(_NAME)("The three primary colours are", return_tensors="pt").input_ids
_MODEL = AutoModelForCausalLM.from_pretrained(_NAME, dtype=torch.float32).eval()
_MODEL.generation_config.update(use_cache=True, cache_implementation="static")
_LENGTH = torch.export.Dim("length", max=31)

ModelUnderTest = TorchExportableModuleWithStaticCache(_MODEL, batch_size=1, max_cache_len=32).eval()
ModelInputs = {"input_ids": _PROMPT, "cache_position": torch.arange(_PROMPT.shape[1])}
ModelDynamicShapes = {"input_ids": {1: _LENGTH}, "cache_position": {0: _LENGTH}}
