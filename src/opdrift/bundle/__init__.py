"""Bundles and the other folders that opdrift writes, and data files. This module reads a bundle or its zip.

Nothing here runs a bundle's code or follows a path out of it.
"""

import functools
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import msgspec

from opdrift.bundle.migration import migrated
from opdrift.core.errors import BadInput
from opdrift.core.report import FORMAT, Report

REPORT = "report.json"
MAX_REPORT_BYTES = 256 << 20
# Each takes some 400 bytes of memory. The largest report that opdrift writes has fewer.
MAX_REPORT_RECORDS = 3_000_000
# A billion weights in float32 make a program of 4 GB, and a .pte and partitions of as much again.
MAX_FILE_BYTES = 8 << 30
MAX_BUNDLE_BYTES = 32 << 30

_CHUNK_BYTES = 1 << 20


class Bundle:
    """The files of one bundle."""

    def __init__(self, path: Path) -> None:
        if not (path.is_dir() or path.is_file()):
            raise BadInput(f"{path}: no such bundle. Give the folder that `opdrift check --out` wrote, or its zip.")
        self.path = path.parent if path.name == REPORT and path.is_file() else path

    def read(self, name: str) -> bytes:
        return b"".join(self.chunks(name))

    def chunks(self, name: str) -> Iterator[bytes]:
        with self.opened() as chunks:
            yield from chunks(name)

    def tail(self, name: str, size: int) -> bytes:
        """The last bytes of a file that may be too large to hold."""
        with self.opened() as chunks:
            return functools.reduce(lambda kept, chunk: (kept + chunk)[-size:], chunks(name), b"")

    def copy(self, name: str, place: Path) -> None:
        place.parent.mkdir(parents=True, exist_ok=True)
        with self.opened() as chunks, place.open("wb") as file:
            file.writelines(chunks(name))

    @contextmanager
    def opened(self) -> Iterator[Callable[[str], Iterator[bytes]]]:
        """A function that reads a file piece by piece."""
        with ExitStack() as stack:
            with self._refusing(REPORT):
                opener = self._in_folder if self.path.is_dir() else self._in(stack.enter_context(ZipFile(self.path)))

            def chunks(name: str) -> Iterator[bytes]:
                self._check_path(name)
                with self._refusing(name), opener(name) as stream:
                    while chunk := stream.read(_CHUNK_BYTES):
                        yield chunk

            yield chunks

    def report(self) -> Report:
        text = self.read(REPORT).removeprefix(b"\xef\xbb\xbf")
        if text.count(b"{") > MAX_REPORT_RECORDS:
            raise BadInput(
                f"{self.path}: {REPORT} has over {MAX_REPORT_RECORDS:,} records, which is the limit. Check again."
            )
        try:
            version = msgspec.json.decode(text, type=_Header).format
            if version > FORMAT:
                raise BadInput(
                    f"{self.path}: has bundle format {version}, and this opdrift reads up to {FORMAT}. Upgrade opdrift."
                )
            report = migrated(msgspec.json.decode(text, type=Report))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadInput(f"{self.path}: {REPORT} is damaged or not opdrift's ({error}). Check again.") from None
        for name in report.files:
            self._check_path(name)
        report.tensors = _Tensors(self, report.files)
        return report

    def check_total(self, size: int) -> None:
        if size > MAX_BUNDLE_BYTES:
            raise BadInput(
                f"{self.path}: unpacks to {size:,} bytes or more; the limit is {MAX_BUNDLE_BYTES >> 30} GiB a zip. "
                "Check again with fewer samples, or pack with --redact."
            )

    @contextmanager
    def _refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, KeyError):
            problem = "it is not a bundle" if name == REPORT else "the bundle is incomplete"
            raise BadInput(f"{self.path}: has no {name}, so {problem}. `opdrift check` writes one.") from None
        except (BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise BadInput(f"{self.path}: not a whole zip of a bundle ({error}). Ask for a new copy.") from None
        except OSError as error:
            raise BadInput(f"{self.path}: cannot read {name}: {error.strerror or error}.") from None

    def _in_folder(self, name: str) -> IO[bytes]:
        file = (self.path / name).resolve()
        if not file.is_relative_to(self.path.resolve()):
            raise BadInput(f"{self.path}: {name} is a link that points outside the bundle, so it was not read.")
        if not file.is_file():
            raise FileNotFoundError(name)
        self._check_size(name, file.stat().st_size)
        return file.open("rb")

    def _in(self, archive: ZipFile) -> Callable[[str], IO[bytes]]:
        for name in archive.namelist():
            self._check_path(name)
        # zipfile never gives more of a member than its header declares.
        self.check_total(sum(member.file_size for member in archive.infolist()))
        # A zip of the folder itself has the folder's name before every member.
        reports = [n for n in archive.namelist() if PurePosixPath(n).name == REPORT and n.count("/") <= 1]
        prefix = min(reports, key=len, default=REPORT).removesuffix(REPORT)

        def open_member(name: str) -> IO[bytes]:
            member = archive.getinfo(prefix + name)
            self._check_size(name, member.file_size)
            # Of the other methods, zipfile unpacks any amount before it cuts the result to the declared size.
            if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                raise BadInput(f"{self.path}: {name} is not compressed with deflate. Zip it with `opdrift pack`.")
            return archive.open(member)

        return open_member

    def _check_path(self, name: str) -> None:
        windows = PureWindowsPath(name)
        if windows.anchor or ".." in windows.parts or "\0" in name:
            raise BadInput(f"{self.path}: the path {name!r} points outside the bundle. Ask for a new copy.")

    def _check_size(self, name: str, size: int) -> None:
        limit = MAX_REPORT_BYTES if name == REPORT else MAX_FILE_BYTES
        if size > limit:
            raise BadInput(f"{self.path}: {name} holds {size:,} bytes; the limit is {limit >> 20:,} MiB.")


class _Header(msgspec.Struct):
    format: int


class _Tensors(Mapping[str, Mapping[str, Any]]):
    def __init__(self, bundle: Bundle, files: tuple[str, ...]) -> None:
        self._bundle = bundle
        self._files = {
            PurePosixPath(name).stem: name
            for name in files
            if name.startswith("tensors/") and name.endswith(".safetensors")
        }

    def __getitem__(self, group: str) -> Mapping[str, Any]:
        import safetensors.numpy

        name = self._files[group]
        try:
            return safetensors.numpy.load(self._bundle.read(name))
        except (safetensors.SafetensorError, KeyError) as error:
            raise BadInput(f"{self._bundle.path}: {name} is damaged ({error}). Ask for a new copy.") from None

    def __contains__(self, group: object) -> bool:
        return group in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def load(bundle: str | os.PathLike[str]) -> Report:
    """The report of a bundle (a folder or its zip), with its tensors in `Report.tensors`."""
    return Bundle(Path(bundle)).report()


def encode(content: object) -> bytes:
    """A report, or any other plain data, as the JSON that opdrift writes."""
    return msgspec.json.format(msgspec.json.encode(content), indent=2) + b"\n"


def within_limits(folder: Path, report: Report) -> Report:
    """Leave out of a staged bundle what could not be read back, and say so. Its diagnosis stays."""
    names = []
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        names.append(name := file.relative_to(folder).as_posix())
        if (size := file.stat().st_size) > MAX_FILE_BYTES:
            file.unlink()
            findings = tuple(
                replace(finding, tensors=None) if name == f"tensors/{finding.tensors}.safetensors" else finding
                for finding in report.findings
            )
            note = f"{name} was left out: it holds {size:,} bytes, and the limit is {MAX_FILE_BYTES >> 20:,} MiB."
            report = replace(report, findings=findings, notes=(*report.notes, note))
    # The margin is for the names of the files that sealing adds.
    text = encode(replace(report, files=tuple(names)))
    if len(text) > MAX_REPORT_BYTES - 1024 or text.count(b"{") > MAX_REPORT_RECORDS:
        note = f"The table of operators was left out: {REPORT} may hold {MAX_REPORT_BYTES >> 20:,} MiB."
        report = replace(report, operators=(), listing=(), notes=(*report.notes, note))
    return report
