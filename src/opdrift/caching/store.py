"""Recordings on disk. A file appears whole or not at all, so runs at the same time need no lock."""

import hashlib
import os
import pickle
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import torch

from opdrift import trust
from opdrift.errors import BadInput
from opdrift.recording.data import Recording

FOLDER_VARIABLE = "OPDRIFT_CACHE"
SIZE_VARIABLE = "OPDRIFT_CACHE_GB"
_DEFAULT_GB = 10.0
_ENTRY, _DRAFT = ".lowering", ".lowering-draft"
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Store:
    folder: Path
    most_bytes: float

    @staticmethod
    def from_environment() -> "Store | None":
        """None where the cache is turned off, or has no place."""
        named, size = os.environ.get(FOLDER_VARIABLE), os.environ.get(SIZE_VARIABLE) or _DEFAULT_GB
        try:
            most = float(size) * 1e9
        except ValueError:
            raise BadInput(f"{SIZE_VARIABLE} is {size!r}. Give a number of gigabytes, or unset it.") from None
        if not most > 0 or (named or "").lower() in ("off", "0") or trust.signer() is None:
            return None
        try:
            usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opdrift/lowerings"
        except RuntimeError:
            return Store(Path(named), most) if named else None
        return Store(Path(named) if named else usual, most)

    def get(self, key: str) -> Recording | None:
        for path in self.folder.glob(f"{key}-*{_ENTRY}"):
            with suppress(OSError), path.open("rb") as file:
                # Loading unpickles, so the name is a signature and not a mere checksum.
                if path.name != _name(key, file):
                    path.unlink()
                    continue
                path.touch()
                file.seek(0)
                with suppress(Exception):  # such as an operator that this process does not have
                    recording: Recording = torch.load(file, weights_only=False)
                    return recording
        return None

    def put(self, key: str, recording: Recording) -> None:
        """A cache that cannot be written costs only time."""
        draft = self.folder / f"{uuid.uuid4().hex}{_DRAFT}"
        with suppress(OSError, RuntimeError, TypeError, AttributeError, pickle.PicklingError):
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            try:
                torch.save(recording, draft, pickle_protocol=pickle.HIGHEST_PROTOCOL)
                if draft.stat().st_size <= self.most_bytes:
                    with draft.open("rb") as file:
                        draft.replace(self.folder / _name(key, file))
            finally:
                draft.unlink(missing_ok=True)
            self._trim()

    def _trim(self) -> None:
        """Drop the entries that were used longest ago."""
        found = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                found.append((path.stat(), path))
        total = 0
        for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
            total += status.st_size if path.suffix == _ENTRY else 0
            abandoned = path.suffix == _DRAFT and time.time() - status.st_mtime > _ABANDONED_SECONDS
            if abandoned or (path.suffix == _ENTRY and total > self.most_bytes):
                path.unlink(missing_ok=True)


def _name(key: str, file: BufferedReader) -> str:
    signer = trust.signer()
    assert signer is not None
    signer.update(key.encode())
    return f"{key}-{hashlib.file_digest(file, lambda: signer).hexdigest()[:32]}{_ENTRY}"
