"""The .ptd files that go with a .pte are those that the script left on disk or loaded, which may not be its own."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from typing import Any

from opdrift.core.capture_folder import Captured
from opdrift.engine.hooks import hooked, if_there
from opdrift.engine.record.data import Recording
from opdrift.engine.record.recorder import Lowering

WRITE_DATA = "executorch.exir.program._program:ExecutorchProgramManager.write_tensor_data_to_file"


class WeightFiles:
    def __init__(self, written: Mapping[Lowering, Captured]) -> None:
        self._written = written
        self._folders: dict[Lowering, Path] = {}
        # Each call of a loaded program asks, and the files are large.
        self.loaded = lru_cache(maxsize=4)(self._loaded)

    def watching(self) -> AbstractContextManager[Any]:
        return if_there(hooked(WRITE_DATA, self._on_write))

    def _on_write(self, original: Any, built: Any, outdir: Any) -> Any:
        contents = [bytes(cord) for cord in (built._tensor_data or {}).values()]
        makers = (each for each in self._written if contents and [*_data(each).values()] == contents)
        self._folders |= dict.fromkeys(makers, Path(outdir).absolute())
        return original(built, outdir)

    def _loaded(self, makers: tuple[Lowering, ...], content: bytes) -> Sequence[Lowering]:
        """Of the lowerings that made one .pte, those that a load of it with this .ptd stands for."""
        if owners := [each for each in makers if content in _data(each).values()]:
            return owners
        if makers and (own := _data(makers[-1])):
            self._replace(makers[-1], {next(iter(own)): content})
        return makers[-1:]

    def read_back(self) -> None:
        """Once the script has ended. A lowering whose .pte was overwritten too no longer ships."""
        for lowering, folder in self._folders.items():
            own, program = _data(lowering), _first(lowering).pte
            left = {name: file.read_bytes() for name in own if (file := folder / f"{name}.ptd").is_file()}
            alike = sum(there == folder and _first(each).pte == program for each, there in self._folders.items())
            if own | left != own and sum(file.read_bytes() == program for file in folder.glob("*.pte")) >= alike:
                self._replace(lowering, own | left)

    def _replace(self, lowering: Lowering, files: Mapping[str, bytes]) -> None:
        if not (folder := self._written[lowering].weights).exists():
            folder.mkdir()
            for name, content in files.items():
                (folder / f"{name}.ptd").write_bytes(content)


def _first(lowering: Lowering) -> Recording:
    return next(iter(lowering.recordings.values()))


def _data(lowering: Lowering) -> dict[str, bytes]:
    return dict(_first(lowering).data) if lowering.recordings else {}
