"""Asks the worker what a .pte holds, and to open or make a bundled one."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from opdrift.bundle.manifests import InputSet
from opdrift.core import targets, worker
from opdrift.core.board import Board, PteContents
from opdrift.core.errors import BadInput
from opdrift.core.job import Job, Settings, Subject, Workspace
from opdrift.core.progress import Progress
from opdrift.core.recipe import AS_BUILT, Recipe
from opdrift.driver import pipeline

_IDENTIFIER = slice(4, 6)
_OTHER_KINDS = {b"FT": "is a .ptd, which holds only weights. Give the .pte that goes with it."}


def is_program(path: Path) -> bool:
    """By its name, or by how it begins."""
    if not path.is_file():
        return path.suffix.lower() == ".pte" and not path.exists()
    return path.suffix.lower() in (".pte", ".bpte", ".ptd") or _head(path)[_IDENTIFIER] == b"ET"


def read(file: Path, target: str = targets.OTHER.name) -> PteContents:
    """With a target, the worker that is started can go on to check on it."""
    head = _head(file)
    if head[_IDENTIFIER] != b"ET":
        problem = "is not an ExecuTorch program. Give the file that holds `to_executorch().buffer`."
        if not head:
            problem = "is empty. Export or copy it again."
        elif head.startswith(b"version https:"):
            problem = "is only a Git LFS pointer. Fetch the program with `git lfs pull`."
        raise BadInput(f"{file}: {_OTHER_KINDS.get(head[_IDENTIFIER], problem)}")
    with tempfile.TemporaryDirectory(prefix="opdrift-") as folder:
        try:
            job = Job(Subject(file), Settings(Recipe(target, AS_BUILT)), Workspace(Path(folder)))
            program: PteContents = pipeline.call("read_pte", job)
        except worker.WorkerFailed as failure:
            raise BadInput(
                f"{file}: cannot be read: {failure.failure.reason}. Check that ExecuTorch is installed."
            ) from None
    return program


def require_data(file: Path, beside: bool) -> None:
    if not beside:
        raise BadInput(f"{file}: a .ptd holds the weights of a program. Give that with --pte, or leave --ptd out.")
    if _head(file)[_IDENTIFIER] != b"FT":
        raise BadInput(f"{file}: is not a .ptd. Give a file that `write_tensor_data_to_file` wrote.")


def is_bundled(file: Path) -> bool:
    return _head(file)[_IDENTIFIER] == b"BP"


@contextmanager
def unbundled(file: Path, target: str, most: int | None = None) -> Iterator[tuple[Path, Mapping[str, Path]]]:
    """The plain .pte, and for a .bpte the file with the `most` first samples of each method."""
    if not is_bundled(file):
        yield file, {}
        return
    with tempfile.TemporaryDirectory(prefix="opdrift-") as folder:
        job = Job(Subject(file), Settings(Recipe(target, AS_BUILT)), Workspace(Path(folder)))
        plain = Path(folder, "bundled.pte")
        try:
            try:
                samples = pipeline.call("unbundle", job, plain, most)
            except worker.WorkerFailed:
                raise BadInput(
                    f"{file}: begins like a bundled program, but is cut short or damaged. Copy it again."
                ) from None
            yield plain, samples
        except BadInput as error:
            raise BadInput(re.sub(rf"{re.escape(folder)}/bundled[.\w]*\w", lambda _: str(file), str(error))) from None


def bundle(job: Job, board: Board, out: Path, progress: Progress) -> InputSet:
    if out.exists() and not (out.is_file() and is_bundled(out)):
        raise BadInput(f"{out}: is there already, and is no bundled program. Choose another name.")
    with tempfile.TemporaryDirectory(prefix="opdrift-") as folder:
        draft = Path(folder, "draft.bpte")
        try:
            made: InputSet = pipeline.call(
                "bundle", job.with_workspace(folder=draft.parent), board, draft, progress=progress
            )
            out.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft, out)
        except worker.WorkerFailed as failure:
            raise BadInput(
                f"{out}: could not be made: {failure.failure.reason}. Give --write-inputs a folder."
            ) from None
        except OSError as error:
            raise BadInput(f"{out}: cannot be written: {error.strerror}. Choose another place.") from None
    return made


def _head(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(16)
    except OSError as error:
        raise BadInput(f"{file}: cannot be read: {error.strerror}. Check the path.") from None
