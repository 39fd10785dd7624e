"""Apple's Core ML."""

from opdrift.backend import Target

TARGETS = (
    Target(
        name="coreml",
        precisions=("fp16", "fp32", "int8"),
        executed_on="ExecuTorch runtime with Core ML",
        backend="opdrift.backends.coreml.backend:CoreMLBackend",
        modules=("coremltools",),
        packages=("coremltools",),
        delegate="CoreMLBackend",
        opaque=True,
        runs_with="a Mac, or your device, with `check --runner` or `run --runner`",
    ),
)
