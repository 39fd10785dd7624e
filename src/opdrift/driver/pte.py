"""Asks the worker what a .pte holds."""

import tempfile
from pathlib import Path

from opdrift.core import targets, worker
from opdrift.core.board import PteContents
from opdrift.core.errors import BadInput
from opdrift.core.job import Job, Settings, Subject, Workspace
from opdrift.core.recipe import AS_BUILT, Recipe
from opdrift.driver import pipeline

_IDENTIFIER = slice(4, 6)


_OTHER_KINDS = {
    b"BP": "is a bundled program, with test data around the .pte. Give the plain .pte.",
    b"FT": "is a .ptd, which holds only weights. Give the .pte that goes with it.",
}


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


def _head(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(16)
    except OSError as error:
        raise BadInput(f"{file}: cannot be read: {error.strerror}. Check the path.") from None
