"""Finds the scale groups that ruin an output, by experiment, and the operator behind each."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from opdrift.core.recipe import Tolerances
from opdrift.core.thresholds import ABOUT_EQUAL_DB, CLEARLY_BETTER_DB, SQUEEZED
from opdrift.engine.diagnose import blame
from opdrift.engine.diagnose.case import Case, Fault, Mismatch
from opdrift.engine.diagnose.output_parts import Part, outliers
from opdrift.engine.diagnose.simulation import Effect, Simulation, quantized, refitted
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import OBSERVER, Graph, Node, Sample
from opdrift.engine.graph.quantization import Grid
from opdrift.engine.record.data import Recording

_MOST_GROUPS = 8


_FEW = 8


@dataclass(frozen=True)
class HarmedPart:
    """The part of an output that quantization harms most."""

    index: int
    sample: Sample
    output: int
    part: Part
    expected: torch.Tensor
    actual: torch.Tensor
    limit: float

    def sqnr(self, actual: torch.Tensor) -> float:
        return self.part.sqnr(self.expected, actual)


class ScaleSearch:
    def __init__(self, case: Case, harm: HarmedPart) -> None:
        self._case, self._harm, self._limit = case, harm, harm.limit
        self._graph: Graph = case.recording.prepared or case.recording.exported
        # A dynamic scale has no range that could be to blame.
        self._groups = [None if group and group.dynamic else group for group in case.recording.scale_groups]
        self._dynamic = {n: group for n, group in enumerate(case.recording.scale_groups) if group and group.dynamic}
        self._values = Interpreter(self._graph).run(harm.sample)
        self._members: dict[int, list[Node]] = defaultdict(list)
        for node in self._graph.ancestors([self._graph.outputs[harm.output].name]):
            if node.target == OBSERVER and self._groups[node.args[1]] and self._values[node.name].numel():
                self._members[node.args[1]].append(node)

    def faults(self) -> list[Fault]:
        harm, culprits = self._harm, self._culprits()
        part = Mismatch(harm.expected[harm.part.mask], harm.actual[harm.part.mask])
        deviation = metrics.distance(part.expected, part.actual)
        subject = subject_of(self._case.recording, harm.output, harm.part)
        loss = f"{subject} keeps {deviation.sqnr_db:.1f} dB after quantization"
        if not culprits:
            summary = f"{loss}, and no one scale is to blame."
            return [Fault("quantize", (), summary, deviation, harm.index, Mismatch(harm.expected, harm.actual))]
        recovered = self._quality({*self._members, *self._dynamic} - set(culprits))
        evidence = f"{loss}, and {recovered:.1f} dB with {_count(len(culprits))} left in float."
        faults: dict[str, Fault] = {}
        blamed: dict[int, Node] = {}
        for group in sorted(culprits, key=lambda group: self._graph.position[self._members[group][0].name]):
            cause = self._cause(group)
            blamed[group], victim, summary = self._explain(group, cause, blamed)
            ids = blame.to_blame(self._case.recording, blame.nearest_origin(self._graph, blamed[group].name))
            alone_db = self._quality([group])
            alone = f"Quantizing nothing but this scale's tensors leaves {alone_db:.1f} dB."
            mismatch = self._mismatch(group, victim)
            fault = Fault("quantize", ids[:1], summary, deviation, harm.index, mismatch, cause, (evidence, alone))
            fault = replace(fault, output=part, pinned=self._is_pinned(group), alone_db=alone_db)
            known = faults.setdefault("".join(ids[:1]), fault)
            touched, least = (
                tuple(dict.fromkeys(known.group + self._touching(group))),
                min(alone_db, known.alone_db or 0),
            )
            faults["".join(ids[:1])] = replace(known, group=touched, alone_db=least)
        return self._miscalibrated(list(faults.values()))

    def _miscalibrated(self, faults: list[Fault]) -> list[Fault]:
        """One fault in place of all, if only ranges taken from the sample itself restore the output."""
        if self._case.calibration is None:
            return faults
        enough = max(self._limit, self._harm.sqnr(self._harm.actual) + CLEARLY_BETTER_DB)
        if (quality := self._with_ranges(own := self._extremes([self._harm.sample]))) < enough:
            return faults
        if (usual := self._with_ranges(others := self._extremes(self._case.calibration))) >= enough:
            proof = (
                f"With the least and greatest values of the calibration data as ranges, it keeps {usual:.1f} dB. "
                "So that data fits, and the quantizer's observer chose a poorer range."
            )
            return [replace(fault, evidence=(*fault.evidence, proof)) for fault in faults]
        if all(_is_among(own[group], others[group]) for group in own):
            return faults  # the calibration data has such samples, beside louder ones
        proof = f"With all ranges taken from this sample it keeps {quality:.1f} dB: the calibration data is unlike it."
        return [replace(faults[0], cause="calibration", alone_db=None, evidence=(faults[0].evidence[0], proof))]

    def _extremes(self, samples: Iterable[Sample]) -> dict[int, list[torch.Tensor]]:
        """For each calibrated scale, the least and greatest value of each of its tensors in each sample."""
        free = {
            index: [member.name for member in members]
            for index, members in self._members.items()
            if not self._is_pinned(index) and any(member.name in self._graph.varying for member in members)
        }
        extremes: dict[int, list[torch.Tensor]] = defaultdict(list)
        for sample in samples:
            self._case.progress("quantize", "trying other ranges")
            values = Interpreter(self._graph).run(sample)
            for index, names in free.items():
                extremes[index] += (torch.stack(values[name].aminmax()) for name in names if values[name].numel())
        return extremes

    def _with_ranges(self, extremes: dict[int, list[torch.Tensor]]) -> float:
        groups = [refitted(g, extremes[n]) if g and extremes.get(n) else g for n, g in enumerate(self._groups)]
        scales = {n: g for n, g in enumerate(groups) if g and n in self._members}
        simulation = Simulation(self._graph, scales | self._dynamic)
        return self._harm.sqnr(simulation.outputs(simulation.run(self._harm.sample))[self._harm.output])

    def _touching(self, group: int) -> tuple[str, ...]:
        """The operators that write or read a tensor of the group."""
        members = [node for node in self._graph.calls if node.target == OBSERVER and node.args[1] == group]
        names = (name for m in members for name in (*m.reads, *(reader.name for reader in self._graph.readers[m.name])))
        return tuple(blame.origins(self._graph, names))

    def _is_pinned(self, index: int) -> bool:
        group = self._groups[index]
        return group is not None and group.pinned_by is not None

    def _quality(self, active: Collection[int], effect: Effect = "both") -> float:
        self._case.progress("quantize", "trying scale groups")
        simulation = Simulation(
            self._graph, {n: g for n in active if (g := self._case.recording.scale_groups[n])}, effect
        )
        return self._harm.sqnr(simulation.outputs(simulation.run(self._harm.sample, wanted=()))[self._harm.output])

    def _culprits(self) -> list[int]:
        remaining, culprits = list(self._members), list[int]()
        quality = self._quality([*remaining, *self._dynamic])
        while quality < self._limit and len(culprits) < _MOST_GROUPS and remaining:
            group = most_harmful(remaining, self._quality)
            remaining.remove(group)
            without = self._quality([*remaining, *self._dynamic])
            ruinous = self._quality([group]) < min(self._limit, Tolerances.min_sqnr)
            # A group that is harmless alone is still to blame if the output gains clearly without it.
            if not ruinous and without < quality + CLEARLY_BETTER_DB:
                break
            culprits.append(group)
            quality = without
        return culprits

    def _cause(self, group: int) -> str | None:
        """Rounding and clipping are tried apart. One is the cause if it alone does the harm."""
        harmful = self._quality([group]) + ABOUT_EQUAL_DB
        if self._graph.aliased and self._quality([group], "copying") <= harmful:
            return "lost-write"
        rounding, clipping = self._quality([group], "rounding"), self._quality([group], "clipping")
        if (rounding <= harmful) == (clipping <= harmful):
            return None
        return "range" if rounding <= harmful else "clipping"

    def _explain(self, index: int, cause: str | None, blamed: dict[int, Node]) -> tuple[Node, Node, str]:
        """The node to blame, the member that suffers, and why."""
        group, members = self._groups[index], self._members[index]
        assert group is not None
        if cause == "lost-write":
            summary = "Quantizing copies a tensor, so a write into it through a view is lost. Build the result anew."
            return self._writer(members), members[0], summary
        varying = [node for node in members if node.name in self._graph.varying]
        if not varying and group.bits < 8 and cause == "range":
            return members[0], members[0], f"{group.bits} bits are too few for its weight."
        if not varying:
            return members[0], members[0], "A weight or constant that it reads does not fit its scale."
        grid = self._grid(index)
        span = f"{grid.range[0]:.4g} to {grid.range[1]:.4g}"
        victim = min(varying, key=lambda n: metrics.sqnr(self._values[n.name], quantized(self._values[n.name], group)))
        spread = "{:.4g} to {:.4g}".format(*self._extent(victim))
        if group.pinned_by is not None:
            summary = f"Its annotation fixes the range at {span}, for values from {spread} in {self._called(victim)}."
            return self._graph.nodes[group.pinned_by], victim, summary
        if cause == "clipping":
            return (
                victim,
                victim,
                f"Calibration gave a range of {span} to values from {spread} in {self._called(victim)}.",
            )
        width = grid.range[1] - grid.range[0]
        wide = [member for member in members if self._width(member) >= SQUEEZED * width]
        # A maximum, say, is narrow and shares its input's scale, but nothing was joined there.
        from_wide = [m for m in varying if not set(self._graph.ancestors([m.name])).isdisjoint(wide)]
        for node in self._graph.calls:
            read = [member for member in members if member.name in node.reads]
            squeezed = [member for member in read if member in varying and member not in wide + from_wide]
            if squeezed and any(member in wide for member in read):
                spread = "{:.4g} to {:.4g}".format(*self._extent(squeezed[0]))
                return node, squeezed[0], f"Puts values from {spread} on one scale with a range of {span}."
        first = next((node for node in varying if self._width(node) >= SQUEEZED * width), varying[0])
        widener = self._widener(first, blamed)
        own = widener is first and self._graph.nodes[first.reads[0]].origin
        subject = f"Its range of {span}" if own else f"The range of {span} in {self._called(first)}"
        verdict = ", too coarse for the values that matter" if cause == "range" else ""
        summary = f"{subject} makes steps of {grid.scale:.3g}{verdict}."
        sizes = self._values[first.name].abs()
        if 0 < (far := float((sizes > width / 100).double().mean())) < 0.9:
            near = f"{min(100 - 100 * far, 99.9):.3g}% of its values lie within {width / 100:.3g} of zero"
            summary += f" {near}." if outliers(sizes) is None else f" {near}, as with outliers or a mask."
        return widener, first, summary

    def _writer(self, members: Sequence[Node]) -> Node:
        """The first operator that writes into one of these tensors, or into a view of it."""
        group = members[0].args[1]
        for node in (node for node in self._graph.calls if operators.mutates(node.target) and node.reads):
            written = self._graph.nodes[node.reads[0]]
            while written.is_call and (written.target == OBSERVER or operators.is_view(written.target)):
                if written.target == OBSERVER and written.args[1] == group:
                    return node
                written = self._graph.nodes[written.reads[0]]
        return members[0]

    def _called(self, member: Node) -> str:
        source = self._graph.nodes[member.reads[0]]
        return f"the result of {source.origin[-1]}" if source.origin else f"the input {source.name}"

    def _widener(self, member: Node, blamed: dict[int, Node]) -> Node:
        """Go back while an operator only hands on the range of a group that is to blame already."""
        width = self._width(member) / 2

        def narrow(name: str) -> bool:
            value = self._values[name]
            wide = isinstance(value, torch.Tensor) and value.numel() and self._width(self._graph.nodes[name]) >= width
            return not (wide and name in self._graph.varying)

        upstream = self._graph.ancestors([member.name], stop=narrow)
        return next((blamed[n.args[1]] for n in upstream if n.target == OBSERVER and n.args[1] in blamed), member)

    def _extent(self, node: Node) -> tuple[float, float]:
        values = self._values[node.name].double().nan_to_num(0, 0, 0)
        return float(values.min()), float(values.max())

    def _width(self, node: Node) -> float:
        low, high = self._extent(node)
        return max(high, 0) - min(low, 0)

    def _grid(self, index: int) -> Grid:
        group = self._groups[index]
        assert group is not None
        return Grid(float(group.scale.max()), int(group.zero_point.flatten()[0]), group.low, group.high)

    def _mismatch(self, index: int, victim: Node) -> Mismatch:
        group, values = self._groups[index], self._values[victim.name]
        assert group is not None
        return Mismatch(values, quantized(values, group), grid=self._grid(index) if group.axis is None else None)


def subject_of(recording: Recording, output: int, part: Part) -> str:
    """What a sentence calls this part of an output, at its beginning."""
    name, graph = part.name.format(output), recording.prepared or recording.exported
    origin = blame.nearest_origin(graph, part.operand) if part.operand else ()
    site = recording.sites.get(origin[-1]) if origin else None
    if site is None:
        return f"A part of {name}" if part.operand else name.capitalize()
    return f"The part of {name} from {f'line {site.source.line}' if site.source else site.module or site.id}"


def _count(groups: int) -> str:
    return "this scale's tensors" if groups == 1 else f"the tensors of {groups} scales"


def most_harmful(groups: list[int], quality: Callable[[list[int]], float]) -> int:
    """Noise adds up, so the worst group lies in the half that is worse on its own."""
    while len(groups) > _FEW:
        groups = min(groups[: len(groups) // 2], groups[len(groups) // 2 :], key=quality)
    return min(groups, key=lambda group: quality([group]))


def _is_among(own: list[torch.Tensor], others: list[torch.Tensor]) -> bool:
    """Whether each of a sample's ranges is within a factor of two of what other samples have, on both sides of zero."""
    if not others:
        return False
    (low, high), quietest = torch.stack(others).aminmax(), min(each.abs().max() for each in others)
    return all(
        quietest / 2 <= (peak := each.abs().max()) and max(low - each[0], each[1] - high) <= peak / 2 for each in own
    )
