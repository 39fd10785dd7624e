"""The name of each test's folder. Every xdist worker collects the same tests, and so arrives at the same names."""

import hashlib
import re
import unicodedata
from collections import defaultdict

import pytest

_LONGEST_BYTES = 100


class Names:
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
