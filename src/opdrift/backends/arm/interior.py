"""Ties each operator of a partition's flatbuffer, and each of Vela's operations, to the exported graph."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from opdrift.backend import Gap, Interior, Tap, provenance
from opdrift.backend.hints import Partition
from opdrift.backends.arm import flatbuffer, vela
from opdrift.backends.arm.flatbuffer import TosaOperator

Modules = Sequence[tuple[fx.GraphModule, fx.GraphModule]]
"""Each graph before and after Arm's passes: the top graph, then the bodies of control flow."""


@dataclass(frozen=True)
class Emission:
    """A computing TOSA operator, and the node after Arm's passes that emitted it."""

    operator: TosaOperator
    origin: tuple[str, ...]
    """The ids of the exported operators that it was made of, its own first."""
    aten_info: Mapping[str, Any]
    torch_info: Mapping[str, Any]
    """These two are the fields of Arm's debug record."""


@dataclass(frozen=True)
class TosaDetail:
    """What the hooks keep of one partition's compilation: its `Interior.detail`."""

    tosa: bytes
    tag: str
    """The partitioner's name for the partition."""
    specification: str
    emissions: tuple[Emission, ...] = ()
    vela_files: Mapping[str, bytes] = field(default_factory=dict)
    """By suffix."""


def compiled(partition: Partition) -> TosaDetail:
    if partition.interior is None:
        raise RuntimeError(f"this release of ExecuTorch does not show the TOSA behind partition {partition.index}")
    detail: TosaDetail = partition.interior.detail
    return detail


def describe(
    bare: TosaDetail,
    modules: Modules,
    taps: Sequence[Tap],
    tensor_name: Callable[[fx.Node], str],
    debug_info: Callable[[fx.Node], tuple[Mapping[str, Any], Mapping[str, Any]]],
) -> Interior:
    origins = _origins(modules)
    operators = [operator for operator in flatbuffer.operators(bare.tosa) if operator.computing]
    emitters = _emitters(operators, {tensor_name(node): node for node in origins})
    emissions = tuple(
        Emission(operator, origins[node], *debug_info(node))
        for operator in operators
        if (node := emitters.get(operator.key)) is not None
    )
    became: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for emission in emissions:
        for name in emission.origin:
            became[name] += (emission.operator.name,)
    computed = {operator.outputs[0] for operator in operators if operator.outputs and not operator.region}
    interior = Interior(
        tuple(tap for tap in taps if tap.tensor in computed), dict(became), detail=replace(bare, emissions=emissions)
    )
    database = bare.vela_files.get(vela.DATABASE)
    return _with_estimates(interior, database) if database else interior


def _origins(modules: Modules) -> dict[fx.Node, tuple[str, ...]]:
    """The exported graph has no ids inside control flow, so a body's nodes take that of the operator that runs it."""
    origins: dict[fx.Node, tuple[str, ...]] = {}
    callers: dict[fx.GraphModule, tuple[str, ...]] = {}
    for before, after in modules:
        origins |= {node: callers.get(before, own) for node, own in provenance.origins(after.graph).items()}
        for node in after.graph.find_nodes(op="get_attr", sort=False):
            if isinstance(body := getattr(after, str(node.target), None), fx.GraphModule):
                callers[body] = next((origins[user] for user in node.users if user in origins), ())
    return origins


def _emitters(operators: Sequence[TosaOperator], nodes: Mapping[str, fx.Node]) -> dict[tuple[str, int], fx.Node]:
    """A tensor has its node's name. An operator with a made-up name belongs to what it serves, or else reads."""
    found = {o.key: nodes[name] for o in operators for name in reversed(o.outputs) if name in nodes}
    for backwards in (True, False):
        neighbours: dict[str, fx.Node] = {}
        for operator in reversed(operators) if backwards else operators:
            ahead, behind = (operator.inputs, operator.outputs) if backwards else (operator.outputs, operator.inputs)
            if node := found.get(operator.key) or next(filter(None, map(neighbours.get, behind)), None):
                found[operator.key] = node
                neighbours |= dict.fromkeys(ahead, node)
    return found


def _with_estimates(interior: Interior, database: bytes) -> Interior:
    emissions: Sequence[Emission] = interior.detail.emissions
    owners = {e.operator.index: e.origin[0] for e in emissions if e.origin and not e.operator.region}
    operations = vela.operations(database)
    metrics: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    untraced = []
    for operation in operations:
        if operation.tosa_index not in owners:
            untraced.append(operation)
            continue
        sums = metrics[owners[operation.tosa_index]]
        sums["cycles"] += operation.cycles
        sums["macs"] += operation.macs
        sums["weight_bytes"] += operation.weight_bytes
        sums["peak_sram_bytes"] = max(sums["peak_sram_bytes"], operation.sram_bytes)
    notes = []
    if untraced:
        notes.append(
            f"Untraced, {len(untraced)} of a partition's {len(operations)} Ethos-U operations, with "
            f"{sum(operation.cycles for operation in untraced):,} cycles: {', '.join(map(str, untraced))}."
        )
    # Vela only aims at this size where the arena is in SRAM, and exceeds it in silence.
    needed, offered = vela.sram(interior.detail.vela_files[vela.SUMMARY])
    lacking = Gap(
        f"a partition does not fit: it needs {needed:,.0f} bytes of SRAM, and the memory mode offers {offered:,.0f}",
        "Choose a --memory_mode with a larger arena_cache_size, or make the model smaller.",
    )
    figures = {name: dict(sums) for name, sums in metrics.items()}
    return replace(interior, metrics=figures, notes=tuple(notes), gaps=(lacking,) if needed > offered else ())
