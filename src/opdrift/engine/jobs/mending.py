"""`fix`: whole checks under changed recipes, and with the lines that make those changes in a script."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache

from opdrift.core import targets
from opdrift.core.isolation import Progress, isolated
from opdrift.core.job import Job, Route
from opdrift.core.recipe import Recipe
from opdrift.core.report import Fix, Report, noted
from opdrift.core.words import place
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.jobs import remedies
from opdrift.engine.jobs.planning import Planners
from opdrift.engine.jobs.trials import ScriptTrials, Trials
from opdrift.engine.lower import snippets
from opdrift.engine.lower.applying import Form
from opdrift.engine.lower.lowerer import Lowerer, ScriptLowerer
from opdrift.engine.lower.snippets import Flow
from opdrift.engine.remedy import fix
from opdrift.engine.remedy.lab import Lab
from opdrift.engine.remedy.search import Budget

_NO_LINES = "The fix has no lines for an export script: none that opdrift can write did as well as the recipe."
_UNLIKE = (
    "The search sees only the calibration data, which is unlike the samples. "
    "Calibrate on data like that which the model will meet, and check again."
)
_UNPROVED = "The fix was proved with the target's defaults, which give the same findings, and not in your script."
_STOPPED = "Your script stopped before it had a .pte, so the attempts ended with a plain `to_executorch()`."

Prove = Callable[[Recipe, Form], tuple[Report, str] | None]
"""A check with the recipe as lines in this form, and those lines."""


def mend(job: Job, report: Report, route: Route, progress: Progress) -> Report:
    """The report with the best fix, or with a note on why none can be looked for."""
    outdated = _NO_LINES, _UNPROVED, _UNLIKE, _STOPPED
    report = replace(report, notes=tuple(note for note in report.notes if note not in outdated))
    methods = {operator.method for operator in report.operators}
    if len(route.captured.description().models if route.captured else methods) > 1:
        return noted(report, "No fix was looked for: a recipe covers one method.")
    for finding in filter(fix.is_by_users_pass, report.findings):
        where = f"{finding.faulty_pass} ({place(finding.pass_source)})"
        report = noted(report, f"No option of the backend can undo your pass {where}. Mend that pass, or leave it out.")
    planners = Planners(job, route, budget := Budget(job.workspace.budget), progress)
    found = (_in_script if route.captured else _in_own_lowering)(job, report, route, budget, progress, planners)
    if found.fix and any(not attempt.lowered for attempt in found.fix.tried):
        found = replace(found, fix=replace(found.fix, flattered=any(planners.shared)))
    if found.fix and not found.fix.verified and any(finding.cause == "calibration" for finding in report.findings):
        found = noted(found, _UNLIKE)
    if job.settings.modules and found.fix and not found.fix.verified:
        return noted(found, "A fault outside the chosen modules can stand in the way of a fix. Widen --modules.")
    return found


def _in_script(
    job: Job, report: Report, route: Route, budget: Budget, progress: Progress, planning: fix.Planning
) -> Report:
    with closing(remedies.exported(job, route, progress)) as methods:
        lowerer = next(methods).lowerer
    assert isinstance(lowerer, ScriptLowerer) and route.captured is not None
    if not any(call.kind == "lower" for call in lowerer.calls):
        return noted(report, "No fix was looked for: no call of the script that lowers the model was recorded.")
    trials = ScriptTrials(job, route, lowerer, report, progress)
    found = _by_lines(report, trials.proved, budget, planning)
    if doubt := trials.doubt(found.recipe):
        found = replace(found, verified=False, meets_limits=False, doubt=doubt)
    stopped = found.recipe and route.captured.unfinished and lowerer.calls[-1].kind != "emit"
    return noted(replace(report, fix=found), *[_STOPPED] if stopped else [])


def _by_lines(report: Report, prove: Prove, budget: Budget, planning: fix.Planning) -> Fix:
    """The search where only lines can change the lowering, since it is the user's."""
    marking: dict[str, str] = {}

    def check(recipe: Recipe) -> Report | None:
        if (proved := prove(recipe, snippets.with_marks)) is None:
            return None
        marking[repr(recipe)] = proved[1]
        return replace(proved[0], recipe=recipe)

    def write(best: Report) -> tuple[Report, str]:
        plain = prove(best.recipe, snippets.with_options) if snippets.may_have_options(best.recipe) else None
        if plain and plain[1] and fix.does_as_well(plain[0], best):
            return replace(plain[0], recipe=best.recipe), plain[1]
        return best, marking[repr(best.recipe)]

    return fix.search(report, check, budget, write, planning)


def _in_own_lowering(
    job: Job, report: Report, route: Route, budget: Budget, progress: Progress, planning: fix.Planning
) -> Report:
    progress("backend", "trying the backend on a trivial model")
    Lab(Lowerer(job.recipe), job).warm_up()
    trials, flow = (
        Trials(job, progress),
        cache(lambda: isolated(lambda: _flow(job, progress), job.workspace.experiment_seconds)),
    )

    def prove(recipe: Recipe, form: Form) -> tuple[Report, str] | None:
        snippet = form(recipe, flow())
        found = trials.pasted(snippet) if snippet and snippet.parts else None
        return (found, snippet.text) if found and snippet else None

    if job.subject.quantizer:
        return replace(report, fix=_by_lines(report, prove, budget, planning))
    if report.scripted:
        # A recipe mends opdrift's own lowering, which proves nothing unless that has the same faults.
        own = trials.under(job.recipe)
        if own is None or {f.nodes for f in own.findings} != {f.nodes for f in report.findings}:
            why = "with the target's defaults, the findings are not those of your own lowering"
            return noted(report, f"No fix was looked for: {why}. Ask for the fix in the call that made this bundle.")

    def write(best: Report) -> tuple[Report, str]:
        for proved in (prove(best.recipe, form) for form in (snippets.with_options, snippets.with_marks)):
            if proved and fix.does_as_well(proved[0], best):
                return best, proved[1]
        return best, ""

    found = fix.search(report, trials.under, budget, write, planning)
    changed = found.recipe and not found.recipe.is_default
    notes = [_NO_LINES] * bool(changed and not found.snippet) + [_UNPROVED] * bool(found.recipe and report.scripted)
    return replace(noted(report, *notes), fix=found)


def _flow(job: Job, progress: Progress) -> Flow:
    with closing(remedies.exported(job, Route(), progress)) as methods:
        lowerer, sites, graph = (method := next(methods)).lowerer, method.sites, method.graph
    quantizes = bool(lowerer.quantizer or lowerer.backend.quantizer()) and not is_quantized(graph)
    entry = frozenset[str]() if targets.find(job.recipe.target).entry_point else None
    return Flow(sites, job.recipe.precision, quantizes, entry)
