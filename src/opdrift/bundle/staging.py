"""Writing a folder: it is built beside its place and moved there whole."""

import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from opdrift import bundle
from opdrift.core.errors import BadInput

_LITTER = {".DS_Store", "Thumbs.db", "__pycache__"}


@dataclass(frozen=True)
class FolderKind:
    """A kind of folder that opdrift writes."""

    name: str
    listed: Callable[[Path], Iterable[str]]
    """The files that such a folder says it has. Raises `BadInput` for any other folder."""


BUNDLE = FolderKind("a bundle", lambda folder: bundle.load(folder).files)


def files(folder: Path) -> set[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.as_posix() for path in paths if not _LITTER.intersection(path.parts)}


def refuse_unless_replaceable(out: Path, kind: FolderKind = BUNDLE) -> None:
    """Only nothing, an empty folder or an untouched bundle may give way to a new bundle."""
    way_out = "Choose another --out, or move it away."
    if not out.exists():
        return
    if not out.is_dir():
        raise BadInput(f"{out}: is a file, and {kind.name} is a folder. {way_out}")
    if Path.cwd().is_relative_to(out.resolve()):
        raise BadInput(
            f"{out}: holds the working directory, and {kind.name} replaces its folder. Choose another --out."
        )
    try:
        own = set(kind.listed(out))
    except BadInput:
        own = set()
    if foreign := sorted(files(out) - own):
        raise BadInput(f"{out}: holds {foreign[0]}, which is no part of {kind.name}, so it is not replaced. {way_out}")


@contextmanager
def staged(out: Path, kind: FolderKind = BUNDLE) -> Iterator[Path]:
    """A new folder that becomes `out` if the block succeeds, and vanishes if it does not."""
    refuse_unless_replaceable(out, kind)
    place = out.resolve()
    holder = place.parent / f".opdrift-{uuid.uuid4().hex[:12]}"
    try:
        (holder / "new").mkdir(parents=True)
        yield holder / "new"
        refuse_unless_replaceable(out, kind)
        with _uninterrupted():
            _swap(holder / "new", place, holder / "old")
    except OSError as error:
        raise BadInput(
            f"{out}: cannot write there: {error.strerror or error}. Free some space or choose another --out."
        ) from None
    finally:
        with _uninterrupted():
            shutil.rmtree(holder, ignore_errors=True)


def _swap(new: Path, place: Path, old: Path) -> None:
    if place.exists():
        place.rename(old)
    try:
        new.rename(place)
    except OSError:
        if old.exists():
            old.rename(place)
        raise


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    before = {n: signal.signal(n, lambda number, _: held.append(number)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
