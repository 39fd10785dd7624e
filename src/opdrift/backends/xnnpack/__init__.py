"""XNNPACK, on the ExecuTorch runtime."""

import platform
from dataclasses import replace

from opdrift.backend import Option, Target
from opdrift.backends.xnnpack import qemu

_HALF_ON_X86 = (
    "On x86, XNNPACK adds up fp16 in float32. Phones add up in fp16, which is less exact and can overflow. "
    "--target xnnpack-arm64 runs their kernels."
)

_ON_HOST = Target(
    name="xnnpack",
    precisions=("fp32", "fp16", "int8"),
    executed_on="ExecuTorch runtime with XNNPACK",
    backend="opdrift.backends.xnnpack.backend:XnnpackBackend",
    extra="xnnpack",
    halves_model=True,
    delegate="XnnpackBackend",
    precision_reader="opdrift.backends.xnnpack.internals:precision_of",
    schemes=(("dynamic", "int8"), ("groupwise", "int8")),
    caveats=(("fp16", _HALF_ON_X86),) * (platform.machine() == "x86_64"),
)
TARGETS = (
    _ON_HOST,
    replace(
        _ON_HOST,
        name="xnnpack-arm64",
        executed_on="aarch64 ExecuTorch runtime with XNNPACK, under QEMU",
        backend="opdrift.backends.xnnpack.backend:Arm64Backend",
        options=(
            Option(
                "core",
                "xnnpack-arm64: the core that QEMU emulates (default: cortex-a76)",
                "cortex-a76",
                public=r"cortex-a\d+",
            ),
        ),
        lacks_to_run=qemu.lacks,
        delegate=None,
        caveats=(),
    ),
)
