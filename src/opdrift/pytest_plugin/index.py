"""The list of all bundles of a run. Entries reach it on the tests' reports, also from xdist's workers."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import pytest

INDEX = "index.json"
ATTRIBUTE = "opdrift_bundles"


class Entry(TypedDict):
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
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._entries: dict[str, Entry] = {}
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
