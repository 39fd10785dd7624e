"""For a vendor's own commands, flags and messages. It imports no torch."""

from opdrift.bundle.manifests import Artifacts, artifacts_at
from opdrift.core.errors import one_line
from opdrift.core.report import Operator, Source
from opdrift.core.runner import BuiltInRunner
from opdrift.core.targets import CommandLine, VendorBuild, find, install_command
from opdrift.render.terminal import say
from opdrift.runners.adb import Adb

# fmt: off
__all__ = [
    "Adb", "Artifacts", "BuiltInRunner", "CommandLine", "Operator", "Source", "VendorBuild", "artifacts_at", "find",
    "install_command", "one_line", "say",
]
# fmt: on
