"""The files that a check needs: they go to a cluster with it, and a change in any makes its result stale."""

import ast
import hashlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from opdrift.bundle.data import discovery
from opdrift.core import reads
from opdrift.core.backports import file_digest
from opdrift.core.errors import BadInput
from opdrift.driver.sweep.cells import Cell

# A word in the source may name a folder by chance.
_MOST_IN_NAMED_FOLDER = 200
_LARGEST_HASHED = 64 << 20
_LISTS = (".txt", ".list", ".lst")


class Needs:
    """Looks at each file once a sweep."""

    def __init__(self, out: Path) -> None:
        self._out = out.resolve()
        self._digests: dict[Path, object] = {}
        self._of_path: dict[Path, set[Path]] = {}
        self._of_model: dict[Path, tuple[set[Path], set[Path]]] = {}

    def completed(self, cell: Cell) -> Cell:
        job = cell.job
        if job.subject.model not in self._of_model:
            self._of_model[job.subject.model] = self._model(job.subject.model)
        near, far = self._of_model[job.subject.model]
        settings = [Path(value) for value in job.recipe.options.values() if Path(value).is_absolute()]
        given = filter(None, (job.subject.inputs, job.subject.calibration, *cell.include, *settings))
        files = near.union(*map(self._data, given))
        state = [job.subject, job.settings, Path.cwd(), [(file, self._digest(file)) for file in sorted(files | far)]]
        digest = hashlib.sha256(msgspec.json.encode(state, enc_hook=ascii, order="sorted")).hexdigest()
        return replace(cell, files=tuple(sorted(files)), digest=digest)

    def _data(self, path: Path) -> set[Path]:
        if path not in self._of_path:
            files = set(self._walk(path))
            lists = [file for file in files if file.suffix.lower() in _LISTS and (file == path or "list" in file.name)]
            self._of_path[path] = files.union(*map(_listed, lists))
        return self._of_path[path]

    def _model(self, model: Path) -> tuple[set[Path], set[Path]]:
        """The model with the neighbours that it imports or names, and the files that it names by absolute paths."""
        near, far, pending = {model}, set(), [model]
        while pending:
            source = pending.pop()
            modules, texts = _mentions(source, model.parent) if source.suffix.lower() == ".py" else ([], set())
            found = {file for path in modules for file in (path / "__init__.py", Path(f"{path}.py")) if _is_file(file)}
            for text in texts:
                for path in {_plain(base / text) for base in (source.parent, model.parent, Path.cwd())}:
                    if not Path(text).is_absolute():
                        found.update(self._named(path, model))
                    elif _is_file(path) and not text.startswith(("/proc/", "/sys/")):
                        far.add(path)
            pending += found - near
            near |= found
        return near, far

    def _named(self, path: Path, model: Path) -> list[Path]:
        if model.is_relative_to(path) or Path.cwd().is_relative_to(path):
            return []
        files = list(itertools.islice(self._walk(path), _MOST_IN_NAMED_FOLDER + 1))
        return files if len(files) <= _MOST_IN_NAMED_FOLDER else []

    def _walk(self, path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        try:
            if path.is_file():
                yield path
            elif path.is_dir() and (real := path.resolve()) not in (*above, self._out):
                for entry in sorted(path.iterdir()):
                    if not entry.name.startswith(".") and entry.name != "__pycache__":
                        yield from self._walk(entry, (*above, real))
        except (OSError, ValueError):  # the check says so, if it needs the file
            return

    def _digest(self, file: Path) -> object:
        if file not in self._digests:
            marked = self._digests[file] = reads.mark(file)
            if marked and marked[0] <= _LARGEST_HASHED and os.access(file, os.R_OK):
                with file.open("rb") as stream:
                    self._digests[file] = file_digest(stream, hashlib.sha256())
        return self._digests[file]


def _mentions(source: Path, root: Path) -> tuple[list[Path], set[str]]:
    """Where the modules that a source file imports would lie, without suffix, and its short texts."""
    try:
        nodes = list(ast.walk(ast.parse(source.read_bytes())))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return [], set()
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    texts = {text for text in constants if isinstance(text, str) and 0 < len(text) < 256 and text.isprintable()}
    imports = [(root, text) for text in texts if all(part.isidentifier() for part in text.split("."))]
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += [(root, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = _plain(source.joinpath(*[".."] * node.level)) if node.level else root
            imports += [(base, f"{node.module or ''}.{alias.name}".strip(".")) for alias in node.names]
    dotted = [(base, name.split(".")) for base, name in imports]
    return [base.joinpath(*parts[:end]) for base, parts in dotted for end in range(1, len(parts) + 1)], texts


def _listed(file: Path) -> set[Path]:
    try:
        return {_plain(path) for sample in discovery.read_input_list(file) or () for path in sample.values()}
    except BadInput:  # the check says so, if this is the list that it reads
        return set()


def _plain(path: Path) -> Path:
    """Absolute and without `..`, but with its links, since others find it under that name."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (it does not raise for a text that is too long for a name)
