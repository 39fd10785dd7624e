"""Zipping a bundle, whole or redacted. A zip is written beside its place and moved there whole."""

import time
from pathlib import Path, PurePosixPath
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from opdrift import bundle
from opdrift.bundle import redaction, staging
from opdrift.core.errors import BadInput
from opdrift.driver import finishing

# Weights and tensors hardly shrink, and trying takes longer than all the rest of gathering.
_TEXT = {".csv", ".html", ".json", ".log", ".md", ".py", ".txt", ".xml", ".yaml"}


def beside(path: Path, ending: str = "") -> Path:
    """The place of the zip of a bundle's folder, or of another zip."""
    place = path.resolve() if path.name in ("", "..") else path
    return place.parent / f"{place.stem if place.is_file() else place.name}{ending}.zip"


def refuse_unless_replaceable(out: Path) -> None:
    """Only nothing or a zipped bundle may give way to a new zip."""
    if out.is_dir():
        raise BadInput(f"{out}: is a folder, and the zip is a file. Choose another --out, or move it away.")
    try:
        if out.exists() and not (bundle.load(out) and bundle.Bundle(out).path == out):
            raise BadInput(str(out))
    except BadInput:
        raise BadInput(
            f"{out}: is not a zipped bundle, so it is not replaced. Choose another --out, or move it away."
        ) from None


def pack(path: Path, out: Path, redact: bool = False) -> dict[str, int]:
    """Zip the files that the bundle's report lists, and return their sizes."""
    source = bundle.Bundle(path)
    report = source.report()
    if out.resolve().is_relative_to(source.path.resolve()):
        raise BadInput(f"{out}: is the bundle itself, or lies inside it. Choose another --out.")
    refuse_unless_replaceable(out)
    try:
        with staging.holder_beside(out) as holder:
            if redact:
                # Nothing is copied: each file is made anew from the redacted report.
                shareable, summary = redaction.redacted(report, finishing.summary_of(source))
                (holder / "bundle").mkdir()
                source, report = (
                    bundle.Bundle(holder / "bundle"),
                    finishing.finish(holder / "bundle", shareable, more=summary),
                )
            sizes = _zipped(source, {bundle.REPORT, *report.files}, holder / "draft.zip")
            (holder / "draft.zip").replace(out.resolve())
    except OSError as error:
        raise BadInput(
            f"{out}: cannot write there: {error.strerror or error}. Free some space or choose another --out."
        ) from None
    return sizes


def unpack(path: Path, folder: Path) -> None:
    """Write the files that a zipped bundle's report lists into the folder."""
    source = bundle.Bundle(path)
    with source.opened() as chunks:
        for name in {bundle.REPORT, *source.report().files}:  # reading the report refuses a path that leads outside
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as stream:
                stream.writelines(chunks(name))


def _zipped(source: bundle.Bundle, names: set[str], file: Path) -> dict[str, int]:
    sizes, total = dict.fromkeys(sorted(names), 0), 0
    with source.opened() as chunks, ZipFile(file, "w") as archive:
        for name in sizes:
            member = ZipInfo(name, time.localtime()[:6])
            member.external_attr = 0o100644 << 16
            member.compress_type = ZIP_DEFLATED if PurePosixPath(name).suffix in _TEXT else ZIP_STORED
            with archive.open(member, "w", force_zip64=True) as stream:
                for chunk in chunks(name):
                    sizes[name] += stream.write(chunk)
                    source.check_total(total + sizes[name])
            total += sizes[name]
    return sizes
