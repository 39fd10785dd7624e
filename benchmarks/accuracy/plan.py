"""What is run. It imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Configuration:
    model: str
    target: str
    precision: str
    draws: int = 4
    """Faults of each sort that fits the model. There are three times as many healthy runs."""
    peer: bool = False
    """Whether ExecuTorch's debugger for the target sees these runs too."""

    def __str__(self) -> str:
        return f"{self.model}.{self.target}.{self.precision}"


# The HTP emulator needs seconds for a transformer layer, so that gets fewer draws.
TUNING = (
    Configuration("resnet", "xnnpack", "int8", peer=True),
    Configuration("resnet", "xnnpack", "fp32"),
    Configuration("resnet", "xnnpack", "fp16"),
    Configuration("resnet", "tosa", "int8"),
    Configuration("resnet", "tosa", "fp32"),
    Configuration("resnet", "qnn", "int8", peer=True),
    Configuration("resnet", "qnn", "fp16"),
    Configuration("resnet-avg", "neutron-ir", "int8", draws=6),
    Configuration("masked", "xnnpack", "fp32"),
    Configuration("masked", "xnnpack", "fp16"),
    Configuration("masked", "tosa", "fp32"),
    Configuration("minilm", "xnnpack", "fp32"),
    Configuration("minilm", "xnnpack", "fp16"),
    Configuration("minilm", "tosa", "fp32"),
    Configuration("minilm", "qnn", "fp16", draws=3),
)
"""Tolerances may be set by these."""
HELD_OUT = (
    Configuration("bottlenecks", "xnnpack", "int8"),
    Configuration("bottlenecks", "xnnpack", "fp16"),
    Configuration("bottlenecks", "tosa", "int8"),
    Configuration("bottlenecks", "tosa", "fp32"),
    Configuration("bottlenecks", "qnn", "int8"),
    Configuration("bottlenecks", "qnn", "fp16"),
    Configuration("vit", "xnnpack", "int8", peer=True),
    Configuration("vit", "xnnpack", "fp32"),
    Configuration("vit", "xnnpack", "fp16"),
    Configuration("vit", "tosa", "int8"),
    Configuration("vit", "qnn", "int8", draws=2),
)
"""These only measure."""
FULL = TUNING + HELD_OUT
TINY = (
    Configuration("tiny", "xnnpack", "int8", draws=1, peer=True),
    Configuration("tiny", "tosa", "int8", draws=1),
    Configuration("tiny", "tosa", "fp32", draws=1),
    Configuration("tiny", "qnn", "int8", draws=1, peer=True),
    Configuration("tiny", "neutron-ir", "int8", draws=1),
)
