"""Writing a bundle: it is built beside its place and moved there whole."""

import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import yaml

from opdrift import bundle
from opdrift.errors import BadInput
from opdrift.render import html
from opdrift.report import Report

SUMMARY = "summary.yaml"
_MAX_SUMMARY_BYTES = 1 << 20
_LITTER = {".DS_Store", "Thumbs.db", "__pycache__"}


@dataclass(frozen=True)
class Kind:
    """A kind of folder that opdrift writes."""

    name: str
    listed: Callable[[Path], Iterable[str]]
    """The files that such a folder says it has. Raises `BadInput` for any other folder."""


BUNDLE = Kind("a bundle", lambda folder: bundle.load(folder).files)


def files(folder: Path) -> set[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.as_posix() for path in paths if not _LITTER.intersection(path.parts)}


def refuse_unless_replaceable(out: Path, kind: Kind = BUNDLE) -> None:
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
def staged(out: Path, kind: Kind = BUNDLE) -> Iterator[Path]:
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


def summary_of(source: bundle.Bundle) -> dict[str, object]:
    """The plain values in a bundle's summary. Sealing a gathered bundle again keeps them."""
    try:
        text = source.read(SUMMARY)
        found = yaml.safe_load(text) if len(text) <= _MAX_SUMMARY_BYTES else None
    except (BadInput, yaml.YAMLError, ValueError, RecursionError):
        found = None
    pairs = found.items() if isinstance(found, dict) else ()
    return {str(key): value for key, value in pairs if isinstance(value, str | int | None)}


def seal(folder: Path, report: Report, more: Mapping[str, object] | None = None) -> Report:
    """Write the report into a staged folder, with the list of all that the folder holds. `more` is for the summary."""
    report = bundle.within_limits(folder, report)
    summary = {
        **(summary_of(bundle.Bundle(folder)) if more is None else more),
        "model": report.model,
        "target": report.recipe.target,
        "precision": report.recipe.precision,
        "verdict": report.verdict,
        "findings": [finding.summary for finding in report.findings],
        "date_time": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": report.versions,
    }
    (folder / SUMMARY).write_text(yaml.safe_dump(summary, sort_keys=False, allow_unicode=True), encoding="utf-8")
    html.write(folder, replace(report, files=tuple(sorted(files(folder)))))
    report = replace(report, files=tuple(sorted(files(folder) | {bundle.REPORT})))
    (folder / bundle.REPORT).write_bytes(bundle.encode(report))
    return report
