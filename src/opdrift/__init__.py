"""A numerical debugger for ExecuTorch.

Public are the names exported here, `opdrift.comparators` and, provisionally, `opdrift.backend`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opdrift.api import apply_recipe, capture, check
    from opdrift.bundle import load
    from opdrift.core.errors import BadInput
    from opdrift.core.report import Finding, Report

__all__ = ["BadInput", "Finding", "Report", "apply_recipe", "capture", "check", "load"]

# Every pytest run imports this package for its plugin, so each name is loaded on first use.
_HOMES = {
    "BadInput": "core.errors",
    "Finding": "core.report",
    "Report": "core.report",
    "apply_recipe": "api",
    "capture": "api",
    "check": "api",
    "load": "bundle",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
