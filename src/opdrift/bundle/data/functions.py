"""The function that `--measure` names in a file of the user's."""

import sys
import types
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from opdrift.core.backports import chdir
from opdrift.core.errors import BadInput, one_line


class FileFunction:
    """It pickles as its file and name, so the worker loads it anew."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self.__name__ = path.resolve(), name
        self.__wrapped__ = _loaded(path, name)

    @staticmethod
    def of(given: str) -> "FileFunction":
        file, _, name = given.rpartition(":")
        if not (file and name.isidentifier()):
            raise BadInput(f"--measure {given}: names no function. Give it as FILE.py:FUNCTION.")
        return FileFunction(Path(file), name)

    def __call__(self, *sides: Any, **keywords: Any) -> Any:
        # What the user's code prints must not end up in the output of --json.
        with redirect_stdout(sys.stderr):
            return self.__wrapped__(*sides, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileFunction, (self._path, self.__name__)


def _loaded(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise BadInput(f"{path}: no such file for --measure. Check the path.")
    module = sys.modules["opdrift_measure"] = types.ModuleType("opdrift_measure")
    module.__file__ = str(path.resolve())
    neighbours = str(path.resolve().parent)
    sys.path.insert(0, neighbours)
    try:
        with redirect_stdout(sys.stderr), chdir("."):
            exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise BadInput(f"{path}: cannot be run ({one_line(error)}). Check that `python {path}` works.") from None
    finally:
        sys.path.remove(neighbours)
    if not callable(function := getattr(module, name, None)):
        raise BadInput(f"{path}: defines no function {name}. Name one of `(target, pytorch)`.")
    found: Callable[..., Any] = function
    return found
