"""Reads what a lowering became from a bundle, a folder or one flatbuffer. It runs no code and imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from opdrift.backend import BadInput
from opdrift.backend.cli import Artifacts, Operator, artifacts_at, install_command
from opdrift.backends.arm import records, vela
from opdrift.backends.arm.records import Exported, Record

if TYPE_CHECKING:
    from opdrift.backends.arm.flatbuffer import TosaOperator

# Arm's compiler has one of each for all partitions, and the last partition's stays.
_LAST_RECORDS, _LAST_DATABASE, _LAST_TOSA = "debug.json", "output/out_debug.xml", "out.tosa"


@dataclass(frozen=True)
class Traced:
    """A computing TOSA operator, with what it was made of and what Vela made of it."""

    partition: str
    region: str
    index: int
    name: str
    outputs: tuple[str, ...]
    operands: tuple[str, ...]
    """The constants and graph inputs that it reads."""
    exported: Exported | None
    npu: tuple[vela.Operation, ...] = ()


@dataclass
class Listing:
    operators: tuple[Operator, ...] = ()
    """The exported graph's, where opdrift wrote the folder."""
    traced: list[Traced] = field(default_factory=list)
    npu: dict[str, list[vela.Operation]] = field(default_factory=dict)
    """Every operation by partition, traced or not."""
    notes: list[str] = field(default_factory=list)


def load(path: Path) -> Listing:
    if not path.exists():
        raise BadInput(f"{path}: no such file or folder. Give a bundle, an --intermediates folder or a .tosa file.")
    files = artifacts_at(path)
    listing, flatbuffers = Listing(files.operators), _flatbuffers(files)
    if not (files.in_bundle or path.is_dir()):
        return _with_flatbuffers(listing, files, [path.name], path)
    if flatbuffers and files.in_bundle and find_spec("tosa") is None:
        listing.notes.append(f"Its TOSA was not read. Install the reader with: {install_command('tosa')}")
    elif flatbuffers:
        return _with_flatbuffers(listing, files, flatbuffers, files.place)
    if listing.operators:
        return listing
    if files.in_bundle:
        raise BadInput(f"{files.place}: lists no operators, since its check stopped early. `opdrift show` says why.")
    raise BadInput(
        f"{path}: holds no bundle and no partition's files. "
        "Compile with --intermediates DIR, and for an Arm target with --enable_debug_mode json."
    )


def _flatbuffers(files: Artifacts) -> list[str]:
    names = sorted((name for name in files.names if name.endswith(".tosa")), key=lambda name: (len(name), name))
    return [name for name in names if name != _LAST_TOSA] or names


def _with_flatbuffers(listing: Listing, files: Artifacts, names: Sequence[str], subject: Path) -> Listing:
    graphs = {name: _operators(files, name) for name in names}
    recorded = False
    for name, operators in graphs.items():
        stem = name.removesuffix(".tosa")
        found = {o.key: record for o in operators if (record := _embedded(o.location))}
        if not found and stem + records.JSON in files.names:
            found = _paired(operators, _records(files, stem + records.JSON))
            if not found and any(operator.computing for operator in operators):
                raise BadInput(f"{files.place / stem}{records.JSON}: is not of {name}. Compile again.")
        elif not found and _LAST_RECORDS in files.names and name == _owner_of_last_records(files, graphs):
            found = _paired(operators, _records(files, _LAST_RECORDS))
        partition = Path(stem).name
        recorded = recorded or bool(found)
        if not found:
            listing.notes.append(f"{partition} has no debug records, so its operators are untraced.")
        if database := _database(files, name):
            try:
                listing.npu[partition] = vela.operations(files.read(database))
            except ValueError as error:
                raise BadInput(f"{files.place / database}: is damaged: {error}. Compile again.") from None
        listing.traced += _traced(partition, operators, found, listing.npu.get(partition, ()))
    if not recorded:
        raise BadInput(
            f"{subject}: was compiled without debug mode, or its records are missing, so nothing leads to a line. "
            "Compile again with --enable_debug_mode json, or tosa to keep the records in the flatbuffer."
        )
    return listing


def _operators(files: Artifacts, name: str) -> list["TosaOperator"]:
    if find_spec("tosa") is None:
        raise BadInput(f"{files.place / name}: reading TOSA needs the module tosa: {install_command('tosa')}")
    from opdrift.backends.arm import flatbuffer

    try:
        return flatbuffer.operators(files.read(name))
    except flatbuffer.Damaged as error:
        raise BadInput(f"{files.place / name}: {error}. Give a whole .tosa file, or compile again.") from None


def _embedded(location: str) -> Record | None:
    """Other tools keep texts of their own in a location."""
    try:
        return msgspec.json.decode(location, type=Record)
    except (msgspec.DecodeError, RecursionError):
        return None


def _records(files: Artifacts, name: str) -> list[Record]:
    try:
        return msgspec.json.decode(files.read(name).removeprefix(b"\xef\xbb\xbf"), type=list[Record])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"{files.place / name}: holds no whole debug records ({error}). Compile again.") from None


def _paired(operators: Sequence["TosaOperator"], listed: Sequence[Record]) -> dict[tuple[str, int], Record]:
    """Each record under its operator's key; nothing if any of them is of another graph."""
    keys = {((o.outputs or ("",))[0], str(o.number)): o.key for o in operators}
    names = [(str(r.tosa_info.get("node_name")), str(r.tosa_info.get("operator_id"))) for r in listed]
    return {keys[name]: r for name, r in zip(names, listed, strict=True)} if keys.keys() >= set(names) else {}


def _owner_of_last_records(files: Artifacts, known: Mapping[str, Sequence["TosaOperator"]]) -> str | None:
    """Partitions share tensor names, so the records must fit one of them better than any other."""
    listed, misfits = _records(files, _LAST_RECORDS), {}
    for name in _flatbuffers(files):
        operators = known[name] if name in known else _operators(files, name)
        if paired := _paired(operators, listed):
            misfits[name] = sum(operator.computing and operator.key not in paired for operator in operators)
    best = [name for name in misfits if misfits[name] == min(misfits.values())]
    best = best if len(best) == 1 else [name for name in best if _given_to_vela_last(files, name)]
    return best[0] if len(best) == 1 else None


def _given_to_vela_last(files: Artifacts, name: str) -> bool:
    return _LAST_TOSA in files.names and files.read(_LAST_TOSA) == files.read(name)


def _database(files: Artifacts, name: str) -> str | None:
    if (own := name.removesuffix(".tosa") + vela.DATABASE) in files.names:
        return own
    alone = _LAST_TOSA not in files.names and _flatbuffers(files) == [name]
    return _LAST_DATABASE if files.has(_LAST_DATABASE) and (alone or _given_to_vela_last(files, name)) else None


def _traced(
    partition: str,
    operators: Sequence["TosaOperator"],
    found: Mapping[tuple[str, int], Record],
    npu: Sequence[vela.Operation],
) -> list[Traced]:
    computing = [operator for operator in operators if operator.computing]
    computed = {name for operator in computing for name in operator.outputs}
    made: dict[tuple[str, int | None], tuple[vela.Operation, ...]] = {}
    for operation in npu:
        made["", operation.tosa_index] = (*made.get(("", operation.tosa_index), ()), operation)
    return [
        Traced(
            partition,
            operator.region,
            operator.index,
            operator.name,
            operator.outputs,
            tuple(name for name in operator.inputs if name not in computed),
            found[operator.key].exported() if operator.key in found else None,
            made.get(operator.key, ()),
        )
        for operator in computing
    ]
