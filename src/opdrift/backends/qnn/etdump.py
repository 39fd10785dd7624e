"""Runs a .pte with its tensors dumped, and reads such a dump through ExecuTorch's own reader."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from executorch.exir.tensor import get_scalar_type

ETDUMP = "etdump.etdp"
BUFFER = "debug_output.bin"
# The runtime starts each tensor of the debug buffer at a multiple of this.
_ALIGNMENT = 64


@dataclass
class Logged:
    """What one instruction of a .pte left in the dump."""

    values: list[torch.Tensor | None] = field(default_factory=list)
    """A kernel's results, or all arguments of a delegate call."""
    inside: dict[str, torch.Tensor] = field(default_factory=dict)
    """A delegate's tensors by name."""


def buffer_size(sizes: Iterable[int]) -> int:
    """Room for tensors of these sizes. With too little, the runtime aborts."""
    return _ALIGNMENT + sum(size + _ALIGNMENT for size in sizes)


def run(pte: bytes, inputs: Sequence[Any], size: int, folder: Path) -> list[Any]:
    """One inference on the emulator, which leaves its dump in the folder. A dump cannot hold a second one."""
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(pte, enable_etdump=True, debug_buffer_size=size)
    copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in inputs]
    outputs = list(program.load_method("forward").execute(copies))
    program.write_etdump_result_to_file(str(folder / ETDUMP), str(folder / BUFFER))
    return outputs


def read(folder: Path) -> dict[int, Logged]:
    """The dump by instruction."""
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    dump = deserialize_from_etdump_flatcc((folder / ETDUMP).read_bytes())
    buffer = bytearray((folder / BUFFER).read_bytes())
    logged: dict[int, Logged] = defaultdict(Logged)
    for block in dump.run_data:
        for event in (event.debug_event for event in block.events or () if event.debug_event):
            tensor = event.debug_entry.tensor and _tensor(event.debug_entry.tensor, buffer)
            if event.delegate_debug_id_str:
                logged[event.instruction_id].inside[event.delegate_debug_id_str] = tensor
            else:
                logged[event.instruction_id].values.append(tensor)
    return dict(logged)


def _tensor(entry: Any, buffer: bytearray) -> torch.Tensor:
    dtype, count = get_scalar_type(entry.scalar_type), math.prod(entry.sizes)
    if not count:
        return torch.empty(entry.sizes, dtype=dtype)
    return torch.frombuffer(buffer, dtype=dtype, count=count, offset=entry.offset).view(entry.sizes)
