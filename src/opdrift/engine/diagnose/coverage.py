"""The table of operators, and how many of them were really compared."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from opdrift.core.report import Coverage, Operator
from opdrift.core.thresholds import LARGEST_COMPARED_SEGMENT
from opdrift.engine.diagnose import blame
from opdrift.engine.diagnose.replay import WorstSample
from opdrift.engine.diagnose.stages.replayed import BackendStage
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import DELEGATE, GETITEM, Node
from opdrift.engine.graph.quantization import is_conversion
from opdrift.engine.record.data import Partition, Recording


def operator_table(
    recording: Recording,
    stage: BackendStage | None,
    not_run: Collection[Partition] = (),
    ignored: Collection[str] = (),
) -> tuple[tuple[Operator, ...], Coverage]:
    """Without a stage, nothing was run: the rows say only where each operator went."""
    cumulative = stage.cumulative if stage else {}
    on_cpu = {name for node in recording.lowered.calls if _computes_on_cpu(node) for name in node.origin}
    graph, sites = recording.reference, recording.sites
    carriers, lowered = _carriers(recording), on_cpu | recording.delegated
    carried: dict[str, set[str]] = defaultdict(set)
    for name, stand_ins in carriers.items():
        # Transposes that cancel out are dropped before lowering, so no fault can hide in them.
        runs = name in lowered or not operators.is_move(sites[name].op)
        for carrier in stand_ins if sites[name].computing and runs else ():
            carried[carrier].add(name)

    outcomes: dict[str, list[WorstSample]] = defaultdict(list)
    smallest: dict[str, int] = {}
    largest, fused = 0, set[str]()
    for outcome in stage.replay.outcomes if stage else ():
        ids = blame.origins(graph, outcome.segment.nodes)
        computes = any(sites[name].computing for name in ids if name in sites)
        size = max(len(set().union(*(carried[name] for name in ids))), int(computes))
        largest = max(largest, size)
        fused.update(
            outcome.segment.nodes if size > LARGEST_COMPARED_SEGMENT and _is_fused(recording, ids, on_cpu) else ()
        )
        for name in ids:
            outcomes[name].append(outcome)
        for name in outcome.segment.nodes:
            smallest[name] = min(size, smallest.get(name, size))

    # An operator that was split up counts only if every piece of it was compared.
    sizes: dict[str, list[int]] = defaultdict(list)
    unseen = set[str]()
    for node in graph.calls:
        for name in node.origin if node.name in graph.live or node.name in smallest else ():
            sizes[name].append(size := smallest.get(node.name, 0))
            unseen.update(() if 0 < size <= LARGEST_COMPARED_SEGMENT or node.name in fused else [name])

    holding: dict[str, list[int]] = defaultdict(list)
    for partition in recording.partitions:
        for name in blame.origins(partition.graph, partition.graph.nodes):
            holding[name].append(partition.index)
    rows = []
    used = set(blame.origins(recording.exported, recording.exported.live))
    # A copy into a buffer leaves no operator behind. What it copies is compared, and so is the buffer.
    used -= {name for name in sites if not carriers[name] and sites[name].op.startswith("aten.copy")}
    for site in (site for site in sites.values() if site.computing and site.id in used):
        own = [outcome for carrier in carriers[site.id] for outcome in outcomes[carrier]]
        pieces = [size for carrier in carriers[site.id] for size in sizes[carrier]]
        homes = [recording.partitions[n] for n in sorted({n for name in carriers[site.id] for n in holding[name]})]
        if site.id in ignored or any(home in not_run for home in homes):
            own, pieces = [], []
        ends = [outcome.segment.end for outcome in own if outcome.segment.end in cumulative]
        interiors = [partition.interior for partition in homes if partition.interior]
        metrics: dict[str, float] = defaultdict(float)
        for interior in interiors:
            for key, value in interior.metrics.get(site.id, {}).items():
                metrics[key] = max(metrics[key], value) if key.startswith("peak_") else metrics[key] + value
        rows.append(
            Operator(
                method=recording.method,
                id=site.id,
                op=site.op,
                module=site.module,
                source=site.source,
                stack=site.stack,
                partitions=tuple(partition.index for partition in homes),
                became=tuple(name for interior in interiors for name in interior.became.get(site.id, ())),
                compared=bool(pieces) and unseen.isdisjoint(carriers[site.id]),
                segment_size=max(pieces, default=0),
                local=max(own, key=lambda outcome: outcome.severity).deviation if own else None,
                cumulative=cumulative[max(ends, key=graph.position.__getitem__)] if ends else None,
                metrics=dict(metrics),
                on_cpu=site.id in on_cpu,
                cpu_reason=recording.refusals.get(site.id) if site.id in on_cpu else None,
            )
        )
    compared, left_out = sum(row.compared for row in rows), sum(row.id in ignored for row in rows)
    return tuple(rows), Coverage(len(rows), compared, largest, left_out)


def _is_fused(recording: Recording, ids: Collection[str], on_cpu: set[str]) -> bool:
    """Whether the backend has made so few operators of its own of these that there is nothing more to see in them."""
    interiors = (partition.interior for partition in recording.partitions if partition.interior)
    made = {(id(interior), interior.became.get(name, ())) for interior in interiors for name in ids}
    return on_cpu.isdisjoint(ids) and 0 < sum(len(own) for _, own in made) <= LARGEST_COMPARED_SEGMENT


def _computes_on_cpu(node: Node) -> bool:
    return node.target not in (DELEGATE, GETITEM) and not is_conversion(node.target)


def _carriers(recording: Recording) -> Mapping[str, set[str]]:
    """For each exported operator, itself or, if the quantizer folded it away, the operators that read it."""
    present = {origin for node in recording.reference.calls for origin in node.origin}
    exported = recording.exported
    carriers: dict[str, set[str]] = {name: {name} & present for name in recording.sites}
    for node in reversed(exported.calls):
        for name in set(node.origin) & carriers.keys() - present:
            for reader in exported.readers[node.name]:
                carriers[name].update(*(carriers.get(origin, ()) for origin in reader.origin))
    return carriers
