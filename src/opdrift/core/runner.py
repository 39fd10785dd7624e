"""The command of --runner, which takes a sample's files and writes its outputs: the user's own, or a built-in one."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import ClassVar, NoReturn

from opdrift.core import children
from opdrift.core.children import cause_of_death
from opdrift.core.errors import BadInput
from opdrift.core.runner_failures import failure

PLACEHOLDERS = ("pte", "bpte", "method", "sample", "inputs", "input_list", "input_dir", "calls", "output_dir")

# `${NAME}` belongs to a shell that the user started.
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_ONE_INPUT = re.compile(r"input\d+")
_SHELL_WORDS = ("&&", "||", "|", ";", ">", ">>", "<", "2>&1")
_TAIL_BYTES = 100_000
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
_GROUP, _LAUNCHER = "opdrift.runners", ("-m", "opdrift.runners")


class BuiltInRunner(ABC):
    """A runner that is given by its name and a few arguments. Packages announce them under `opdrift.runners`."""

    makes_calls: ClassVar[bool] = False
    """Whether `run` takes the folder of the placeholder {calls}, and not that of {input_dir}."""

    def __init__(self, arguments: Namespace) -> None:
        """Raises `BadInput` for what can be told without the device."""
        self.arguments = arguments

    @classmethod
    @abstractmethod
    def describe(cls, parser: ArgumentParser) -> None:
        """Add the arguments that follow its name."""

    @abstractmethod
    def run(self, pte: Path, inputs: Path, outputs: Path, options: Mapping[str, str]) -> int:
        """Run the program's first method, print the device's log, and return a status.

        One .ptd may lie beside the program. `options` are those of the target that it was lowered for.
        """


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        usage = " ".join(self.format_usage().split()[1:])
        raise BadInput(f"--runner: {message}. It takes '{usage}', or else a command of your own with {{output_dir}}.")


def built_in(words: Sequence[str]) -> BuiltInRunner:
    kind: type[BuiltInRunner] = entry_points(group=_GROUP)[words[0]].load()
    kind.describe(parser := _Parser(words[0], add_help=False))
    return kind(parser.parse_args(words[1:]))


@dataclass(frozen=True)
class RunnerCommand:
    words: tuple[str, ...]

    @staticmethod
    def parse(command: str) -> "RunnerCommand":
        """It is split before the placeholders are filled, so what they stand for stays one word."""
        try:
            runner = RunnerCommand(tuple(shlex.split(command)))
        except ValueError as error:
            raise BadInput(f"--runner: cannot be split into words ({error}). Check its quotes.") from None
        names = sorted(entry_points(group=_GROUP).names)
        if runner.words and runner.words[0] in names and not runner.placeholders:
            inputs = "{calls}" if built_in(runner.words).makes_calls else "{input_dir}"
            return RunnerCommand((sys.executable, *_LAUNCHER, "{pte}", inputs, "{output_dir}", "{}", *runner.words))
        for name in sorted(runner.placeholders):
            if name not in PLACEHOLDERS and not _ONE_INPUT.fullmatch(name):
                known = ", ".join(f"{{{known}}}" for known in (*PLACEHOLDERS, "input0"))
                raise BadInput(f"--runner: {{{name}}} is no placeholder. They are {known}.")
        if "output_dir" not in runner.placeholders:
            raise BadInput(
                "--runner: has no {output_dir}. Make the command write its outputs into that folder, "
                f"or begin with the name of a built-in runner: {', '.join(names)}."
            )
        for word in runner.words:
            if word in _SHELL_WORDS:
                raise BadInput(f"--runner: no shell reads it, so {word} would not work. Use a script, or sh -c '...'.")
        if shutil.which(program := os.path.expanduser(runner.words[0])) is None:  # noqa: PTH111 (keeps a leading ./)
            raise BadInput(f"--runner: {program} is not a program that can be run. Check its path and permissions.")
        return RunnerCommand((program, *runner.words[1:]))

    @property
    def placeholders(self) -> set[str]:
        return {name for word in self.words for name in _PLACEHOLDER.findall(word)}

    @property
    def takes_programs(self) -> bool:
        return not self.placeholders.isdisjoint(("pte", "bpte"))

    @property
    def is_built_in(self) -> bool:
        return self.words[1:3] == _LAUNCHER

    def told(self, options: Mapping[str, str]) -> "RunnerCommand":
        """A built-in runner is told the target's options."""
        own = (*self.words[:6], json.dumps(dict(options)), *self.words[7:])
        return RunnerCommand(own) if self.is_built_in else self

    @property
    def makes_calls(self) -> bool:
        """Whether it can make several calls on one loaded program."""
        return "calls" in self.placeholders

    @property
    def templates(self) -> list[str]:
        """The words, for `str.format`."""
        parts = (enumerate(_PLACEHOLDER.split(word)) for word in self.words)
        return ["".join(f"{{{p}}}" if n % 2 else re.sub(r"[{}]", r"\g<0>\g<0>", p) for n, p in each) for each in parts]

    def require_inputs(self, count: int) -> None:
        for name in self.placeholders:
            if _ONE_INPUT.fullmatch(name) and name not in map("input{}".format, range(count)):
                raise BadInput(f"--runner: there is no {{{name}}}. The model's last is {{input{count - 1}}}.")

    def run(self, values: Mapping[str, str], log: Path, seconds: float) -> str:
        """Run it to its end, and return the last that it said."""
        words = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in self.words]
        with log.open("ab", buffering=0) as stream:
            stream.write(os.fsencode(f"$ {shlex.join(words)}\n"))
            start = stream.tell()
            try:
                # A command that ends by itself may leave a server that it needs again, as adb does.
                status = children.run(words, seconds, stdout=stream, stderr=stream, start_new_session=True).returncode
            except OSError as error:
                raise failure(values["sample"], f"it could not be started: {error.strerror}.") from None
            except subprocess.TimeoutExpired:
                reason = f"it did not end within {seconds:g} s. Allow more with --timeout."
                raise failure(values["sample"], reason, _tail(log, start), "timeout") from None
        said = _tail(log, start)
        if status:
            raise failure(values["sample"], f"{cause_of_death(status)}.", said, killed=status in _KILLED)
        return said


def _tail(log: Path, start: int) -> str:
    with log.open("rb") as stream:
        stream.seek(max(start, log.stat().st_size - _TAIL_BYTES))
        return stream.read().decode(errors="replace")
