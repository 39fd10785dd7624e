"""A runner for a backend whose runtime must not start in a process that forks later, as Vulkan's and Core ML's.

Its arguments are the placeholders {pte}, {method}, {calls} and {output_dir}.
"""

import struct
import sys
from pathlib import Path
from typing import Any

import torch

from opdrift.core.board import Port
from opdrift.engine.execute import encoding, pte_file
from opdrift.engine.execute.encoding import RawOutput
from opdrift.engine.execute.serving import ServedProgram

_NUMBERS = {"Int": "<q", "Double": "<d", "Bool": "<?"}


def _value(file: Path, port: Port) -> Any:
    content = file.read_bytes()
    if port.shape is None:
        return struct.unpack(_NUMBERS[port.dtype], content)[0] if port.dtype in _NUMBERS else None
    return encoding.decoded(RawOutput(torch.tensor(bytearray(content), dtype=torch.uint8)), port, port.shape)


def main(pte: str, method: str, calls: str, folder: str) -> None:
    content, data = Path(pte).read_bytes(), [file.read_bytes() for file in sorted(Path(pte).parent.glob("*.ptd"))]
    program, exchange = ServedProgram(content, data, {}, apart=True), pte_file.exchange_of(content, method)
    for call in sorted(Path(calls).iterdir()):
        outputs = program(method, list(map(_value, sorted(call.iterdir()), exchange.inputs)))
    for number, (output, port) in enumerate(zip(outputs, exchange.outputs, strict=True)):
        if port.shape is not None:
            Path(folder, f"out-{number}.bin").write_bytes(encoding.raw(output, port))


if __name__ == "__main__":
    main(*sys.argv[1:])
