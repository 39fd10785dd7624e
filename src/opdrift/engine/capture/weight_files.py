"""The .ptd files that go with a .pte are those that the script left on disk or loaded, which may not be its own."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from opdrift.core.capture_folder import Captured
from opdrift.engine.record.data import Recording
from opdrift.engine.record.recorder import Lowering

_SUFFIXES = (".pte", ".ptd")
_watching: list[dict[Path, None]] = []


class WeightFiles:
    def __init__(self, written: Mapping[Lowering, Captured]) -> None:
        self._written = written
        self._files: dict[Path, None] = {}
        """The programs and weights that the script has written, where they are now."""
        # Each call of a loaded program asks, and the files are large.
        self.loaded = lru_cache(maxsize=4)(self._loaded)

    @contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        _watching.append(self._files)
        try:
            yield
        finally:
            _watching.pop()

    def _loaded(self, makers: tuple[Lowering, ...], content: bytes) -> Sequence[Lowering]:
        """Of the lowerings that made one .pte, those that a load of it with this .ptd stands for."""
        if owners := [each for each in makers if content in _data(each).values()]:
            return owners
        if makers and (own := _data(makers[-1])):
            self._replace(makers[-1], {next(iter(own)): content})
        return makers[-1:]

    def read_back(self) -> None:
        """Once the script has ended: each .pte on disk needs its weights there too, under any name."""
        programs, weights = ([file for file in self._files if file.suffix == kind] for kind in _SUFFIXES)
        # Checkpoints of one model give one .pte, so its copies count for the last lowerings that made it.
        for lowering in (each for each in reversed(list(self._written)) if _data(each)):
            if (program := next((f for f in reversed(programs) if _holds(f, _first(lowering).pte)), None)) is None:
                continue
            programs.remove(program)
            own, there = _data(lowering), [file for file in (*program.parent.glob("*.ptd"), *weights) if file.is_file()]
            lost = [name for name, content in own.items() if not any(_holds(file, content) for file in there)]
            others = {name: next((file for file in there if file.stem == name), None) for name in lost}
            if None in others.values():
                self._written[lowering].no_weights_mark.touch()
            elif lost:
                self._replace(lowering, own | {name: file.read_bytes() for name, file in others.items() if file})

    def _replace(self, lowering: Lowering, files: Mapping[str, bytes]) -> None:
        if not (folder := self._written[lowering].weights).exists():
            folder.mkdir()
            for name, content in files.items():
                (folder / f"{name}.ptd").write_bytes(content)


@cache
def _listen() -> None:
    """Python cannot remove such a hook, so there is one for all recorders."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        for files in _watching if writes else ():
            with suppress(TypeError):  # a descriptor
                first = Path(os.fsdecode(arguments[0])).absolute()
                if event == "os.rename":
                    second = Path(os.fsdecode(arguments[1])).absolute()
                    now = [second / file.relative_to(first) for file in files if file.is_relative_to(first)] or [second]
                else:
                    now = [first]
                files.update(dict.fromkeys(file for file in now if file.suffix in _SUFFIXES))

    sys.addaudithook(audit)


def _holds(file: Path, content: bytes | None) -> bool:
    return file.is_file() and file.stat().st_size == len(content or b"") and file.read_bytes() == content


def _first(lowering: Lowering) -> Recording:
    return next(iter(lowering.recordings.values()))


def _data(lowering: Lowering) -> dict[str, bytes]:
    return dict(_first(lowering).data) if lowering.recordings else {}
