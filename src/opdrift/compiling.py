"""One model's compilation, as the command starts it. Nothing here imports torch."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import msgspec

from opdrift import backends, checking
from opdrift.errors import BadInput
from opdrift.recipe import Recipe
from opdrift.report import FORMAT, Operator
from opdrift.worker import client
from opdrift.worker.messages import Progress, quietly

DEBUG_OPTION = "enable_debug_mode"
"""A target that declares this option leads back to source lines only in compilations that set it."""
MANIFEST = ".compile.json"

# What the worker leaves in the job's folder.
PROGRAM = "program"
BESIDE = "beside"
INTERMEDIATES = "intermediates"


@dataclass(frozen=True)
class Job:
    subject: checking.Job
    """The model, recipe and data."""
    name: str
    """What the files call the model."""
    output: Path
    """The .pte, or the .bpte that also holds samples and their expected outputs."""
    intermediates: Path | None = None
    model_input: Path | None = None
    """Example inputs, in place of the model's own."""
    flow: str = "opdrift.worker.compile:Flow"
    """The class that compiles, as `module:name`."""

    @property
    def debug(self) -> bool:
        return DEBUG_OPTION in self.subject.recipe.options

    @property
    def log(self) -> Path:
        return (self.intermediates or self.output.parent) / f"{self.name}.compile.log"


@dataclass(frozen=True)
class Compilation:
    """What was compiled. A folder that gets partitions' files keeps it as `<model>.compile.json`."""

    model: str
    recipe: Recipe
    partitions: int
    operators: tuple[Operator, ...]
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    """What this compilation wrote into the folder. The model's next compilation removes them."""
    format: int = field(default=FORMAT)


def compile_model(job: Job, progress: Progress = quietly) -> tuple[Compilation, list[Path]]:
    """Compile in a worker, and say which files were written. `WorkerFailed` leaves the log and the ATen graph."""
    _refuse_unless_writable(job)
    with tempfile.TemporaryDirectory(prefix="opdrift-compile-") as scratch:
        folder = Path(scratch)
        subject = replace(job.subject, folder=folder)
        log = folder / "log"
        try:
            with _writing(folder):
                compilation: Compilation = client.call(
                    "opdrift.worker.compile:run",
                    replace(job, subject=subject),
                    log=log,
                    environment=backends.find(subject.recipe.target).environment(),
                    timeout=subject.timeout,
                    progress=progress,
                )
        except client.WorkerFailed:
            saved = (folder / INTERMEDIATES).glob("*.pt2")
            _publish({job.log: log} | {job.log.with_name(path.name): path for path in saved})
            raise
        sources = {job.output: folder / PROGRAM} if (folder / PROGRAM).exists() else {}
        places = {job.output.parent.resolve(): (job.output.parent, folder / BESIDE)}
        if job.intermediates:
            places[job.intermediates.resolve()] = (job.intermediates, folder / INTERMEDIATES)
            sources[job.log] = log
        stale = [job.log] if job.log.is_file() else []
        for place, staged in places.values():
            manifest = place / f"{job.name}{MANIFEST}"
            stale += _written_before(manifest)
            if names := sorted(path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file()):
                listed = replace(compilation, files=(*names, manifest.name))
                (staged / manifest.name).write_bytes(msgspec.json.format(msgspec.json.encode(listed)) + b"\n")
                sources |= {place / name: staged / name for name in listed.files}
        _publish(sources)
        # Files of partitions that no longer exist, or records of another build, would mislead.
        for path in set(stale) - sources.keys():
            with _writing(path):
                path.unlink(missing_ok=True)
    return compilation, list(sources)


def read_manifest(path: Path) -> Compilation:
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=Compilation)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"{path}: is damaged or not opdrift's ({error}). Compile again.") from None


def _written_before(manifest: Path) -> list[Path]:
    try:
        names = read_manifest(manifest).files
    except BadInput:
        return []
    paths = (manifest.parent / name for name in names if ".." not in PurePosixPath(name).parts)
    return [path for path in paths if path.is_file() and path.resolve().is_relative_to(manifest.parent.resolve())]


def _refuse_unless_writable(job: Job) -> None:
    if job.output.is_dir():
        raise BadInput(f"{job.output}: is a folder, so the program cannot be written there. Choose another --output.")
    for flag, folder in (("--output", job.output.parent), ("--intermediates", job.intermediates)):
        if folder is not None:
            with _writing(folder):
                existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
                if not existing.is_dir():
                    raise BadInput(f"{existing}: is a file, and a folder is needed. Choose another {flag}.")
                tempfile.TemporaryFile(dir=existing).close()


def _publish(sources: Mapping[Path, Path]) -> None:
    """Copy all files next to their places before any takes its place, so that a full disk costs no old one."""
    copies = {path: path.with_name(f".opdrift-{uuid.uuid4().hex[:12]}") for path in sources}
    try:
        for path, copy in copies.items():
            with _writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(sources[path], copy)
        for path, copy in copies.items():
            with _writing(path):
                copy.replace(path)
    finally:
        for copy in copies.values():
            if copy.exists():
                copy.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise BadInput(f"{path}: cannot write there: {reason}. Free some space or choose another folder.") from None
