"""Judges the target's outputs by the user's goal, which then decides what quantization may do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from opdrift.bundle import goals, measures
from opdrift.bundle.measures import Measures
from opdrift.core import words
from opdrift.core.errors import BadInput
from opdrift.core.job import Settings, Subject, Text
from opdrift.core.recipe import Goal
from opdrift.core.report import Harm, Limit, Measure, StageQuality
from opdrift.core.thresholds import ABOUT_EQUAL_DB, EXPLAINED_SHARE, MAX_KL, ROUNDING_DB
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.language.predictions import Predictions
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.load.language import LanguageModel
from opdrift.engine.record import pickling
from opdrift.engine.record.data import Recording


def means_of(subject: Subject) -> Measures:
    """The labels and the function that came with the job."""
    given: Measures = pickling.loads(subject.measures) if subject.measures else Measures()
    return given


@dataclass(frozen=True)
class GoalResult:
    limits: tuple[Limit, ...] = ()
    misses: tuple[str, ...] = ()
    """A sentence for each that is missed."""
    measures: tuple[Measure, ...] = ()
    """Of a language model's predictions."""


def with_default(settings: Settings, recording: Recording, text: Text | None, has_original: bool) -> Settings:
    """Decibels of logits say little: adding a constant to all of them changes no prediction."""
    quantized = is_quantized(recording.reference)
    if settings.goal or settings.tolerances.min_sqnr_given or not (quantized or text):
        return settings
    if is_quantized(recording.exported) and not has_original:  # the float model is not known
        return settings
    own = Goal(max_kl=MAX_KL, with_sqnr=not quantized)
    return replace(settings, goal=own) if LanguageModel.of(recording.exported) else settings


def judged(case: Case, evidence: ArtifactWriter, samples: int, predictions: Predictions | None) -> GoalResult:
    """A goal is for the first method, whose outputs are kept."""
    # A script's example inputs and the made-up calls come last, and say nothing about the data.
    own = predictions.measures(samples - case.added_calls) if predictions else ()
    if case.settings.goal is None or evidence.prefix or case.until == "quantize":
        return GoalResult(measures=own)
    pairs = partial(measures.pairs_in, evidence.folder, samples - case.added_calls)
    if isinstance(found := goals.limits(case.settings.goal, case.measures, pairs, next(iter(own), None)), str):
        return GoalResult((), (f"The goal is missed, since the target's outputs cannot be measured: {found}",), own)
    return GoalResult(found, tuple(words.limit(limit) for limit in found if not limit.met), own)


def missed(
    case: Case,
    goal: GoalResult,
    stages: Sequence[StageQuality],
    faults: Sequence[Fault],
    weighed: tuple[Harm, float] | None,
) -> list[Fault]:
    """A fault for a missed goal, unless the stage behind it has one already.

    `weighed` has the simulation of a language model, and the target's divergence on the same tokens.
    """
    if not goal.misses or not stages:
        return []
    harm, on_target = weighed or (None, 0)
    stage = next(each for each in stages if each.sqnr_db <= stages[-1].sqnr_db + ABOUT_EQUAL_DB)
    worst = next((limit.measure.worst_sample for limit in goal.limits if not limit.met), None)
    fault = Fault(stage.stage, (), " ".join(goal.misses), sample=worst, cause="goal")
    if harm and harm.kl >= EXPLAINED_SHARE * on_target:
        most = max(harm.parts, key=lambda part: part.kl)
        ids = (most.id,) if most.id and most.kl > harm.kl / 2 else ()
        return [replace(fault, stage="quantize", ids=ids, evidence=tuple(words.harm(harm)))]
    if case.text and (harm or not is_quantized(case.recording.reference)):
        why = (
            f"Where the target has {on_target:.3g}, quantization explains {harm.kl:.3g}."
            if harm
            else "The program is not quantized."
        )
        way = "Operators are compared only on the samples, so give more of the text's tokens with --inputs."
        return [] if faults else [replace(fault, stage="backend", evidence=(why, way))]
    if any(each.stage == stage.stage for each in faults):
        return []
    if stage.sqnr_db >= ROUNDING_DB and not case.text:
        raise BadInput(
            f"{goal.misses[0]} Yet the target's outputs are PyTorch's but for rounding "
            f"({words.decibels(stage.sqnr_db)}), so no build can do better. Check the measure, or ease the limit."
        )
    why = f"Most of the output's error arises in this stage, which leaves {words.decibels(stage.sqnr_db)}."
    return [replace(fault, evidence=(why,))]
