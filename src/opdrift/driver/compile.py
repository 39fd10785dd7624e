"""One model's compilation: the worker stages its files, and they are then put in their places."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from opdrift.bundle import manifests, staging
from opdrift.bundle.manifests import Compilation, Manifest
from opdrift.core import worker
from opdrift.core.errors import BadInput
from opdrift.core.job import LOG, Build, Job
from opdrift.core.progress import Progress, quietly
from opdrift.driver import pipeline


def compile_model(job: Job, build: Build, progress: Progress = quietly) -> tuple[Compilation, list[Path]]:
    """Compile in a worker, and say which files were written. `WorkerFailed` leaves the log and the ATen graph."""
    _refuse_unless_writable(build)
    manifest = manifests.compilation(build.name)
    with tempfile.TemporaryDirectory(prefix="opdrift-compile-") as scratch:
        job = job.with_workspace(folder=Path(scratch))
        folder, log = job.folder, job.folder / LOG
        try:
            with _writing(folder):
                compilation: Compilation = pipeline.call("compile", job, build, progress=progress)
        except worker.WorkerFailed as failure:
            failure.log = build.log
            saved = (folder / manifests.INTERMEDIATES).glob("*.pt2")
            _publish({build.log: log} | {build.log.with_name(path.name): path for path in saved})
            raise
        sources = {build.output: folder / manifests.PTE} if (folder / manifests.PTE).exists() else {}
        places = {build.output.parent.resolve(): (build.output.parent, folder / manifests.BESIDE)}
        if build.intermediates:
            places[build.intermediates.resolve()] = (build.intermediates, folder / manifests.INTERMEDIATES)
            sources[build.log] = log
        stale = [build.log] if build.log.is_file() else []
        for place, staged in places.values():
            stale += _written_before(manifest, place)
            if staging.files(staged):
                sources |= {place / name: staged / name for name in manifest.seal(staged, compilation).files}
        _publish(sources)
        # Files of partitions that no longer exist, or records of another build, would mislead.
        for path in set(stale) - sources.keys():
            with _writing(path):
                path.unlink(missing_ok=True)
    return compilation, list(sources)


def _written_before(manifest: Manifest[Compilation], folder: Path) -> list[Path]:
    try:
        names = manifest.read(folder).files
    except BadInput:
        return []
    paths = (folder / name for name in names if ".." not in PurePosixPath(name).parts)
    return [path for path in paths if path.is_file() and path.resolve().is_relative_to(folder.resolve())]


def _refuse_unless_writable(build: Build) -> None:
    if build.output.is_dir():
        raise BadInput(f"{build.output}: is a folder, so the program cannot be written there. Choose another --output.")
    for flag, folder in (("--output", build.output.parent), ("--intermediates", build.intermediates)):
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
