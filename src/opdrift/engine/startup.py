"""Imports ExecuTorch in less time than a plain import takes, and keeps Python's collector from idle work."""

import functools
import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from opdrift.core import machine
from opdrift.engine.hooks import hooked, if_there

LOAD_YAML = "ruamel.yaml:YAML.load"


@functools.cache
def import_executorch() -> None:
    """Its table of edge operators takes a third of the import in a pure-Python parser, and no time in PyYAML's."""
    with collector_paused(), if_there(hooked(LOAD_YAML, load_quickly)):
        importlib.import_module("executorch.exir")
        gc.freeze()  # no later collection needs to walk the modules' objects


@functools.cache
def held_threads() -> int:
    """Keep this process to one thread, since OpenMP's do not survive a fork. Returns how many a job may use."""
    import torch

    usual = min(torch.get_num_threads(), machine.cores())
    torch.set_num_threads(1)
    return usual


def load_quickly(original: Any, parser: Any, stream: Any) -> Any:
    if parser.typ != ["safe"] or not hasattr(yaml, "CSafeLoader"):
        return original(parser, stream)
    return yaml.load(stream, yaml.CSafeLoader)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing and tracing make millions of objects, which the collector would walk again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
