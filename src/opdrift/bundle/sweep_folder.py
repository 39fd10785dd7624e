"""A sweep's results, and the folder that holds them."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from opdrift.bundle import encode as encode_json
from opdrift.bundle import staging
from opdrift.core import words
from opdrift.core.errors import BadInput
from opdrift.core.report import EXIT_STATUS, Coverage, Report, exit_status

TABLE = "sweep.json"
PAGE = "index.html"

Outcome = Literal["clean", "diverged", "error", "refused", "pending", "unsupported"]
_STATUS: dict[str, int] = dict([*EXIT_STATUS.items(), ("refused", 2)])


@dataclass(frozen=True)
class Blame:
    stage: str
    title: str
    place: str
    summary: str


@dataclass(frozen=True)
class Row:
    model: str
    target: str
    precision: str
    verdict: Outcome = "pending"
    bundle: str | None = None
    """Relative to the sweep's folder."""
    sqnr_db: float | None = None
    """Of the worst output."""
    findings: tuple[Blame, ...] = ()
    coverage: Coverage | None = None
    message: str = ""
    """Why there is no bundle."""
    reused: bool = False
    attempts: int = 0
    complete: bool = True

    @property
    def outcome(self) -> str:
        return words.outcome(self.verdict, self.complete)

    def status(self, strict: bool) -> int:
        return exit_status("clean", self.complete, strict) if self.verdict == "clean" else _STATUS.get(self.verdict, 0)

    def filled(self, report: Report, bundle: str) -> "Row":
        findings = tuple(
            Blame(f.stage, words.title(f), words.place(f.source[0] if f.source else None), f.summary)
            for f in report.findings
        )
        sqnr = min((output.sqnr_db for output in report.outputs), default=None)
        judged = replace(self, verdict=report.verdict, complete=report.complete, coverage=report.coverage)
        return replace(judged, bundle=bundle, sqnr_db=sqnr, findings=findings)


def encode(rows: Sequence[Row]) -> bytes:
    return encode_json({"opdrift_sweep": rows})


@contextmanager
def claimed(out: Path, kind: Literal["sweep", "survey"] = "sweep") -> Iterator[None]:
    """Only a new folder, an empty one or that of an earlier run of this kind, and only for one run at a time."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        handle = os.open(out, os.O_RDONLY)
    except OSError as error:
        raise BadInput(f"{out}: cannot be a {kind}'s folder: {error.strerror}. Choose another --out.") from None
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"{out}: another {kind} is writing there. Wait for it, or choose another --out.") from None
        except OSError:
            pass  # some network file systems have no locks
        if not _is_of(kind, out) and (foreign := sorted(staging.files(out))):
            raise BadInput(f"{out}: holds {foreign[0]}, and no earlier {kind}. Choose another --out, or move it away.")
        yield
    finally:
        os.close(handle)


def write(out: Path, name: str, content: bytes) -> None:
    draft = out / f".{name}"
    try:
        draft.write_bytes(content)
        draft.replace(out / name)
    except OSError as error:
        raise BadInput(
            f"{out}: cannot write there: {error.strerror}. Free some space or choose another --out."
        ) from None


def _is_of(kind: str, out: Path) -> bool:
    try:
        with (out / f"{kind}.json").open("rb") as stream:
            return f'"opdrift_{kind}"'.encode() in stream.read(64)
    except OSError:
        return False
