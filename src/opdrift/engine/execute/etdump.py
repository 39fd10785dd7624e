"""Runs a .pte with its tensors dumped, and reads such a dump through ExecuTorch's own reader."""

import math
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from executorch.exir.tensor import get_scalar_type

from opdrift.core.errors import BadInput

ETDUMP = "etdump.etdp"
BUFFER = "debug_output.bin"
UNLOGGED = (torch.float16, torch.bfloat16)
"""The runtime has no entry for these types. It stops in the middle of such a tensor, which spoils the whole dump."""
# The runtime starts each tensor of the debug buffer at a multiple of this.
_ALIGNMENT = 64
_PULL_AGAIN = "Pull it again, or run the sample again."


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
    """One inference on this machine's runtime, which leaves its dump in the folder. A dump cannot hold a second one."""
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(pte, enable_etdump=True, debug_buffer_size=size)
    outputs = list(
        program.load_method(min(program.method_names)).execute(
            [v.clone() if isinstance(v, torch.Tensor) else v for v in inputs]
        )
    )
    program.write_etdump_result_to_file(str(folder / ETDUMP), str(folder / BUFFER))
    return outputs


def read(folder: Path) -> dict[int, Logged]:
    """The dump by instruction."""
    blocks = _parsed(_content(folder / ETDUMP), folder / ETDUMP).run_data
    runs = [[event.debug_event for event in block.events or () if event.debug_event] for block in blocks]
    runs = [events for events in runs if any(event.instruction_id >= 0 for event in events)]
    if not runs:
        raise BadInput(
            f"{folder / ETDUMP}: holds no tensors. Run with --dump_intermediate_outputs, "
            "on a runner that was built with ExecuTorch's event tracer."
        )
    if len(runs) > 1:
        raise BadInput(f"{folder / ETDUMP}: holds {len(runs)} inferences. Call the runner once for each sample.")
    buffer = bytearray(_content(folder / BUFFER))
    logged: dict[int, Logged] = defaultdict(Logged)
    for event in runs[0]:
        entry = event.debug_entry
        if entry.output and entry.output.bool_val:
            continue  # the model's outputs, logged once more under the first instruction
        tensor = _tensor(entry.tensor, buffer, folder / BUFFER) if entry.tensor else None
        if not event.delegate_debug_id_str:
            logged[event.instruction_id].values.append(tensor)
        elif tensor is not None:
            logged[event.instruction_id].inside.setdefault(event.delegate_debug_id_str, tensor)
    return dict(logged)


def outputs(content: bytes, buffer: bytes, file: Path) -> list[torch.Tensor | None]:
    """The program's outputs in the last inference of a dump. A dump that only profiles has none."""
    memory, found = bytearray(buffer), list[Any]()
    for block in _parsed(content, file).run_data:
        entries = (event.debug_event.debug_entry for event in block.events or () if event.debug_event)
        found = [entry for entry in entries if entry.output and entry.output.bool_val] or found
    return [_tensor(entry.tensor, memory, file) if entry.tensor else None for entry in found]


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise BadInput(f"{file}: cannot be read: {error.strerror}. {_PULL_AGAIN}") from None


def _parsed(content: bytes, file: Path) -> Any:
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    # The file starts with its size. ExecuTorch's reader would read past the end of a cut one.
    size = int.from_bytes(content[:4], "little") + 4
    if len(content) >= 12 and content[8:10] != b"ED":
        raise BadInput(f"{file}: is not an ETDump. Give the file that the runner wrote to --etdump_path.")
    if len(content) < max(size, 12):
        raise BadInput(f"{file}: is cut short, after {len(content):,} bytes. {_PULL_AGAIN}")
    try:
        return deserialize_from_etdump_flatcc(content)
    except (subprocess.CalledProcessError, ValueError, TypeError, KeyError, FileNotFoundError):
        raise BadInput(f"{file}: is damaged. {_PULL_AGAIN}") from None


def _tensor(entry: Any, buffer: bytearray, file: Path) -> torch.Tensor:
    dtype, count = get_scalar_type(entry.scalar_type), math.prod(entry.sizes)
    if not count:
        return torch.empty(entry.sizes, dtype=dtype)
    if (end := (entry.offset or 0) + count * dtype.itemsize) > len(buffer):
        raise BadInput(
            f"{file}: is cut short: it has {len(buffer):,} bytes, and a tensor ends at {end:,}. {_PULL_AGAIN}"
        )
    flat = torch.frombuffer(buffer, dtype=dtype, count=count, offset=entry.offset or 0)
    dense = 1 + sum((size - 1) * stride for size, stride in zip(entry.sizes, entry.strides, strict=False)) == count
    return flat.as_strided(entry.sizes, entry.strides) if dense and entry.strides else flat.view(entry.sizes)
