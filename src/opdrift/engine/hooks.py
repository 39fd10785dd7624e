"""In-memory hooks on other packages' functions. Nothing on disk is patched."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

Wrapper = Callable[..., Any]
"""Called with the original function, then with that function's own arguments."""


class HookMoved(Exception):
    """This release of the package does not have the hooked name."""


def locate(path: str) -> tuple[Any, str]:
    """The owner and name of `package.module:Class.attribute`."""
    module, _, dotted = path.partition(":")
    *owners, name = dotted.split(".")
    try:
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        getattr(owner, name)
    except (ImportError, AttributeError):
        raise HookMoved(path) from None
    return owner, name


@contextmanager
def hooked(path: str, wrapper: Wrapper) -> Iterator[None]:
    """Route calls of the function or method at `path` through the wrapper."""
    owner, name = locate(path)
    own = vars(owner).get(name)
    original = getattr(owner, name)

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    setattr(owner, name, staticmethod(routed) if static else routed)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextmanager
def if_there(hook: AbstractContextManager[Any]) -> Iterator[None]:
    """Set a hook that the work can do without."""
    with ExitStack() as hooks:
        with suppress(HookMoved):
            hooks.enter_context(hook)
        yield


def family(kind: Any) -> Iterator[type]:
    """A class and all that have been derived from it so far."""
    yield kind
    for child in kind.__subclasses__():
        yield from family(child)
