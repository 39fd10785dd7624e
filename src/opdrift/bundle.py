"""Reading a bundle, from a folder or a zip. Nothing here runs its code or follows a path out of it."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from opdrift.errors import BadInput
from opdrift.report import FORMAT, Report

REPORT = "report.json"
MAX_FILE_BYTES = 4 << 30


class Bundle:
    """The files of one bundle."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise BadInput(f"{path}: no such bundle. Give the folder that `opdrift check --out` wrote, or its zip.")
        self.path = path.parent if path.name == REPORT and path.is_file() else path

    def read(self, name: str) -> bytes:
        inside = PurePosixPath(name)
        if inside.is_absolute() or ".." in inside.parts or "\\" in name:
            raise BadInput(f"{self.path}: the path {name!r} points outside the bundle, so it was not read.")
        try:
            return self._from_folder(name) if self.path.is_dir() else self._from_zip(name)
        except (FileNotFoundError, KeyError):
            problem = "it is not a bundle" if name == REPORT else "the bundle is incomplete"
            raise BadInput(f"{self.path}: has no {name}, so {problem}. `opdrift check` writes one.") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise BadInput(f"{self.path}: not a whole zip of a bundle ({error}). Ask for a new copy.") from None
        except OSError as error:
            raise BadInput(f"{self.path}: cannot read {name}: {error.strerror}.") from None

    def report(self) -> Report:
        text = self.read(REPORT).removeprefix(b"\xef\xbb\xbf")
        try:
            version = msgspec.json.decode(text, type=_Header).format
            if version > FORMAT:
                raise BadInput(
                    f"{self.path}: has bundle format {version}, and this opdrift reads up to {FORMAT}. Upgrade opdrift."
                )
            report = msgspec.json.decode(text, type=Report)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadInput(f"{self.path}: {REPORT} is damaged or not opdrift's ({error}). Check again.") from None
        report.tensors = _Tensors(self, report.files)
        return report

    def _from_folder(self, name: str) -> bytes:
        file = (self.path / name).resolve()
        if not file.is_relative_to(self.path.resolve()):
            raise BadInput(f"{self.path}: {name} is a link that points outside the bundle, so it was not read.")
        if not file.is_file():
            raise FileNotFoundError(name)
        self._check_size(name, file.stat().st_size)
        return file.read_bytes()

    def _from_zip(self, name: str) -> bytes:
        with zipfile.ZipFile(self.path) as archive:
            # A zip of the folder itself has the folder's name before every member.
            reports = [n for n in archive.namelist() if PurePosixPath(n).name == REPORT and n.count("/") <= 1]
            prefix = min(reports, key=len, default=REPORT).removesuffix(REPORT)
            member = archive.getinfo(prefix + name)
            self._check_size(name, member.file_size)
            return archive.read(member)

    def _check_size(self, name: str, size: int) -> None:
        if size > MAX_FILE_BYTES:
            raise BadInput(f"{self.path}: {name} holds {size:,} bytes; the limit is {MAX_FILE_BYTES >> 30} GiB a file.")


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


def encode(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report), indent=2) + b"\n"
