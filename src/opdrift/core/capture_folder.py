"""The temporary folder through which a script's process hands its lowerings to the worker."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from opdrift.core.recipe import Recipe

DEFAULT_MAX_SAMPLES = 8
DEFAULT_MAX_STEPS = 256


@dataclass(frozen=True)
class Description:
    """What has to be known of a lowering before its recordings are loaded."""

    recipe: Recipe
    recipes: dict[str, Recipe]
    """By ExecuTorch's name for each backend in it."""
    models: dict[str, str]
    """For each method, the number of its model."""
    search_path: tuple[str, ...]
    modules: tuple[str, ...]
    libraries: tuple[str, ...]
    """These two define the custom operators."""


@dataclass(frozen=True)
class Captured:
    """One lowering's files."""

    root: Path
    number: int

    @property
    def folder(self) -> Path:
        return self.root / f"lowering-{self.number}"

    @property
    def recordings(self) -> Path:
        return self.folder / "recordings.pt"

    def runs(self, position: int) -> Path:
        """The inputs that one method of its .pte was run on."""
        return self.folder / f"runs-{position}"

    def export_result(self, position: int) -> Path:
        return self.folder / f"export-{position}.pickle"

    @property
    def refusal(self) -> str | None:
        """Why it cannot be diagnosed, as the end of a sentence."""
        if (self.folder / "refusal.txt").exists():
            return (self.folder / "refusal.txt").read_text(encoding="utf-8")
        return None if (self.folder / "description.json").exists() else "the script ended while it was being recorded."

    def refuse(self, reason: str) -> None:
        (self.folder / "refusal.txt").write_text(reason, encoding="utf-8")

    def description(self) -> Description:
        return msgspec.json.decode((self.folder / "description.json").read_bytes(), type=Description)

    def finish(self, description: Description) -> None:
        (self.folder / "description.json").write_bytes(msgspec.json.encode(description))


def most_samples(given: int | None, sequence: bool) -> int:
    return given or (DEFAULT_MAX_STEPS if sequence else DEFAULT_MAX_SAMPLES)


def lowerings(root: Path) -> list[Captured]:
    numbers = (int(place.name.rpartition("-")[2]) for place in root.glob("lowering-*"))
    return [Captured(root, number) for number in sorted(numbers)]


def program(root: Path, model: str) -> Path:
    return root / f"{model}.pt2"


def calls(root: Path, model: str) -> Path:
    """The inputs that any graph of the model was called on, mostly to calibrate."""
    return root / f"calls-{model}"
