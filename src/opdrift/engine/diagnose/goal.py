"""Judges the target's outputs by the user's goal, which then decides what quantization may do."""

from collections.abc import Sequence
from functools import partial

from opdrift.bundle import goals, measures
from opdrift.bundle.measures import Measures
from opdrift.core import words
from opdrift.core.errors import BadInput
from opdrift.core.job import Subject
from opdrift.core.report import Limit, StageQuality
from opdrift.core.thresholds import ABOUT_EQUAL_DB, ROUNDING_DB
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.evidence import Evidence
from opdrift.engine.record import pickling


def means_of(subject: Subject) -> Measures:
    """The labels and the function that came with the job."""
    given: Measures = pickling.loads(subject.measures) if subject.measures else Measures()
    return given


def judged(case: Case, evidence: Evidence, samples: int) -> tuple[tuple[Limit, ...], list[str]]:
    """The limits, and a sentence for each that is missed. A goal is for the first method, whose outputs are kept."""
    if case.settings.goal is None or evidence.prefix or case.until == "quantize":
        return (), []
    # A script's example inputs and the made-up calls come last, and say nothing about the data.
    pairs = partial(measures.pairs_in, evidence.folder, samples - case.added_calls)
    if isinstance(found := goals.limits(case.settings.goal, case.measures, pairs), str):
        return (), [f"The goal is missed, since the target's outputs cannot be measured: {found}"]
    return found, [words.limit(limit) for limit in found if not limit.met]


def missed(
    limits: Sequence[Limit], misses: Sequence[str], stages: Sequence[StageQuality], faults: Sequence[Fault]
) -> list[Fault]:
    """A fault for a missed goal, unless the stage behind it has one already."""
    if not misses or not stages:
        return []
    stage = next(each for each in stages if each.sqnr_db <= stages[-1].sqnr_db + ABOUT_EQUAL_DB)
    if any(fault.stage == stage.stage for fault in faults):
        return []
    if stage.sqnr_db >= ROUNDING_DB:
        raise BadInput(
            f"{misses[0]} Yet the target's outputs are PyTorch's but for rounding ({words.decibels(stage.sqnr_db)}), "
            "so no build can do better. Check the measure, or ease the limit."
        )
    why = f"Most of the output's error arises in this stage, which leaves {words.decibels(stage.sqnr_db)}."
    worst = next((limit.measure.worst_sample for limit in limits if not limit.met), None)
    return [Fault(stage.stage, (), " ".join(misses), sample=worst, cause="goal", evidence=(why,))]
