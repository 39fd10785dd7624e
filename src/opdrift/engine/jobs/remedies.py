"""Crash location, `reduce` and `fix`: searches that lower the model, or pieces of it, again and again."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from opdrift.core.isolation import Died, Progress, isolated
from opdrift.core.job import Job, Route
from opdrift.core.recipe import Recipe
from opdrift.core.report import Finding, Report, noted
from opdrift.engine.diagnose.case import Fault
from opdrift.engine.diagnose.evidence import Evidence
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.jobs import pipeline
from opdrift.engine.load.subject import Loaded, load
from opdrift.engine.lower.lowerer import Lowerer, RecipeLowerer
from opdrift.engine.record.recorder import Recorder
from opdrift.engine.remedy import crash, fix
from opdrift.engine.remedy.lab import Lab
from opdrift.engine.remedy.reduce import NotReduced, Reduction, bug_report
from opdrift.engine.remedy.search import Budget
from opdrift.engine.remedy.specimen import SpecimenSource


@contextmanager
def _in_lab(job: Job, progress: Progress) -> Iterator[tuple[Loaded, Lab]]:
    with load(job.with_settings(modules=()), progress) as loaded:
        progress("backend", "trying the backend on a trivial model")
        lab = Lab(RecipeLowerer(job, loaded), job)
        lab.warm_up()
        yield loaded, lab


def locate(job: Job, failure: Finding, progress: Progress) -> Finding | None:
    """The crash with its operator; None if nothing fails without opdrift's watching."""
    method, first = job.subject.method, failure.sample or 0
    with _in_lab(job, progress) as (loaded, lab):
        graph, sites = Recorder().adopt(loaded.program)
        evidence = Evidence.of(job.workspace, method != "forward", method)
        for index, sample in itertools.islice(enumerate(loaded.samples), first, None):
            evidence.tensors(f"sample-{index}", {f"input.{number}": value for number, value in enumerate(sample)})
        index = min(first, loaded.count - 1)
        fault = Fault(failure.stage, (), failure.summary, sample=index, cause="crash", evidence=failure.evidence)
        sample = next(itertools.islice(loaded.samples, index, None))
        if located := crash.locate(fault, graph, sites, sample, lab, Budget(job.workspace.budget), progress):
            return located.finding(method, sites, None)
    others = (job.with_subject(method=name).with_settings(decode=0) for name in loaded.others if method == "forward")
    return next(filter(None, (locate(other, replace(failure, sample=0), progress) for other in others)), None)


def reduce(job: Job, report: Report, progress: Progress) -> Report:
    """The report with a reproducer for each finding that allows one. They are written into the job's folder."""
    findings, notes = list(report.findings), list(report.notes)
    with _in_lab(job, progress) as (loaded, lab):
        graph, _ = Recorder().adopt(loaded.program)
        for number, finding in enumerate(report.findings, 1):
            stem = job.folder / "repro" / f"finding-{number}"
            try:
                if finding.nodes and report.operators and finding.nodes[0].method != report.operators[0].method:
                    raise NotReduced(f"only the method {report.operators[0].method} can be reduced")
                source = _at_sample(graph, loaded.samples, finding.sample or 0, job.settings.consecutive)
                budget = Budget(job.workspace.budget / len(findings))
                found = Reduction(finding, source, lab, budget, progress).run(f"{stem.name}.pt")
            except NotReduced as reason:
                findings[number - 1] = replace(finding, no_reproducer=str(reason))
                continue
            stem.parent.mkdir(exist_ok=True)
            stem.with_suffix(".py").write_text(found.script, encoding="utf-8")
            stem.with_suffix(".md").write_text(bug_report(report, finding, found, f"{stem.name}.py"), encoding="utf-8")
            if found.data is not None:
                stem.with_suffix(".pt").write_bytes(found.data)
                notes.append(f"repro/{stem.name}.pt holds tensors of your model: random ones did not show the fault.")
            findings[number - 1] = replace(finding, reproducer=f"repro/{stem.name}.py")
    return replace(report, findings=tuple(findings), notes=tuple(dict.fromkeys(notes)))


def _at_sample(graph: Graph, samples: Iterable[Sample], index: int, sequence: bool) -> SpecimenSource:
    """In a sequence, the buffers start as the calls before have left them."""
    remaining = iter(samples)
    for earlier in itertools.islice(remaining, index):
        run = Interpreter(graph)
        graph = run.after(run.run(earlier, wanted=())) if sequence else graph
    return SpecimenSource(graph, next(remaining))


def mend(job: Job, report: Report, progress: Progress) -> Report:
    """The report with the best fix, or with a note on why none can be looked for."""
    attempts, workspace = itertools.count(1), job.workspace

    def checked(recipe: Recipe) -> Report | None:
        number = next(attempts)
        trial = job.with_settings(recipe=recipe).with_subject(
            calibration=job.subject.calibration if recipe.calibration else None
        )

        def attempt() -> Report:
            own = trial.with_workspace(folder=Path(folder), gather=False)
            return pipeline.diagnose(
                own, Route(narrows=False), lambda stage, doing: progress(stage, f"fix {number}: {doing}")
            )

        with tempfile.TemporaryDirectory() as folder, suppress(Died):
            return isolated(attempt, workspace.experiment_seconds + workspace.budget)
        return None

    if len({operator.method for operator in report.operators}) > 1:
        return noted(report, "No fix was looked for: a recipe covers one method.")
    progress("backend", "trying the backend on a trivial model")
    Lab(Lowerer(job.recipe), job).warm_up()
    if report.scripted:
        # A recipe mends opdrift's own lowering, which proves nothing unless that has the same faults.
        own = checked(job.recipe)
        if own is None or {f.nodes for f in own.findings} != {f.nodes for f in report.findings}:
            why = "with the target's defaults, the findings are not those of your own lowering"
            return noted(report, f"No fix was looked for: {why}.")
    found = fix.search(report, checked, Budget(workspace.budget))
    if job.settings.modules and not found.verified:
        report = noted(report, "A fault outside the chosen modules can stand in the way of a fix. Widen --modules.")
    return replace(report, fix=found)
