"""The folders of a run: each test's own, and the index that lists them all."""

import hashlib
import json
import os
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import pytest

INDEX = "index.json"
ATTRIBUTE = "opdrift_bundles"

_LONGEST_BYTES = 100


class IndexRow(TypedDict):
    test: str
    outcome: str
    target: str
    precision: str
    verdict: str
    bundle: str
    """Relative to the index, like `zip`."""
    zip: str | None


def out_folder(config: pytest.Config) -> Path:
    given, configured = config.getoption("opdrift_out"), config.getini("opdrift_out")
    if configured and not given:
        return config.rootpath / Path(configured).expanduser()
    return config.invocation_params.dir / Path(given or ".outputs").expanduser()


class Index:
    """Rows reach it on the tests' reports, also from xdist's workers."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._entries: dict[str, IndexRow] = {}
        self._message = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._entries |= {entry["bundle"]: entry for entry in getattr(report, ATTRIBUTE, ())}

    def pytest_sessionfinish(self) -> None:
        if not self._entries:
            return
        file, count = out_folder(self._config) / INDEX, len(self._entries)
        draft = file.with_name(f".opdrift-{os.getpid()}.json")
        try:
            if file.exists() and not _is_index(file):
                raise FileExistsError("another program's file is in its place")
            content = {"opdrift_bundles": [entry for _, entry in sorted(self._entries.items())]}
            draft.write_text(json.dumps(content, indent=2) + "\n", encoding="ascii")
            draft.replace(file)
            self._message = f"opdrift: {count} bundle{'s' * (count > 1)}, listed in {file}"
        except OSError as error:
            self._message = f"opdrift: warning: {file} was not written: {error.strerror or error}."
            with suppress(OSError):
                draft.unlink()

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._message:
            terminalreporter.write_sep("-", self._message)


def _is_index(file: Path) -> bool:
    with file.open("rb") as stream:
        return b'"opdrift_bundles"' in stream.read(64)


class FolderNames:
    """Every xdist worker collects the same tests, and so arrives at the same names."""

    def __init__(self) -> None:
        self._tests: dict[str, list[pytest.Item]] = defaultdict(list)

    def expect(self, item: pytest.Item) -> None:
        # Some file systems ignore case.
        self._tests[_plain(item.name).casefold()].append(item)

    def of(self, item: pytest.Item) -> str:
        """The test's own name where that is short and unique, else with a digest of its id."""
        name = _plain(item.name)
        namesakes = self._tests[name.casefold()]
        if name and namesakes == [item] and len(name.encode()) <= _LONGEST_BYTES:
            return name
        twins = [other for other in namesakes if other.nodeid == item.nodeid]
        identity = f"{item.nodeid} {twins.index(item) if item in twins else 0}"
        digest = hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()[:10]
        return f"{name.encode()[:_LONGEST_BYTES].decode(errors='ignore')}+{digest}"


def _plain(name: str) -> str:
    """With no dot or plus sign, it can be neither a path, nor another test's zip, nor a name with a digest."""
    return re.sub(r"[^\w-]+", "_", unicodedata.normalize("NFC", name.removesuffix("]")))
