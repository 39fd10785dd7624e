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
        runs_with="a device behind --runner, or an ExecuTorch that was built with EXECUTORCH_BUILD_VULKAN=ON",
    ),
)
