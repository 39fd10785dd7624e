"""Local replay: each segment of a reference graph runs on the tensors that the other side really had."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from opdrift.core.report import Deviation
from opdrift.core.thresholds import CLEARLY_BETTER_DB, DECISIVE_DB
from opdrift.engine.diagnose.case import Mismatch, Segment
from opdrift.engine.diagnose.error_sums import ErrorSums
from opdrift.engine.diagnose.tolerance import Judge, Judgement
from opdrift.engine.graph import spilling
from opdrift.engine.graph.ir import DELEGATE, INPUT, Graph, Node, Sample

# One pass rarely changes the meaning of a longer chain, and each further tensor could hide a real fault.
_MOST_MISREAD_IN_A_ROW = 4


@dataclass(frozen=True)
class WorstSample:
    """A segment's worst sample."""

    segment: Segment
    deviation: Deviation
    sample: int
    mismatch: Mismatch | None
    """None when rounding explains the deviation."""
    outputs_db: float = 0
    """What the model's outputs kept in this sample."""

    @property
    def severity(self) -> tuple[bool, float, float, float]:
        """A fault is shown, and weighed against others, in the sample whose outputs suffer most."""
        error, failed = self.deviation.error, self.mismatch is not None
        return failed, -self.outputs_db * failed, math.inf if error is None else error, -self.deviation.sqnr_db


class Replay:
    def __init__(self, judge: Judge) -> None:
        self.graph: Graph = judge.graph
        self.judge = judge
        self._outcomes: dict[Segment, WorstSample] = {}
        self._tallies: dict[Segment, ErrorSums] = {}
        self._doubtful: dict[Segment, tuple[float, WorstSample]] = {}
        """The sample that would show a fault best, if all samples together prove one."""
        self.misread: set[str] = set()
        """Values whose tensors, in some sample, turned out to hold something else."""
        self.undefined: dict[Segment, None] = {}
        """The segments in which the reference is NaN for some elements."""

    @property
    def outcomes(self) -> list[WorstSample]:
        found = dict(self._outcomes)
        for segment, (_, shown) in self._doubtful.items():
            if not found[segment].mismatch and (pooled := self._tallies[segment].deviation(shown.deviation.sqnr_db)):
                found[segment] = replace(shown, deviation=pooled)
        return sorted(found.values(), key=lambda outcome: self.graph.position[outcome.segment.end])

    def add(self, index: int, sample: Sample, observed: Mapping[str, torch.Tensor], outputs_db: float = 0) -> None:
        """Each sample is judged without regard to the others, so their order does not matter."""
        run, seen = SampleReplay(self.judge, sample, observed), set(observed)
        for name in spilling.store.releasing(sorted(seen, key=self.graph.position.__getitem__)):
            if name in seen and run.fails(name, seen) and (misread := run.misread(name, seen)):
                self.misread |= misread
                seen -= misread
        for name in seen:
            segment, judgement = run.judged(name, seen)
            if judgement is None:
                continue
            if judgement.undefined:
                self.undefined[segment] = None
            tensors = judgement.expected, observed[name], run.inputs(segment)
            mismatch = Mismatch(*tensors, judgement.grid, segment, judgement.noise)
            shown = WorstSample(segment, judgement.deviation, index, mismatch, outputs_db)
            outcome = shown if judgement.failed else replace(shown, mismatch=None)
            self._outcomes[segment] = max(self._outcomes.get(segment, outcome), outcome, key=lambda o: o.severity)
            self._tallies[segment] = self._tallies.get(segment, ErrorSums()) + judgement.tally
            if judgement.tally.doubtful > self._doubtful.get(segment, (0,))[0]:
                self._doubtful[segment] = judgement.tally.doubtful, shown


class SampleReplay:
    """One sample's judgements, for any choice of the tensors to believe."""

    def __init__(self, judge: Judge, sample: Sample, observed: Mapping[str, torch.Tensor]) -> None:
        self._judge, self._graph, self._observed = judge, judge.graph, observed
        self._given = {node.name: value for node, value in zip(judge.graph.inputs, sample, strict=True)}
        self._judgements: dict[tuple[Segment, frozenset[str], str | None], Judgement | None] = {}
        self._believed: dict[Segment, frozenset[str]] = {}

    def segment(self, end: str, seen: Collection[str]) -> Segment:
        nodes = self._graph.ancestors([end], stop=seen.__contains__)
        inside = dict.fromkeys(node.name for node in nodes if node.target != INPUT)
        inputs = dict.fromkeys(name for node in nodes for name in node.reads if name not in inside)
        return Segment(end, tuple(inside), tuple(inputs) if inside else (end,))

    def judged(self, end: str, seen: Collection[str], holder: str | None = None) -> tuple[Segment, Judgement | None]:
        """Of the segment that ends in this value, against the value's own tensor or that of the holder."""
        segment = self.segment(end, seen)
        self._believed[segment] = believed = frozenset(n for n in segment.inputs if n in seen and n != end)
        if (key := (segment, believed, holder)) not in self._judgements:
            opaque = any(self._graph.nodes[name].target == DELEGATE for name in segment.nodes)
            actual = self._observed[holder or end]
            found = None if opaque else self._judge.judge(segment, self.inputs(segment), actual)
            # Kept for every segment, the expected tensors would be a copy of the whole model in float64.
            spare = found and not (found.failed or found.tally.doubtful)
            self._judgements[key] = replace(found, expected=actual) if found and spare else found
        return segment, self._judgements[key]

    def inputs(self, segment: Segment) -> dict[str, Any]:
        return {n: (self._observed if n in self._believed[segment] else self._given)[n] for n in segment.inputs}

    def fails(self, end: str, seen: Collection[str]) -> bool:
        judgement = self.judged(end, seen)[1]
        return judgement is not None and judgement.failed

    def misread(self, name: str, seen: set[str]) -> set[str]:
        """The tensors from this one on that hold something else than the values they were taken for.

        A tensor can differ from the reference for two reasons. Either its operator is wrong, or a pass changed what
        the tensor means, say by moving a factor into the next operator. The operators that read it tell which.

        After a real fault, they computed on the wrong tensor. Replayed on it they are right, and replayed without
        it, from the tensors before, they are wrong. If they are right without it, the error never reached them.
        The tensor is then set aside, and the segments before and after it are compared as one.

        That can hide a fault: a reader such as a ReLU may happen to wipe a real error out. So a tensor is set aside
        only if a reader is wrong on it or far closer without it, or if it can be the result of a fused operator.
        """
        doubted = {name}
        readers = self.readers(doubted, seen)
        unread = any(self.fails(reader, seen) or self._bypasses(reader, name, seen) for reader in readers)
        if readers and not unread and not self._fused(name, seen):
            return set()
        for _ in range(_MOST_MISREAD_IN_A_ROW):
            readers = self.readers(doubted, seen)
            if not readers or any(self.judged(reader, seen - doubted)[1] is None for reader in readers):
                break
            wrong = {reader for reader in readers if self.fails(reader, seen - doubted)}
            if not wrong:
                return doubted
            if not all(self.fails(reader, seen) for reader in wrong):
                break
            if not all(any(self.fails(r, seen) for r in self.readers({reader}, seen)) for reader in wrong):
                break
            doubted |= wrong
        return set()

    def _bypasses(self, reader: str, name: str, seen: set[str]) -> bool:
        """A reader on a coarse scale can be within its tolerance on a tensor that it never read."""
        on, off = self.judged(reader, seen)[1], self.judged(reader, seen - {name})[1]
        return bool(on and off and off.deviation.sqnr_db > on.deviation.sqnr_db + DECISIVE_DB)

    def _fused(self, name: str, seen: set[str]) -> bool:
        """Whether the tensor can be the result of an unseen operator after it, such as a clamp.

        The next segment may be within its tolerance with and without a wrong tensor. If it is clearly closer
        with it, the error did travel on, and only a tensor that equals the unseen result is excused.
        """
        if not (unseen := self._unseen_after(name, seen)):
            return False
        others = seen - {name}
        pairs = [(self.judged(end, seen)[1], self.judged(end, others)[1]) for end in self.readers({name}, seen)]
        if not any(
            on and off and on.deviation.sqnr_db > off.deviation.sqnr_db + CLEARLY_BETTER_DB for on, off in pairs
        ):
            return True
        alike = (node for node in unseen if node.spec and node.spec.admits(tuple(self._observed[name].shape)))
        judgements = (self.judged(node.name, others, holder=name)[1] for node in alike)
        return any(judgement and not judgement.failed for judgement in judgements)

    def _unseen_after(self, name: str, seen: Collection[str]) -> list[Node]:
        """The operators that follow a value, up to the next tensor or quantization."""
        found: dict[Node, None] = {}
        pending = [name]
        while pending:
            for reader in self._graph.readers[pending.pop()]:
                if reader.origin and reader.name not in seen and reader not in found:
                    found[reader] = None
                    pending.append(reader.name)
        return list(found)

    def readers(self, names: set[str], seen: Collection[str]) -> set[str]:
        """The ends of the segments that read these values."""
        found: set[str] = set()
        pending, visited = list(names), set(names)
        while pending:
            for reader in self._graph.readers[pending.pop()]:
                if reader.name not in visited:
                    visited.add(reader.name)
                    (found.add if reader.name in seen else pending.append)(reader.name)
        return found
