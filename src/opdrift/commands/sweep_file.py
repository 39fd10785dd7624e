"""A sweep in a TOML file. Its keys are the command's flags, and the command's own parser reads their values."""

import argparse
import difflib
import glob
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from opdrift.core.errors import BadInput, one_line

Values = dict[str, Any]
"""Parsed values, by their flags' destinations."""

_PLURALS = {"targets": "target", "precisions": "precision", "models": "model"}
_WHOLE_SWEEP = ("out", "jobs", "scheduler")


@dataclass(frozen=True)
class SweepModel:
    model: Path
    name: str | None
    settings: Values
    """Those of this model alone."""


class SweepFile:
    def __init__(self, path: Path, parser: argparse.ArgumentParser, flags: Mapping[str, str]) -> None:
        """`flags` has the parser's flag for each destination."""
        self._path, self._parser, self._flags = path, parser, flags
        try:
            content = tomli.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise BadInput(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
        except UnicodeDecodeError:
            raise BadInput(f"{path}: is not UTF-8, as TOML must be. Save it in that encoding.") from None
        except (tomli.TOMLDecodeError, RecursionError) as error:
            raise BadInput(f"{path}: is not TOML: {error}. Put text in plain quotes, and write paths with /.") from None
        listed = [item for key in ("models", "model") for item in _items(content.pop(key, []))]
        self.settings = self._settings(content, str(path))
        self.entries = [entry for number, item in enumerate(listed, 1) for entry in self._entries(item, number)]

    def _entries(self, item: Any, number: int) -> list[SweepModel]:
        where = f"{self._path}, model {number}"
        table = dict(item) if isinstance(item, dict) else {"path": item}
        pattern, name = table.pop("path", None), table.pop("name", None)
        if not isinstance(pattern, str) or not isinstance(name, str | None):
            raise BadInput(f'{where}: needs its file as text, as in path = "model.py". A name is text too.')
        for key in table.keys() & _WHOLE_SWEEP:
            raise BadInput(f"{where}: {key} holds for the whole sweep. Move it above the first [[model]].")
        settings, exact = self._settings(table, where), self._beside(pattern)
        found = [] if exact.exists() else sorted(glob.glob(pattern, root_dir=self._path.parent, recursive=True))  # noqa: PTH207
        return [SweepModel(model, name, settings) for model in map(self._beside, found or [pattern])]

    def _settings(self, table: Mapping[str, Any], where: str) -> Values:
        settings: Values = {}
        for key, value in table.items():
            name = _PLURALS.get(key, key).replace("-", "_")
            if name not in self._flags:
                known = [flag.removeprefix("--") for flag in self._flags.values()]
                near = difflib.get_close_matches(key.lower(), [*known, *_PLURALS], n=1)
                hint = f"Did you mean {near[0]}?" if near else f"There are models, {', '.join(known)}."
                hint = "List the models above the first [[model]]." if name == "model" else hint
                raise BadInput(f"{where}: there is no setting {key!r}. {hint}")
            if name in settings:
                raise BadInput(f"{where}: sets {name} twice, under two spellings. Keep one.")
            settings[name] = self._value(name, value, f"{where}: {key}")
        return settings

    def _value(self, name: str, value: Any, where: str) -> Any:
        flag, items = self._flags[name], _items(value)
        if name == "sequence" or isinstance(self._parser.get_default(name), bool):
            if not isinstance(value, bool):
                raise BadInput(f"{where} is {value!r}. Write true or false, without quotes.")
            return value
        if not items or any(isinstance(item, bool) or not isinstance(item, str | int | float) for item in items):
            raise BadInput(f"{where} is {value!r}. Give it the value that {flag} would take.")
        texts = list(map(str, items)) if name == "include" else [",".join(map(str, items))]
        try:
            parsed = getattr(self._parser.parse_args([f"{flag}={text}" for text in texts]), name)
        except argparse.ArgumentError as error:
            raise BadInput(f"{where} cannot be {value!r}: {error.message}.") from None
        if isinstance(parsed, Path) and len(items) > 1:
            raise BadInput(f"{where} is a list. Give one file or folder.")
        if name == "include":
            return list(map(self._beside, parsed))
        # A target's option may name a file, as Vela's configuration does.
        is_file = isinstance(parsed, str) and self._beside(parsed).is_file()
        return self._beside(parsed) if isinstance(parsed, Path) else str(self._beside(parsed)) if is_file else parsed

    def _beside(self, path: str | Path) -> Path:
        try:
            place = self._path.parent / Path(path).expanduser()
            place.exists()
        except (OSError, RuntimeError) as error:
            raise BadInput(f"{self._path}: {str(path)!r:.80} is no usable path ({one_line(error):.80}).") from None
        return place


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
