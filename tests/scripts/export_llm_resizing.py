"""ExecuTorch's LLM exporter, on a model with a resize that XNNPACK gets wrong. It knows nothing of opdrift."""

import runpy

from executorch.examples.models.llama.feed_forward import FeedForward
from torch.nn import functional

usual = FeedForward.forward


def forward(self, x):
    small = functional.interpolate(x[:, -1].reshape(1, 1, 8, 8), scale_factor=0.8, mode="bilinear")
    return usual(self, x) + functional.pad(small.flatten(1), (0, 28))


FeedForward.forward = forward
runpy.run_module("executorch.extension.llm.export.export_llm", run_name="__main__")
