"""What the hooks keep of one partition's compilation: the Arm backends' `Interior.detail`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opdrift.backends.arm.flatbuffer import TosaOperator
from opdrift.recording.data import Partition


@dataclass(frozen=True)
class Emission:
    """A computing TOSA operator, and the node after Arm's passes that emitted it."""

    operator: TosaOperator
    origin: tuple[str, ...]
    """The ids of the exported operators that it was made of, its own first."""
    aten_info: Mapping[str, Any]
    torch_info: Mapping[str, Any]
    """These two are the fields of Arm's debug record."""


@dataclass(frozen=True)
class Compiled:
    tosa: bytes
    tag: str
    """The partitioner's name for the partition."""
    specification: str
    emissions: tuple[Emission, ...] = ()
    vela_files: Mapping[str, bytes] = field(default_factory=dict)
    """By suffix."""


def compiled(partition: Partition) -> Compiled:
    if partition.interior is None:
        raise RuntimeError(f"this release of ExecuTorch does not show the TOSA behind partition {partition.index}")
    detail: Compiled = partition.interior.detail
    return detail
