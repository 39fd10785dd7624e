"""What of a report may leave the company. Only what is listed here does: a new field stays out until it is added."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import PureWindowsPath
from typing import Any

from opdrift.core import recipe, report
from opdrift.core.report import Report, Source

REMOVED = "[removed]"
NOTE = "This bundle is redacted: it holds no weights, samples, tensors, source text, logs or folder names."
REMAINS = (
    "the verdict, the findings in words, the recipe and the settings",
    "each operator's kind, id and module path, and what the backend made of it",
    "file names, function names and line numbers",
    "errors, SQNRs, value ranges, and the arguments and shapes that a finding quotes",
    "the names of the model and the test, the seed, and versions",
)

_KEPT: Mapping[type, str] = {
    report.Report: "format verdict findings coverage executed_on not_checked model recipe tolerances samples watching "
    "notes outputs stages noisiest operators partitions size_bytes fix versions measures steps cached scripted "
    "on_device settings no_pte killed dtype complete goal cost sensitivity missing",
    report.Gap: "reason way_out",
    report.Finding: "stage op nodes module source cause summary evidence deviation sample quantization_range "
    "faulty_pass group step instances pinned prediction no_reproducer pass_source",
    report.Operator: "method id op module source stack partitions became compared segment_size local cumulative "
    "metrics on_cpu",
    report.Source: "file line function",
    report.NodeId: "method id",
    report.Deviation: "unit error sqnr_db tolerance",
    report.Coverage: "operators compared largest_segment ignored",
    report.StageQuality: "stage sqnr_db own_sqnr_db",
    report.OutputQuality: "index sqnr_db quantized_sqnr_db method unlike worst_sample",
    report.Instance: "nodes module deviation",
    report.Step: "index sqnr_db buffer buffer_sqnr_db layers",
    report.NoisyTensor: "id op module source sqnr_db",
    report.Measure: "name target pytorch count worst_sample worst",
    report.Limit: "measure bound at_most met",
    report.Cost: "macs operators weight_bytes",
    report.Sensitivity: "subject samples sqnr_db weights_sqnr_db activations_sqnr_db scales modules forecasts method "
    "forecast_samples",
    report.ScaleCost: "id op module source weight bits sqnr_db simulated range clipped input",
    report.ModuleCost: "module sqnr_db share",
    report.Forecast: "remedy sqnr_db",
    report.Attempt: "changes lowered price chosen",
    report.Fix: "verified recipe changes before after attempts out_of_time tried flattered meets_limits left",
    report.Price: "sqnr_db findings cpu_operators partitions size_bytes goal cost cycles",
    recipe.Recipe: "target precision calibration overrides options initialize_state reading quantization rules",
    recipe.Quantization: "scheme observer weight_ranges finite_masks equalize bias_correction",
    recipe.Rule: "change module operator",
    recipe.Reading: "layout raw_dtype resize mean std",
    recipe.Override: "node change",
    recipe.Tolerances: "min_sqnr max_lsb rtol min_sqnr_given",
}
_SUMMARY = ("test_name", "outcome", "comparator", "seed", "eiq_neutron_sdk_version", "eiq_nsys_version")
_PATH_FIELDS = ("file", "model", "calibration")
_SENTENCE_FIELDS = ("summary", "evidence", "notes", "changes", "prediction", "no_reproducer", "reason")

# The message of an exception can quote anything. Sentences give it after its type, as `errors.one_line` does.
_MESSAGE = re.compile(r"\b(_?[A-Z]\w*[a-z]\w*|error): .*", re.DOTALL)
# From the root to the last separator, since folders can have spaces in their names.
_FOLDERS = re.compile(r"(?<![\w.)\]])(?:[A-Za-z]:[\\/]|~?/|\\\\)(?=\S)(?:.*[\\/])?")
# A shorter line, such as `)` or `x`, gives nothing away and is part of many a sentence.
_SHORTEST_SECRET = 8


def redacted(whole: Report, summary: Mapping[str, object]) -> tuple[Report, dict[str, object]]:
    """The report and the extra keys of its summary, cut down to what may be shared."""
    lines = sorted({text for text in _source_lines(whole) if len(text) >= _SHORTEST_SECRET}, key=len, reverse=True)
    kept: Report = _kept(whole, "", lines)
    notes = tuple(dict.fromkeys((*kept.notes, NOTE)))
    return replace(kept, notes=notes), {key: _kept(summary[key], key, lines) for key in _SUMMARY if key in summary}


def _kept(value: Any, field: str, lines: list[str]) -> Any:
    kind: type = type(value)
    if is_dataclass(value):
        return kind(**{name: _kept(getattr(value, name), name, lines) for name in _KEPT[kind].split()})
    if isinstance(value, tuple | list):
        return kind(_kept(item, field, lines) for item in value)
    if isinstance(value, dict):
        return {key: _kept(item, field, lines) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if field in _PATH_FIELDS:
        return PureWindowsPath(value).name  # it knows both separators
    if field in _SENTENCE_FIELDS and value != NOTE:
        for line in lines:
            value = value.replace(line, REMOVED)
        value = _MESSAGE.sub(rf"\1: {REMOVED}", value)
    return _FOLDERS.sub("", value)


def _source_lines(value: Any) -> Iterator[str]:
    if isinstance(value, Source):
        yield value.text.strip()
    elif is_dataclass(value):
        for field in fields(value):
            yield from _source_lines(getattr(value, field.name))
    elif isinstance(value, tuple):
        for item in value:
            yield from _source_lines(item)
