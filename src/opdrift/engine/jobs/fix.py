"""`fix`: whole checks under changed recipes, and with the lines that make those changes in a script."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from opdrift.core.job import Job, Route, fixed_files, shipped_files
from opdrift.core.progress import Progress
from opdrift.core.recipe import ScriptLowering
from opdrift.core.report import Fix, Report, noted
from opdrift.core.words import place
from opdrift.engine.jobs import remedies
from opdrift.engine.jobs.attempt_runner import AttemptRunner, ScriptAttemptRunner
from opdrift.engine.jobs.search_setup import Planners
from opdrift.engine.load.subject import load
from opdrift.engine.lower import snippets
from opdrift.engine.lower.lowerer import Lowerer, ScriptLowerer
from opdrift.engine.protocol import backend_for
from opdrift.engine.remedy import fix_search
from opdrift.engine.remedy.attempts import Check, CheckedRecipe, Log
from opdrift.engine.remedy.search import Budget
from opdrift.engine.remedy.subgraph_runner import SubgraphRunner

_UNLIKE = (
    "The search sees only the calibration data, which is unlike the samples. "
    "Calibrate on data like that which the model will meet, and check again."
)
_UNPROVED = "The fix was proved with the target's defaults, which give the same findings, and not in your script."
_NO_PROGRAM = "There is no fixed.pte, since only a simulator runs what this target makes. Build yours with the recipe."
_STOPPED = "Your script stopped before it had a .pte, so the attempts ended with a plain `to_executorch()`."


def mend(job: Job, report: Report, route: Route, progress: Progress) -> Report:
    """The report with the best fix, or with a note on why none can be looked for."""
    outdated = _UNPROVED, _UNLIKE, _STOPPED, _NO_PROGRAM
    report = replace(report, notes=tuple(note for note in report.notes if note not in outdated))
    for finding in filter(fix_search.is_by_users_pass, report.findings):
        where = f"{finding.faulty_pass} ({place(finding.pass_source)})"
        report = noted(report, f"No option of the backend can undo your pass {where}. Mend that pass, or leave it out.")
    planners = Planners(job, route, Budget(job.workspace.budget), progress)
    with tempfile.TemporaryDirectory() as shelf:
        search = _in_script if route.captured else _in_own_lowering
        found = search(job, report, route, progress, planners, Path(shelf))
    if found.fix and found.fix.recipe and not backend_for(job.recipe).ships:
        found = noted(found, _NO_PROGRAM)
    found = noted(found, *planners.notes)
    if found.fix and (any(not each.lowered for each in found.fix.tried) or (found.fix.recipe or job.recipe).weights):
        found = replace(found, fix=replace(found.fix, flattered=any(planners.shared)))
    if found.fix and not found.fix.verified and any(finding.cause == "calibration" for finding in report.findings):
        found = noted(found, _UNLIKE)
    if job.settings.modules and found.fix and not found.fix.verified:
        return noted(found, "A fault outside the chosen modules can stand in the way of a fix. Widen --modules.")
    return found


def _in_script(job: Job, report: Report, route: Route, progress: Progress, planners: Planners, shelf: Path) -> Report:
    lowerers = [
        each.lowerer for each in remedies.exported(job, route, progress) if isinstance(each.lowerer, ScriptLowerer)
    ]
    assert route.captured is not None
    if not all(any(call.kind == "lower" for call in lowerer.calls) for lowerer in lowerers):
        return noted(report, "No fix was looked for: no call of the script that lowers the model was recorded.")
    trials = ScriptAttemptRunner(job, route, lowerers, report, progress, shelf)
    found = _searched(job, report, [each.method for each in lowerers], trials, trials.applied, planners)
    if doubt := trials.doubt(found.recipe):
        found = replace(found, verified=False, meets_limits=False, doubt=doubt)
    stopped = found.recipe and route.captured.unfinished and lowerers[0].calls[-1].kind != "emit"
    return noted(replace(report, fix=found), *[_STOPPED] if stopped else [])


def _in_own_lowering(
    job: Job, report: Report, route: Route, progress: Progress, planners: Planners, shelf: Path
) -> Report:
    progress("backend", "trying the backend on a trivial model")
    SubgraphRunner(Lowerer(job.recipe.of_methods()), job).warm_up()
    trials, defaults = AttemptRunner(job, progress, shelf), not job.subject.quantizer
    if report.scripted and defaults:
        # A recipe mends opdrift's own lowering, which proves nothing unless that has the same faults.
        own = trials.under(job.recipe).report
        if own is None or {f.nodes for f in own.findings} != {f.nodes for f in report.findings}:
            why = "with the target's defaults, the findings are not those of your own lowering"
            return noted(report, f"No fix was looked for: {why}. Ask for the fix in the call that made this bundle.")
    methods = list(dict.fromkeys(row.method for row in report.operators))
    if report.verdict == "error":  # the report ends at the failure
        methods = _methods(job, progress)
    found = _searched(job, report, methods, trials, trials.under if defaults else trials.applied, planners)
    if found.recipe and found.recipe.methods and found.recipe.requantizes:
        found = replace(found, snippet="")  # nothing says which of a script's graphs will be which method
    if found.recipe and found.recipe.precision != job.recipe.precision:  # a script has to be told what to change
        found = replace(found, recipe=replace(found.recipe, lowering=ScriptLowering({}, job.recipe.precision)))
    return replace(noted(report, *[_UNPROVED] * bool(found.recipe and report.scripted and defaults)), fix=found)


def _methods(job: Job, progress: Progress) -> list[str]:
    """None of a model that cannot be exported."""
    with suppress(Exception), load(job, progress) as loaded:
        return [loaded.method, *loaded.others, *job.subject.others]
    return []


def _searched(
    job: Job, report: Report, methods: list[str], trials: AttemptRunner, check: Check, planners: Planners
) -> Fix:
    log = Log(
        CheckedRecipe(report, tuple(shipped_files(job.folder))), check, job.workspace.max_size, shrinks=len(methods) < 2
    )
    return fix_search.search(report, methods, log, planners.budget, partial(_finished, job, trials), planners)


def _finished(job: Job, trials: AttemptRunner, best: CheckedRecipe, last: bool) -> CheckedRecipe:
    """Put the trial's program into the bundle, and give it its lines: the backend's own options, if they do as well."""
    for file in fixed_files(job.folder):
        file.unlink()
    for file in best.files:
        shutil.copyfile(file, job.folder / file.name)
    if best.report is None or best.report.recipe.is_default:
        return replace(best, lines="")
    if last and snippets.may_have_options(best.report.recipe):
        plain = trials.applied(best.report.recipe, by_options=True)
        if plain.lines and fix_search.does_as_well(plain.report, best.report):
            return replace(best, lines=plain.lines)
    return replace(best, lines=snippets.NAMING_THE_RECIPE)
