"""What of a report may leave the company. Only what is listed here does: a new field stays out until it is added.

A sentence can quote the user, a vendor's tool or a device, so none is copied. Those that a report needs are written
anew from its figures.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from pathlib import PureWindowsPath
from typing import Any

from opdrift.core import recipe, report, targets, words
from opdrift.core.report import Finding, Report

REMOVED = "[removed]"
NOTE = "This bundle is redacted: it holds no weights, samples, tensors, source text, messages, logs or folder names."
REMAINS = (
    "the verdict, each finding's stage, cause and error, the recipe and the settings",
    "each operator's kind, id and module path, and what the backend made of it",
    "file names, function names and line numbers",
    "errors, SQNRs, value ranges, shapes, and the arguments that explain a finding",
    "the names of the model and the test, the seed, and versions",
)

# Numbers, words of opdrift's own, and the names in the model's graph. `prediction` and `changes` are made of those.
_KEPT: Mapping[type, str] = {
    report.Report: "format verdict findings coverage not_checked recipe tolerances samples watching outputs stages "
    "noisiest operators partitions size_bytes fix versions measures steps cached scripted on_device no_pte killed "
    "dtype complete goal cost sensitivity missing added_calls interrupted cpu_work harm unwatched",
    report.Gap: "",
    report.Finding: "stage op nodes module source cause deviation sample quantization_range faulty_pass group step "
    "instances pinned prediction pass_source",
    report.Operator: "method id op module source stack partitions became compared segment_size local cumulative "
    "metrics on_cpu",
    report.Source: "line function",
    report.NodeId: "method id",
    report.Deviation: "unit error sqnr_db tolerance statistic",
    report.Coverage: "operators compared largest_segment ignored",
    report.StageQuality: "stage sqnr_db own_sqnr_db",
    report.OutputQuality: "index sqnr_db quantized_sqnr_db method unlike worst_sample",
    report.Instance: "nodes module deviation",
    report.Step: "index sqnr_db buffer buffer_sqnr_db layers",
    report.NoisyTensor: "id op module source sqnr_db",
    report.Measure: "target pytorch count worst_sample worst interval",
    report.Limit: "measure bound at_most met",
    report.Cost: "macs operators weight_bytes layer_bytes",
    report.Harm: "kl predictions parts",
    report.HarmedBy: "kind kl simulated bytes bits group module id",
    report.Sensitivity: "subject samples sqnr_db weights_sqnr_db activations_sqnr_db scales modules forecasts method "
    "forecast_samples",
    report.ScaleCost: "id op module source weight bits sqnr_db simulated range clipped input",
    report.ModuleCost: "module sqnr_db share",
    report.Forecast: "remedy sqnr_db",
    report.Attempt: "changes lowered price chosen",
    report.Fix: "verified recipe changes before after attempts out_of_time tried flattered meets_limits left "
    "max_size size missing",
    report.Price: "sqnr_db findings cpu_operators partitions size_bytes goal cost cycles cpu_work",
    recipe.Recipe: "target precision overrides initialize_state share_buffers reading quantization",
    recipe.Quantization: "scheme observer weight_ranges finite_masks equalize bias_correction trim_ranges gptq",
    recipe.Reading: "layout raw_dtype resize mean std",
    recipe.Override: "node change method",
    recipe.Tolerances: "min_sqnr max_lsb rtol min_sqnr_given",
}


def _summary(finding: Finding) -> str:
    if finding.cause in report.FAILURES:
        return "The check could not go on. The message is left out."
    if finding.deviation is None:
        return "The description of this finding is left out."
    if finding.deviation.tolerance is not None:
        return words.off_by(finding.deviation)
    return f"The harmed tensor keeps {words.decibels(finding.deviation.sqnr_db)}."


def _options(own: recipe.Recipe) -> dict[str, str]:
    target = targets.installed().get(own.target, targets.OTHER)
    given = (option for option in target.options if option.name in own.options)
    return {each.name: value if each.is_public(value := own.options[each.name]) else REMOVED for each in given}


def _notes(whole: Report) -> tuple[str, ...]:
    """Those that every report on the target has."""
    usual = targets.installed().get(whole.recipe.target, targets.OTHER).simulator_notes
    return *(note for note in whole.notes if note in usual), NOTE


def _file_name(path: str) -> str:
    return PureWindowsPath(path).name  # it knows both separators


_WRITTEN_ANEW: Mapping[type, Mapping[str, Callable[[Any], Any]]] = {
    report.Report: {
        "model": lambda own: _file_name(own.model),
        "executed_on": lambda own: "device" if own.on_device else own.executed_on,
        "settings": lambda own: {name: [] if name == "modules" else value for name, value in own.settings.items()},
        "notes": _notes,
    },
    report.Finding: {"summary": _summary, "evidence": lambda own: tuple(filter(None, [own.prediction]))},
    report.Gap: {"reason": lambda _: "a part of the proof is missing"},
    report.Source: {"file": lambda own: _file_name(own.file)},
    report.Measure: {"name": lambda own: own.name if words.is_own(own) else "your measure"},
    report.Fix: {"doubt": lambda own: own.doubt and "The reason is left out."},
    recipe.Recipe: {
        "calibration": lambda own: own.calibration and REMOVED,
        "weights": lambda own: own.weights and REMOVED,
        "options": _options,
    },
}
_SUMMARY = ("outcome", "seed", "eiq_neutron_sdk_version", "eiq_nsys_version")
_NAMED_CALLS = ("test_name", "comparator")


def redacted(whole: Report, summary: Mapping[str, object]) -> tuple[Report, dict[str, object]]:
    """The report and the extra keys of its summary, cut down to what may be shared."""
    names = {key: re.split(r"[(\[]", str(summary[key]))[0] for key in _NAMED_CALLS if key in summary}
    return _kept(whole), {**names, **{key: summary[key] for key in _SUMMARY if key in summary}}


def _kept(value: Any) -> Any:
    kind: type = type(value)
    if is_dataclass(value):
        anew = {name: write(value) for name, write in _WRITTEN_ANEW.get(kind, {}).items()}
        return kind(**anew, **{name: _kept(getattr(value, name)) for name in _KEPT[kind].split()})
    return tuple(map(_kept, value)) if isinstance(value, tuple) else value
