"""All that a backend needs of opdrift. It is provisional: a later release may change it. See docs/backends.md.

Each name is loaded on first use. Those from `engine` import torch, so a package's `Target` must do without them.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opdrift.bundle.manifests import Artifacts, artifacts_at
    from opdrift.core import children
    from opdrift.core.errors import BackendFailed, BadInput, DeviceFailed, one_line
    from opdrift.core.isolation import cause_of_death
    from opdrift.core.recipe import Recipe
    from opdrift.core.report import Gap, Operator, Source
    from opdrift.core.targets import DEVICE_OPTION, CommandLine, Option, Target, VendorBuild, find, install_command
    from opdrift.engine.execute import etdump
    from opdrift.engine.graph import operators
    from opdrift.engine.graph.ir import Graph, Sample, TensorSpec
    from opdrift.engine.graph.layout import Layout
    from opdrift.engine.graph.quantization import Grid
    from opdrift.engine.hooks import hooked, locate
    from opdrift.engine.protocol import (
        Arithmetic,
        Backend,
        Choice,
        Compiler,
        Device,
        Dump,
        DumpingBackend,
        Place,
        Run,
        Runner,
        Script,
    )
    from opdrift.engine.record import provenance
    from opdrift.engine.record.data import Exposed, Interior, OnCompiled, Partition, Recording, Site, Tap
    from opdrift.engine.record.pte import LoadedMethod, pte_of
    from opdrift.engine.record.snapshot import spec_of
    from opdrift.render.terminal import say

# fmt: off
__all__ = [
    "DEVICE_OPTION", "Arithmetic", "Artifacts", "Backend", "BackendFailed", "BadInput", "Choice", "CommandLine",
    "Compiler", "Device", "DeviceFailed", "Dump", "DumpingBackend", "Exposed", "Gap", "Graph", "Grid", "Interior",
    "Layout", "LoadedMethod", "OnCompiled", "Operator", "Option", "Partition", "Place", "Recipe", "Recording", "Run",
    "Runner", "Sample", "Script", "Site", "Source", "Tap", "Target", "TensorSpec", "VendorBuild", "artifacts_at",
    "cause_of_death", "children", "etdump", "find", "hooked", "install_command", "locate", "one_line", "operators",
    "provenance", "pte_of", "say", "spec_of",
]
# fmt: on

_HOMES = {
    "core": "children",
    "core.errors": "BackendFailed BadInput DeviceFailed one_line",
    "core.isolation": "cause_of_death",
    "core.recipe": "Recipe",
    "core.report": "Gap Operator Source",
    "core.targets": "DEVICE_OPTION CommandLine Option Target VendorBuild find install_command",
    "bundle.manifests": "Artifacts artifacts_at",
    "render.terminal": "say",
    "engine.protocol": "Arithmetic Backend Choice Compiler Device Dump DumpingBackend Place Run Runner Script",
    "engine.hooks": "hooked locate",
    "engine.graph.ir": "Graph Sample TensorSpec",
    "engine.graph.layout": "Layout",
    "engine.graph.quantization": "Grid",
    "engine.graph": "operators",
    "engine.execute": "etdump",
    "engine.record": "provenance",
    "engine.record.snapshot": "spec_of",
    "engine.record.data": "Exposed Interior OnCompiled Partition Recording Site Tap",
    "engine.record.pte": "LoadedMethod pte_of",
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names.split():
            module = importlib.import_module(f"opdrift.{home}")
            return getattr(module, name, None) or importlib.import_module(f"{module.__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
