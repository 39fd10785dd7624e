"""Arm's backends, which all lower through TOSA."""

from opdrift.backends.target import Target

TARGETS = (
    Target(
        name="tosa",
        precisions=("int8", "fp32"),
        executed_on="TOSA reference model",
        backend="opdrift.backends.arm.backend:TosaBackend",
        extra="tosa",
        modules=("tosa_reference_model", "tosa_serializer", "tosa"),
        packages=("tosa-tools",),
    ),
)
