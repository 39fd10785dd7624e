"""A kit: the folder that goes to a device, with all that diagnosis needs when the dumps come back. No torch here."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from opdrift import staging
from opdrift.errors import BadInput
from opdrift.recipe import Recipe
from opdrift.report import FORMAT

MANIFEST = "kit.json"
RECORDING = "artifacts/recording.pickle"


@dataclass(frozen=True)
class Kit:
    format: int
    model: str
    recipe: Recipe
    samples: int
    versions: dict[str, str]
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()


def sample_folder(index: int) -> str:
    """Where a sample's dump lies in the folder of dumps."""
    return f"sample-{index}"


def read(folder: Path) -> Kit:
    way_out = "Give the folder that `opdrift compile --dump_intermediate_outputs` wrote."
    try:
        kit = msgspec.json.decode((folder / MANIFEST).read_bytes().removeprefix(b"\xef\xbb\xbf"), type=Kit)
    except OSError:
        raise BadInput(f"{folder}: has no {MANIFEST}. {way_out}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"{folder / MANIFEST}: is damaged or not opdrift's ({error}). {way_out}") from None
    if kit.format > FORMAT:
        raise BadInput(f"{folder}: has format {kit.format}, and this opdrift reads up to {FORMAT}. Upgrade opdrift.")
    return kit


def seal(folder: Path, kit: Kit) -> Kit:
    kit = replace(kit, files=tuple(sorted(staging.files(folder) | {MANIFEST})))
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(kit)) + b"\n")
    return kit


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


KIND = staging.Kind("a kit", lambda folder: read(folder).files)
