"""The one judge of outputs: what the shipped files returned, against what the user's model returned.

Its misses decide the verdict, whichever executor made the calls. All else in a diagnosis explains them or adds to them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from opdrift.core.recipe import Tolerances
from opdrift.core.report import MAX_SQNR, RANDOM, OutputQuality, Stage, StageQuality
from opdrift.core.thresholds import ABOUT_EQUAL_DB, ALL_WATCHED, PREDICTS_DB, PROGRAM_DB, SHIPPED_DB
from opdrift.core.words import decibels
from opdrift.engine.diagnose import output_parts, randomness
from opdrift.engine.diagnose.case import Fault, Mismatch
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.ir import Graph, Ref, Sample
from opdrift.engine.graph.quantization import grid_after, grid_of, is_quantized
from opdrift.engine.protocol import Arithmetic

Outputs = Mapping[Stage, list[Any]]
"""One call's outputs after each stage. The last are those of the shipped files, if these were run."""

_NAMES = {torch.float32: "fp32", torch.float16: "fp16"}


@dataclass(frozen=True)
class Precision:
    """How exactly a program computes."""

    floats: torch.dtype | None
    """Its narrowest float; None if it is quantized."""
    bits: int = 8
    """Of its coarsest numbers, as `SHIPPED_DB` counts them."""
    steps: tuple[float, ...] = ()
    """For each output, the absolute error that its last rounding explains, or 0."""

    @staticmethod
    def of(graph: Graph, arithmetic: Arithmetic) -> "Precision":
        """Of the graph that a backend was given."""
        if not is_quantized(graph):
            dtypes = {node.spec.dtype for node in graph.calls if node.spec and node.spec.dtype.is_floating_point}
            floats = max((*dtypes, arithmetic.floats or torch.float32), key=lambda dtype: torch.finfo(dtype).eps)
            return Precision(floats, {torch.float32: 32, torch.float16: 16}.get(floats, 8))
        inner = (grid_of(node) for node in graph.calls if node.name in graph.varying)
        last = (grid_after(graph, output.name) if isinstance(output, Ref) else None for output in graph.outputs)
        steps = tuple(grid.scale * (arithmetic.default_steps + 0.5) if grid else 0 for grid in last)
        return Precision(None, min((grid.bits for grid in inner if grid), default=8), steps)

    def limit(self, tolerances: Tolerances) -> float:
        """The SQNR that a float output must keep. If the user lets operators be further off, so may outputs be."""
        if tolerances.min_sqnr_given or tolerances.rtol is not None or self.floats not in _NAMES:
            return tolerances.min_sqnr
        return max(tolerances.min_sqnr, PROGRAM_DB[_NAMES[self.floats]])


@dataclass(frozen=True)
class Miss:
    """An output of one call that is wrong."""

    output: int
    sample: int
    stage: Stage
    """The first that left it about as bad as it ends."""
    part: output_parts.Part
    sqnr_db: float
    limit: float
    mismatch: Mismatch
    simulated: bool = False
    """Whether it is held against the simulation of the same program, and not against the model."""

    @property
    def name(self) -> str:
        return self.part.name.format(self.output)

    @property
    def short_db(self) -> float:
        return self.part.limit(self.limit) - self.sqnr_db

    def unlocated(self) -> Fault:
        """A difference that nothing explains is still a finding."""
        expected, actual = self.mismatch.expected, self.mismatch.actual
        found = metrics.unlike(expected, actual) if self.sqnr_db <= -MAX_SQNR else None
        loss = f"has {found.actual} where PyTorch {found.expected}" if found else f"keeps {self.sqnr_db:.1f} dB"
        summary = f"{self.name.capitalize()} {loss}, though no operator that was compared is wrong."
        evidence: tuple[str, ...] = (
            () if found else ("Either small errors add up, or the fault lies where nothing could be compared.",)
        )
        if self.limit > Tolerances.min_sqnr and not found:
            evidence += (f"It must keep {self.part.limit(self.limit):.3g} dB. --min-sqnr sets another limit.",)
        deviation = replace(metrics.distance(expected, actual), sqnr_db=self.sqnr_db)
        return Fault(self.stage, (), summary, deviation, self.sample, self.mismatch, evidence=evidence)


@dataclass(frozen=True)
class _Pooled:
    """One call's small output, kept to be judged together with others."""

    digest: bytes
    sample: int
    expected: torch.Tensor
    stages: Mapping[Stage, torch.Tensor]

    @property
    def pair(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.expected, list(self.stages.values())[-1]


class OutputJudge:
    def __init__(
        self, graph: Graph, precision: Precision, tolerances: Tolerances, redrawn: Mapping[Stage, Collection[int]]
    ) -> None:
        """`graph` is the exported one. `redrawn` has the outputs for which a stage draws random numbers of its own."""
        self._graph, self._precision, self._tolerances, self._redrawn = graph, precision, tolerances, redrawn
        self._least, self.limit = tolerances.min_sqnr, precision.limit(tolerances)
        self.stages: dict[Stage, list[float]] = {}
        """Each output against the model."""
        self.worst_samples: dict[int, tuple[float, int]] = {}
        """For each output, its lowest SQNR after the last stage, and the sample that has it."""
        self.noisy = set[int]()
        """The outputs that are so random that a run with other numbers cannot be held against the model's."""
        self.waived: Callable[[int], bool] = lambda output: False
        self._own: dict[Stage, float] = {}
        self._pools: dict[tuple[int, torch.Size], list[_Pooled]] = defaultdict(list)
        """The calls with the lowest digests, so that the order of the samples does not choose them."""
        self._unlike: dict[int, str] = {}
        self._misses: dict[tuple[int, bool], Miss] = {}
        self._only_worst = False
        self._unrepeated: list[Miss] = []
        """Of an unwatched run, in outputs that no watched run had wrong. Their stage is only where they were seen."""

    def for_screening(self) -> "OutputJudge":
        """A new judge that is sure only of each output's worst miss. Telling rounding from a fault takes five runs."""
        judge = OutputJudge(self._graph, self._precision, self._tolerances, self._redrawn)
        judge._only_worst = True
        return judge

    def include(self, screening: "OutputJudge") -> None:
        """Take the figures of all samples, after the watched ones among them have been judged here."""
        for stage, figures in screening.stages.items():
            self.stages[stage] = list(map(min, self.stages.get(stage, figures), figures))
            self._own.setdefault(stage, MAX_SQNR)
        self.worst_samples |= screening.worst_samples
        self._unlike |= screening._unlike
        self._unrepeated = [miss for key, miss in screening._misses.items() if key not in self._misses]

    def without_draws(self, sample: Sample, model: list[Any], outputs: Outputs) -> Outputs:
        """An output that a stage draws anew keeps the value of the stage before."""
        self.noisy |= (noisy := randomness.noisy_outputs(self._graph, sample, self.limit))
        alike, before = {}, model
        for stage, after in outputs.items():
            drawn = noisy.intersection(self._redrawn.get(stage, ()))
            redrawn = {number for number in drawn if randomness.could_be_drawn(before[number], after[number])}
            alike[stage] = before = [before[n] if n in redrawn else value for n, value in enumerate(after)]
        return alike

    def measure(self, index: int, model: list[Any], outputs: Outputs) -> None:
        """Add a call to the report's figures."""
        before = model
        for stage, after in outputs.items():
            figures = list(map(metrics.sqnr, model, after))
            self.stages[stage] = list(map(min, self.stages.get(stage, figures), figures))
            self._own[stage] = min(self._own.get(stage, MAX_SQNR), metrics.worst_sqnr(before, after))
            before = after
        for number, (expected, actual) in enumerate(zip(model, before, strict=True) if outputs else ()):
            sqnr = metrics.sqnr(expected, actual)
            self.worst_samples[number] = min((sqnr, index), self.worst_samples.get(number, (sqnr, index)))
            if sqnr <= -MAX_SQNR and (found := metrics.unlike(expected, actual)):
                self._unlike[number] = f"{found.actual} where PyTorch {found.expected}"

    def judge(
        self, index: int, sample: Sample, digest: bytes, model: list[Any], outputs: Outputs, made_up: bool = False
    ) -> list[Miss]:
        """The call's misses. What quantization does to a sample that is `made_up` says nothing."""
        found: list[Miss] = []
        for number, expected in enumerate(map(metrics.as_tensor, model if outputs else ())):
            stages = {stage: metrics.as_tensor(after[number]) for stage, after in outputs.items()}
            if not (made_up and self._precision.floats is None):
                found += self._against_model(index, sample, number, expected, stages)
                if output_parts.needs_pooling(*(call := _Pooled(digest, index, expected, stages)).pair):
                    pool = self._pools[number, expected.shape]
                    if not any(each.digest == digest and each.expected.equal(expected) for each in pool):
                        pool[:] = sorted((*pool, call), key=lambda each: each.digest)[:ALL_WATCHED]
            found += self._against_simulation(index, number, expected, stages)
        for miss in found:
            key = miss.output, miss.simulated
            self._misses[key] = max(self._misses.get(key, miss), miss, key=lambda each: each.short_db)
        return found

    def _against_model(
        self, index: int, sample: Sample, number: int, expected: torch.Tensor, stages: Mapping[Stage, torch.Tensor]
    ) -> Iterator[Miss]:
        actual = list(stages.values())[-1]
        overall = metrics.sqnr(expected, actual)
        for limit in dict.fromkeys((self._least, self.limit if expected.is_floating_point() else self._least)):
            short = (output_parts.whole(expected), overall) if overall < limit else None
            if (short := short or output_parts.worst_part(expected, actual, limit)) is None:
                continue
            part, sqnr = short
            # Only the limit that follows from the precision gives way where the model magnifies rounding.
            worst = self._misses.get((number, False)) if self._only_worst else None
            matters = worst is None or part.limit(limit) - sqnr >= worst.short_db
            if limit > self._least and matters and self._is_rounding(sample, number, part, sqnr):
                continue
            yield _miss(number, index, part, limit, expected, stages)
            return

    def lost_channels(self) -> Iterator[tuple[Miss, torch.Tensor | None]]:
        """What only several calls together show: each in its worst call, with the quantized graph's output there."""
        for (number, _), pool in self._pools.items():
            for part in output_parts.lost_channels([call.pair for call in pool]):
                call = min(pool, key=lambda each: part.sqnr(*each.pair))
                if (miss := _miss(number, call.sample, part, self._least, call.expected, call.stages)).short_db > 0:
                    yield miss, call.stages.get("quantize")

    def pooled_samples(self) -> set[int]:
        """Those that show the lost channels."""
        lost = {miss.output for miss, _ in self.lost_channels()}
        return {call.sample for (number, _), pool in self._pools.items() if number in lost for call in pool}

    def _is_rounding(self, sample: Sample, number: int, part: output_parts.Part, sqnr: float) -> bool:
        return randomness.is_rounding(self._graph, sample, number, sqnr, self._precision.floats, part.sqnr)

    def _against_simulation(
        self, index: int, number: int, expected: torch.Tensor, stages: Mapping[Stage, torch.Tensor]
    ) -> Iterator[Miss]:
        """Operators are compared in the simulation, which says nothing for a shipped program that is clearly worse."""
        seen, shipped = stages.get("backend"), stages.get("runtime")
        if seen is None or shipped is None or not seen.is_floating_point():
            return
        limit, steps = SHIPPED_DB[self._precision.bits], self._precision.steps
        if (sqnr := metrics.sqnr(seen, shipped)) >= limit or number in operators.random_outputs(self._graph):
            return
        if steps and seen.shape == shipped.shape and metrics.difference(seen, shipped).max() <= steps[number]:
            return
        # In a deep model, two runs that only round otherwise end about as far from each other as from the reference.
        margins = (stages.get("quantize", expected), PREDICTS_DB), (expected, ABOUT_EQUAL_DB)
        if all(metrics.sqnr(right, shipped) + margin <= metrics.sqnr(right, seen) for right, margin in margins):
            yield Miss(number, index, "runtime", output_parts.whole(seen), sqnr, limit, Mismatch(seen, shipped), True)

    def worst(self, simulated: bool) -> Miss | None:
        misses = (*self._misses.values(), *(miss for miss, _ in self.lost_channels()))
        left = [m for m in misses if not (m.stage == "quantize" and self.waived(m.output))]
        left += (m for m in self._unrepeated if self._precision.floats or not self.waived(m.output))
        return max((miss for miss in left if miss.simulated == simulated), key=lambda m: m.short_db, default=None)

    def so_far(self) -> str:
        worst = min((sqnr for sqnr, _ in self.worst_samples.values()), default=None)
        return "" if worst is None else f"worst output so far {decibels(worst)}"

    def unjudged(self, stage: Stage) -> list[int]:
        return sorted(self.noisy.intersection(self._redrawn.get(stage, ())))

    def outputs(self, method: str) -> tuple[OutputQuality, ...]:
        final, quantized = next(reversed(self.stages.values()), []), self.stages.get("quantize")
        unlike = dict.fromkeys(self.unjudged("backend"), RANDOM) | self._unlike
        return tuple(
            OutputQuality(n, sqnr, quantized[n] if quantized else None, method, unlike.get(n), self.worst_samples[n][1])
            for n, sqnr in enumerate(final)
        )

    def by_stage(self) -> tuple[StageQuality, ...]:
        return tuple(StageQuality(s, min(each, default=MAX_SQNR), self._own[s]) for s, each in self.stages.items())


def _miss(
    number: int,
    index: int,
    part: output_parts.Part,
    limit: float,
    expected: torch.Tensor,
    stages: Mapping[Stage, torch.Tensor],
) -> Miss:
    sqnr = part.sqnr(expected, actual := list(stages.values())[-1])
    stage = next(each for each, value in stages.items() if part.sqnr(expected, value) <= sqnr + ABOUT_EQUAL_DB)
    return Miss(number, index, stage, part, sqnr, limit, Mismatch(expected, actual))
