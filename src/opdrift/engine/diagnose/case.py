"""What diagnosis is given, and what it finds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from opdrift.bundle.measures import Measures
from opdrift.core.job import Settings, Text, Workspace
from opdrift.core.progress import Progress, quietly
from opdrift.core.recipe import Tolerances
from opdrift.core.report import (
    Cost,
    Coverage,
    Deviation,
    Finding,
    Gap,
    Harm,
    Instance,
    Limit,
    Measure,
    NodeId,
    NoisyTensor,
    Operator,
    OutputQuality,
    Sensitivity,
    Source,
    Stage,
    StageQuality,
    Step,
    TokenChange,
)
from opdrift.engine.diagnose.float_outputs import FloatOutputs
from opdrift.engine.diagnose.passes import NamedPass
from opdrift.engine.execute.devices import executing
from opdrift.engine.execute.executor import Executor
from opdrift.engine.execute.remote import Remote
from opdrift.engine.graph.ir import Sample
from opdrift.engine.graph.quantization import Grid
from opdrift.engine.load.order import Turn
from opdrift.engine.lower.lowerer import Lowered, Lowerer
from opdrift.engine.record.data import Recording, Site
from opdrift.engine.record.sites import outside_modules

FLOAT_WEIGHTS = "weights.pt"


@dataclass(frozen=True)
class Case:
    recording: Recording
    executor: Executor
    samples: Iterable[Sample]
    """Can be read more than once."""
    settings: Settings
    lowerer: Lowerer | None = None
    """None where no further experiment is to be run."""
    experiment_seconds: float = Workspace().experiment_seconds
    progress: Progress = quietly
    as_fed: bool = False
    """Whether the samples are the very tensors that the user's code feeds the model, so that their strides count."""
    stand_ins: frozenset[int] = frozenset()
    """The samples that only gave export its shapes, or were made up. What quantization does to them says nothing."""
    until: Stage = "runtime"
    calibration: Iterable[Sample] | None = None
    """None where the samples calibrated, or where the data is not known."""
    measures: Measures = field(default_factory=Measures)
    """What the goal needs."""
    advises: bool = False
    """Whether a `quantize` fault gets the sensitivity analysis."""
    side_by_side: int = 1
    """How many experiments may run at once."""
    turns: Sequence[Turn] = ()
    """In a sequence, each sample's place among the calls of all methods."""
    original: "Original | None" = None
    added_calls: int = 0
    """As in `Report`."""
    text: Text | None = None
    floats: FloatOutputs | None = None

    @staticmethod
    def of_piece(lowered: Lowered, sample: Sample, tolerances: Tolerances, remote: Remote | None = None) -> "Case":
        executor, recording = executing(lowered, remote=remote)
        return Case(recording, executor, [sample], Settings(lowered.backend.recipe, tolerances))

    def alone(self, sample: Sample) -> "Case":
        """The same program, for one other call from fresh state."""
        settings = replace(self.settings, repeat=1)
        return replace(self, samples=[sample], settings=settings, as_fed=False, turns=(), original=None, floats=None)

    @property
    def tolerances(self) -> Tolerances:
        return self.settings.tolerances

    @cached_property
    def ignored(self) -> frozenset[str]:
        """The ids of the operators that are not to be compared."""
        return outside_modules(self.settings.modules, self.recording.sites)


@dataclass(frozen=True)
class Segment:
    """The nodes of a graph between tensors that were observed."""

    end: str
    nodes: tuple[str, ...]
    """In running order, with the constants that they read."""
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Mismatch:
    """A tensor that is wrong, with all that is needed to compute it again."""

    expected: torch.Tensor
    actual: torch.Tensor
    inputs: Mapping[str, torch.Tensor] = field(default_factory=dict)
    grid: Grid | None = None
    segment: Segment | None = None
    noise: float = 0
    """The error that rounding explains at an average element."""


@dataclass(frozen=True)
class Fault:
    """A finding in the making."""

    stage: Stage
    ids: tuple[str, ...]
    """The exported operators to blame, the main one first; none if it is unlocated."""
    summary: str
    deviation: Deviation | None = None
    sample: int | None = None
    mismatch: Mismatch | None = None
    cause: str | None = None
    evidence: tuple[str, ...] = ()
    faulty_pass: NamedPass | None = None
    source: tuple[Source, ...] = ()
    """Lines to blame that have no operator in the graph."""
    group: tuple[str, ...] = ()
    output: Mismatch | None = None
    """The harmed part of the output, where `mismatch` is a tensor before it."""
    step: int | None = None
    others: tuple["Fault", ...] = ()
    """The same fault in other places."""
    pinned: bool = False
    prediction: str | None = None
    right_alone: bool = False
    """Whether its operators were lowered on their own, and were right."""
    alone_db: float | None = None
    """The SQNR that the outputs keep with this fault and no other, where that was measured."""

    def finding(self, method: str, sites: Mapping[str, Site], tensors: str | None) -> Finding:
        blamed = [sites[name] for name in self.ids if name in sites]
        lines = {(line.file, line.line): line for line in (*self.source, *(s.source for s in blamed)) if line}
        grid = self.mismatch.grid if self.mismatch else None
        return Finding(
            stage=self.stage,
            op=blamed[0].op if blamed else None,
            nodes=tuple(NodeId(method, site.id) for site in blamed),
            module=blamed[0].module if blamed else "",
            source=tuple(lines.values()),
            cause=self.cause,
            summary=self.summary,
            evidence=self.evidence,
            deviation=self.deviation,
            sample=self.sample,
            tensors=tensors,
            quantization_range=grid.range if grid else None,
            faulty_pass=self.faulty_pass.name if self.faulty_pass else None,
            pass_source=self.faulty_pass.source if self.faulty_pass else None,
            group=self.group,
            step=self.step,
            pinned=self.pinned,
            prediction=self.prediction,
            instances=tuple(each._instance(method, sites) for each in (self, *self.others)) if self.others else (),
        )

    def _instance(self, method: str, sites: Mapping[str, Site]) -> Instance:
        return Instance(tuple(NodeId(method, name) for name in self.ids), sites[self.ids[0]].module, self.deviation)


@dataclass(frozen=True)
class Original:
    """The user's model, where a script changed it before exporting it: what it gave, and what the changes did."""

    folder: Path
    """It has a file with the outputs of each of the method's calls."""
    stage: Stage = "quantize"
    """The one that the changes count for."""
    faults: tuple[Fault, ...] = ()
    notes: tuple[str, ...] = ()
    decoded: tuple[Sample, ...] | None = None
    """The calls with which it went on from a prompt."""

    def outputs(self, index: int) -> list[Any]:
        return list(torch.load(self.folder / f"{index}.pt", weights_only=True))

    def weights(self) -> dict[str, torch.Tensor]:
        """Of a language model: by module, those that the changes have quantized."""
        file = self.folder / FLOAT_WEIGHTS
        return torch.load(file, weights_only=True, mmap=True) if file.exists() else {}


@dataclass(frozen=True)
class Diagnosis:
    """What the ladder found. The fields are those of `Report`."""

    faults: Sequence[Fault]
    not_checked: frozenset[Stage]
    stages: tuple[StageQuality, ...]
    operators: tuple[Operator, ...] = ()
    coverage: Coverage = Coverage()  # noqa: RUF009
    samples: int = 0
    watching: Literal["unchanged", "changed", "not-checked"] = "not-checked"
    notes: tuple[str, ...] = ()
    outputs: tuple[OutputQuality, ...] = ()
    noisiest: tuple[NoisyTensor, ...] = ()
    steps: tuple[Step, ...] = ()
    token_change: TokenChange | None = None
    goal: tuple[Limit, ...] = ()
    cost: Cost | None = None
    sensitivity: Sensitivity | None = None
    missing: tuple[Gap, ...] = ()
    measures: tuple[Measure, ...] = ()
    harm: Harm | None = None
    data: str = ""
    unwatched: int = 0
