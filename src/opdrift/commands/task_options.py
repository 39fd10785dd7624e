"""The flags for a task's own measures."""

import argparse
import sys
import types
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Any

from opdrift.commands import options
from opdrift.errors import BadInput, one_line
from opdrift.task import Task


def add(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the task's own measures", "They are reported, and do not decide the verdict.")
    group.add_argument("--top-k", type=options.count, metavar="K", help="how often the K best classes are PyTorch's")
    group.add_argument(
        "--labels", type=Path, metavar="PATH", help="accuracy against a file of class numbers, or a folder of classes"
    )
    group.add_argument(
        "--measure", metavar="FILE.py:FUNCTION", help="the mean of function(target, pytorch) over the samples"
    )


def task(arguments: argparse.Namespace) -> Task:
    function = None if arguments.measure is None else _function(arguments.measure)
    return Task.of(arguments.top_k, arguments.labels, function, arguments.inputs)


def _function(given: str) -> Callable[..., Any]:
    file, _, name = given.rpartition(":")
    if not (file and name.isidentifier()):
        raise BadInput(f"--measure {given}: names no function. Give it as FILE.py:FUNCTION.")
    if not (path := Path(file)).is_file():
        raise BadInput(f"{path}: no such file for --measure. Check the path.")
    module = sys.modules["opdrift_measure"] = types.ModuleType("opdrift_measure")
    module.__file__ = str(path.resolve())
    neighbours = str(path.resolve().parent)
    sys.path.insert(0, neighbours)
    try:
        # What the user's code prints must not end up in the output of --json.
        with redirect_stdout(sys.stderr):
            exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise BadInput(f"{path}: cannot be run ({one_line(error)}). Check that `python {path}` works.") from None
    finally:
        sys.path.remove(neighbours)
    if not callable(function := getattr(module, name, None)):
        raise BadInput(f"{path}: defines no function {name}. Name one of `(target, pytorch)`.")

    @wraps(function)
    def quiet(*sides: Any, **keywords: Any) -> Any:
        with redirect_stdout(sys.stderr):
            return function(*sides, **keywords)

    quiet.__name__ = name
    return quiet
