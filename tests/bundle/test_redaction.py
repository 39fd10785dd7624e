"""Nothing that a user or a device wrote is in a redacted zip, but the names that the manual lists."""

import sys
import zipfile
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stories import HEALTHY, RELEASED, extended

import opdrift
from opdrift import bundle
from opdrift.core.recipe import Rule
from opdrift.core.report import Gap, Measure
from opdrift.driver import finishing

MARK = "nightjar"
# Names in the model's graph, and words of opdrift's own.
NAMES = {"id", "node", "op", "module", "method", "function", "became", "faulty_pass", "group", "prediction", "changes"}
OWN = {
    "verdict",
    "stage",
    "cause",
    "unit",
    "statistic",
    "not_checked",
    "watching",
    "target",
    "precision",
    "change",
    "scheme",
}


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        return "\n".join(name + archive.read(name).decode(errors="replace") for name in archive.namelist())


def filled(value, text, name=""):
    """With the text in every other string."""
    if is_dataclass(value):
        return replace(value, **{f.name: filled(getattr(value, f.name), text, f.name) for f in fields(value)})
    if isinstance(value, tuple) and name != "files":
        return tuple(filled(item, text, name) for item in value)
    if not isinstance(value, str) or name in NAMES | OWN:
        return value
    return f"{text}/model.py" if name in ("file", "model") else text


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from([*" /\\:.'(`\n", "Error: ", "error", "C:", "~", "Computed ", "dB"]), max_size=6), st.data()
)
def test_no_text_of_a_report_is_copied(cli, tmp_path_factory, pieces, data):
    pieces.insert(data.draw(st.integers(0, len(pieces))), MARK)
    report, text, folder = opdrift.load(RELEASED / "bundle"), "".join(pieces), tmp_path_factory.mktemp("bundle")
    cause = data.draw(st.sampled_from([None, "crash", "range"]))
    finding = replace(report.findings[0], cause=cause, evidence=("",), no_reproducer="", reproducer="")
    options = dict.fromkeys(("config", "system_config", "memory_mode"), text)
    recipe = replace(report.recipe, target="ethos-u55-128", options=options, calibration="", rules=(Rule("cpu"),))
    report = replace(
        report,
        findings=(finding, replace(finding, deviation=None)),
        recipe=recipe,
        fix=replace(report.fix, recipe=recipe, left=(finding,)),
        operators=tuple(replace(row, cpu_reason="") for row in report.operators),
        notes=("",),
        missing=(Gap(""),),
        measures=(Measure("", 0.5),),
        command=("",),
        on_device=True,
        settings=report.settings | {"modules": [text]},
    )
    summary = {"test_name": f"test[{text}]", "comparator": f"Mine({text})", "git_branch": text}
    finishing.finish(folder, filled(report, text), more=summary)
    assert (folder / "report.json").read_text().count(MARK) > 30
    assert cli("pack", folder, "--redact", "--out", "safe.zip").status == 0
    assert MARK not in unpacked("safe.zip")


RAISING = f"""
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
class oops(Exception): pass
def preprocess(*_):
    raise oops("{MARK}")
XnnpackBackend.preprocess = staticmethod(preprocess)
"""


@pytest.mark.parametrize("story", ["a runner", "an exception", "a folder"])
def test_what_real_failures_quote_stays_out(cli, model_file, story):
    model = model_file(HEALTHY)
    Path(MARK).mkdir()
    np.save(f"{MARK}/0.npy", np.ones((1, 4, 9, 11), np.float32))
    runner = f"{sys.executable} -c 'exit(\"{MARK}\")' {{output_dir}}"
    if story == "an exception":
        extended(model, RAISING)
    flags = {
        "a runner": ("compare", model, "--runner", runner),
        "an exception": ("check", model, "--target", "xnnpack"),
        "a folder": ("check", model, "--target", "xnnpack", "--precision", "int8", "--calibration", MARK),
    }
    assert cli(*flags[story], "--out", "out").status != 2
    assert MARK in bundle.encode(opdrift.load("out")).decode()
    assert cli("pack", "out", "--redact").status == 0
    assert MARK not in unpacked("out-redacted.zip")
    assert opdrift.load("out-redacted.zip").verdict == opdrift.load("out").verdict
