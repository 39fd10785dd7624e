"""Hooks on the ExecuTorch runtime. They wait for the script to import it, since loading it registers kernels."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from opdrift.engine.hooks import hooked, if_there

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

        def hook() -> None:
            for path, wrapper in wrappers.items():
                hooks.enter_context(if_there(hooked(path, wrapper)))

        if BINDINGS in sys.modules:
            hook()
        else:
            sys.meta_path.insert(0, finder := _AfterImport(BINDINGS, hook))
            hooks.callback(sys.meta_path.remove, finder)
        yield


class _AfterImport:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._looking = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._looking:
            return None
        self._looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._looking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: Any) -> None:
                execute(module)
                self._then()

            spec.loader.exec_module = execute_and_hook
        return spec
