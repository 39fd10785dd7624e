"""The report of a check that failed: whose failure it is, and what the stages before it show."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from opdrift.core.capture_folder import Unfinished
from opdrift.core.failure import Failure
from opdrift.core.job import LOG, Job, Route, blank_report
from opdrift.core.report import Finding, Report, noted
from opdrift.core.worker import Activity, WorkerFailed

_OURS = (
    "This is a fault in opdrift, and says nothing about the model or the backend. Please report it to opdrift's "
    f"maintainers, with {LOG} and the versions in report.json."
)


def in_script(job: Job, call: Unfinished) -> WorkerFailed:
    """The failure of a script's own lowering, as if a worker had met it."""
    (job.folder / LOG).parent.mkdir(exist_ok=True)
    (job.folder / LOG).write_text(call.log, encoding="utf-8")
    reason = call.reason or "the script's process died"
    return WorkerFailed(Activity(call.stage, f"the script was in {call.function}"), Failure(reason))


def unlocated(job: Job, route: Route, failed: WorkerFailed) -> Report:
    report = replace(blank_report(job), verdict="error", scripted=bool(route.captured), killed=failed.failure.killed)
    return replace(report, findings=(_finding(job, failed),))


def after_failure(
    job: Job,
    route: Route,
    failed: WorkerFailed,
    diagnosed: Callable[[Route], Report],
    locate: Callable[[Finding, Failure], Finding | None],
) -> Report:
    """`locate` gives the finding with its operator, or None if a plain lowering and run works."""
    failure, report = failed.failure, unlocated(job, route, failed)
    if failed.stage == "export":
        return report
    (finding,) = report.findings
    located: Finding | None = finding
    if route.until != "export" and not (route.dumps or failure.timed_out or failure.internal):
        try:
            located = locate(finding, failure)
        except WorkerFailed as again:
            report = noted(report, f"The operator could not be looked for. {again}")
            report = replace(report, killed=report.killed or again.failure.killed)
    if located is None and not (route.captured and route.captured.unfinished):
        with suppress(WorkerFailed):
            note = "The check failed with the inner tensors exposed, so only partition boundaries were compared."
            return replace(noted(diagnosed(replace(route, watched=False)), f"{note} {failed}"), killed=report.killed)
    doubt = "It did not fail when opdrift lowered and ran this sample alone, so no operator is named."
    finding = located or replace(finding, evidence=(doubt, *finding.evidence))
    for way in _shorter(job, route, failed):
        with suppress(WorkerFailed):
            rest = diagnosed(way)
            notes = tuple(dict.fromkeys((*report.notes, *rest.notes)))
            # A failure that does not recur may follow from a fault that was located.
            found = sorted((finding, *rest.findings), key=lambda each: located is None and not each.nodes)
            return replace(rest, verdict="error", findings=tuple(found), notes=notes, killed=report.killed)
    return replace(report, findings=(finding,))


def _finding(job: Job, failed: WorkerFailed) -> Finding:
    failure, done = failed.failure, len(list(job.folder.glob("tensors/sample-*")))
    if failure.internal:
        return Finding(failed.stage, None, (), "", (), "internal", str(failed), (_OURS,), sample=done)
    # At any later stage, the user's code on the stack is a quantizer or a pass, and no line of the model.
    lines = failure.lines if failed.stage == "export" else ()
    cause = "timeout" if failure.timed_out else "crash"
    return Finding(failed.stage, None, (), "", lines, cause, str(failed), (f"The log is {LOG}.",), sample=done)


def _shorter(job: Job, route: Route, failed: WorkerFailed) -> Iterator[Route]:
    """The routes that leave the failed part out, the longest first."""
    if route.until == "export":
        return
    # What hung or ran out of memory on the runtime would do so on the backend too.
    unfinished = route.captured and route.captured.unfinished
    lowered = not route.dumps and (not unfinished or unfinished.lowered)
    if failed.stage == "runtime" and lowered and not (failed.failure.timed_out or failed.failure.killed):
        yield replace(route, until="backend", narrows=False)
    if failed.stage in ("backend", "runtime") and (job.recipe.quantizes or route.captured):
        yield replace(route, until="quantize")
    yield replace(route, until="export")
