"""A script's lowering inside its bundle, so that `reduce` and `fix` need not run the script."""

import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from opdrift.bundle import Bundle, trust
from opdrift.core import capture_folder, children
from opdrift.core.capture_folder import Captured
from opdrift.core.errors import BadInput
from opdrift.core.job import method_prefix, program_of
from opdrift.core.report import Report

ARCHIVE = "artifacts/lowering-1.zip"
"""It holds pickles of opdrift's own classes. A release that cannot load those of an earlier one raises the number."""


def store(captured: Captured, folder: Path) -> None:
    """All but the exported programs, which the bundle has already."""
    description, root = captured.description(), captured.root
    parts = [captured.folder, *(capture_folder.calls(root, model) for model in description.models.values())]
    for call in description.calls:
        parts += (capture_folder.given_to(root, call, method, description.models) for method in description.models)
        parts.append(capture_folder.calibration(root, call))
    (folder / ARCHIVE).parent.mkdir(exist_ok=True)
    with ZipFile(folder / ARCHIVE, "w") as archive:
        for file in sorted({file for part in parts for file in (part, *part.rglob("*")) if file.is_file()}):
            archive.write(file, file.relative_to(root))
    trust.mark(folder, [ARCHIVE])


def is_usable(report: Report) -> bool:
    """A script's own classes are kept as bytecode, which only the same series of Python runs."""
    same_python = report.versions.get("python", "").split(".")[:2] == list(platform.python_version_tuple()[:2])
    return same_python and ARCHIVE in report.files


@contextmanager
def opened(bundle: Bundle, report: Report, trusted: bool) -> Iterator[Captured]:
    trust.require(bundle.path, bundle.chunks, [ARCHIVE], trusted)
    with children.scratch() as root:
        with tempfile.NamedTemporaryFile(dir=root) as copy:
            bundle.copy(ARCHIVE, Path(copy.name))
            try:
                with ZipFile(copy.name) as archive:
                    bundle.check_total(sum(member.file_size for member in archive.infolist()))
                    archive.extractall(root)
                (captured,) = capture_folder.lowerings(root, failed=True)
            except (BadZipFile, ValueError) as error:
                raise BadInput(f"{bundle.path}: {ARCHIVE} is damaged ({error}). Ask for a new copy.") from None
        for position, (method, model) in enumerate(captured.description().models.items()):
            if (name := program_of(method_prefix(position, method))) in report.files:
                trust.require(bundle.path, bundle.chunks, [name], trusted)
                bundle.copy(name, capture_folder.program(root, model))
        yield captured
