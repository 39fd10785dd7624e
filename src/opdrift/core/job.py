"""A job: the subject, the settings and the workspace. A route says which lowerer and executor it goes through."""

import os
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import msgspec

from opdrift.core import machine, targets
from opdrift.core.board import Board
from opdrift.core.capture_folder import DEFAULT_DECODE, Captured
from opdrift.core.errors import BadInput
from opdrift.core.recipe import Goal, Recipe, Tolerances
from opdrift.core.report import FORMAT, STAGES, Coverage, Report, Stage
from opdrift.core.runner import RunnerCommand
from opdrift.core.targets import Target

LOG = "artifacts/worker.log"
PROGRAM = "artifacts/exported_program.pt2"
RECIPE = "recipe.json"
SNIPPET = "fix.txt"
FIXED = "fixed.pte"
TEXT = "artifacts/text.json"

Work = Literal[
    "diagnose",
    "locate",
    "reduce",
    "fix",
    "compile",
    "write_kit",
    "dump",
    "write_inputs",
    "read_pte",
    "unbundle",
    "bundle",
    "draw",
    "try_cases",
    "write_case",
]
"""What a worker can do with a job. `engine.jobs` has a function for each."""
Data = str | os.PathLike[str] | Iterable[Any]
"""From Python: a file or folder as `--inputs` takes it, or samples that are each shaped like the example inputs."""
DumpFormat = Literal["safetensors", "npy", "txt"]


@dataclass(frozen=True)
class Text:
    """The user's text, as tokens."""

    measured: tuple[int, ...]
    spare: tuple[int, ...] = ()
    """Those that follow, for a search."""
    start: tuple[int, ...] = ()
    """Those with which the tokenizer begins any text."""


@dataclass(frozen=True)
class Subject:
    """A model and its data."""

    model: Path = Path()
    inputs: Path | None = None
    calibration: Path | None = None
    name: str | None = None
    """What the report calls the model, if not its path."""
    method: str = "forward"
    export_result: Path | None = None
    """The pickled `export` stage, where the caller's process had the eager module."""
    quantized: Path | None = None
    """Where the caller's process ran its own quantizer: the pickled `History`, with the .pt2 beside it."""
    quantizer: Path | None = None
    """That quantizer, pickled, for experiments."""
    operators: Path | None = None
    """What the worker needs to have the custom operators of the caller's process."""
    others: Mapping[str, "Subject"] = field(default_factory=dict)
    """Where each method is a file of its own, as in a bundle: those after the first, by name."""
    measures: bytes | None = None
    """The labels and the user's function that a goal needs, as pickled `Measures`."""
    text: Text | None = None

    def __str__(self) -> str:
        return self.name or str(self.model)


@dataclass(frozen=True)
class Settings:
    """All that can change a result, apart from the subject. The bundle keeps it."""

    recipe: Recipe
    tolerances: Tolerances = Tolerances()  # noqa: RUF009
    verify: bool = False
    repeat: int = 1
    sequence: bool | None = None
    """Whether the samples are consecutive calls. None leaves that to the model: they are if it has mutable buffers."""
    decode: int = 0
    """The calls that a language model makes after the samples."""
    modules: tuple[str, ...] = ()
    """Patterns for the modules to compare; none for all."""
    goal: Goal | None = None
    sensitivity: bool = False
    """Whether to analyse what each scale costs even if quantization has no finding."""

    def consecutive(self, stateful: bool) -> bool:
        """Whether the calls of such a model share their buffers. Decoding implies that."""
        return self.decode > 0 or (stateful if self.sequence is None else self.sequence)

    def stored(self) -> dict[str, Any]:
        """As `Report.settings` has them. The recipe and the tolerances have fields of their own there."""
        plain = msgspec.json.decode(msgspec.json.encode(self))
        return {name: value for name, value in plain.items() if name not in ("recipe", "tolerances")}

    @staticmethod
    def of(report: Report) -> "Settings":
        return msgspec.convert({**report.settings, "recipe": report.recipe, "tolerances": report.tolerances}, Settings)


@dataclass(frozen=True)
class Workspace:
    """Where the work is done, what it leaves there, and how long it may take."""

    folder: Path = Path()
    """The staged bundle."""
    keep_tensors: bool = False
    keep_logits: bool = False
    """Whether a measure needs a language model's outputs for every sample."""
    gather: bool = False
    """Whether the worker also leaves the tensors of `bundle.gathered`."""
    cache: bool = True
    timeout: float = 900.0
    """Seconds that the worker may go without reporting progress."""
    budget: float = 300.0
    """Seconds for each search."""
    max_size: int | None = None
    """Bytes that the files of a fix may take."""
    reads: Path | None = None
    """Where to list the files that the work rests on."""
    runner: RunnerCommand | None = None
    """It runs every .pte in place of the simulator. `compare` turns to it after the simulator."""
    probe_bytes: int | None = None
    """The most that the probes of one program may hold."""
    max_memory: int | None = None
    """Bytes for the worker and all that it starts."""
    shares_machine: bool = False
    """Whether other jobs have the other cores, as in a sweep."""
    shrinks: bool = True
    """Whether a reproducer gets the smallest tensors that show its fault."""
    shared: Path | None = None
    """A folder for what the checks of one command have in common."""

    @property
    def side_by_side(self) -> int:
        """How many experiments may run at once. A device takes one at a time, and a memory limit leaves no room."""
        return 1 if self.runner or self.max_memory or self.shares_machine else machine.lowerings_at_once()

    @property
    def experiment_seconds(self) -> float:
        """An experiment that hangs must be given up before the worker that waits for it counts as hung."""
        return self.timeout / 2


@dataclass(frozen=True)
class Job:
    subject: Subject
    settings: Settings
    workspace: Workspace = Workspace()

    @property
    def recipe(self) -> Recipe:
        return self.settings.recipe

    @property
    def folder(self) -> Path:
        return self.workspace.folder

    def with_subject(self, **changes: Any) -> "Job":
        return replace(self, subject=replace(self.subject, **changes))

    def with_settings(self, **changes: Any) -> "Job":
        return replace(self, settings=replace(self.settings, **changes))

    def for_lowering(self, captured: Captured, decode: int | None) -> "Job":
        """The job for one of a script's lowerings. Without `decode`, a language model decodes a few tokens."""
        if captured.refusal is not None:
            which = f"lowering {captured.number}" if captured.number else "the lowering that failed"
            raise BadInput(f"{self.subject}: {which} cannot be diagnosed: {captured.refusal}")
        description = captured.description()
        usual = DEFAULT_DECODE if description.is_decoder and self.settings.sequence is None else 0
        recipe = replace(description.recipe, reading=self.recipe.reading)
        return self.with_settings(recipe=recipe, decode=usual if decode is None else decode)

    def with_workspace(self, **changes: Any) -> "Job":
        return replace(self, workspace=replace(self.workspace, **changes))


@dataclass(frozen=True)
class Route:
    """The choice of lowerer and executor. By default the recipe lowers, and the target's simulator executes."""

    captured: Captured | None = None
    """The user's script has lowered already."""
    dumps: tuple[Path, ...] = ()
    """The subject is a kit, and a device has left these folders, one for each sample."""
    board: Board | None = None
    """Its outputs are judged too."""
    until: Stage = "runtime"
    """The last stage to check, where a later one has failed. A board's outputs are judged all the same."""
    narrows: bool = True
    """False lowers no faulty segment again."""
    watched: bool = True
    """False compares only at the boundaries of partitions, after watching has failed."""

    @property
    def more_targets(self) -> list[Target]:
        """The targets of partitions that opdrift did not lower. The worker needs their environments too."""
        if self.captured:
            return [targets.find(recipe.target) for recipe in self.captured.description().recipes.values()]
        pte = self.board.pte if self.board else None
        delegates = set(pte.method.backends) if pte and not pte.obstacle else ()
        return [target for target in map(targets.for_delegate, delegates) if not target.obstacle()]


@dataclass(frozen=True)
class Build:
    """What `opdrift compile` is asked for."""

    name: str
    """What the files call the model."""
    output: Path
    """The .pte, or the .bpte that also holds samples and their expected outputs."""
    intermediates: Path | None = None
    model_input: Path | None = None
    """Example inputs, in place of the model's own."""
    compiler: str | None = None
    """A vendor's `Compiler` class, as `module:name`."""

    @property
    def log(self) -> Path:
        return (self.intermediates or self.output.parent) / f"{self.name}.compile.log"


@dataclass(frozen=True)
class Selection:
    """What `opdrift dump` is asked for. An empty filter lets everything pass."""

    modules: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    samples: frozenset[int] = frozenset()
    raw: bool = False
    format: DumpFormat = "safetensors"

    def admits(self, module: str, op: str) -> bool:
        paths = [".".join(module.split(".")[:end]) for end in range(1, module.count(".") + 2)]
        short = op.split(".")[1] if "." in op else op
        names = [op, op.rpartition(".")[0], short, short.removesuffix("_")]
        return _matches(paths, self.modules) and _matches(names, self.operators)


def _matches(names: list[str], patterns: tuple[str, ...]) -> bool:
    return not patterns or any(name == p or fnmatchcase(name, p) for name in names for p in patterns)


def method_prefix(position: int, method: str) -> str:
    """The files of each method but the first begin with its name."""
    return f"{quote(method, safe='')}-" if position else ""


def program_of(prefix: str) -> str:
    return PROGRAM.replace("/", f"/{prefix}")


def require_model(path: Path) -> None:
    if not path.is_file():
        raise BadInput(f"{path}: no such model file. Give a .py file that defines ModelUnderTest, or a .pt2.")
    if path.suffix.lower() not in (".py", ".pt2"):
        raise BadInput(f"{path}: not a model file. Give a .py file that defines ModelUnderTest, or a .pt2.")


def require_data(path: Path) -> Path:
    if not path.exists():
        raise BadInput(f"{path}: no such file or folder of samples. Check the path.")
    return path


def blank_report(job: Job) -> Report:
    """The report before anything has been checked."""
    target = targets.find(job.recipe.target)
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for package in ("opdrift", "executorch", "torch", "torchao", *target.packages):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "unknown"
    caveats = [text for precision, text in target.caveats if precision == job.recipe.precision]
    return Report(
        format=FORMAT,
        verdict="clean",
        findings=(),
        coverage=Coverage(),
        executed_on=target.executed_on,
        not_checked=STAGES,
        model=str(job.subject),
        recipe=job.recipe,
        tolerances=job.settings.tolerances,
        settings=job.settings.stored(),
        notes=(*target.notes, *caveats, *targets.untested(versions["executorch"])),
        versions=versions,
    )


def shipped_files(bundle: Path) -> list[Path]:
    """The program that a check has judged, and its weight files. `check` lowers each method into a .pte of its own."""
    return [*bundle.glob("artifacts/*model.pte"), *bundle.glob("artifacts/*.ptd")]


def fixed_files(bundle: Path) -> list[Path]:
    """The same for the program that a search has proved."""
    return [*bundle.glob(f"*{FIXED}"), *bundle.glob("*.ptd")]


def weights_file(digest: str) -> str:
    """The name of a recipe's weights in a bundle, which may hold those of its check and those of its fix."""
    return f"weights-{digest[:8]}.safetensors"
