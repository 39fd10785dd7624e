"""Arm's Cortex-M, with CMSIS-NN kernels in place of a delegate."""

from opdrift.backend import Option, Target

_CPUS = ("m0", "m0plus", "m3", "m4", "m7", "m23", "m33", "m35p", "m55", "m85")

TARGETS = (
    Target(
        name="cortex-m",
        precisions=("int8",),
        executed_on="ExecuTorch runtime with Cortex-M's Python kernels",
        backend="opdrift.backends.cortex_m.backend:CortexMBackend",
        options=(Option("cpu", "cortex-m: the core, from m0 to m85 (default: m55)", "m55", _CPUS),),
    ),
)
