"""Intel's OpenVINO, on the ExecuTorch runtime."""

import shlex
import sys
from importlib.util import find_spec

from opdrift.backend import Target

_PACKAGES = ("openvino", "nncf", "pydot", "pyparsing")
_SATURATION = (
    "The result holds for CPUs like this one. On x86 CPUs without VNNI instructions, OpenVINO's 8-bit layers can "
    "overflow, unless their weights have 7 bits: --set '7bit:*'."
)


def _lacks() -> str | None:
    """No extra can install these, since it would bring their telemetry package too."""
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", "--no-deps", *missing])
        return f"it needs {', '.join(missing)}. This installs that without Intel's telemetry: {command}"
    return None


TARGETS = (
    Target(
        name="openvino",
        precisions=("fp32", "int8"),
        executed_on="ExecuTorch runtime with OpenVINO, on the CPU",
        backend="opdrift.backends.openvino.backend:OpenvinoBackend",
        packages=("openvino", "nncf"),
        lacks=_lacks,
        delegate="OpenvinoBackend",
        opaque=True,
        caveats=(("int8", _SATURATION),),
    ),
)
