"""A job's model and data, loaded inside the worker."""

import copy
import itertools
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch.export import ExportedProgram

from opdrift.core import targets
from opdrift.core.errors import BadInput
from opdrift.core.job import Job, Selection
from opdrift.core.progress import Progress
from opdrift.core.recipe import Recipe
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Sample
from opdrift.engine.graph.quantization import precision_of
from opdrift.engine.load import archive, decoding, language, model, order
from opdrift.engine.load.samples import Samples
from opdrift.engine.protocol import Compiler
from opdrift.engine.record import custom_operators, provenance, sites, snapshot
from opdrift.engine.record.data import Site

_ONLY_FOR = {
    **dict.fromkeys(("4bit", "7bit", "8bit"), operators.LAYERS),
    "equalize": (*operators.LAYERS, *operators.GATES),
}


@dataclass(frozen=True)
class Loaded:
    """One method of a job's model, exported, with its data."""

    method: str
    recipe: Recipe
    """The job's, at the model's own precision if it is quantized already."""
    program: ExportedProgram
    eager: model.Eager | None
    samples: Iterable[Sample]
    count: int
    """Of the samples and the decoded calls, without those that were made up to read the buffers."""
    calibration: Iterable[Sample]
    consecutive: bool
    others: Mapping[str, Callable[[], "Loaded"]] = field(default_factory=dict)
    """Exports each further method, from a copy of the same weights."""


@contextmanager
def load(
    job: Job, progress: Progress, example: object = None, compiler: Compiler | None = None, flat: bool = False
) -> Iterator[Loaded]:
    """Load and export the job's model, and refuse bad data before anything is lowered.

    An example takes the place of a model file's `ModelInputs`. With `flat`, data that has no folder for each method
    is that of `forward`.
    """
    progress("export", "loading the model")
    path, halve = job.subject.model, targets.halves_model(job.recipe)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    if job.subject.operators:
        custom_operators.load(job.subject, job.subject.operators)
    own = compiler.model(path) if compiler else None
    if own is None and path.suffix.lower() == ".pt2":
        program = archive.from_archive(path)
        if halve and any(value.dtype == torch.float32 for value in program.state_dict.values()):
            raise BadInput(
                f"{path}: holds float32 weights, and on {job.recipe.target} fp16 means `model.half()`. "
                "Export that, or give the model as a .py file."
            )
        yield _with_data(job, program, None, compiler)
        return

    def exported(whole: model.Eager, method: str, apart: bool = False) -> Loaded:
        progress("export", "exporting")
        eager = (replace(whole, module=copy.deepcopy(whole.module)) if apart else whole).of_method(method)
        eager = eager.halved() if halve else eager
        data = (job.subject.inputs, job.subject.calibration)
        inputs, calibration = (for_method(path, method, ["forward", *whole.others], flat) for path in data)
        text = None if apart else job.subject.text
        own = job.with_subject(method=method, inputs=inputs, calibration=calibration, text=text)
        return _with_data(own, eager.export(), eager, compiler)

    given = own and model.eager(str(path), own[0], own[1] if example is None else example)
    with nullcontext(given) if given else model.from_script(path, example) as whole:
        if compiler:
            compiler.before_export(whole.module)
        others = {name: partial(exported, whole, name, apart=True) for name in whole.others}
        yield replace(exported(whole, job.subject.method), others=others)


def each_method(job: Job, progress: Progress) -> Generator[tuple[Job, Loaded], None, None]:
    """The model is loaded anew for each, since lowering uses it up."""
    subjects, data = [job.subject, *job.subject.others.values()], job.subject.calibration
    names = [subject.method for subject in subjects]
    subjects = [replace(subject, calibration=for_method(data, subject.method, names)) for subject in subjects]
    for position, subject in enumerate(subjects):
        own = replace(job, subject=subject).with_settings(decode=0 if position else job.settings.decode)
        with load(own, progress) as loaded:
            subjects += [replace(subject, method=name, text=None) for name in loaded.others if not position]
            yield own, loaded


def _with_data(job: Job, program: ExportedProgram, eager: model.Eager | None, compiler: Compiler | None) -> Loaded:
    subject, settings, recipe = job.subject, job.settings, job.recipe
    if any(map(provenance.converts, program.graph.nodes)):
        recipe = targets.at_precision(recipe, precision_of(snapshot.of_program(program)))
        if recipe.nodes("rewrite") or any(rule.change == "rewrite" for rule in recipe.rules):
            raise BadInput(f"{subject}: is quantized already, and `rewrite` comes before that. Give the float model.")
    if recipe.rules or recipe.overrides:
        ids = [name for name, _ in sites.calls(program.graph_module)]
        known = sites.of_program(program).values() if recipe.rules else ()
        several = bool(recipe.methods or (eager.others if eager else subject.others))
        if eager and eager.others:  # a module may be another method's alone
            patterns = [rule.module for rule in recipe.rules if rule.module]
            sites.require_modules(patterns, (name for name, _ in eager.module.named_modules()), "--set")
        recipe = for_operators(
            recipe, known, ids, subject, subject.method if several else None, subject.method == "forward"
        )
    for unknown in sorted(recipe.methods - {"forward", *eager.others}) if eager else ():
        raise BadInput(f"{subject}: has no method {unknown!r}, which the recipe names. Run `opdrift fix` anew.")
    inputs, data = subject.inputs, subject.calibration
    samples = Samples(program, inputs, reading=recipe.reading, usual=of_text(job, program))
    count = samples.count(calibrating=data is None and job.recipe.quantizes)
    calibration: Iterable[Sample] = samples
    if data is not None:
        parts = compiler.calibration(data) if compiler else [data]
        sets = [Samples(program, part, reading=recipe.reading) if isinstance(part, Path) else [part] for part in parts]
        for each in (each for each in sets if isinstance(each, Samples)):
            each.count(calibrating=job.recipe.quantizes)
        calibration = sets[0] if len(sets) == 1 else list(itertools.chain(*sets))
    archive.require_within_limits(subject, program, count + settings.decode)
    if settings.modules:
        elsewhere = [name for name, _ in eager.module.named_modules()] if eager and eager.others else []
        sites.require_modules(settings.modules, [*elsewhere, *(s.module for s in sites.of_program(program).values())])
    methods = 1 + len(eager.others if eager else subject.others)
    calls, consecutive = calls_of(job, program, samples, count, methods)
    calibration = calls if calibration is samples else calibration
    return Loaded(subject.method, recipe, program, eager, calls, count + settings.decode, calibration, consecutive)


def of_text(job: Job, program: ExportedProgram) -> list[Sample]:
    text = job.subject.text
    return language.first_calls(snapshot.of_program(program), text, job.settings.decode, job.subject) if text else []


def calls_of(
    job: Job, program: ExportedProgram, samples: Iterable[Sample], count: int, methods: int = 1
) -> tuple[Iterable[Sample], bool]:
    """The calls that the samples stand for, and whether they are consecutive."""
    graph, settings = snapshot.of_program(program), job.settings
    if settings.decode:
        prompt = list(samples)
        return prompt + decoding.continuation(str(job.subject), graph, prompt, settings.decode), True
    consecutive = settings.consecutive(bool(graph.state))
    needed = order.calls_needed(methods)
    if consecutive and graph.state and count < needed:
        return order.padded(graph, list(samples), needed), True
    return samples, consecutive


def for_operators(
    recipe: Recipe,
    known: Collection[Site],
    all_ids: Iterable[str],
    model: object,
    method: str | None = None,
    strict: bool = True,
) -> Recipe:
    """The recipe with an override for each operator that a rule means. `method` is given for one of several.

    All that it names for this method must exist, and if `strict`, all that it names for any.
    """
    named = {each.node for each in recipe.overrides if (each.method == method if each.method else strict)}
    for unknown in sorted(named.difference(all_ids)):
        raise BadInput(f"{model}: has no operator {unknown!r}, which the recipe names. Run `opdrift fix` anew.")
    for rule in recipe.rules:
        meant = Selection((rule.module,) * bool(rule.module), (rule.operator,) * bool(rule.operator))
        kinds = _ONLY_FOR.get(rule.change)
        own = (site for site in known if not kinds or operators.stem(site.op) in kinds)
        ids = [site.id for site in own if meant.admits(site.module, site.op)]
        if method is None and strict and not ids:
            sites.require_modules(
                [rule.module] if rule.module else [], (site.module for site in known), f"{model}: the rule for"
            )
            what = " in ".join(filter(None, (rule.operator or "operator", rule.module and f"a module {rule.module}")))
            what += f" that can take `{rule.change}`, which is for {', '.join(kinds)}" if kinds else ""
            raise BadInput(f"{model}: has no {what}. `opdrift show BUNDLE --operators` lists operators and modules.")
        recipe = recipe.changed(rule.change, ids, method)
    return recipe


def for_methods(recipe: Recipe, known: Mapping[str, tuple[Collection[Site], Collection[str]]], model: object) -> Recipe:
    """The same for a script's methods, each with its sites and all its ids."""
    every = [site for own, _ in known.values() for site in own]
    whole = for_operators(recipe, every, [name for _, ids in known.values() for name in ids], model)
    if len(known) == 1:
        return whole
    for method, (own, ids) in known.items():
        recipe = for_operators(recipe, own, ids, model, method, strict=False)
    return recipe


def for_method(data: Path | None, method: str, names: Sequence[str], flat: bool = False) -> Path | None:
    """For several methods, the data has a folder for each."""
    if data is None or len(names) == 1:
        return data
    if not any((data / name).is_dir() for name in names):
        if flat:
            return data if method == "forward" else None
        raise BadInput(f"{data}: the model has several methods. Give a folder with one for each of {', '.join(names)}.")
    return data / method if (data / method).is_dir() else None
