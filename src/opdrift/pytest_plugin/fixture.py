"""The object behind the `opdrift` fixture: one test's checks, and the bundles that they leave."""

import io
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from rich.console import Console

from opdrift import bundle, comparators
from opdrift.bundle import changes, gathered, recipes
from opdrift.bundle.figures import Allowed
from opdrift.bundle.measures import Measures
from opdrift.comparators import Comparator
from opdrift.core import targets
from opdrift.core.errors import BadInput
from opdrift.core.job import Data, Job, Settings, Subject, Workspace
from opdrift.core.recipe import Recipe, Tolerances
from opdrift.core.report import Report, gaps
from opdrift.core.words import counted, limit
from opdrift.driver import gathering, packing, pipeline
from opdrift.engine.capture import handover
from opdrift.pytest_plugin import index
from opdrift.render import summary, terminal

if TYPE_CHECKING:
    import torch

_PROPERTY = "opdrift_bundle"
_MOST_OBJECTIONS = 20


@dataclass(frozen=True)
class _Check:
    """One call of `assert_matches`, with its evidence in a temporary folder."""

    name: str
    folder: Path
    report: Report
    provenance: gathering.Provenance
    wanted: str


class Opdrift:
    # In a test, the fixture's name hides the package's.
    Accuracy = comparators.Accuracy
    AllClose = comparators.AllClose
    Derived = comparators.Derived
    ErrorStats = comparators.ErrorStats
    TopK = comparators.TopK

    def __init__(self, item: pytest.Item, name: str, target: str | None, when: Callable[[], str]) -> None:
        self._item, self._name, self._target, self._when = item, name, target, when
        self._calls = 0
        self._passed: list[_Check] = []
        self._entries: list[index.IndexRow] = []

    def assert_matches(
        self,
        model: "torch.nn.Module",
        inputs: "tuple[Any, ...] | torch.Tensor",
        *,
        target: str | None = None,
        precision: str | None = None,
        compare: Comparator | Sequence[Comparator] = Derived(),  # noqa: B008
        samples: Data | None = None,
        calibration: Data | None = None,
        options: Mapping[str, str] | None = None,
        min_sqnr: float | None = None,
        max_lsb: float | None = None,
        rtol: float | None = None,
        verify: bool = False,
        timeout: float = Workspace.timeout,
        strict: bool | None = None,
        sequence: bool | None = None,
        quantizer: Any = None,
        reduce: bool = False,
        fix: bool = False,
        goal: Mapping[str, float] | None = None,
        top_k: int | None = None,
        labels: Data | None = None,
        measure: Callable[..., Any] | None = None,
        quantization: Mapping[str, Any] | None = None,
        recipe: str | os.PathLike[str] | None = None,
        baseline: str | os.PathLike[str] | None = None,
        allowed: Mapping[str, float] | None = None,
    ) -> Report:
        """Fail with the diagnosis unless the model lowers, runs, and satisfies every comparator.

        An incomplete check fails too, unless `strict` is false. So does one that `opdrift diff` finds worse than the
        bundle `baseline`, within the limits `allowed`; a finding that the baseline has too is accepted. `recipe` is a
        fix's recipe.json, which takes the place of the target and its settings. The other arguments are those of
        `opdrift.check`.
        """
        __tracebackhide__ = True
        chosen = list(compare) if isinstance(compare, list | tuple) else [compare]
        judges = [judge for judge in chosen if isinstance(judge, Comparator)]
        if not chosen or judges != chosen:
            raise BadInput(f"compare={compare!r}: give a comparator such as opdrift.AllClose(atol=0.1), or a list.")
        if recipe is None:
            lowering = handover.requantized(self._recipe(target, precision, options or {}), quantization, quantizer)
        elif any(each is not None for each in (target, precision, options, quantization, quantizer)):
            raise BadInput("A recipe has its own target, precision, options and quantization. Leave yours out.")
        else:
            lowering, calibration = self._of_fix(Path(recipe), calibration)
        if allowed and baseline is None:
            raise BadInput("allowed= limits the changes from a baseline. Give baseline=... too.")
        before, limits = None if baseline is None else bundle.load(baseline), Allowed.of(allowed or {})
        tolerances = Tolerances(max_lsb=max_lsb, rtol=rtol)
        measures = Measures.of(top_k, labels, measure, samples)
        provenance = gathering.Provenance(
            self._item.name, self._item.path.parent, handover.seed(), ", ".join(map(str, judges)), passed=True
        )
        self._calls += 1
        name = self._name if self._calls == 1 else f"{self._name}.{self._calls}"
        folder = Path(tempfile.mkdtemp(prefix="opdrift-"))
        try:
            settings = Settings(lowering, tolerances, verify, sequence=sequence)
            job = Job(Subject(), settings, Workspace(folder, gather=True, timeout=timeout))
            job = handover.aimed(job, min_sqnr, goal, measures)
            with handover.handed_over(job, model, inputs, samples, calibration, quantizer=quantizer) as job:
                report = pipeline.examine(job, remedies=pipeline.remedies(reduce, fix))
            report = measures.measured(report, folder)
            change = _against_baseline(before, report, limits)
            known = [each.after for each in change.findings if each.fate == "kept"] if change else []
            anew = replace(report, findings=tuple(each for each in report.findings if each not in known))
            objections = list(_objections(anew, folder, judges))
            objections += (f"Against the baseline, {each}." for each in (change.regressions if change else ()))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        check = _Check(name, folder, report, provenance, self._when())
        reasons, ways = [gap.reason for gap in gaps(report)], [gap.way_out for gap in gaps(report)]
        lacking = " ".join((f"The check is incomplete: {' and '.join(reasons)}.", *filter(None, ways)))
        choices = (self._item.config.getoption("opdrift_strict"), strict, True)
        if not (report.complete or objections) and next(each for each in choices if each is not None):
            objections.append(lacking)
        notes = change.notes if change else ()
        if objections:
            raise AssertionError(_message(report, [*objections, *notes], self._finish(check, failed=True)))
        # Whether its bundle is wanted, and what outcome it records, depends on the rest of the test.
        self._passed.append(check)
        if notes:
            self._warn(" ".join(("The baseline is A, and this check is B.", *notes)))
        if report.findings:
            self._warn(f"{provenance.comparator} holds, but the diagnosis has findings.\n{_message(report, [], None)}")
        elif not report.complete:
            self._warn(lacking)
        return report

    def settle(self, phase: pytest.TestReport) -> None:
        """For the plugin: deal with the checks that passed, and put the bundles on the phase's report."""
        if phase.when != "setup" or not phase.passed:
            while self._passed:
                self._finish(self._passed.pop(0), phase.failed)
        entries, self._entries = self._entries, []
        setattr(phase, index.ATTRIBUTE, entries)
        for entry in entries:
            path = (_PROPERTY, str(index.out_folder(self._item.config) / entry["bundle"]))
            self._item.user_properties.append(path)
            phase.user_properties.append(path)

    def _recipe(self, target: str | None, precision: str | None, options: Mapping[str, str]) -> Recipe:
        if self._target is None:
            if target is None:
                raise BadInput("assert_matches has no target. Give target=..., or run pytest with --opdrift-target.")
            return targets.recipe_for(target, precision, options)
        target, _, asked = self._target.partition(":")
        known = targets.find(target)
        if not asked and precision not in (None, *known.precisions):
            if not any(precision in other.precisions for other in targets.installed().values()):
                targets.recipe_for(target, precision)  # a slip of the pen must not pass for a skip
            pytest.skip(f"{target} has no precision {precision}")
        own = {option.name: options[option.name] for option in known.options if option.name in options}
        return targets.recipe_for(target, asked or precision, own)

    def _of_fix(self, file: Path, calibration: Data | None) -> tuple[Recipe, Data | None]:
        """The recipe, and the data to calibrate on."""
        own = recipes.read(file)
        if self._target is not None and self._target not in (own.target, f"{own.target}:{own.precision}"):
            pytest.skip(f"{file} is for {own.target}:{own.precision}")
        if calibration is None and own.calibration and not (calibration := file.parent / own.calibration).exists():
            raise BadInput(f"{file}: was calibrated on {own.calibration}, which is not here. Give calibration=...")
        options = targets.recipe_for(own.target, own.precision, own.options).options
        return targets.require_quantization(replace(own, options=options, calibration=None, lowering=None)), calibration

    def _finish(self, check: _Check, failed: bool) -> Path | None:
        """Gather the check if that is wanted, and return its bundle. No trouble here changes the test's result."""
        out, report = index.out_folder(self._item.config) / check.name, check.report
        entry = index.IndexRow(
            test=self._item.nodeid,
            outcome="failed" if failed else "passed",
            target=report.recipe.target,
            precision=report.recipe.precision,
            verdict=report.verdict,
            bundle=check.name,
            zip=None,
        )
        try:
            if check.wanted == "always" or (check.wanted == "failed" and failed):
                gathering.publish(check.folder, report, replace(check.provenance, passed=not failed), out)
                self._entries.append(entry)
                packing.pack(out, packing.beside(out))
                entry["zip"] = packing.beside(out).name
        except (BadInput, OSError) as error:
            lost = "bundle was not zipped" if entry in self._entries else "evidence was not gathered"
            self._warn(f"The {lost}. {str(error).replace('another --out', 'another --opdrift-out')}")
        finally:
            shutil.rmtree(check.folder, ignore_errors=True)
        return out if entry in self._entries else None

    def _warn(self, text: str) -> None:
        # Past the filters: under `-W error`, a plain warning would fail the test.
        path, line, _ = self._item.location
        message = warnings.WarningMessage(UserWarning(f"opdrift: {text}"), UserWarning, path, (line or 0) + 1)
        arguments = {"warning_message": message, "when": "runtest", "nodeid": self._item.nodeid, "location": None}
        self._item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def _objections(report: Report, folder: Path, judges: Sequence[Comparator]) -> Iterator[str]:
    if report.verdict == "error" or not report.samples:
        yield "The model did not run on the target."
        return
    yield from (limit(each) for each in report.goal if not each.met)
    misshapen = [
        f"Sample {r.sample}, output {r.output}: has the shape {list(r.npu.shape)}, not {list(r.cpu.shape)}."
        for r in gathered.results(folder)
        if r.cpu.shape != r.npu.shape
    ]
    yield from misshapen
    for judge in () if misshapen else judges:
        yield from (f"{judge}: {objection}." for objection in judge.objections(report, gathered.results(folder)))


def _against_baseline(before: Report | None, after: Report, allowed: Allowed) -> changes.Difference | None:
    try:
        return changes.between(before, after, allowed) if before else None
    except changes.Unrelated as reason:
        raise BadInput(f"The baseline is of another model, since {reason}. Give a bundle of this test.") from None


def _message(report: Report, objections: Sequence[str], place: Path | None) -> str:
    """The diagnosis as `opdrift check` prints it, and what the comparators object to."""
    console = Console(file=(text := io.StringIO()), markup=False, highlight=False, soft_wrap=True, color_system=None)
    if place:
        summary.show(console, bundle.load(place), str(place))  # only the stored report lists the files
    else:
        terminal.show(console, report, "not gathered")  # there is no other place for the details
    shown = list(objections[:_MOST_OBJECTIONS])
    if len(objections) > len(shown):
        shown.append(f"And {counted(len(objections) - len(shown), 'more objection')}.")
    diagnosis = text.getvalue().rstrip()
    # pytest's summary shows the first line, which must not be a clean verdict.
    return "\n\n".join(filter(None, (diagnosis, "\n".join(shown))[:: 1 if report.findings else -1]))
