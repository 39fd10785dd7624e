"""Crash location and `reduce`: searches that lower pieces of the model again and again."""

import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from opdrift.core import worker
from opdrift.core.failure import Failure
from opdrift.core.job import Job, Route
from opdrift.core.progress import Progress
from opdrift.core.report import Finding, Report
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter
from opdrift.engine.diagnose.case import Fault, Original
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.jobs import script
from opdrift.engine.load.order import Turn
from opdrift.engine.load.subject import each_method
from opdrift.engine.lower import cache
from opdrift.engine.lower.lowerer import Lowerer, RecipeLowerer, ScriptLowerer
from opdrift.engine.record.data import Site
from opdrift.engine.record.recorder import Recorder
from opdrift.engine.remedy import crash
from opdrift.engine.remedy.reduce import NotReduced, Reduction, bug_report
from opdrift.engine.remedy.search import Budget
from opdrift.engine.remedy.subgraph import SubgraphSource
from opdrift.engine.remedy.subgraph_runner import Crash, SubgraphRunner


@dataclass(frozen=True)
class ExportedMethod:
    """One method's exported graph, with its data and the lowerer for its pieces."""

    method: str
    graph: Graph
    sites: Mapping[str, Site]
    samples: Iterable[Sample]
    lowerer: Lowerer
    consecutive: bool
    calibration: Iterable[Sample]
    turns: Sequence[Turn] = ()
    original: Original | None = None


def exported(job: Job, route: Route, progress: Progress) -> Generator[ExportedMethod, None, None]:
    """Each method in turn."""
    job = job.with_settings(modules=())
    if route.captured:
        for method in script.methods(job, route, progress):
            lowerer: Lowerer = method.lowerer
            assert isinstance(lowerer, ScriptLowerer)
            graph, sites = lowerer.recording.exported, lowerer.recording.sites
            yield ExportedMethod(
                method.name,
                graph,
                sites,
                method.samples,
                lowerer,
                bool(method.turns),
                method.calibration,
                method.turns,
                method.export.original,
            )
        return
    with closing(each_method(job, progress)) as each:
        for own, loaded in each:
            graph, sites = Recorder().adopt(loaded.program)
            lowerer, consecutive = RecipeLowerer(own, loaded), loaded.consecutive
            yield ExportedMethod(loaded.method, graph, sites, loaded.samples, lowerer, consecutive, loaded.calibration)


def locate(job: Job, failure: Finding, first_seen: Failure, route: Route, progress: Progress) -> Finding | None:
    """The crash with its operator; None if nothing fails without opdrift's watching."""
    unfinished = route.captured and route.captured.unfinished
    seen = Crash(unfinished.reason or "", killed=unfinished.reason is None) if unfinished else None
    with closing(exported(job, route, progress)) as methods:
        for position, method in enumerate(methods):
            if not method.lowerer.faithful:
                why = "The operator was not looked for, since the settings of your lowering could not be copied."
                return replace(failure, evidence=(why, *failure.evidence))
            progress("backend", "trying the backend on a trivial model")
            works = (subgraph_runner := SubgraphRunner(method.lowerer, job)).warm_up()
            first, count = 0 if position else failure.sample or 0, 0
            evidence = ArtifactWriter.of(job.workspace, position, method.method)
            for count, sample in itertools.islice(enumerate(method.samples), first, None):
                evidence.tensors(f"sample-{count}", {f"input.{number}": value for number, value in enumerate(sample)})
            index = first if count >= first else sum(1 for _ in method.samples) - 1
            fault = Fault(failure.stage, (), failure.summary, sample=index, cause="crash", evidence=failure.evidence)
            sample, budget = next(itertools.islice(method.samples, index, None)), Budget(job.workspace.budget)
            search = crash.Location(fault, method.graph, method.sites, sample, subgraph_runner, budget, progress)
            clue = first_seen.clue
            early = clue and clue.method == method.method and search.by_clue(Crash(first_seen.reason, clue.ids))
            if located := early or search.by_repeating(seen):
                named = clue and not set(clue.ids).isdisjoint(located.ids)
                # The model's file may have broken the backend for every operator.
                if not works and (cache.is_patched() or not (named or search.saw_a_piece_work)):
                    progress("backend", "trying the backend on a trivial model")
                    subgraph_runner.try_trivial()
                return located.finding(method.method, method.sites, None)
    return None


def reduce(job: Job, report: Report, route: Route, progress: Progress) -> Report:
    """The report with a reproducer for each finding that allows one. They are written into the job's folder."""
    findings, notes = list(report.findings), list(report.notes)
    pending = dict(enumerate(report.findings))
    with closing(exported(job, route, progress)) as methods:
        for position, method in enumerate(methods):
            own = [n for n, f in pending.items() if (f.nodes[0].method == method.method if f.nodes else not position)]
            method.lowerer.faithful &= method.lowerer.scripted or not report.scripted  # a bundle without its script
            subgraph_runner = SubgraphRunner(method.lowerer, job)
            if own:
                progress("backend", "trying the backend on a trivial model")
                with suppress(Exception):  # a script's passes may not take it; the experiments will tell
                    subgraph_runner.warm_up()
            for number in own:
                stem, budget = f"finding-{number + 1}", Budget(job.workspace.budget / len(findings))
                findings[number], more = _reduced(
                    job, report, pending.pop(number), stem, method, subgraph_runner, budget, progress
                )
                notes += more
                worker.so_far(replace(report, findings=tuple(findings), notes=tuple(dict.fromkeys(notes))))
            if not pending:
                break
    for number, finding in pending.items():
        findings[number] = replace(finding, no_reproducer="the bundle holds no exported program of its method")
    return replace(report, findings=tuple(findings), notes=tuple(dict.fromkeys(notes)))


def _reduced(
    job: Job,
    report: Report,
    finding: Finding,
    name: str,
    method: ExportedMethod,
    subgraph_runner: SubgraphRunner,
    budget: Budget,
    progress: Progress,
) -> tuple[Finding, list[str]]:
    """The finding with its reproducer or the reason for none, and notes on the reproducer's files."""
    try:
        model = _at_sample(method, finding.sample or 0)
        found = Reduction(finding, model, subgraph_runner, budget, progress).run(name, job.workspace.shrinks)
    except NotReduced as reason:
        return replace(finding, no_reproducer=str(reason)), []
    (folder := job.folder / "repro").mkdir(exist_ok=True)
    texts = {".py": found.script, ".md": bug_report(report, finding, found, f"{name}.py")}
    for suffix, content in {**found.files, **{suffix: text.encode() for suffix, text in texts.items()}}.items():
        (folder / f"{name}{suffix}").write_bytes(content)
    notes = [f"repro/{name}.pt holds tensors of your model: random ones did not show the fault."] * found.private
    notes += [f"repro/{name}.pickle holds your script's settings, which the fault needs."] * (".pickle" in found.files)
    return replace(finding, reproducer=f"repro/{name}.py"), notes


def _at_sample(method: ExportedMethod, index: int) -> SubgraphSource:
    """In a sequence, the buffers start as the calls before have left them."""
    graph, remaining = method.graph, iter(method.samples)
    loads = (number for number, turn in enumerate(method.turns[: index + 1]) if turn.fresh)
    loaded = max(loads, default=0)
    for number, earlier in enumerate(itertools.islice(remaining, index)):
        if method.consecutive and number >= loaded:
            run = Interpreter(graph)
            graph = run.after(run.run(earlier, wanted=()))
    return SubgraphSource(graph, next(remaining))
