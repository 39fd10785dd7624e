"""Keeps a trial of a fix from changing the files that the script's own run has left."""

import builtins
import errno
import io
import os
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch


def spare_files(folder: Path) -> None:
    """From now on, what this process writes goes to a scratch folder inside the trial's, and it deletes nothing."""
    (scratch := folder / "scratch").mkdir()
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
    sys.dont_write_bytecode = True
    files = _Files(scratch, os.path.realpath(folder.parents[1]))
    builtins.open = io.open = files.opening(io.open, "r")
    vars(torch._C)["PyTorchFileWriter"] = files.opening(torch._C.PyTorchFileWriter, "w")
    sqlite3.connect = sqlite3.dbapi2.connect = files.opening(sqlite3.connect, "r+")
    save = files.opening(lambda file, **named: safetensors.serialize_file(filename=file, **named), "w")
    vars(safetensors.torch)["serialize_file"] = lambda tensors, file, **more: save(file, tensor_dict=tensors, **more)
    os.mkdir, os.rename, os.replace = _unless_there(os.mkdir), files.renaming(os.rename), files.renaming(os.replace)
    for module, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
        setattr(module, name, files.deleting(getattr(module, name)))
    sys.addaudithook(files.guard)


class _Files:
    def __init__(self, scratch: Path, ours: str) -> None:
        self._scratch, self._ours = scratch, ours
        self._copies: dict[str, str] = {}

    def _theirs(self, file: object) -> str | None:
        """Its real path, if it is one of the user's."""
        if not isinstance(file, str | bytes | os.PathLike) or file == ":memory:":
            return None
        return None if (real := os.path.realpath(os.fsdecode(file))).startswith((self._ours, "/dev/")) else real

    def _copy(self, real: str, filled: bool) -> str:
        if real not in self._copies:
            copy = f"{tempfile.mkdtemp(dir=self._scratch)}/copy"
            if filled and Path(real).is_file():
                shutil.copyfile(real, copy)
            self._copies[real] = copy
        return self._copies[real]

    def opening(self, function: Callable[..., Any], usual_mode: str) -> Callable[..., Any]:
        def call(file: Any, *args: Any, **kwargs: Any) -> Any:
            mode = args[0] if args and isinstance(args[0], str) else kwargs.get("mode", usual_mode)
            if real := self._theirs(file):
                writes = set(mode) & set("wax+")
                file = self._copy(real, writes.isdisjoint("wx")) if writes else self._copies.get(real, file)
            return function(file, *args, **kwargs)

        return call

    def renaming(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(source: Any, target: Any, **kwargs: Any) -> None:
            if real := self._theirs(source):
                source = self._copy(real, True)
            with suppress(FileNotFoundError):  # a folder, which stays where it is
                function(source, self._copy(real, False) if (real := self._theirs(target)) else target, **kwargs)

        return call

    def deleting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(path: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("dir_fd") is not None or not self._theirs(path):  # the first is inside `rmtree`
                function(path, *args, **kwargs)

        return call

    def guard(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Ends the trial if it reaches a file in another way, such as by a function that it imported earlier."""
        writes = event == "sqlite3.connect" or (event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY)
        relative = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
        if (writes or event in ("os.remove", "os.rmdir", "os.rename", "shutil.rmtree")) and not relative:
            for file in filter(self._theirs, arguments[: 2 if event == "os.rename" else 1]):
                if os.path.lexists(file):
                    raise PermissionError(errno.EPERM, "opdrift lets no trial of a fix change this file", file)


def _unless_there(mkdir: Callable[..., None]) -> Callable[..., None]:
    def call(path: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(FileExistsError):  # the script's own run has made it
            mkdir(path, *args, **kwargs)

    return call
