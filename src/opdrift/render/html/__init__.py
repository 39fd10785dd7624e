"""report.html: one file that needs no network and no server."""

from pathlib import Path

from opdrift.bundle import Bundle
from opdrift.core.report import Report
from opdrift.render import overlay

FILE = "report.html"


def write(folder: Path, report: Report) -> None:
    """Write the page and the Model Explorer overlay into a staged bundle that already has its tensors."""
    (folder / FILE).write_bytes(encode(report, Bundle(folder)))
    (folder / overlay.FILE).write_text(overlay.encode(report), encoding="utf-8")


def encode(report: Report, bundle: Bundle) -> bytes:
    """The page. Tensors and logs that the bundle lacks are left out."""
    from opdrift.render.html import page  # most commands never need Jinja

    return page.render(report, bundle).encode(errors="backslashreplace")
