"""The temporary folder through which a script's process hands its lowerings to the worker."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec

from opdrift.core.recipe import Recipe
from opdrift.core.report import Stage

RUNNER_MARK = "runner"
REQUEST = "request.pickle"
"""For the script's process: the job, the limit on samples, the tokens to decode, and the recipes to apply."""
LEFT_OUT = "left-out.txt"
"""In a folder of calls: how many later ones were not kept."""
DEFAULT_MAX_SAMPLES = 8
DEFAULT_MAX_STEPS = 256
DEFAULT_DECODE = 4


@dataclass(frozen=True)
class Description:
    """What has to be known of a lowering before its recordings are loaded."""

    recipe: Recipe
    recipes: dict[str, Recipe]
    """By ExecuTorch's name for each backend in it."""
    models: dict[str, str]
    """For each method, the number of its model."""
    is_decoder: bool = False
    """Whether the script's metadata says that it is a language model with a KV cache."""
    calls: tuple[int, ...] = ()
    """The numbers of the script's calls that led to it."""
    applied: int | None = None
    """Which of the user's recipes was applied to it."""
    unapplied: str = ""
    """Why none was, though one is for this lowering."""


@dataclass(frozen=True)
class Unfinished:
    """A call of the script's lowering that did not return."""

    stage: Stage
    function: str
    reason: str | None = None
    """The exception in one line. None if the process died."""
    log: str = ""
    lowered: bool = False
    """Whether the recordings reach past the backend."""


@dataclass(frozen=True)
class Captured:
    """One lowering's files."""

    root: Path
    number: int
    """0 for the lowering that the script was in the middle of."""

    @property
    def folder(self) -> Path:
        return self.root / f"lowering-{self.number}"

    @property
    def recordings(self) -> Path:
        """Missing if the script's process died in this lowering."""
        return self.folder / "recordings.pt"

    @property
    def compiled(self) -> Path:
        """Each recording's .pte and its partitions' weights, which `torch.save` would copy twice in memory."""
        return self.folder / "compiled.pickle"

    @property
    def weights(self) -> Path:
        """The .ptd files that go with the .pte, if they are not those that the lowering made."""
        return self.folder / "weights"

    @property
    def no_weights_mark(self) -> Path:
        """It is there if the script left the .pte on disk, and not the .ptd that it needs."""
        return self.folder / "no-weights"

    @property
    def calls(self) -> Path:
        """For each method, the script's calls that led to it."""
        return self.folder / "calls.pickle"

    @property
    def operators(self) -> Path:
        """What the worker needs to have the script's custom operators."""
        return self.folder / "operators.pickle"

    @property
    def unfinished(self) -> Unfinished | None:
        file = self.folder / "unfinished.json"
        return msgspec.json.decode(file.read_bytes(), type=Unfinished) if file.exists() else None

    def leave_unfinished(self, call: Unfinished) -> None:
        (self.folder / "unfinished.json").write_bytes(msgspec.json.encode(call))

    @property
    def runs(self) -> Path:
        """The calls that the script made on its .pte."""
        return self.folder / "runs"

    @property
    def inputs_mark(self) -> Path:
        """It is there if --inputs gave the samples."""
        return self.folder / "inputs-given"

    def model_outputs(self, position: int) -> Path:
        """What one method's model gave, as it was before the script changed it."""
        return self.folder / f"outputs-{position}"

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


def lowerings(root: Path, failed: bool) -> list[Captured]:
    """In the script's order. An unfinished one counts only if the script `failed`, and did not catch the exception."""
    numbers = {int(place.name.rpartition("-")[2]) for place in root.glob("lowering-*")}
    return [Captured(root, number) for number in (*sorted(numbers - {0}), *numbers & {0}) if number or failed]


def given_to(root: Path, call: int, method: str, methods: Collection[str]) -> Path:
    """The program that went into a call which lowers these methods."""
    return root / (f"given-{call}-{sorted(methods).index(method)}.pt2" if len(methods) > 1 else f"given-{call}.pt2")


def calibration(root: Path, call: int) -> Path:
    """The inputs, whole, on which the prepared graph that came of this call was run."""
    return root / f"calibration-{call}"


def program(root: Path, model: str) -> Path:
    return root / f"{model}.pt2"


def calls(root: Path, model: str) -> Path:
    """The inputs that any graph of the model was called on, mostly to calibrate."""
    return root / f"calls-{model}"


def has_runner(root: Path) -> bool:
    """Whether a device will run the lowerings."""
    return (root / RUNNER_MARK).exists()
