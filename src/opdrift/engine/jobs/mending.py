"""`fix`: whole checks under changed recipes, and with the lines that make those changes in a script."""

import itertools
import pickle
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path

from opdrift.core import capture_folder, targets
from opdrift.core.capture_folder import Captured
from opdrift.core.isolation import Died, Progress, isolated
from opdrift.core.job import Job, Route
from opdrift.core.recipe import Recipe
from opdrift.core.report import Fix, Report, noted
from opdrift.core.words import place
from opdrift.engine.capture import pausing
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.jobs import pipeline, remedies
from opdrift.engine.jobs.planning import Planners
from opdrift.engine.lower.lowerer import Lowerer, ScriptLowerer
from opdrift.engine.lower.pasting import Pasted, Snippet
from opdrift.engine.record.data import ScriptCall
from opdrift.engine.record.interception import intercepted
from opdrift.engine.remedy import fix, snippets
from opdrift.engine.remedy.lab import Lab
from opdrift.engine.remedy.search import Budget
from opdrift.engine.remedy.snippets import Flow

_NO_LINES = "The fix has no lines for an export script: none that opdrift can write did as well as the recipe."
_UNLIKE = (
    "The search sees only the calibration data, which is unlike the samples. "
    "Calibrate on data like that which the model will meet, and check again."
)
_UNPROVED = "The fix was proved with the target's defaults, which give the same findings, and not in your script."


class _Attempts:
    def __init__(self, job: Job, progress: Progress) -> None:
        self._job, self._progress, self._numbers = job, progress, itertools.count(1)
        self.last_words = ""
        """Of the last attempt in the script that made no lowering."""

    def under(self, recipe: Recipe) -> Report | None:
        """opdrift's own lowering under the recipe."""
        return self._checked(self._job.with_settings(recipe=recipe), Route(narrows=False), next(self._numbers))

    def pasted(self, recipe: Recipe, snippet: Snippet) -> Report | None:
        """opdrift's own lowering, with the lines in place of the recipe's changes."""
        given = self._job.recipe
        unchanged = Recipe(given.target, given.precision, given.calibration, (), given.options, reading=given.reading)
        job = self._job.with_settings(recipe=unchanged).with_subject(quantized=None).with_workspace(cache=False)
        return self._checked(job, Route(narrows=False), next(self._numbers), lambda: intercepted(Pasted(snippet).run))

    def in_script(self, captured: Captured, calls: tuple[ScriptCall, ...], snippet: Snippet) -> Report | None:
        """The user's script from where it waits, with the lines."""
        number, first = next(self._numbers), pausing.first_to_change(calls)
        assert first is not None
        self._progress("backend", f"fix {number}: running the script with it")
        place, seconds = replace(captured, trial=number), self._job.workspace.experiment_seconds
        trial = pausing.Trial(place, snippet, calls[-1].number, captured.unfinished is not None, seconds)
        pausing.attempt(capture_folder.pause(captured.root, first.number), trial)
        if (log := place.folder / pausing.LOG).exists():
            print(text := log.read_text(errors="replace"))
            self.last_words = text.strip().rpartition("\n")[2] if place.refusal else self.last_words
        return None if place.refusal else self._checked(self._job, Route(place, narrows=False), number)

    def _checked(
        self, job: Job, route: Route, number: int, hooks: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> Report | None:
        def attempt() -> Report:
            with hooks():
                own = job.with_workspace(folder=Path(folder), gather=False)
                return pipeline.diagnose(
                    own, route, lambda stage, doing: self._progress(stage, f"fix {number}: {doing}")
                )

        with tempfile.TemporaryDirectory() as folder:
            try:
                return isolated(attempt, job.workspace.experiment_seconds + job.workspace.budget)
            except Died as death:
                print(f"Attempt {number} failed: {death}")
        return None


def mend(job: Job, report: Report, route: Route, progress: Progress) -> Report:
    """The report with the best fix, or with a note on why none can be looked for."""
    report = replace(report, notes=tuple(note for note in report.notes if note not in (_NO_LINES, _UNPROVED, _UNLIKE)))
    methods = {operator.method for operator in report.operators}
    if len(route.captured.description().models if route.captured else methods) > 1:
        return noted(report, "No fix was looked for: a recipe covers one method.")
    for finding in filter(fix.is_by_users_pass, report.findings):
        where = f"{finding.faulty_pass} ({place(finding.pass_source)})"
        report = noted(report, f"No option of the backend can undo your pass {where}. Mend that pass, or leave it out.")
    attempts, budget = _Attempts(job, progress), Budget(job.workspace.budget)
    planners = Planners(job, route, budget, progress)
    if route.captured:
        found = _in_script(job, report, route, attempts, budget, progress, planners)
    else:
        found = _in_own_lowering(job, report, attempts, budget, progress, planners)
    if attempts.last_words and found.fix and not found.fix.verified:
        found = noted(found, f"An attempt stopped before your script's lowering ended, with: {attempts.last_words}")
    if found.fix and any(not attempt.lowered for attempt in found.fix.tried):
        found = replace(found, fix=replace(found.fix, flattered=any(planners.shared)))
    if found.fix and not found.fix.verified and any(finding.cause == "calibration" for finding in report.findings):
        found = noted(found, _UNLIKE)
    if job.settings.modules and found.fix and not found.fix.verified:
        return noted(found, "A fault outside the chosen modules can stand in the way of a fix. Widen --modules.")
    return found


def _in_script(
    job: Job,
    report: Report,
    route: Route,
    attempts: _Attempts,
    budget: Budget,
    progress: Progress,
    planning: fix.Planning,
) -> Report:
    captured = route.captured
    assert captured is not None
    calls: tuple[ScriptCall, ...] = next(iter(pickle.loads(captured.calls.read_bytes()).values()), ())
    first = pausing.first_to_change(calls)
    if first is None or not capture_folder.pause(captured.root, first.number).exists():
        return noted(report, "No fix was looked for: the script's lowering was not followed from its beginning.")
    flow = isolated(lambda: _flow(job, route, progress), job.workspace.experiment_seconds)
    found = _by_lines(report, flow, lambda _, lines: attempts.in_script(captured, calls, lines), budget, planning)
    return replace(report, fix=found)


def _by_lines(
    report: Report,
    flow: Flow,
    prove: Callable[[Recipe, Snippet], Report | None],
    budget: Budget,
    planning: fix.Planning,
) -> Fix:
    """The search where only lines can change the lowering, since it is the user's."""

    def checked(recipe: Recipe, snippet: Snippet | None) -> Report | None:
        found = prove(recipe, snippet) if snippet and snippet.parts else None
        return found and replace(found, recipe=recipe)

    def write(best: Report) -> tuple[Report, str]:
        if (plain := snippets.with_options(best.recipe, flow)) and fix.does_as_well(
            own := checked(best.recipe, plain), best
        ):
            return own or best, plain.text
        marking = snippets.with_marks(best.recipe, flow)
        return best, marking.text if marking else ""

    return fix.search(
        report, lambda recipe: checked(recipe, snippets.with_marks(recipe, flow)), budget, write, planning
    )


def _in_own_lowering(
    job: Job, report: Report, attempts: _Attempts, budget: Budget, progress: Progress, planning: fix.Planning
) -> Report:
    progress("backend", "trying the backend on a trivial model")
    Lab(Lowerer(job.recipe), job).warm_up()

    def flow() -> Flow:
        return isolated(lambda: _flow(job, Route(), progress), job.workspace.experiment_seconds)

    if job.subject.quantizer:
        return replace(report, fix=_by_lines(report, flow(), attempts.pasted, budget, planning))
    if report.scripted:
        # A recipe mends opdrift's own lowering, which proves nothing unless that has the same faults.
        own = attempts.under(job.recipe)
        if own is None or {f.nodes for f in own.findings} != {f.nodes for f in report.findings}:
            why = "with the target's defaults, the findings are not those of your own lowering"
            return noted(report, f"No fix was looked for: {why}. Ask for the fix in the call that made this bundle.")

    def write(best: Report) -> tuple[Report, str]:
        known = flow()
        for snippet in (form(best.recipe, known) for form in (snippets.with_options, snippets.with_marks)):
            if snippet and snippet.parts and fix.does_as_well(attempts.pasted(best.recipe, snippet), best):
                return best, snippet.text
        return best, ""

    found = fix.search(report, attempts.under, budget, write, planning)
    changed = found.recipe and not found.recipe.is_default
    notes = [_NO_LINES] * bool(changed and not found.snippet) + [_UNPROVED] * bool(found.recipe and report.scripted)
    return replace(noted(report, *notes), fix=found)


def _flow(job: Job, route: Route, progress: Progress) -> Flow:
    with closing(remedies.exported(job, route, progress)) as methods:
        lowerer, sites, graph = (method := next(methods)).lowerer, method.sites, method.graph
    entry_point = targets.find(job.recipe.target).entry_point
    if isinstance(lowerer, ScriptLowerer):
        entry = next((call.given for call in lowerer.calls if call.function == entry_point), None)
        return Flow(
            sites,
            job.recipe.precision,
            any(call.kind == "prepare" for call in lowerer.calls),
            entry,
            lowerer.own_delegates,
        )
    quantizes = bool(lowerer.quantizer or lowerer.backend.quantizer()) and not is_quantized(graph)
    return Flow(sites, job.recipe.precision, quantizes, frozenset() if entry_point else None)
