"""ExecuTorch's Vulkan backend, for GPUs."""

from opdrift.backend import Target

TARGETS = (
    Target(
        name="vulkan",
        precisions=("fp32", "fp16", "int8"),
        executed_on="ExecuTorch runtime with Vulkan",
        backend="opdrift.backends.vulkan.backend:VulkanBackend",
        delegate="VulkanBackend",
        opaque=True,
        runs_with="your device, with `check --runner` or `run --runner`, or an ExecuTorch built with Vulkan",
    ),
)
