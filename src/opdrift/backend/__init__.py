"""All that a backend needs of opdrift. It is provisional: a later release may change it. See docs/backends.md.

Each name is loaded on first use. Those from `engine` import torch, so a package's `Target` must do without them.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opdrift.core import children
    from opdrift.core.errors import BackendFailed, BadInput, DeviceFailed
    from opdrift.core.report import Gap
    from opdrift.core.targets import Option, Target
    from opdrift.engine.execute import etdump
    from opdrift.engine.graph import operators
    from opdrift.engine.graph.ir import TensorSpec
    from opdrift.engine.graph.layout import Layout
    from opdrift.engine.graph.quantization import Grid
    from opdrift.engine.hooks import hooked
    from opdrift.engine.protocol import Arithmetic, Backend, Compiler, Device, Dump, DumpingBackend, Run, Script
    from opdrift.engine.record import provenance
    from opdrift.engine.record.data import Exposed, Interior, Tap

# fmt: off
__all__ = [
    "Arithmetic", "Backend", "BackendFailed", "BadInput", "Compiler", "Device", "DeviceFailed", "Dump",
    "DumpingBackend", "Exposed", "Gap", "Grid", "Interior", "Layout", "Option", "Run", "Script", "Tap", "Target",
    "TensorSpec", "children", "etdump", "hooked", "operators", "provenance",
]
# fmt: on

_HOMES = {
    "core": "children",
    "core.errors": "BackendFailed BadInput DeviceFailed",
    "core.report": "Gap",
    "core.targets": "Option Target",
    "engine.protocol": "Arithmetic Backend Compiler Device Dump DumpingBackend Run Script",
    "engine.hooks": "hooked",
    "engine.graph.ir": "TensorSpec",
    "engine.graph.layout": "Layout",
    "engine.graph.quantization": "Grid",
    "engine.graph": "operators",
    "engine.execute": "etdump",
    "engine.record": "provenance",
    "engine.record.data": "Exposed Interior Tap",
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names.split():
            module = importlib.import_module(f"opdrift.{home}")
            return getattr(module, name, None) or importlib.import_module(f"{module.__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
