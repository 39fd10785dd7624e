"""The functions for Python. `check` and `capture` record in the caller's process, and leave the rest to a worker."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opdrift import bundle
from opdrift.bundle import recipes
from opdrift.bundle.data import prose
from opdrift.bundle.measures import Measures
from opdrift.core import capture_folder, children, limits, targets
from opdrift.core.backports import add_note
from opdrift.core.capture_folder import Captured
from opdrift.core.errors import BadInput
from opdrift.core.job import Data, Job, Settings, Subject, Workspace
from opdrift.core.progress import quietly
from opdrift.core.recipe import Reading, Recipe, Tolerances
from opdrift.core.report import Report
from opdrift.driver import pipeline, script

if TYPE_CHECKING:
    import torch


def check(
    module: "torch.nn.Module",
    inputs: "tuple[Any, ...] | Mapping[str, Any] | torch.Tensor",
    *,
    target: str,
    precision: str | None = None,
    samples: Data | None = None,
    calibration: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    options: Mapping[str, str] | None = None,
    min_sqnr: float | None = None,
    max_lsb: float | None = None,
    rtol: float | None = None,
    verify: bool = False,
    keep_tensors: bool = False,
    timeout: float = Workspace.timeout,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    quantizer: Any = None,
    sequence: bool | None = None,
    decode: int = 0,
    modules: Iterable[str] = (),
    reading: Mapping[str, Any] | None = None,
    top_k: int | None = None,
    labels: Data | None = None,
    measure: Callable[..., Any] | None = None,
    cache: bool = True,
    reduce: bool = False,
    fix: bool = False,
    budget: float = Workspace.budget,
    goal: Mapping[str, float] | None = None,
    quantization: Mapping[str, Any] | None = None,
    sensitivity: bool = False,
    max_size: str | int | None = None,
    text: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    max_tokens: int | None = None,
) -> Report:
    """Lower the module for the target, run it, and say which operators went wrong.

    `inputs` and `kwargs` are the example inputs, and the only sample unless `samples` is given. `quantizer` takes the
    place of the target's own, and a module that is quantized already stays as it is. The bundle is kept only if `out`
    names its folder. The other arguments are the flags of `opdrift check`.

    Raises `BadInput` where the command exits with status 2. A failure to lower or run is the verdict `error`.
    """
    from opdrift.engine.capture.handover import aimed, handed_over, requantized

    recipe = replace(targets.recipe_for(target, precision, options), reading=Reading.of(reading or {}))
    measures = Measures.of(top_k, labels, measure, samples)
    recipe = requantized(recipe, quantization, quantizer)
    tolerances = Tolerances(max_lsb=max_lsb, rtol=rtol)
    settings = Settings(recipe, tolerances, verify, 1, sequence, decode, _names(modules), sensitivity=sensitivity)
    subject = Subject(text=prose.read(text, tokenizer, max_tokens))
    job = Job(subject, settings, Workspace(keep_tensors=keep_tensors, cache=cache, timeout=timeout, budget=budget))
    job = aimed(job.with_workspace(max_size=_bytes(max_size)), min_sqnr, goal, measures)
    remedies = pipeline.remedies(reduce, fix, job.workspace.max_size)
    with handed_over(job, module, inputs, samples, calibration, kwargs, dynamic_shapes, quantizer) as job:
        if out is None:
            return pipeline.check(job, job.subject.model.parent / "bundle", measures=measures, remedies=remedies)
        pipeline.check(job, Path(out), measures=measures, remedies=remedies)
        return bundle.load(out)


@contextmanager
def capture(
    out: str | os.PathLike[str] = "opdrift-out/capture",
    *,
    max_samples: int | None = None,
    sequence: bool | None = None,
    modules: Iterable[str] = (),
    min_sqnr: float | None = None,
    max_lsb: float | None = None,
    rtol: float | None = None,
    timeout: float = Workspace.timeout,
    decode: int | None = None,
    reduce: bool = False,
    fix: bool = False,
    budget: float = Workspace.budget,
    goal: Mapping[str, float] | None = None,
    top_k: int | None = None,
    labels: Data | None = None,
    measure: Callable[..., Any] | None = None,
    recipe: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    max_size: str | int | None = None,
    text: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    max_tokens: int | None = None,
) -> Iterator[list[Report]]:
    """Record the lowerings that the block makes, from `torch.export` on, and diagnose them when it ends.

    The list that it gives then holds a report for each. If a lowering raises, that is diagnosed too, and then the
    exception goes on. The arguments are the flags of `opdrift run`.
    """
    from opdrift.engine.capture.handover import aimed
    from opdrift.engine.capture.script_tracer import ScriptTracer

    files = list(map(Path, [recipe] if isinstance(recipe, str | os.PathLike) else recipe))
    given, tolerances = list(map(recipes.for_script, files)), Tolerances(max_lsb=max_lsb, rtol=rtol)
    settings = Settings(Recipe(targets.OTHER.name, ""), tolerances, sequence=sequence, modules=_names(modules))
    subject = Subject(name="captured lowering", text=prose.read(text, tokenizer, max_tokens))
    job = Job(subject, settings, Workspace(timeout=timeout, budget=budget))
    job = job.with_workspace(max_size=_bytes(max_size))
    job = aimed(job, min_sqnr, goal, measures := Measures.of(top_k, labels, measure))
    remedies = pipeline.remedies(reduce, fix, job.workspace.max_size)
    out = Path(out).absolute()  # the block may change the working directory
    script.require_room(out)
    reports: list[Report] = []
    with children.scratch() as root:
        failure = None
        try:
            with ScriptTracer(root, max_samples, sequence, given) as recorder:
                yield reports
        except Exception as error:
            if not Captured(root, 0).folder.exists():
                raise
            failure = error
        recorder.finish(job, decode)
        del recorder
        if not (lowerings := capture_folder.lowerings(root, failed=failure is not None)):
            raise BadInput("The block of opdrift.capture() made no lowering. Put export and lowering inside it.")
        misfits = script.misfits(files, given, lowerings)
        outcomes = script.diagnose(job, lowerings, out, measures, quietly, remedies, decode)
    reports += (bundle.load(place) for place, result in outcomes if isinstance(result, Report))
    if failure is not None:
        add_note(
            failure, f"opdrift has diagnosed this failure in {out}." if reports else "opdrift could not diagnose it."
        )
        raise failure
    for refusal in (*(result for _, result in outcomes if isinstance(result, BadInput)), *misfits):
        raise refusal


def apply_recipe(recipe: str | os.PathLike[str]) -> AbstractContextManager[Any]:
    """Make the changes of a fix's recipe in this process, from the export of the model to `to_executorch`.

    Call it before the export. Nothing is recorded or checked. In a `with` statement, it holds only for the block.
    """
    from opdrift.engine.lower import standalone

    return standalone.applied(recipes.for_script(Path(recipe)), recipe)


def _bytes(size: str | int | None) -> int | None:
    return None if size is None else limits.in_bytes(size)


def _names(modules: Iterable[str]) -> tuple[str, ...]:
    return (modules,) if isinstance(modules, str) else tuple(modules)
