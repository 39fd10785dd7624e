"""Hooks on the ExecuTorch runtime. They wait for the script to import it, since loading it registers kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from opdrift.engine.hooks import hooked, once_imported

BINDINGS = "executorch.extension.pybindings.portable_lib"
METHOD_CALL = f"{BINDINGS}:ExecuTorchMethod.__call__"
RUN_METHOD = f"{BINDINGS}:ExecuTorchModule.run_method"
FORWARD = f"{BINDINGS}:ExecuTorchModule.forward"
MODULE_CALL = f"{BINDINGS}:ExecuTorchModule.__call__"


@contextmanager
def watching(ran: Callable[[str, Sequence[Any]], None]) -> Iterator[None]:
    """Report each run's method and inputs."""

    def listed(inputs: Any) -> Sequence[Any]:
        return inputs if isinstance(inputs, tuple | list) else [inputs]

    def method_call(original: Any, method: Any, inputs: Any = (), *args: Any, **kwargs: Any) -> Any:
        ran(method.method_meta().name(), listed(inputs))
        return original(method, inputs, *args, **kwargs)

    def run_method(original: Any, module: Any, method_name: str, inputs: Any = (), *args: Any, **kwargs: Any) -> Any:
        ran(method_name, listed(inputs))
        return original(module, method_name, inputs, *args, **kwargs)

    def forward(original: Any, module: Any, inputs: Any = (), *args: Any, **kwargs: Any) -> Any:
        ran("forward", listed(inputs))
        return original(module, inputs, *args, **kwargs)

    wrappers: dict[str, Any] = {
        METHOD_CALL: method_call,
        RUN_METHOD: run_method,
        FORWARD: forward,
        MODULE_CALL: forward,
    }
    with ExitStack() as hooks:
        for path, wrapper in wrappers.items():
            hooks.enter_context(once_imported(BINDINGS, partial(hooked, path, wrapper)))
        yield
