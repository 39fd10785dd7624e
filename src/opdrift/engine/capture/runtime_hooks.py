"""Hooks on the ExecuTorch runtime. They wait for the script to import it, since loading it registers kernels."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from opdrift.core.backports import file_digest
from opdrift.engine.hooks import hooked, once_imported
from opdrift.engine.startup import BINDINGS

LOADERS = tuple(
    f"{BINDINGS}:{name}{source}"
    for name in ("_load_program", "_load_for_executorch")
    for source in ("", "_from_buffer")
)
LOAD_METHOD = f"{BINDINGS}:ExecuTorchProgram.load_method"
METHOD_CALLS = tuple(f"{BINDINGS}:ExecuTorchMethod.{name}" for name in ("__call__", "call", "set_inputs"))
RUN_METHOD = f"{BINDINGS}:ExecuTorchModule.run_method"
FORWARD = f"{BINDINGS}:ExecuTorchModule.forward"
MODULE_CALL = f"{BINDINGS}:ExecuTorchModule.__call__"


@dataclass(frozen=True)
class Load:
    """One loading of a .pte. The calls on it share its buffers."""

    number: int
    digest: str | None = None
    """Of the .pte; None if it was loaded unseen."""
    data: bytes | None = None
    """The .ptd that it was loaded with."""


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextmanager
def watching(ran: Callable[[Load, bool, str, Sequence[Any]], None]) -> Iterator[None]:
    """Report each run: its load, whether each method has memory of its own there, its method and its inputs."""
    loads, numbers = WeakKeyDictionary[Any, Load](), itertools.count()

    def load_of(loaded: Any) -> Load:
        return loads.get(loaded) or loads.setdefault(loaded, Load(next(numbers)))

    def listed(inputs: Any) -> Sequence[Any]:
        return inputs if isinstance(inputs, tuple | list) else [inputs]

    def loader(original: Any, *args: Any, **kwargs: Any) -> Any:
        loaded, source = original(*args, **kwargs), next(iter((*args, *kwargs.values())))
        with suppress(OSError, TypeError):
            data = args[1] if args[1:] else kwargs.get("data_path") or kwargs.get("data_map_buffer")
            data = Path(data).read_bytes() if isinstance(data, str) else data if isinstance(data, bytes) else None
            if isinstance(source, str):
                with Path(source).open("rb") as file:
                    loads[loaded] = Load(next(numbers), file_digest(file, hashlib.sha256()), data)
            else:
                loads[loaded] = Load(next(numbers), digest_of(source), data)
        return loaded

    def load_method(original: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        loads[method := original(program, *args, **kwargs)] = load_of(program)
        return method

    def method_call(original: Any, method: Any, inputs: Any = (), *args: Any, **kwargs: Any) -> Any:
        ran(load_of(method), False, method.method_meta().name(), listed(inputs))
        return original(method, inputs, *args, **kwargs)

    def run_method(original: Any, module: Any, method_name: str, inputs: Any = (), *args: Any, **kwargs: Any) -> Any:
        ran(load_of(module), True, method_name, listed(inputs))
        return original(module, method_name, inputs, *args, **kwargs)

    def forward(original: Any, module: Any, inputs: Any = (), *args: Any, **kwargs: Any) -> Any:
        ran(load_of(module), True, "forward", listed(inputs))
        return original(module, inputs, *args, **kwargs)

    wrappers: dict[str, Any] = {
        LOAD_METHOD: load_method,
        RUN_METHOD: run_method,
        FORWARD: forward,
        MODULE_CALL: forward,
    }
    wrappers |= dict.fromkeys(LOADERS, loader) | dict.fromkeys(METHOD_CALLS, method_call)
    with ExitStack() as hooks:
        for path, wrapper in wrappers.items():
            hooks.enter_context(once_imported(BINDINGS, partial(hooked, path, wrapper)))
        yield
