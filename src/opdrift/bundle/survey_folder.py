"""A survey's results: survey.json."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from opdrift.bundle import MAX_REPORT_BYTES, REPORT
from opdrift.core.errors import BadInput
from opdrift.core.reads import Mark
from opdrift.core.recipe import Tolerances
from opdrift.core.report import EXIT_STATUS, worst_status
from opdrift.core.survey import CaseVerdict, Neighbours

TABLE = "survey.json"
FAULTS = "faults"
FORMAT = 1


@dataclass(frozen=True)
class SurveyCase:
    id: str
    """The same in every survey of one release of PyTorch."""
    operator: str
    target: str
    precision: str
    verdict: CaseVerdict
    neighbours: Neighbours
    call: str
    arguments: dict[str, str]
    message: str = ""
    fault: str | None = None


@dataclass(frozen=True)
class SurveyFault:
    id: str
    """The same in every survey."""
    target: str
    precision: str
    verdict: CaseVerdict
    """`wrong`, `crashed`, or `unconfirmed` for a wrong result that has no reproducer."""
    op: str
    needs: Neighbours
    summary: str
    cases: tuple[str, ...] = ()
    trigger: str = ""
    """The arguments that bring it on, as a sentence."""
    cause: str | None = None
    faulty_pass: str | None = None
    bundle: str | None = None
    """This and the next two are relative to the survey's folder."""
    reproducer: str | None = None
    bug_report: str | None = None
    no_reproducer: str | None = None
    checked: tuple[str, ...] = ()
    """The cases that were given to `check --reduce`."""


@dataclass(frozen=True)
class Column:
    """One target at one precision."""

    target: str
    precision: str
    options: dict[str, str]
    versions: dict[str, str]
    installation: str
    tolerances: Tolerances = Tolerances()  # noqa: RUF009
    left: int = 0
    """The cases that were drawn and are yet to be tried."""
    seconds: float = 0
    sources: dict[str, Mark] = field(default_factory=dict)
    """The files and packages that its results rest on."""
    interrupted: bool = False

    @property
    def key(self) -> tuple[str, str]:
        return self.target, self.precision


@dataclass(frozen=True)
class Survey:
    opdrift_survey: int
    """The format."""
    seed: int
    like: str | None = None
    """A digest of the model that the samples were cut from."""
    columns: tuple[Column, ...] = ()
    faults: tuple[SurveyFault, ...] = ()
    cases: tuple[SurveyCase, ...] = ()
    operators: tuple[str, ...] = ()
    """All that OpInfo or the model has, tried or not. Empty if the survey did not record them."""

    def counts(self, column: Column) -> Counter[CaseVerdict]:
        return Counter(case.verdict for case in self.cases if (case.target, case.precision) == column.key)

    @property
    def status(self) -> int:
        statuses = {"wrong": EXIT_STATUS["diverged"], "crashed": EXIT_STATUS["error"]}
        return worst_status([0, *(statuses.get(case.verdict, 0) for case in self.cases)])


def is_survey(path: Path) -> bool:
    """By its name. A bundle is a folder, a zip or a report.json."""
    return (path / TABLE).is_file() if path.is_dir() else path.suffix.lower() == ".json" and path.name != REPORT


def load(path: Path) -> Survey:
    """From the folder or the file."""
    file = path / TABLE if path.is_dir() else path
    try:
        if file.stat().st_size > MAX_REPORT_BYTES:
            raise BadInput(f"{file}: is larger than {MAX_REPORT_BYTES >> 20} MiB, which is the limit. Survey less.")
        plain = json.loads(file.read_bytes())
        if isinstance(plain, dict) and isinstance(made := plain.get("opdrift_survey"), int) and made > FORMAT:
            raise BadInput(f"{file}: has format {made}, and this opdrift reads up to {FORMAT}. Upgrade opdrift.")
        return msgspec.convert(plain, Survey)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BadInput(f"{file}: cannot be read as a survey ({error}). `opdrift survey` writes one.") from None
