"""Qualcomm's lowering gives quantized inputs and outputs their integer types only as the .pte is written."""

from dataclasses import replace

from opdrift.graph.ir import DELEGATE, Ref
from opdrift.recording.data import Recording


def as_emitted(recording: Recording) -> Recording:
    """The recording with the types that the .pte has."""
    graph = recording.lowered
    changed = {
        name: replace(node, spec=replace(node.spec, dtype=place.dtype))
        for name, place in recording.emitted.items()
        if (node := graph.nodes.get(name)) and node.spec and node.spec.dtype.is_floating_point
        if place.dtype and not place.dtype.is_floating_point
    }
    if not changed:
        return recording
    partitions = list(recording.partitions)
    for call in (node for node in graph.calls if node.target == DELEGATE):
        partition = partitions[graph.constants[call.reads[0]]]
        inputs, outputs = list(partition.inputs), list(partition.outputs)
        for position, argument in enumerate(call.args[1:]):
            if isinstance(argument, Ref) and argument.name in changed:
                inputs[position] = changed[argument.name].spec
        for reader in (reader for reader in graph.readers[call.name] if reader.name in changed):
            outputs[reader.args[1]] = changed[reader.name].spec
        partitions[partition.index] = replace(partition, inputs=tuple(inputs), outputs=tuple(outputs))
    return replace(recording, lowered=replace(graph, nodes={**graph.nodes, **changed}), partitions=tuple(partitions))
