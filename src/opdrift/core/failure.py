"""What a failure in the worker tells: whose code raised, and on which lines of the model."""

import linecache
import re
import sys
import traceback
from dataclasses import dataclass

from opdrift.core.errors import BackendFailed, chain_of, one_line
from opdrift.core.report import Source

# What opdrift computes with. An exception in these is the fault of whoever called them.
_TOOLS = sys.stdlib_module_names | {"torch", "numpy", "safetensors", "msgspec", "yaml", "PIL", "sympy"}
# The parts of torch that trace or run the model.
_TRACING = ("torch.export", "torch._export", "torch._dynamo", "torch.fx", "torch._ops", "torch.nn.modules.module")
_LOWERING = frozenset({"opdrift", "executorch", "torchao"})
_CLUE = "opdrift_clue"
_QUOTED = re.compile(r'File "(.+)", line (\d+), in (\S+)')


@dataclass(frozen=True)
class Clue:
    """Where to look first, after a failure that a plain lowering and run has too."""

    method: str
    ids: tuple[str, ...]
    """The operators that the failing code was working on, if that is known."""

    def attach(self, error: BaseException) -> None:
        vars(error)[_CLUE] = self


@dataclass(frozen=True)
class Failure:
    reason: str
    internal: bool = False
    """Whether opdrift's own code is at fault."""
    lines: tuple[Source, ...] = ()
    """The innermost line of the user's code that was running, if any."""
    timed_out: bool = False
    killed: bool = False
    """Whether the process was ended from outside."""
    clue: Clue | None = None

    @staticmethod
    def of(error: BaseException) -> "Failure":
        chain = chain_of(error)
        frames = [
            (str(frame.f_globals.get("__name__", "")), frame.f_code.co_filename, line, frame.f_code.co_name)
            for each in chain
            for frame, line in traceback.walk_tb(each.__traceback__)
        ]
        callers = [name for name, *_ in frames if _package(name) not in _TOOLS or name.startswith(_TRACING)]
        excused = any(isinstance(each, BackendFailed | MemoryError) for each in chain)
        internal = not excused and bool(callers) and _package(callers[-1]) == "opdrift"
        places = [place for name, *place in frames if name and _package(name) not in _TOOLS | _LOWERING]
        # A guard is checked once tracing is over, so torch quotes the stack in its message.
        quoted = [place for place in _QUOTED.findall(str(error)) if not re.search("/(torch|opdrift)/", place[0])]
        lines = [_source(*place) for place in places or quoted]
        innermost = tuple([line for line in lines if line.text][-1:])
        return Failure(one_line(error), internal, innermost, clue=vars(error).get(_CLUE))


def _package(module: str) -> str:
    return module.partition(".")[0]


def _source(file: object, line: object, function: object) -> Source:
    number = int(str(line))
    return Source(str(file), number, str(function), linecache.getline(str(file), number).strip())
