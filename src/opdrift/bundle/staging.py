"""Writing a folder: it is built beside its place and moved there whole."""

import fcntl
import filecmp
import itertools
import os
import shutil
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from opdrift import bundle
from opdrift.core.errors import BadInput, Interrupted
from opdrift.core.job import RECIPE, SNIPPET
from opdrift.core.words import printable

_LITTER = {".DS_Store", "Thumbs.db", "__pycache__"}
_HOLDER = ".opdrift-"
_SECONDS_TO_LOCK = 60
"""An empty holder that is younger may be about to get its lock."""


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
    """A new folder that becomes `out` if the block succeeds, and vanishes if it does not.

    What an interrupted block has finished is kept too, but replaces nothing.
    """
    refuse_unless_replaceable(out, kind)
    try:
        with holder_beside(out) as holder:
            (new := holder / "new").mkdir()
            try:
                yield new
            except Interrupted as stop:
                if stop.bundles:
                    place = free_name(out, "interrupted") if files(out) else out
                    _swap(new, place.resolve(), holder / "old")
                    stop.bundles = {place / name: report for name, report in stop.bundles.items()}
                raise
            refuse_unless_replaceable(out, kind)
            earlier = free_name(out, "earlier") if _loses_remedies(out, new) else None
            _swap(new, out.resolve(), earlier or holder / "old")
    except OSError as error:
        raise BadInput(
            f"{out}: cannot write there: {error.strerror or error}. Free some space or choose another --out."
        ) from None
    if earlier:
        print(
            printable(f"opdrift: The earlier bundle, with its reproducers and fix, is now {earlier}"), file=sys.stderr
        )


@contextmanager
def holder_beside(out: Path) -> Iterator[Path]:
    """A hidden folder for drafts. It is locked while in use, so one without a lock was left by a killed process."""
    parent = out.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    holder = parent / f"{_HOLDER}{uuid.uuid4().hex[:12]}"
    with ExitStack() as held:
        for other in parent.glob(f"{_HOLDER}{'[0-9a-f]' * 12}"):
            with suppress(OSError), _locked(other):
                held_then = {each.name for each in other.iterdir()}
                # Killed between the two moves, it has the only copy of either bundle.
                if held_then != {"new", "old"} and (
                    held_then or time.time() - other.stat().st_mtime > _SECONDS_TO_LOCK
                ):
                    shutil.rmtree(other)
        holder.mkdir()
        with suppress(OSError):  # some network file systems have no locks, and there nothing counts as left
            held.enter_context(_locked(holder, wait=True))
        try:
            yield holder
        finally:
            with _uninterrupted():
                shutil.rmtree(holder, ignore_errors=True)


@contextmanager
def _locked(folder: Path, wait: bool = False) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(handle)


def free_name(out: Path, word: str) -> Path:
    named = out.resolve() if out.name in ("", "..") or out.is_symlink() else out
    places = (named.with_name(f"{named.name}.{word}-{number}") for number in itertools.count(1))
    return next(place for place in places if not os.path.lexists(place))


def _loses_remedies(old: Path, new: Path) -> bool:
    """Whether a bundle in the old folder has a reproducer or a fix that the new folder lacks."""
    for report in (*old.glob(bundle.REPORT), *old.glob(f"*/{bundle.REPORT}")):
        one, other = report.parent, new / report.parent.relative_to(old)
        found = {name for name in files(one) if name.startswith("repro/") or name == SNIPPET}
        if (one / RECIPE).exists() and bundle.load(one).fix:
            if not ((other / bundle.REPORT).exists() and bundle.load(other).fix):
                return True
            found.add(RECIPE)
        if len(filecmp.cmpfiles(one, other, found, shallow=False)[0]) < len(found):
            return True
    return False


def _swap(new: Path, place: Path, old: Path) -> None:
    with _uninterrupted():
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
