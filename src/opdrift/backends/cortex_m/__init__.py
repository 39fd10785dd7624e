"""Arm's Cortex-M, with CMSIS-NN kernels in place of a delegate."""

import re
from importlib import metadata

from opdrift.backend import Option, Target

_CPUS = ("m0", "m0plus", "m3", "m4", "m7", "m23", "m33", "m35p", "m55", "m85")


def _lacks() -> str | None:
    if tuple(map(int, re.findall(r"\d+", metadata.version("executorch"))[:2])) < (1, 6):
        return "it needs ExecuTorch 1.6 or later. With this release, check your own export script with `opdrift run`."
    return None


TARGETS = (
    Target(
        name="cortex-m",
        precisions=("int8",),
        executed_on="ExecuTorch runtime with Cortex-M's Python kernels",
        backend="opdrift.backends.cortex_m.backend:CortexMBackend",
        lacks=_lacks,
        kernels="cortex_m",
        options=(Option("cpu", "cortex-m: the core, from m0 to m85 (default: m55)", "m55", _CPUS),),
    ),
)
