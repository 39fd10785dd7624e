"""In-memory hooks on other packages' functions. Nothing on disk is patched."""

import functools
import importlib
import importlib.util
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

Wrapper = Callable[..., Any]
"""Called with the original function, then with that function's own arguments."""


class HookMoved(Exception):
    """This release of the package does not have the hooked name, or gives it other parameters."""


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
    named = _named_by(wrapper, original, path)

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        if kwargs:  # by position, so that a parameter's new name does not matter
            args += tuple(map(kwargs.pop, itertools.takewhile(kwargs.__contains__, named[len(args) :])))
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


def _named_by(wrapper: Wrapper, original: Any, path: str) -> list[str]:
    """The original's names for the parameters that the wrapper spells out. It must take all that the original does."""
    try:
        own, theirs = inspect.signature(wrapper), inspect.signature(original).parameters.values()
    except (TypeError, ValueError):  # a native function
        return []
    positional = [each.name for each in theirs if each.kind <= each.POSITIONAL_OR_KEYWORD]
    bind = own.bind_partial if any(each.kind == each.VAR_POSITIONAL for each in theirs) else own.bind
    try:
        bind(original, *positional, **{each.name: None for each in theirs if each.kind == each.KEYWORD_ONLY})
    except TypeError:
        raise HookMoved(path) from None
    return positional[: max(0, sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in own.parameters.values()) - 1)]


_DETOUR = """
def enclosing({cells}):
    def detour(*args, opdrift_route, **kwargs):
        [{cells}]  # a function's code must have as many cells as its closure
        return opdrift_route(*args, **kwargs)
    return detour
"""


@contextmanager
def hooked_everywhere(path: str, wrapper: Wrapper) -> Iterator[None]:
    """Like `hooked`, but also for callers that have imported the function by its name. Its code is exchanged."""
    function = getattr(*locate(path))
    code, keywords, attributes = function.__code__, function.__kwdefaults__, dict(vars(function))
    original: Any = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = keywords
    original.__signature__ = function.__signature__ = inspect.signature(function)
    made: dict[str, Any] = {}
    exec(compile(_DETOUR.format(cells=", ".join(code.co_freevars)), "<opdrift>", "exec"), made)
    function.__code__ = made["enclosing"](*code.co_freevars).__code__
    function.__kwdefaults__ = {"opdrift_route": functools.partial(wrapper, original)}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__, function.__dict__ = code, keywords, attributes


@contextmanager
def once_imported(module: str, hook: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Set an optional hook if someone else imports the module. Importing it here could change what their code does."""
    with ExitStack() as hooks:
        if module in sys.modules:
            hooks.enter_context(if_there(hook()))
        else:
            sys.meta_path.insert(0, finder := _AfterImport(module, lambda: hooks.enter_context(if_there(hook()))))
            hooks.callback(sys.meta_path.remove, finder)
        yield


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


class _AfterImport:
    def __init__(self, name: str, then: Callable[[], object]) -> None:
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
