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
FULL = (
    Configuration("resnet", "xnnpack", "int8", peer=True),
    Configuration("resnet", "xnnpack", "fp32"),
    Configuration("resnet", "xnnpack", "fp16"),
    Configuration("resnet", "tosa", "int8"),
    Configuration("resnet", "tosa", "fp32"),
    Configuration("resnet", "qnn", "int8", peer=True),
    Configuration("resnet", "qnn", "fp16"),
    Configuration("resnet-avg", "neutron-ir", "int8", draws=6),
    Configuration("vit", "xnnpack", "int8", peer=True),
    Configuration("vit", "tosa", "int8"),
    Configuration("vit", "qnn", "int8", draws=2),
    Configuration("minilm", "xnnpack", "fp32"),
    Configuration("minilm", "xnnpack", "fp16"),
    Configuration("minilm", "tosa", "fp32"),
    Configuration("minilm", "qnn", "fp16", draws=3),
)
TINY = (
    Configuration("tiny", "xnnpack", "int8", draws=1, peer=True),
    Configuration("tiny", "tosa", "int8", draws=1),
    Configuration("tiny", "tosa", "fp32", draws=1),
    Configuration("tiny", "qnn", "int8", draws=1, peer=True),
    Configuration("tiny", "neutron-ir", "int8", draws=1),
)
