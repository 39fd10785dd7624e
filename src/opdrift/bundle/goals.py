"""A goal's limits, held against the outputs of the samples."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from opdrift.bundle import measures
from opdrift.bundle.measures import Measures, Pairs, Unmeasurable
from opdrift.core.errors import BadInput, one_line
from opdrift.core.job import Job
from opdrift.core.recipe import Goal
from opdrift.core.report import Limit, Measure


def with_goal(job: Job, goal: Goal | None, given: Measures, dumps: Callable[[object], bytes] = pickle.dumps) -> Job:
    """The job with the goal, and with the labels and the function that the worker needs to judge it."""
    others = goal and replace(goal, max_kl=None, with_sqnr=False) != Goal()
    job = job.with_workspace(keep_logits=bool(others or given.top_k or given.function) or given.labels is not None)
    if goal is None:  # a fix, too, is incomplete if these collapse
        shares = Measures(given.top_k, given.labels)
        return job.with_subject(measures=dumps(shares)) if given.top_k or given.labels is not None else job
    if goal.min_accuracy is not None and given.labels is None:
        raise BadInput("The goal has --min-accuracy, which needs each sample's class. Give them with --labels.")
    if (own := (goal.min_measure, goal.max_measure) != (None, None)) and given.function is None:
        raise BadInput("The goal has a limit on your own measure. Name its function with --measure FILE.py:FUNCTION.")
    try:
        needed = dumps(Measures(labels=given.labels, function=given.function if own else None))
    except Exception as error:  # a function may hold anything
        raise BadInput(
            f"The measure cannot be copied to opdrift's worker ({one_line(error)}). "
            "Give a function that holds no open file, lock or connection."
        ) from None
    return job.with_settings(goal=goal).with_subject(measures=needed)


def limits(
    goal: Goal, given: Measures, pairs: Callable[[], Pairs], kl: Measure | None = None
) -> tuple[Limit, ...] | str:
    """Or else why the target's outputs cannot be measured, which misses the goal. `kl` may be known already.

    Raises `BadInput` if PyTorch's own outputs cannot be measured either, or are not accurate enough themselves.
    """
    try:
        found = tuple(
            Limit(measure, bound, at_most, measure.target <= bound if at_most else measure.target >= bound)
            for measure, bound, at_most in _measured(goal, given, pairs, kl)
        )
    except Unmeasurable as reason:
        with suppress(Unmeasurable):
            list(_measured(goal, given, lambda: ((pytorch, pytorch) for _, pytorch in pairs()), kl))
            return str(reason)
        raise BadInput(f"The goal cannot be judged: {reason}") from None
    for each in found:
        if not each.met and (own := each.measure.pytorch) is not None and own < each.bound:
            raise BadInput(
                f"The model itself has a {each.measure.name} of {own:.4g} in PyTorch, so no build can be held to "
                f"{each.bound:g}. Check the labels, or lower --min-accuracy."
            )
    return found


def _measured(
    goal: Goal, given: Measures, pairs: Callable[[], Pairs], kl: Measure | None
) -> Iterator[tuple[Measure, float, bool]]:
    if goal.max_kl is not None:
        yield kl or measures.divergence(pairs()), goal.max_kl, True
    if goal.min_agreement is not None:
        yield measures.agreement(pairs(), goal.top_k), goal.min_agreement, False
    if goal.min_accuracy is not None and given.labels is not None:
        yield measures.accuracies(pairs(), given.labels, [goal.top_k])[0], goal.min_accuracy, False
    if goal.min_cosine is not None:
        yield measures.cosine(pairs()), goal.min_cosine, False
    for bound, at_most in ((goal.min_measure, False), (goal.max_measure, True)):
        if bound is not None and given.function is not None:
            worse = max if at_most else min
            yield from ((each, bound, at_most) for each in measures.means(pairs(), given.function, worse))
