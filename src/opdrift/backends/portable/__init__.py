"""No delegate: every operator runs on ExecuTorch's own CPU kernels."""

from opdrift.backend import Target

TARGETS = (
    Target(
        name="portable",
        precisions=("fp32", "fp16"),
        executed_on="ExecuTorch runtime with its CPU kernels",
        backend="opdrift.backends.portable.backend:PortableBackend",
        halves_model=True,
    ),
)
