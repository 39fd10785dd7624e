"""Drops the faults that only follow from an earlier one, though their operators are wrong on their own inputs."""

from dataclasses import replace

from opdrift.engine.diagnose import blame
from opdrift.engine.diagnose.case import Fault
from opdrift.engine.record.data import Recording

_NOT_CONTIGUOUS = (
    "The delegate is given a tensor that is not contiguous. Later operators in it may be wrong for the same reason. "
    "Try contiguous example inputs and weights."
)


def without_followers(recording: Recording, faults: list[Fault]) -> list[Fault]:
    return _without_repeats(_without_followers_of_layout(recording, _without_followers_of_state(recording, faults)))


def _without_repeats(faults: list[Fault]) -> list[Fault]:
    """One fault can make two segments wrong. The finding that stays takes the earlier place of the two."""
    kept: dict[object, Fault] = {}
    for fault in faults:
        root = fault
        while source := next((other for other in faults if root.right_alone and _reads(root, other)), None):
            root = source
        # An operator whose own result is not seen lies in the segment of each of its readers.
        key = (root.stage, root.ids[:1], root.cause) if root.mismatch and root.mismatch.segment else id(root)
        known = kept.setdefault(key, root)
        if root is not fault:
            also = f"{fault.ids[0]}, which reads its result, is wrong too, but right when lowered on its own."
            kept[key] = replace(known, evidence=(*known.evidence, also))
    return list(kept.values())


def _reads(reader: Fault, writer: Fault) -> bool:
    own, other = (fault.mismatch and fault.mismatch.segment for fault in (reader, writer))
    return bool(own and other and reader.stage == writer.stage and own is not other and other.end in own.inputs)


def _without_followers_of_state(recording: Recording, faults: list[Fault]) -> list[Fault]:
    """Memory that was never set can hold numbers on which no operator is exact, and other ones in each run."""
    lost = {name for fault in faults if fault.cause == "state" and fault.stage == "backend" for name in fault.ids}

    def follows(fault: Fault) -> bool:
        before = _up_to(recording, fault)
        return not before or not lost.isdisjoint(before)

    return [fault for fault in faults if fault.cause or fault.stage != "backend" or not (lost and follows(fault))]


def _without_followers_of_layout(recording: Recording, faults: list[Fault]) -> list[Fault]:
    """A delegate that misreads a channels-last input also stores its result wrongly, whichever operator comes last."""
    for partition in (each for each in recording.partitions if each.ordered_otherwise):
        inside = set(blame.origins(partition.graph, partition.graph.nodes))
        own = [f for f in faults if (f.stage, f.cause) == ("backend", "layout") and not inside.isdisjoint(f.ids)]
        later = {id(f) for f in own if any(set(o.ids) <= _up_to(recording, f) - set(f.ids) for o in own)}
        marked = {id(f): replace(f, evidence=(*f.evidence, _NOT_CONTIGUOUS)) for f in own}
        faults = [marked.get(id(fault), fault) for fault in faults if id(fault) not in later]
    return faults


def _up_to(recording: Recording, fault: Fault) -> set[str]:
    """The fault's operators, and all that they depend on."""
    graph = recording.exported
    own = [node.name for node in graph.calls if not set(node.origin).isdisjoint(fault.ids)]
    return set(blame.origins(graph, (node.name for node in graph.ancestors(own))))
