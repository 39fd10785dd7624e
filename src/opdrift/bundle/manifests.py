"""The folders beside bundles: kits, dumps, compilations and sets of inputs. Each lists its files in a manifest."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar
from zipfile import is_zipfile

import msgspec

from opdrift import bundle
from opdrift.bundle import staging
from opdrift.core.board import Port
from opdrift.core.errors import BadInput
from opdrift.core.recipe import Recipe
from opdrift.core.report import FORMAT, Operator, Source

KIT_RECORDING = "artifacts/recording.safetensors"
KIT_PICKLE = "artifacts/recording.pickle"
"""What the first release wrote in its place."""
INPUT_LIST = "input_list.txt"
# What a compilation's worker leaves in the job's folder.
PTE, BESIDE, INTERMEDIATES = "program", "beside", "intermediates"


@dataclass(frozen=True)
class Kit:
    """The folder that goes to a device, with all that diagnosis needs when the dumps come back."""

    format: int
    model: str
    recipe: Recipe
    samples: int
    versions: dict[str, str]
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()

    @property
    def recording(self) -> str:
        return KIT_PICKLE if KIT_PICKLE in self.files else KIT_RECORDING


@dataclass(frozen=True)
class DumpedTensor:
    name: str
    """The key in a safetensors file, or the stem of the tensor's own file."""
    node: str | None
    """The id of the exported operator that made it; None for the model's inputs and outputs."""
    op: str
    module: str
    source: Source | None
    shape: tuple[int, ...]
    dtype: str
    """As the target hands it over."""
    scale: float | None
    zero_point: int | None
    partition: int | None = None
    backend_name: str | None = None
    doubtful: bool = False
    """Whether replay shows that a pass changed what the tensor means."""


@dataclass(frozen=True)
class DumpIndex:
    format: int
    model: str
    recipe: Recipe
    executed_on: str
    samples: tuple[int, ...]
    tensors: tuple[DumpedTensor, ...]
    without_tensor: tuple[str, ...]
    """The chosen operators whose results the target does not show, mostly because it fused them."""
    versions: dict[str, str]
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Compilation:
    """What was compiled. A folder that gets partitions' files keeps it as `<model>.compile.json`."""

    model: str
    recipe: Recipe
    partitions: int
    operators: tuple[Operator, ...]
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    """What this compilation wrote into the folder. The model's next compilation removes them."""
    format: int = field(default=FORMAT)


@dataclass(frozen=True)
class InputSet:
    """What `--write-inputs` wrote."""

    samples: int
    inputs: tuple[Port, ...]
    files: tuple[str, ...] = ()
    format: int = FORMAT


Content = TypeVar("Content", Kit, DumpIndex, Compilation, InputSet)


@dataclass(frozen=True)
class Manifest(Generic[Content]):
    """A kind of folder, and the file in which it describes itself."""

    name: str
    file: str
    content: type[Content]
    command: str
    """The one that writes it."""

    def read(self, folder: Path) -> Content:
        file, way_out = folder / self.file, f"Give the folder that `opdrift {self.command}` wrote, or run that again."
        try:
            content = msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=self.content)
        except OSError:
            raise BadInput(f"{folder}: has no {self.file}. {way_out}") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadInput(f"{file}: is damaged or not opdrift's ({error}). {way_out}") from None
        if content.format > FORMAT:
            raise BadInput(
                f"{folder}: has format {content.format}, and this opdrift reads up to {FORMAT}. Upgrade opdrift."
            )
        return content

    def seal(self, folder: Path, content: Content) -> Content:
        """Write the manifest, with the list of all that the folder holds."""
        content = replace(content, files=tuple(sorted(staging.files(folder) | {self.file})))
        (folder / self.file).write_bytes(bundle.encode(content))
        return content

    @property
    def kind(self) -> staging.FolderKind:
        return staging.FolderKind(self.name, lambda folder: self.read(folder).files)


KIT = Manifest("a kit", "kit.json", Kit, "compile --dump_intermediate_outputs")
DUMP = Manifest("a dump", "index.json", DumpIndex, "dump")
INPUTS = Manifest("a set of inputs", "inputs.json", InputSet, "compare --write-inputs")
COMPILED = ".compile.json"


def compilation(model: str) -> Manifest[Compilation]:
    """Several models may share a folder, so each has a manifest of its own."""
    return Manifest("a compilation", f"{model}{COMPILED}", Compilation, "compile")


@dataclass(frozen=True)
class Artifacts:
    """The files that a lowering left in a bundle or a folder."""

    place: Path
    names: frozenset[str]
    """For a folder, only those at its top."""
    read: Callable[[str], bytes]
    has: Callable[[str], bool]
    operators: tuple[Operator, ...]
    """The exported graph's, where opdrift wrote the files."""
    in_bundle: bool = False


def artifacts_at(path: Path) -> Artifacts:
    """The files of a bundle, its zip, or a folder of `compile`. For any other file, those of the folder around it."""
    if (path.is_file() and is_zipfile(path)) or path.name == bundle.REPORT or (path / bundle.REPORT).exists():
        report = (opened := bundle.Bundle(path)).report()
        names = frozenset(report.files)
        return Artifacts(opened.path, names, opened.read, names.__contains__, report.operators, in_bundle=True)
    folder = path if path.is_dir() else path.parent

    def read(name: str) -> bytes:
        try:
            return (folder / name).read_bytes()
        except OSError as error:
            raise BadInput(f"{folder / name}: cannot be read: {error.strerror}.") from None

    names = frozenset(file.name for file in folder.glob("[!.]*") if file.is_file())
    models = sorted(name.removesuffix(COMPILED) for name in names if name.endswith(COMPILED) and path.is_dir())
    operators = tuple(operator for model in models for operator in compilation(model).read(folder).operators)
    return Artifacts(folder, names, read, lambda name: (folder / name).is_file(), operators)


def sample_folder(index: int) -> str:
    """Where a sample's dump lies in the folder of dumps."""
    return f"sample-{index}"


def dump_folders(dumps: Path, kit: Kit) -> list[Path]:
    """One folder for each sample. `adb pull` may have put them one level down, and a lone dump needs none."""
    if not dumps.is_dir():
        raise BadInput(f"{dumps}: no such folder. Give the folder `dumps` that the kit's run.sh wrote on the device.")
    parent = next((p for p in (dumps, dumps / "dumps") if any(p.glob("sample-*"))), None)
    if parent is None and kit.samples == 1:
        return [dumps]
    folders = [(parent or dumps) / sample_folder(index) for index in range(kit.samples)]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise BadInput(
            f"{missing[0]}: no such folder; {len(missing)} of the kit's {kit.samples} samples have no dump. "
            "Run the kit's run.sh to its end, and pull the whole folder `dumps`."
        )
    return folders
