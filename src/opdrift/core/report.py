"""What a check found: the types behind report.json."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from opdrift.core.recipe import Recipe, Tolerances
from opdrift.core.thresholds import LEAST_COMPARED

FORMAT = 1

Stage = Literal["export", "prepare", "quantize", "backend", "runtime"]
Verdict = Literal["clean", "diverged", "error"]
Statistic = Literal["element", "bias", "scale", "total"]
Unit = Literal["LSB", "relative", "absolute"]

STAGES: tuple[Stage, ...] = ("export", "prepare", "quantize", "backend", "runtime")
NOISIEST_LISTED = 5
EXIT_STATUS: dict[Verdict, int] = {"clean": 0, "diverged": 1, "error": 3}
INCOMPLETE_STATUS = 4
RANDOM = "random"
"""As `OutputQuality.unlike`: the target draws numbers of its own for this output, so its figure says nothing."""
FAILURES = ("crash", "timeout", "internal")
"""The causes of findings that say why a check could not go on."""

# JSON has no infinity: identical tensors get this SQNR, and those with a stray NaN or infinity its negative.
MAX_SQNR = 300.0


@dataclass(frozen=True)
class Source:
    file: str
    line: int
    function: str = ""
    text: str = ""


@dataclass(frozen=True)
class NodeId:
    method: str
    id: str


@dataclass(frozen=True)
class Deviation:
    """How far a tensor is from its reference: by one measure, usually its worst element, and as an SQNR."""

    unit: Unit
    error: float | None
    """None where a finite value became NaN or infinite."""
    sqnr_db: float
    tolerance: float | None = None
    statistic: Statistic = "element"


@dataclass(frozen=True)
class Instance:
    """One of the places in which a repeated fault shows."""

    nodes: tuple[NodeId, ...]
    module: str
    deviation: Deviation | None = None


@dataclass(frozen=True)
class Finding:
    stage: Stage
    op: str | None
    """None, with no nodes and no source, when the finding is unlocated."""
    nodes: tuple[NodeId, ...]
    module: str
    source: tuple[Source, ...]
    cause: str | None
    summary: str
    evidence: tuple[str, ...] = ()
    """What further experiments showed, a sentence each."""
    deviation: Deviation | None = None
    sample: int | None = None
    tensors: str | None = None
    """The group in `Report.tensors` that holds `expected`, `actual` and the inputs behind them."""
    quantization_range: tuple[float, float] | None = None
    faulty_pass: str | None = None
    group: tuple[str, ...] = ()
    """For `quantize`: the ids of all operators that read or write a tensor on the blamed scales."""
    reproducer: str | None = None
    """The bundle's script for this finding, once `reduce` has run."""
    step: int | None = None
    """In a sequence, the first call in which it shows. `sample` is the worst one."""
    instances: tuple[Instance, ...] = ()
    """For a fault that repeats, all its places. The first is the one that the other fields describe."""
    pinned: bool = False
    """For `quantize`: whether the quantizer fixes the range, so that no calibration can change it."""
    prediction: str | None = None
    """The sentence of `evidence` that confirms the cause by predicting the wrong tensor."""
    no_reproducer: str | None = None
    """Why `reduce` wrote no reproducer."""
    pass_source: Source | None = None
    """Where the class or function of `faulty_pass` is defined."""

    @property
    def all_nodes(self) -> tuple[NodeId, ...]:
        return tuple(node for instance in self.instances for node in instance.nodes) or self.nodes


@dataclass(frozen=True)
class Coverage:
    operators: int = 0
    compared: int = 0
    largest_segment: int = 0
    ignored: int = 0
    """Of `operators`, those outside the chosen modules, and those that are random."""


@dataclass(frozen=True)
class Gap:
    """A part of the proof that is missing."""

    reason: str
    """A clause, such as `the script wrote no .pte`."""
    way_out: str = ""
    """A sentence on how to supply it."""


@dataclass(frozen=True)
class Operator:
    """A computing operator of the exported graph, with its worst errors over all samples."""

    method: str
    id: str
    op: str
    module: str
    source: Source | None
    stack: tuple[Source, ...] = ()
    partitions: tuple[int, ...] = ()
    """Empty for an operator that runs on the CPU."""
    became: tuple[str, ...] = ()
    """The backend's operators that were made of it."""
    compared: bool = False
    segment_size: int = 0
    local: Deviation | None = None
    cumulative: Deviation | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """The vendor compiler's estimates, such as `cycles`. They add up, except those that begin with `peak_`."""
    on_cpu: bool = False
    """Whether it, or a piece of it, runs on the CPU."""
    cpu_reason: str | None = None
    """Why, in the partitioner's words, where it gave any."""


@dataclass(frozen=True)
class StageQuality:
    """The worst output's SQNR after a stage. The `export` stage is measured against the eager module."""

    stage: Stage
    sqnr_db: float
    """Against PyTorch."""
    own_sqnr_db: float
    """Against the stage before."""


@dataclass(frozen=True)
class OutputQuality:
    index: int
    sqnr_db: float
    """The target against PyTorch, on the worst sample."""
    quantized_sqnr_db: float | None = None
    """The same for the quantized graph in PyTorch, with all that the quantizer and any pass of the user's changed."""
    method: str = "forward"
    unlike: str | None = None
    """Why no SQNR can be taken, such as another shape."""
    worst_sample: int | None = None


@dataclass(frozen=True)
class Step:
    """One call of a sequence, on the target against PyTorch."""

    index: int
    sqnr_db: float
    """Of the worst output."""
    buffer: str | None = None
    buffer_sqnr_db: float | None = None
    """Of the buffer that is worst after the call."""
    tokens: tuple[int, int] | None = None
    """A language model's next token, in PyTorch and on the target."""
    layers: dict[str, float] = field(default_factory=dict)
    """The SQNR of what each layer hands on, by module path and in running order."""


@dataclass(frozen=True)
class TokenChange:
    """The first step at which a language model picks another token than in PyTorch."""

    step: int
    stage: Stage
    nodes: tuple[NodeId, ...]
    """The operators that an experiment showed to be behind it, if any."""
    summary: str


@dataclass(frozen=True)
class NoisyTensor:
    id: str
    op: str
    module: str
    source: Source | None
    sqnr_db: float
    """What rounding this tensor alone to its scale leaves of it."""


@dataclass(frozen=True)
class Measure:
    """A task's own figure, over all samples."""

    name: str
    target: float
    pytorch: float | None = None
    """None for a figure that compares the two sides, such as their agreement."""
    count: int = 0
    """The predictions or samples behind it."""
    worst_sample: int | None = field(default=None, compare=False)
    worst: float | None = field(default=None, compare=False)
    """The figure of that sample alone. Both are None for the user's function, unless a goal says which way is worse."""
    interval: tuple[float, float] | None = field(default=None, compare=False)
    """Where the figure on more data of the same kind lies, with a confidence of 95%."""


@dataclass(frozen=True)
class Limit:
    """One limit of the user's goal, and how the target's outputs stand to it."""

    measure: Measure
    bound: float
    at_most: bool
    met: bool


@dataclass(frozen=True)
class Cost:
    """The arithmetic of one call of a quantized graph."""

    macs: dict[str, int]
    """Multiply-accumulates by the width of the activations: `8-bit`, `16-bit` or `float`."""
    operators: dict[str, int]
    """Computing operators, by the same widths."""
    weight_bytes: int
    layer_bytes: int = 0
    """Of a language model: those of its linear layers and embeddings, with their scales."""


@dataclass(frozen=True)
class Histogram:
    """Of finite values, in bins of equal width."""

    low: float
    high: float
    counts: tuple[int, ...]


@dataclass(frozen=True)
class ScaleCost:
    """What quantizing the tensors of one scale, and nothing else, costs the output."""

    id: str
    """The operator that makes its first tensor or, for a weight or an input, reads it."""
    op: str
    module: str
    source: Source | None
    weight: bool
    bits: int
    sqnr_db: float
    simulated: bool
    """Whether that figure comes from running the graph so. If not, it is estimated from gradients."""
    range: tuple[float, float] | None
    """Of its widest channel. None where the scale is found at run time."""
    clipped: float
    """The share of its values that lie outside the range."""
    histogram: Histogram | None = None
    """Of its values in float. Only the worst scales have one."""
    input: str = ""
    """Such as `input x` or `buffer cache`, if its first tensor is no operator's result."""


@dataclass(frozen=True)
class ModuleCost:
    module: str
    sqnr_db: float
    """With the noise of all scales in the module and its submodules added up."""
    share: float
    """Of the noise of all scales."""


@dataclass(frozen=True)
class Forecast:
    """What the simulation expects of one remedy."""

    remedy: str
    sqnr_db: float


@dataclass(frozen=True)
class Sensitivity:
    """Where an output's quantization noise comes from. Each SQNR is of the mean noise over `samples`."""

    subject: str
    """The output, or the part of it, that quantization harms most."""
    samples: int
    sqnr_db: float
    weights_sqnr_db: float
    """With only the weights and other constants quantized."""
    activations_sqnr_db: float
    scales: tuple[ScaleCost, ...]
    """In running order."""
    modules: tuple[ModuleCost, ...]
    forecasts: tuple[Forecast, ...] = ()
    """The best first. Unlike the other figures, each is that of the worst of `forecast_samples`."""
    method: str = "forward"
    forecast_samples: int = 0


@dataclass(frozen=True)
class HarmedBy:
    """One part of a language model, and the divergence that quantizing it alone causes."""

    kind: str
    """`embedding`, `head`, `KV cache`, `activations`, or else the last word of a layer's module."""
    kl: float
    simulated: bool
    """If not, it is this layer's estimated share of what all inner layers cause together."""
    bytes: int
    bits: int
    group: int = 0
    """How many weights share a scale; 0 for a whole row."""
    module: str = ""
    id: str = ""


@dataclass(frozen=True)
class Harm:
    """Where a language model's divergence comes from, simulated in PyTorch."""

    kl: float
    """With all parts quantized."""
    predictions: int
    parts: tuple[HarmedBy, ...]
    """In running order."""


@dataclass(frozen=True)
class Price:
    """What a lowering gives and costs."""

    sqnr_db: float | None
    """Of the worst output against PyTorch; None where lowering or running failed."""
    findings: int
    cpu_operators: int | None
    partitions: int | None
    size_bytes: int | None
    goal: tuple[Limit, ...] = ()
    cost: Cost | None = None
    cycles: float | None = None
    """The vendor compiler's estimate, for the NPU alone."""
    cpu_work: int | None = None
    """As in `Report`."""


@dataclass(frozen=True)
class Attempt:
    """One recipe that a search has tried."""

    changes: tuple[str, ...]
    lowered: bool
    """Whether it was lowered and checked on the samples. If not, it was simulated on the calibration data."""
    price: Price
    """A simulation gives only its `sqnr_db` and `cost`."""
    chosen: bool = False
    shortfall: str = ""
    """Why one that was lowered is no whole fix: how it failed, or its first finding."""


@dataclass(frozen=True)
class Fix:
    """The outcome of `opdrift fix`."""

    verified: bool
    """Whether the recipe gave a clean check and a .pte. If not, it is the best that was found, or None."""
    recipe: Recipe | None
    changes: tuple[str, ...]
    """The recipe in words."""
    before: Price
    after: Price | None
    attempts: int
    out_of_time: bool = False
    snippet: str = ""
    """Lines that do the same in the user's own export script."""
    tried: tuple[Attempt, ...] = ()
    """In order. `attempts` counts those that were lowered."""
    flattered: bool = False
    """Whether quantization was tuned on the very samples of the proof."""
    meets_limits: bool = False
    """Whether the quantized model's outputs now meet the limit on SQNR or the goal, even if a finding is left."""
    left: tuple[Finding, ...] = ()
    """The findings of the check under the recipe."""
    doubt: str = ""
    """Why the attempts prove nothing about the user's script, if they do not."""
    max_size: int | None = None
    size: int | None = None
    """The bytes that were allowed, and those of the best build's .pte and .ptd files."""
    missing: tuple[Gap, ...] = ()
    """Why the check of the best build is incomplete, if it is."""

    @property
    def fits(self) -> bool:
        return not self.max_size or (self.size or 0) <= self.max_size


@dataclass
class Report:
    """The result of checking one model. Apart from `tensors`, report.json holds the same fields."""

    format: int
    verdict: Verdict
    findings: tuple[Finding, ...]
    coverage: Coverage
    executed_on: str
    not_checked: tuple[str, ...]
    model: str
    recipe: Recipe
    tolerances: Tolerances = field(default_factory=Tolerances)
    samples: int = 0
    watching: Literal["unchanged", "changed", "not-checked"] = "not-checked"
    """Whether exposing the intermediate tensors left the outputs as a plain run gives them."""
    notes: tuple[str, ...] = ()
    outputs: tuple[OutputQuality, ...] = ()
    stages: tuple[StageQuality, ...] = ()
    noisiest: tuple[NoisyTensor, ...] = ()
    operators: tuple[Operator, ...] = ()
    partitions: int = 0
    size_bytes: int | None = None
    """Of the .pte."""
    cpu_work: int | None = None
    """The multiply-accumulates and the elements written, in one call, by the operators outside the delegates."""
    on_device: bool = False
    """Whether the tensors came from a device's dump, and not from a run on the checking machine."""
    fix: Fix | None = None
    listing: tuple[Source, ...] = ()
    """The functions that hold the operators' source lines, line by line, as they read at the check."""
    versions: dict[str, str] = field(default_factory=dict)
    files: tuple[str, ...] = ()
    """Every file of the bundle. A folder that holds any other is never replaced."""
    measures: tuple[Measure, ...] = ()
    steps: tuple[Step, ...] = ()
    """Empty unless the samples were a sequence of calls."""
    token_change: TokenChange | None = None
    cached: bool = False
    """Whether the lowering came from the cache."""
    scripted: bool = False
    """Whether the user's own code made the lowering. `recipe` then only says for which target and precision."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The job's settings beside `recipe` and `tolerances`. `reduce` and `fix` repeat the check with them."""
    no_pte: bool = False
    """Whether writing the .pte failed. The lowered graph was checked all the same."""
    killed: bool = False
    """Whether a worker was killed from outside, as for lack of memory. That says nothing about the model."""
    dtype: str | None = None
    """The model's own floats, where they are not those of the recipe's precision."""
    complete: bool = True
    """Whether there are no `gaps`. It follows from the other fields."""
    goal: tuple[Limit, ...] = ()
    cost: Cost | None = None
    """None unless the model is quantized."""
    sensitivity: Sensitivity | None = None
    """Only with a `quantize` finding, or on request."""
    missing: tuple[Gap, ...] = ()
    """The `gaps` that the other fields do not show."""
    added_calls: int = 0
    """How many of the first method's last samples opdrift added itself. No task measure counts them."""
    command: tuple[str, ...] = ()
    """The words after `opdrift run` that check the script in this way again."""
    interrupted: bool = False
    """Whether Ctrl-C ended a search for an operator, reproducers or a fix. What had been found is there."""
    data: str = ""
    """A digest of the samples, in any order, and of the text."""
    harm: Harm | None = None
    """It takes the place of `sensitivity` for a language model that is judged by its divergence."""
    unwatched: int = 0
    """How many of the samples were judged only by their outputs."""

    def __post_init__(self) -> None:
        self.complete = not gaps(self)
        self.tensors: Mapping[str, Mapping[str, Any]] = {}
        """The bundle's NumPy arrays by group and name, read on access."""


def noted(report: Report, *notes: str) -> Report:
    return replace(report, notes=(*report.notes, *notes))


def lacking(report: Report, *missing: Gap) -> Report:
    return replace(report, missing=tuple(dict.fromkeys((*report.missing, *missing))))


def without_idle_stages(report: Report) -> Report:
    """A float build that stopped early has left no quantization unchecked."""
    if report.verdict != "error" or report.cost or not report.recipe.precision.startswith("fp"):
        return report
    return replace(report, not_checked=tuple(s for s in report.not_checked if s not in ("prepare", "quantize")))


def outputs_only(report: Report) -> bool:
    """Whether it judges what a device gave, and was not asked to look at operators."""
    return bool(report.samples) and report.on_device and "backend" in report.not_checked


def gaps(report: Report) -> list[Gap]:
    """Why a check without findings does not show that the model is right."""
    coverage, found = report.coverage, list(report.missing)
    chosen = coverage.operators - coverage.ignored
    if "backend" in report.not_checked and not outputs_only(report):
        found += [] if found else [Gap("the backend was not run")]
    elif outputs_only(report) and report.outputs and all(output.unlike == RANDOM for output in report.outputs):
        found.append(Gap("nothing could be judged", "With --target, opdrift checks each operator on a simulator."))
    elif coverage.compared < LEAST_COMPARED * chosen:
        reason = f"only {coverage.compared} of {chosen} operators were compared"
        found.append(Gap(reason, "`opdrift show --operators` says which were not. Check those modules on their own."))
    if report.no_pte:
        found.append(Gap("no .pte could be made", "A note gives the error. `opdrift compile` writes the whole log."))
    return found


def exit_status(verdict: Verdict, complete: bool, strict: bool) -> int:
    return EXIT_STATUS[verdict] or (INCOMPLETE_STATUS if strict and not complete else 0)


def worst_status(statuses: Iterable[int]) -> int:
    """Of several checks. Any fault counts for more than a gap."""
    return max(statuses, key=lambda status: (status not in (0, INCOMPLETE_STATUS), status))


def status_of(report: Report, strict: bool) -> int:
    """A clean check of a build that --max-size rules out ends as a finding does."""
    too_large = report.verdict == "clean" and report.fix is not None and not report.fix.fits
    return exit_status("diverged" if too_large else report.verdict, report.complete, strict)
