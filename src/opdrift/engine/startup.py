"""Imports ExecuTorch in less time than a plain import takes, and keeps Python's collector from idle work."""

import ctypes
import functools
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import yaml

from opdrift.core import machine
from opdrift.engine.hooks import hooked, if_there, once_imported

LOAD_YAML = "ruamel.yaml:YAML.load"
BINDINGS = "executorch.extension.pybindings.portable_lib"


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


def runtime_within_quota() -> AbstractContextManager[None]:
    """The runtime starts a thread for each core of the machine, whatever a container may use."""

    @contextmanager
    def limited() -> Iterator[None]:
        runtime_threads(machine.cores())
        yield

    return once_imported(BINDINGS, limited)


def runtime_threads(count: int) -> None:
    """No program may be loaded."""
    if count < (os.cpu_count() or 1) and hasattr(runtime := sys.modules.get(BINDINGS), "_unsafe_reset_threadpool"):
        runtime._unsafe_reset_threadpool(count)  # type: ignore[union-attr]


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


def release_memory() -> None:
    """Hand back what has been freed. glibc keeps it otherwise: gigabytes, after a large model's lowering."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
