"""The outputs of one run in a serial log: exact from its ETDump, or else as they were printed."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from opdrift.bundle.data.serial_log import RESOLUTION, LoggedRun
from opdrift.core.board import Exchange
from opdrift.core.errors import BadInput
from opdrift.engine.execute import etdump
from opdrift.engine.execute.encoding import RawOutput
from opdrift.engine.graph.ir import as_bytes

EXACTLY = "Build the runner with ETDump and -DET_DUMP_OUTPUTS=ON, which logs every output exactly."
_PRINTED = ("float32", "int32", "int8", "bool")


def outputs(run: LoggedRun, file: Path, exchange: Exchange) -> dict[int, RawOutput]:
    dumped = etdump.outputs(run.etdump, run.debug_buffer, file) if run.etdump and run.debug_buffer else []
    found = {}
    for number in exchange.written:
        own, port = number + exchange.leading, exchange.outputs[number]
        if own < len(dumped) and (tensor := dumped[own]) is not None:
            found[number] = replace(RawOutput.of(tensor), file=file, logged=True)
            continue
        printed, count = run.printed.get(own), math.prod(port.shape or ())
        if printed is None and count and port.dtype not in _PRINTED:
            raise BadInput(f"{file}: Arm's runner prints no {port.dtype}, the type of output {number}. {EXACTLY}")
        values = printed.values if printed else ()
        if len(values) != count and not (printed and port.dynamic):
            raise BadInput(
                f"{file}: has {len(values):,} values of output {number}, which is {port} and takes {count:,}. "
                "Check that the log is whole, and that it comes from this model."
            )
        tensor = torch.tensor(values, dtype=torch.float64).to(getattr(torch, printed.dtype if printed else port.dtype))
        found[number] = RawOutput(
            as_bytes(tensor), tensor.dtype, None, file, RESOLUTION * tensor.is_floating_point(), True
        )
    return found
