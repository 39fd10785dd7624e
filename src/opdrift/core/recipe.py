"""How a model is lowered and judged, as plain data."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import msgspec

from opdrift.core.errors import BadInput

T = TypeVar("T")

Change = Literal[
    "cpu", "contiguous", "rewrite", "apart", "float", "16bit", "16bit-result", "equalize", "4bit", "7bit", "8bit",
    "minmax", "histogram", "clip",
]  # fmt: skip
"""docs/remedies.md says what each does to an operator."""
IN_FLOATS_TOO: frozenset[Change] = frozenset({"cpu", "contiguous", "rewrite", "apart"})
AS_BUILT = "as built"
"""The precision of a .pte that opdrift did not make."""
AxisOrder = Literal["nchw", "nhwc", "input"]
Observer = Literal["minmax", "histogram", "percentile", "mse"]
WeightRanges = Literal["minmax", "mse"]
Scheme = Literal["static", "dynamic", "groupwise"]
"""Whether the scales of activations are calibrated, or found at run time; or the latter, with 4-bit weights."""
RawDtype = Literal["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"]


@dataclass(frozen=True)
class Override:
    """Treat one operator of the exported graph, named by its id, unlike the others."""

    node: str
    change: Change
    method: str | None = None
    """Of a program with several. None means any that has such an id."""


@dataclass(frozen=True)
class Rule:
    """An override for all operators of one kind, or in the modules that match a pattern, or both."""

    change: Change
    module: str = ""
    operator: str = ""


@dataclass(frozen=True)
class Quantization:
    """How the whole model is quantized, where that is not as the backend's quantizer has it."""

    scheme: Scheme = "static"
    observer: Observer | None = None
    weight_ranges: WeightRanges | None = None
    finite_masks: bool = False
    equalize: bool = False
    bias_correction: bool = False
    trim_ranges: bool = False
    gptq: bool = False

    @staticmethod
    def of(flags: Mapping[str, Any]) -> "Quantization":
        return from_flags(Quantization, flags, "quantization")


@dataclass(frozen=True)
class Reading:
    """How data files become tensors, where they do not say so themselves."""

    layout: AxisOrder | None = None
    """The order of the axes in the files. `input` is that of the model's input, whatever its axes mean."""
    raw_dtype: RawDtype | None = None
    resize: tuple[int, ...] = ()
    """For images: the length of the shorter side, or the height and width."""
    mean: tuple[float, ...] = ()
    """For images, on the scale of 0 to 1: one for all channels, or one for each. So is `std`."""
    std: tuple[float, ...] = ()

    @staticmethod
    def of(flags: Mapping[str, Any]) -> "Reading":
        """From a user's values, in which a single number needs no tuple."""
        known = vars(Reading())
        for unknown in sorted(flags.keys() - known.keys()):
            raise BadInput(f"{unknown!r} is no way of reading data. There are {', '.join(known)}.")
        listed = {name: [value] if isinstance(value, int | float) else value for name, value in flags.items()}
        try:
            reading = msgspec.convert(listed, Reading)
        except msgspec.ValidationError as error:
            raise BadInput(f"The data cannot be read so: {error}. `opdrift check --help` has the values.") from None
        if len(reading.resize) > 2 or min(reading.resize, default=1) < 1:
            raise BadInput("--resize takes the shorter side, as 256, or the height and width, as 224x224.")
        if not all(map(math.isfinite, reading.mean + reading.std)) or min(reading.std, default=1) <= 0:
            raise BadInput("--mean and --std take finite numbers, and --std only those above 0.")
        if max(reading.mean, default=0) > 1:
            raise BadInput("--mean and --std are for pixels between 0 and 1. Divide both by 255.")
        return reading


@dataclass(frozen=True)
class ScriptLowering:
    """Which of a script's lowerings a recipe is for."""

    calls: dict[str, int]
    """By the kind of call, which of the script's calls of that kind is the lowering's first. They count from 1."""
    precision: str
    """That which the script gives it without a recipe."""
    prepares: dict[str, int] = field(default_factory=dict)
    """With several methods: which call of `prepare_pt2e` is each one's."""

    def has(self, calls: Mapping[str, int]) -> bool:
        """Whether a lowering that has made these calls so far can be this one."""
        own = {kind: [ordinal] for kind, ordinal in self.calls.items()}
        own |= {"prepare": list(self.prepares.values())} if self.prepares else {}
        return all(ordinal in own.get(kind, [ordinal]) for kind, ordinal in calls.items())


@dataclass(frozen=True)
class Recipe:
    """All that decides how a model is lowered. `recipe.json` holds one."""

    target: str
    precision: str
    calibration: str | None = None
    """Where the calibration data was read from; None when the samples calibrate."""
    overrides: tuple[Override, ...] = ()
    options: dict[str, str] = field(default_factory=dict)
    """Values of the options that the target declares."""
    initialize_state: bool = False
    """Whether the .pte holds the initial values of mutable buffers. By default ExecuTorch leaves them out."""
    reading: Reading = Reading()
    quantization: Quantization = Quantization()
    rules: tuple[Rule, ...] = ()
    """They become `overrides` when the model is loaded."""
    lowering: ScriptLowering | None = None
    """Only `run` reads it. Without it, a recipe is for each lowering that has the operators which it names."""
    share_buffers: bool = False
    """Whether the methods of a .pte share the mutable buffers that have one name."""
    weights: str | None = None
    """A file beside the recipe, with quantized layers that take the place of the model's and of any quantizer."""

    @property
    def is_default(self) -> bool:
        """Whether it leaves the target's own lowering, or the script's, as it is."""
        changes = self.overrides, self.rules, self.initialize_state, self.share_buffers, self.weights
        return not (any(changes) or self.requantizes)

    @property
    def requantizes(self) -> bool:
        """Whether it changes what a PT2E quantizer does."""
        changes = {each.change for each in self.overrides} | {each.change for each in self.rules}
        widens = self.lowering is not None and self.lowering.precision != self.precision
        # The pieces of a rewritten operator need scales.
        others = changes - IN_FLOATS_TOO or (self.quantizes and "rewrite" in changes)
        return not self.weights and (bool(others) or self.quantization != Quantization() or widens)

    @property
    def quantizes(self) -> bool:
        return not self.precision.startswith(("fp", AS_BUILT))

    def nodes(self, change: Change) -> frozenset[str]:
        return frozenset(override.node for override in self.overrides if override.change == change)

    @property
    def widened(self) -> frozenset[str]:
        return self.nodes("16bit") | self.nodes("16bit-result") | self.nodes("equalize")

    def changed(self, change: Change, ids: Iterable[str], method: str | None = None) -> "Recipe":
        return self.with_overrides(Override(name, change, method) for name in ids)

    def with_overrides(self, more: Iterable[Override]) -> "Recipe":
        return replace(self, overrides=tuple(dict.fromkeys((*self.overrides, *more))))

    @property
    def methods(self) -> frozenset[str]:
        """Those that it names."""
        return frozenset(override.method for override in self.overrides if override.method is not None)

    def of_methods(self, *names: str) -> "Recipe":
        """The recipe for their one graph, as if the program had no other."""
        own = (replace(each, method=None) for each in self.overrides if each.method in (None, *names))
        return replace(self, overrides=()).with_overrides(own)

    def for_prepare(self, ordinal: int | None) -> "Recipe":
        """For the graph that goes into this call of `prepare_pt2e` in a script."""
        prepares = self.lowering.prepares if self.lowering and ordinal else {}
        return self.of_methods(*(name for name, own in prepares.items() if own == ordinal)) if prepares else self

    def quantized(self, **changes: Any) -> "Recipe":
        return replace(self, quantization=replace(self.quantization, **changes))


@dataclass(frozen=True)
class Tolerances:
    """The user's limits. None leaves a limit to be derived."""

    min_sqnr: float = 20.0
    max_lsb: float | None = None
    rtol: float | None = None
    min_sqnr_given: bool = False
    """Whether `min_sqnr` is the user's. If not, it is only the least: a program in floats must keep more."""

    def with_min_sqnr(self, given: float | None) -> "Tolerances":
        return self if given is None else replace(self, min_sqnr=given, min_sqnr_given=True)


@dataclass(frozen=True)
class Goal:
    """Limits on the task's own measures. Each holds for the mean over all samples."""

    min_agreement: float | None = None
    min_accuracy: float | None = None
    min_cosine: float | None = None
    min_measure: float | None = None
    max_measure: float | None = None
    top_k: int = 1
    with_sqnr: bool = False
    """Whether the user gave a limit on SQNR too. If not, these limits alone judge what quantization does."""
    max_kl: float | None = None

    def judges(self, output: int | None) -> bool:
        """Whether it takes the place of the limit on this output's SQNR. Classes are those of the first output."""
        of_all = (self.min_cosine, self.min_measure, self.max_measure) != (None, None, None)
        return not self.with_sqnr and (of_all or output == 0)

    @staticmethod
    def of(limits: Mapping[str, Any], top_k: int | None, with_sqnr: bool) -> "Goal | None":
        """None if no limit is given."""
        if not isinstance(limits, Mapping):
            raise BadInput(f"goal is {limits!r}. Give a dictionary of limits, such as {{'min_agreement': 0.95}}.")
        for unknown in sorted(limits.keys() - set(GOAL_LIMITS)):
            raise BadInput(
                f"goal has no limit {unknown!r}. Its limits are {', '.join(GOAL_LIMITS)}; "
                "top_k, labels and measure are arguments of their own."
            )
        given = {name: value for name, value in limits.items() if value is not None}
        goal = from_flags(Goal, {**given, "top_k": top_k or 1, "with_sqnr": with_sqnr}, "goal")
        for name, value in given.items():
            flag = f"--{name.replace('_', '-')}"
            if not math.isfinite(value):
                raise BadInput(f"{flag} is {value}. Give a finite number.")
            if name == "max_kl" and value <= 0:
                raise BadInput(f"{flag} is {value:g}. Give a divergence above 0, such as 0.1.")
            if name.startswith("min") and name != "min_measure" and not 0 <= value <= 1:
                raise BadInput(f"{flag} is {value:g}. Give a share between 0 and 1, such as 0.95.")
        return goal if given else None


GOAL_LIMITS = ("min_agreement", "min_accuracy", "min_cosine", "min_measure", "max_measure", "max_kl")


def from_flags(kind: type[T], flags: Mapping[str, Any], what: str) -> T:
    known = vars(kind())
    for unknown in sorted(flags.keys() - known.keys()):
        raise BadInput(f"{what} has no setting {unknown!r}. Its settings are {', '.join(known)}.")
    try:
        return msgspec.convert(dict(flags), kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"{what} cannot be used: {error}. `opdrift check --help` has the values.") from None
