"""Qualcomm's QNN HTP backend."""

from opdrift.backend import Option, Target
from opdrift.backends.qnn import sdk

TARGETS = (
    Target(
        name="qnn",
        precisions=("fp16", "int8", "16a8w", "16a4w"),
        executed_on="QNN HTP emulator",
        backend="opdrift.backends.qnn.backend:QnnBackend",
        dumping_backend="opdrift.backends.qnn.dumping:QnnDumping",
        extra="qnn",
        packages=("onnxruntime-qnn",),
        options=(
            Option(
                "soc", "qnn: the Qualcomm SoC to compile for (default: SM8650)", "SM8650", public=r"[A-Z]{2,3}\d{4}P?"
            ),
            Option(Option.DEVICE, "qnn: run on the Android device with this adb serial, not on the emulator"),
            Option("runner", "qnn: with --device, the qnn_executor_runner of your Android build of ExecuTorch"),
        ),
        notes=sdk.notes(),
        environment=sdk.environment,
        lacks=sdk.lacks,
        delegate="QnnBackend",
        entry_point="executorch.backends.qualcomm.utils.utils:to_edge_transform_and_lower_to_qnn",
    ),
)
