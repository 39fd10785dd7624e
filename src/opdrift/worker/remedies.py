"""Crash location, `reduce` and `fix`, inside the worker."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from opdrift.checking import Job
from opdrift.diagnosis.case import Fault
from opdrift.diagnosis.evidence import Evidence
from opdrift.graph.interpreter import Interpreter
from opdrift.graph.ir import Graph
from opdrift.inputs.samples import Sample
from opdrift.recipe import Recipe
from opdrift.recording.data import Site
from opdrift.recording.recorder import Recorder
from opdrift.remedy import crash, fix
from opdrift.remedy.budget import Budget
from opdrift.remedy.bug_report import bug_report
from opdrift.remedy.lab import Lab
from opdrift.remedy.reduce import NotReduced, Reduction
from opdrift.remedy.specimen import Model
from opdrift.report import Finding, Fix, Report
from opdrift.worker import check
from opdrift.worker.isolation import Died, isolated
from opdrift.worker.messages import Progress
from opdrift.worker.subject import Subject, loaded


@dataclass(frozen=True)
class _Bench:
    subject: Subject
    graph: Graph
    sites: Mapping[str, Site]
    lab: Lab
    sequence: bool

    def model(self, index: int | None) -> Model:
        """In a sequence, the buffers start as the calls before have left them."""
        graph, samples = self.graph, iter(self.subject.samples)
        for earlier in itertools.islice(samples, index or 0):
            run = Interpreter(graph)
            graph = run.after(run.run(earlier, wanted=())) if self.sequence else graph
        return Model(graph, next(samples))

    def sample(self, index: int | None) -> Sample:
        return next(itertools.islice(self.subject.samples, index or 0, None))


@contextmanager
def _bench(job: Job, progress: Progress) -> Iterator[_Bench]:
    with loaded(job, progress) as subject:
        graph, sites = Recorder().adopt(subject.program)
        progress("backend", "trying the backend on a trivial model")
        lab = Lab(job.recipe, job.tolerances, job.timeout / 2)
        lab.warm_up()
        yield _Bench(subject, graph, sites, lab, job.consecutive)


def locate(task: tuple[Job, Report], progress: Progress) -> Finding | None:
    """The report's crash with its operator; None if nothing fails without opdrift's watching."""
    job, report = task
    failure = report.findings[0]
    with _bench(job, progress) as bench:
        fault = Fault(
            failure.stage, (), failure.summary, sample=failure.sample, cause="crash", evidence=failure.evidence
        )
        evidence, count = Evidence(job.folder).for_method(job.method != "forward", job.method), 0
        for count, sample in enumerate(bench.subject.samples):
            if count >= (failure.sample or 0):
                evidence.tensors(f"sample-{count}", {f"input.{n}": value for n, value in enumerate(sample)})
        fault = replace(fault, sample=min(failure.sample or 0, count))
        sample, budget = bench.sample(fault.sample), Budget(job.budget)
        located = crash.locate(fault, bench.graph, bench.sites, sample, bench.lab, budget, progress)
        others = bench.subject.eager.others if bench.subject.eager and job.method == "forward" else ()
    if located:
        return located.finding(job.method, bench.sites, None)
    first = replace(report, findings=(replace(failure, sample=0),))
    return next(filter(None, (locate((replace(job, method=name, decode=0), first), progress) for name in others)), None)


def reduce(task: tuple[Job, Report], progress: Progress) -> Report:
    """The report with a reproducer for each finding that allows one. They are written into the job's folder."""
    job, report = task
    findings, notes = list(report.findings), [note for note in report.notes if not note.startswith("No reproducer")]
    with _bench(job, progress) as bench:
        for number, finding in enumerate(report.findings, 1):
            stem = job.folder / "repro" / f"finding-{number}"
            budget = Budget(job.budget / len(findings))
            try:
                if finding.nodes and report.operators and finding.nodes[0].method != report.operators[0].method:
                    raise NotReduced(f"only the method {report.operators[0].method} can be reduced")
                reduction = Reduction(finding, bench.model(finding.sample), bench.lab, budget, progress)
                found = reduction.run(bench.subject.backend, f"{stem.name}.pt")
            except NotReduced as reason:
                notes.append(f"No reproducer for finding {number}: {reason}.")
                findings[number - 1] = replace(finding, reproducer=None)
                continue
            stem.parent.mkdir(exist_ok=True)
            stem.with_suffix(".py").write_text(found.script, encoding="utf-8")
            stem.with_suffix(".md").write_text(bug_report(report, finding, found, f"{stem.name}.py"), encoding="utf-8")
            if found.data is not None:
                stem.with_suffix(".pt").write_bytes(found.data)
                notes.append(f"repro/{stem.name}.pt holds tensors of your model: random ones did not show the fault.")
            findings[number - 1] = replace(finding, reproducer=f"repro/{stem.name}.py")
    return replace(report, findings=tuple(findings), notes=tuple(dict.fromkeys(notes)))


def mend(task: tuple[Job, Report], progress: Progress) -> Fix | str:
    """The fix, or why none can be looked for."""
    job, report = task
    attempts = itertools.count(1)

    def checked(recipe: Recipe) -> Report | None:
        number = next(attempts)
        calibration = job.calibration if recipe.calibration else None
        with tempfile.TemporaryDirectory() as folder:
            trial = replace(
                job, recipe=recipe, calibration=calibration, folder=Path(folder), narrow=False, gather=False
            )
            try:
                return isolated(
                    lambda: check.run(trial, lambda stage, doing: progress(stage, f"fix {number}: {doing}")),
                    job.timeout / 2 + job.budget,
                )
            except Died:
                return None

    progress("backend", "trying the backend on a trivial model")
    Lab(job.recipe, job.tolerances, job.timeout).warm_up()
    if report.scripted:
        # A recipe mends opdrift's own lowering, which proves nothing unless that has the same faults.
        own = checked(job.recipe)
        if own is None or {f.nodes for f in own.findings} != {f.nodes for f in report.findings}:
            return "No fix was looked for: with the target's defaults, the findings are not those of your own lowering."
    if len({operator.method for operator in report.operators}) > 1:
        return "No fix was looked for: a recipe covers one method."
    return fix.search(report, checked, Budget(job.budget))
