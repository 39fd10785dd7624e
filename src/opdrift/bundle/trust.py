"""Tells files that this user's opdrift wrote from ones made elsewhere: loading a program can run code."""

import hashlib
import hmac
import json
import os
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from opdrift.core.backports import file_digest
from opdrift.core.errors import BadInput

SIGNATURES = "artifacts/signatures.json"
Chunks = Callable[[str], Iterable[bytes]]
"""Gives a file by its name, piece by piece: a language model's can take gigabytes."""


def mark(folder: Path, names: Iterable[str]) -> None:
    """Sign these files of the folder. Without a place for the key, they count as made elsewhere."""
    if key := _key():
        signed = {name: _file_signature(key, folder / name) for name in names}
        (file := folder / SIGNATURES).parent.mkdir(exist_ok=True)
        with suppress(OSError, ValueError, TypeError):
            signed = dict(json.loads(file.read_bytes())) | signed
        file.write_text(json.dumps(signed, indent=2))


def require(path: Path, read: Chunks, names: Iterable[str], trusted: bool) -> None:
    """Refuse unless the user passed --trust or the files are as they were signed."""
    for name in () if trusted else names:
        if not is_signed(read, name):
            raise BadInput(
                f"{path}: {name} was made elsewhere or has changed, and loading it can run any code. "
                "If you trust whoever made it, add --trust."
            )


def is_signed(read: Chunks, name: str) -> bool:
    if (own := signer()) is None:
        return False
    signed = {}
    for chunk in read(name):
        own.update(chunk)
    with suppress(BadInput, OSError, ValueError, TypeError):
        signed = dict(json.loads(b"".join(read(SIGNATURES))))
    return signed.get(name) == own.hexdigest()


def signer() -> hmac.HMAC | None:
    """For signing a stream with this user's key; None without a place for that."""
    return hmac.new(key, digestmod=hashlib.sha256) if (key := _key()) else None


def _file_signature(key: bytes, file: Path) -> str:
    with file.open("rb") as stream:
        return file_digest(stream, hmac.new(key, digestmod=hashlib.sha256))


def _key() -> bytes | None:
    try:
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "opdrift/key"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            draft = path.with_name(secrets.token_hex(8))
            draft.touch(mode=0o600)
            draft.write_bytes(secrets.token_bytes(32))
            with suppress(FileExistsError):  # another run came first
                path.hardlink_to(draft)
            draft.unlink()
        return path.read_bytes()
    except (OSError, RuntimeError):
        return None
