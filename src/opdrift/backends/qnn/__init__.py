"""Qualcomm's QNN HTP backend."""

from opdrift.backends.qnn import sdk
from opdrift.backends.target import Option, Target

TARGETS = (
    Target(
        name="qnn",
        precisions=("fp16", "int8", "16a8w", "16a4w"),
        executed_on="QNN HTP emulator",
        backend="opdrift.backends.qnn.backend:QnnBackend",
        extra="qnn",
        options=(Option("soc", "qnn: the Qualcomm SoC to compile for (default: SM8650)", "SM8650"),),
        environment=sdk.environment,
        lacks=sdk.lacks,
    ),
)
