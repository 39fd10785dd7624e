"""A cell's way to a machine that shares no disk with this one, and its bundle's way back."""

import contextlib
import io
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import ZipFile

import msgspec

from opdrift import bundle, packing, staging
from opdrift.errors import BadInput
from opdrift.report import Report
from opdrift.sweeping import cells
from opdrift.sweeping.cells import Cell
from opdrift.worker.messages import Progress

MAX_BYTES = 2 << 30
"""A parcel passes through the memory of the client, the scheduler and a worker."""


@dataclass(frozen=True)
class Parcel:
    cell: Cell
    directory: Path
    """The client's working directory."""
    files: bytes
    """A zip, with each file under its absolute path, so that relative paths between them hold."""


def packed(cell: Cell) -> Parcel:
    buffer = io.BytesIO()
    try:
        sizes = {file: file.stat().st_size for file in cell.files}
        if (total := sum(sizes.values())) > MAX_BYTES:
            raise BadInput(
                f"{cell.job.name}: needs {total:,} bytes of files, most of all {max(sizes, key=sizes.__getitem__)}; "
                f"the limit for a cluster is {MAX_BYTES >> 30} GiB. Use fewer samples, or sweep it locally."
            )
        with ZipFile(buffer, "w", strict_timestamps=False) as archive:
            for file in cell.files:
                archive.write(file)
    except OSError as error:
        raise BadInput(f"{error.filename}: cannot be sent to the cluster: {error.strerror}.") from None
    return Parcel(replace(cell, files=()), Path.cwd(), buffer.getvalue())


def check(parcel: Parcel, progress: Progress) -> bytes:
    """In a lane of the cluster: check the cell in a copy of the client's files, and return the zipped bundle."""
    with tempfile.TemporaryDirectory(prefix="opdrift-") as temporary:
        root, folder = Path(temporary).resolve() / "client", Path(temporary) / "bundle"
        with ZipFile(io.BytesIO(parcel.files)) as archive:
            archive.extractall(root)
        directory = _moved(parcel.directory, root)
        directory.mkdir(parents=True, exist_ok=True)
        folder.mkdir()
        try:
            with contextlib.chdir(directory):
                report = cells.examine(_in_copy(parcel.cell, root), folder, progress, note_reads=False)
        except BadInput as error:
            hint = " If it needs a file that was not sent, add --include." * ("cannot be run" in str(error))
            raise BadInput(str(error).replace(str(root), "") + hint) from None
        # The report is read where the files have their own names.
        text = bundle.encode(report).replace(msgspec.json.encode(str(root)).strip(b'"'), b"")
        staging.seal(folder, msgspec.json.decode(text, type=Report))
        packing.pack(folder, packing.beside(folder))
        return packing.beside(folder).read_bytes()


def receive(zipped: bytes, folder: Path) -> None:
    with tempfile.NamedTemporaryFile(prefix="opdrift-", suffix=".zip") as file:
        file.write(zipped)
        file.flush()
        packing.unpack(Path(file.name), folder)


def _in_copy(cell: Cell, root: Path) -> Cell:
    job = cell.job
    inputs, calibration = (_moved(path, root) if path else None for path in (job.inputs, job.calibration))
    options = {n: str(_moved(Path(v), root)) if Path(v).is_absolute() else v for n, v in job.recipe.options.items()}
    job = replace(job, model=_moved(job.model, root), inputs=inputs, calibration=calibration)
    return replace(cell, job=replace(job, recipe=replace(job.recipe, options=options)))


def _moved(path: Path, root: Path) -> Path:
    return root / path.relative_to(path.anchor)
