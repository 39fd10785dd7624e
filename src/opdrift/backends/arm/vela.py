"""Reads Vela's debug database: the NPU operations, where they lie in the command stream, and what they cost."""

import csv
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

DATABASE = ".vela-debug.xml"
SUMMARY = ".vela-summary.csv"

# Vela does not escape the path in the root element, so the file is not always XML.
_TABLE = re.compile(r'<table name="(\w+)">\s*<!\[CDATA\[(.*?)\]\]>', re.DOTALL)
Row = dict[str, str]


@dataclass(frozen=True)
class Operation:
    name: str
    offsets: tuple[int, ...]
    """Of the command that starts it, in bytes from the first command. It has one for each stripe."""
    tosa_index: int | None
    """The position in the flatbuffer of the TOSA operator that Vela made it of."""
    tensor: str
    cycles: int
    macs: int
    sram_bytes: int
    """All the SRAM that is in use while it runs."""
    weight_bytes: int
    """After Vela's compression."""

    def __str__(self) -> str:
        return f"{self.name} at offset {self.offsets[0]}" if self.offsets else self.name


def operations(database: bytes) -> list[Operation]:
    """In the order in which they run. Raises ValueError if the database is damaged."""
    text = database.decode(errors="replace")
    try:
        tables = {name: list(csv.DictReader(body.strip().splitlines())) for name, body in _TABLE.findall(text)}
        if "</debug>" not in text or "source" not in tables:
            raise ValueError("it is cut off or not Vela's")
        return _operations(defaultdict(list, tables))
    except (KeyError, TypeError, csv.Error) as error:
        raise ValueError(f"a table is malformed at {error}") from None


def sram(summary: bytes) -> tuple[float, float]:
    """The bytes of SRAM that the partition needs, and those that the memory mode offers."""
    row = next(csv.DictReader(summary.decode(errors="replace").splitlines()))
    return float(row["sram_memory_used"]) * 1024, float(row["arena_cache_size"]) * 1024


def _operations(tables: dict[str, list[Row]]) -> list[Operation]:
    # The key is an index in a block, so with control flow it can stand for several operators.
    keys = Counter(int(row["ext_key"]) for row in tables["source"])
    sources = {row["id"]: key for row in tables["source"] if (key := int(row["ext_key"])) >= 0 and keys[key] == 1}
    weights = {row["id"]: int(row.get("weight_total_bytes") or 0) for row in tables["perf_debug"]}
    leaders = {row["id"]: row["group_id"] for row in tables["group"]}
    offsets: dict[str, tuple[int, ...]] = defaultdict(tuple)
    for row in tables["queue"]:
        offsets[row["scheduled_id"]] += (int(row["offset"]),)
    optimised = {row["id"]: row for row in tables["optimised"]}
    scheduled = {row["id"]: row for row in tables["perf"]}
    for row in tables["queue"]:
        scheduled.setdefault(row["scheduled_id"], optimised.get(row["optimised_id"], {}))
    found = []
    running: tuple[int, ...] = ()
    for number, row in scheduled.items():
        # An operation that is fused into the one before it has no command of its own.
        running = offsets[number] or (running if number in leaders else ())
        found.append(
            Operation(
                name=row.get("operator", "unknown"),
                offsets=running,
                tosa_index=sources.get(row.get("source_id", "")),
                tensor=row.get("name", ""),
                cycles=int(row.get("op_cycles", 0)),
                macs=int(row.get("mac_count", 0)),
                sram_bytes=int(row.get("staging_usage", 0)),
                weight_bytes=weights.get(number, 0),
            )
        )
    return found
