"""Shrinks a finding to the fewest operators and smallest tensors that show it, and hands over a tested script."""

import functools
import io
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from opdrift.core import children
from opdrift.core.progress import Progress
from opdrift.core.report import Finding, Report
from opdrift.engine.diagnose.case import Fault
from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.quantization import is_conversion
from opdrift.engine.record import custom_operators
from opdrift.engine.remedy import reproducer, subgraph
from opdrift.engine.remedy.repro_candidates import ReproCandidate, candidates
from opdrift.engine.remedy.search import Budget, Search
from opdrift.engine.remedy.subgraph import Subgraph, SubgraphSource, Synthetic
from opdrift.engine.remedy.subgraph_runner import Crash, SubgraphRunner

_SHORT_LENGTHS = (1, 3)
# The script's limit lies this far below the fault's error, and rounding has to lie well below that.
_LIMIT_SHARE = 0.5

_MOST_OUTPUT = 3000


class NotReduced(Exception):
    """Says why there is no reproducer."""


@dataclass(frozen=True)
class Reproducer:
    script: str
    files: Mapping[str, bytes]
    """What the script reads, by suffix."""
    output: str
    """What the script printed."""
    private: bool
    """Whether the files hold the user's own tensors, since random ones do not show the fault."""


class Reduction:
    def __init__(
        self,
        finding: Finding,
        model: SubgraphSource,
        subgraph_runner: SubgraphRunner,
        budget: Budget,
        progress: Progress,
    ) -> None:
        self._finding, self._model, self._subgraph_runner, self._budget, self._progress = (
            finding,
            model,
            subgraph_runner,
            budget,
            progress,
        )
        self._ids = [node.id for node in finding.nodes]
        self._crash: Crash | None = None
        self._fault = functools.cache(self._find_fault)

    def run(self, stem: str, shrinks: bool = True) -> Reproducer:
        """`stem` is the name of the script and its files, without their suffixes."""
        finding, lowerer = self._finding, self._subgraph_runner.lowerer
        if finding.stage == "export" or not self._ids:
            raise NotReduced("it names no operator of the lowering")
        if finding.cause == "goal":
            raise NotReduced("it is the noise of quantization, and no fault to report. `opdrift fix` searches for less")
        if lowerer.backend.script() is None and not (lowerer.scripted and lowerer.faithful):
            raise NotReduced("this backend does not tell opdrift how to write its lowering as a script")
        if finding.sample is None:
            raise NotReduced("it needs dynamic shapes, and a reproducer has fixed ones")
        if (finding.stage, finding.cause) == ("runtime", "state") and finding.step:
            raise NotReduced("it needs earlier calls, and a reproducer makes one")
        ids = self._fewest()
        real = self._model.cut(ids)
        ranges = {name: Synthetic.of(tensor) for name, tensor in real.tensors.items()}
        random = subgraph.synthesized(real, ranges)
        if not shrinks:
            steps = [random if random and self._shows(random) else real]
        elif random and self._shows(random):
            steps = self._shrunk(random, lambda smaller: subgraph.synthesized(smaller, ranges))
        else:
            steps = self._shrunk(real, lambda smaller: smaller)
        why = "it needs settings of your script that cannot be written into a reproducer"
        # The script compares only outputs, so the smallest subgraph may be too small for it.
        for chosen in dict.fromkeys((steps[-1], steps[0], real)):
            for candidate in candidates(finding, chosen, self._claim(chosen), self._subgraph_runner, self._shows_in):
                try:
                    text = reproducer.source(candidate.subgraph, candidate.claim, candidate.script, f"{stem}.pt")
                except reproducer.Unwritable as error:
                    raise NotReduced(str(error)) from None
                if tested := self._tested(text, candidate, stem, private=chosen.synthetic is None):
                    return tested
                why = "the script that was made of it did not fail"
        raise NotReduced(why)

    def _fewest(self) -> list[str]:
        finding, model = self._finding, self._model
        if finding.cause == "crash":
            self._crash = self._subgraph_runner.crash(model.whole)
        if not (self._subgraph_runner.lowerer.faithful or self._shows(model.whole)):
            raise NotReduced("it needs your script's own settings, which opdrift does not have here")
        for model.padded in (False, True):
            search = Search(model, self._shows, self._budget)
            if ids := search.near([*self._ids, *(name for name in finding.group if name not in self._ids)]):
                return ids
        if search.shows(model.ids):
            return search.fewest(model.ids, keep=self._ids[:1])
        unseen = "it does not show when the graph is lowered again with fixed shapes, and calibrated on its sample"
        raise NotReduced("time ran out" if self._budget.ran_out else unseen)

    def _find_fault(self, subgraph_runner: SubgraphRunner, candidate: Subgraph) -> Fault | None:
        finding = self._finding
        for fault in subgraph_runner.faults(candidate):
            # Fusion and calibration are found by further experiments, which are not repeated here.
            same_cause = finding.cause in (None, "fusion", "calibration", fault.cause)
            if fault.stage == finding.stage and same_cause and not set(fault.ids).isdisjoint(self._ids):
                return fault
        return None

    def _shows(self, candidate: Subgraph) -> bool:
        return self._shows_in(self._subgraph_runner, candidate)

    def _shows_in(self, subgraph_runner: SubgraphRunner, candidate: Subgraph) -> bool:
        operators, elements = subgraph.size(candidate)
        self._progress(self._finding.stage, f"trying {operators} operator(s) on {elements:,} numbers")
        if self._finding.cause != "crash":
            return self._fault(subgraph_runner, candidate) is not None
        crash = subgraph_runner.crash(candidate)
        return crash is not None and self._crash is not None and crash.like(self._crash)

    def _shrunk(self, start: Subgraph, refill: Callable[[Subgraph], Subgraph | None]) -> list[Subgraph]:
        """Ever smaller subgraphs that show the fault, from `start` on."""
        steps, tried = [start], set()
        for name, axis in subgraph.extents(start):
            length = steps[-1].tensors[name].shape[axis]
            for shorter in (n for n in sorted({*_SHORT_LENGTHS, length // 2 | 1}) if n < length):
                smaller = subgraph.shortened(steps[-1], name, axis, shorter)
                shapes = smaller and tuple(tensor.shape for tensor in smaller.tensors.values())
                if smaller is None or shapes in tried or not self._budget.allows_more():
                    continue
                tried.add(shapes)
                if (filled := refill(smaller)) and self._shows(filled):
                    steps.append(filled)
                    break
        return steps

    def _claim(self, chosen: Subgraph) -> reproducer.Claim:
        finding, recipe = self._finding, self._subgraph_runner.recipe
        how = "fails" if finding.cause == "crash" else "is wrong"
        title = f"{finding.op} {how} at the {finding.stage} stage for {recipe.target}, {recipe.precision}."
        used = {target for target in custom_operators.in_graph(chosen.graph) if not is_conversion(target)}
        claim = reproducer.Claim(title, finding.stage, False, None, modules=custom_operators.defining_modules(used))
        if self._crash is not None:
            return replace(claim, killed=self._crash.killed)
        if finding.cause in ("shape", "dtype"):
            return replace(claim, limit=0, compares=finding.cause)
        return replace(claim, limit=self._limit(chosen))

    def _limit(self, chosen: Subgraph) -> float:
        """An error that the fault exceeds and rounding does not."""
        fault = self._fault(self._subgraph_runner, chosen)
        if fault is None or fault.mismatch is None:
            raise NotReduced("it does not show every time")
        mismatch = fault.output or fault.mismatch
        error = float(metrics.difference(mismatch.expected, mismatch.actual).max())
        size = float(mismatch.expected.double().nan_to_num(0, 0, 0).abs().max())
        if mismatch.expected.dtype == torch.int8 and self._subgraph_runner.recipe.quantizes:
            # A CPU kernel worked on quantized integers, and the script compares the floats that they stand for.
            outputs = (run := Interpreter(chosen.graph)).outputs(run.run(chosen.sample))
            size = max(float(metrics.as_tensor(each).double().abs().max()) for each in outputs)
            error *= size / 255
        return max(_LIMIT_SHARE * min(error, size or error), 2.5 * mismatch.grid.scale if mismatch.grid else 0)

    def _tested(self, text: str, candidate: ReproCandidate, stem: str, private: bool) -> Reproducer | None:
        self._progress(self._finding.stage, "running the reproducer")
        files = {".pickle": candidate.settings} if candidate.settings else {}
        if candidate.subgraph.synthetic is None:
            torch.save(
                {name: tensor.clone() for name, tensor in candidate.subgraph.tensors.items()}, data := io.BytesIO()
            )
            files[".pt"] = data.getvalue()
        with tempfile.TemporaryDirectory() as folder:
            for suffix, content in {".py": text.encode(), **files}.items():
                (Path(folder) / f"{stem}{suffix}").write_bytes(content)
            run = children.run([sys.executable, f"{stem}.py"], cwd=folder)
        print(run.stdout, run.stderr, sep="\n")
        last = run.stderr.strip().rpartition("\n")[2]
        if self._crash is None:
            failed, output = reproducer.WRONG in run.stderr, f"{run.stdout}{reproducer.WRONG}"
        elif self._crash.killed:
            failed, output = "Traceback" not in run.stderr, last or self._crash.reason
        else:
            failed = any(self._crash.like(Crash(_unqualified(line))) for line in run.stderr.splitlines())
            output = self._crash.reason
        return Reproducer(text, files, output, private) if run.returncode == 1 and failed else None


def _unqualified(line: str) -> str:
    """A traceback's last line without the exception's module."""
    kind, colon, message = line.partition(":")
    return kind.rpartition(".")[2] + colon + message


def bug_report(report: Report, finding: Finding, reproducer: Reproducer, script_name: str) -> str:
    """The Markdown that goes to a vendor with a reproducer. It names nothing of the user's model."""
    recipe = report.recipe
    what = "fails" if finding.cause == "crash" else "gives wrong results"
    lines = [f"# `{finding.op}` {what} on {recipe.target} ({recipe.precision})", ""]
    lines += [f"- Stage: {finding.stage}", f"- Cause: {finding.cause or 'not known'}"]
    lines += [f"- Executed on: {report.executed_on}"]
    lines += [f"- First wrong after the pass `{finding.faulty_pass}`"] if finding.faulty_pass else []
    lines += [f"- {finding.prediction}"] if finding.prediction else []
    lines += ["", "## To reproduce", "", f"Run `python {script_name}`. It exits with 1 while the fault exists."]
    if ".pt" in reproducer.files:
        held = "tensors of the real model: random ones did not fail" if reproducer.private else "random numbers"
        lines += [f"It reads the data file beside it, which holds {held}."]
    if ".pickle" in reproducer.files:
        lines += ["It loads the export script's own settings from the .pickle beside it, which needs cloudpickle."]
    lines += ["", "````python", reproducer.script.rstrip(), "````", "", "## What it prints", ""]
    lines += ["````text", reproducer.output[-_MOST_OUTPUT:].replace("````", "'''"), "````", "", "## Versions", ""]
    return "\n".join([*lines, *(f"- {name}: {version}" for name, version in report.versions.items()), ""])
