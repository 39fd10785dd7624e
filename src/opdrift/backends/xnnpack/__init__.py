"""XNNPACK, on the ExecuTorch runtime."""

from opdrift.backend import Target

TARGETS = (
    Target(
        name="xnnpack",
        precisions=("fp32", "fp16", "int8"),
        executed_on="ExecuTorch runtime with XNNPACK",
        backend="opdrift.backends.xnnpack.backend:XnnpackBackend",
        extra="xnnpack",
        halves_model=True,
        delegate="XnnpackBackend",
        precision_reader="opdrift.backends.xnnpack.internals:precision_of",
        schemes=(("dynamic", "int8"), ("groupwise", "int8")),
    ),
)
