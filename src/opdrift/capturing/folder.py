"""The temporary folder through which a script's process hands its lowerings over. Nothing here imports torch."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from opdrift.recipe import Recipe

DEFAULT_MAX_SAMPLES = 8


@dataclass(frozen=True)
class Manifest:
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

    def manifest(self) -> Manifest:
        return msgspec.json.decode((self.folder / "manifest.json").read_bytes(), type=Manifest)

    def finish(self, manifest: Manifest) -> None:
        (self.folder / "manifest.json").write_bytes(msgspec.json.encode(manifest))


def lowerings(root: Path) -> list[Captured]:
    """Those that were written whole, in order."""
    numbers = (int(file.parent.name.rpartition("-")[2]) for file in root.glob("lowering-*/manifest.json"))
    return [Captured(root, number) for number in sorted(numbers)]


def program(root: Path, model: str) -> Path:
    return root / f"{model}.pt2"


def calls(root: Path, model: str) -> Path:
    """The inputs that any graph of the model was called on, mostly to calibrate."""
    return root / f"calls-{model}"
