"""A report claims no more than was measured, and no input or output is lost in silence."""

import json
import os
import resource
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from stories import HEALTHY, RELEASED, RESIZE, extended

import opdrift
from opdrift import bundle
from opdrift.bundle.data import text
from opdrift.bundle.measures import collapsed
from opdrift.core import words
from opdrift.core.report import Coverage, Measure, worst_status

# Without taps, the five operators of the partition form one segment.
UNSEEN = """
from opdrift.backend import Interior
from opdrift.engine.record import recorder
recorder.Recorder._on_compiled = lambda self, blob, describe: self._interiors.append(
    (blob, Interior(detail=describe().detail))
)
"""


def test_a_clean_check_of_few_operators_is_incomplete_and_fails_unless_that_is_turned_off(cli, model_file):
    model = extended(model_file(HEALTHY), UNSEEN)
    lenient, strict = (cli("check", model, "--target", "tosa", "--out", "out", *more) for more in (["--no-strict"], ()))
    assert (lenient.status, strict.status) == (0, 4)
    assert lenient.out.startswith("INCOMPLETE  only 0 of 5 operators were compared")
    stored = json.loads(Path("out/report.json").read_text())
    assert (stored["verdict"], stored["complete"]) == ("clean", False)
    assert "INCOMPLETE" in cli("show", "out", "--markdown").out
    assert "? INCOMPLETE" in Path("out/report.html").read_text()
    swept = cli("sweep", model, "--target", "tosa", "--jobs", "1")
    assert (swept.status, "1 incomplete." in swept.out) == (4, True)


def test_what_makes_a_report_incomplete():
    whole = replace(opdrift.load(RELEASED / "bundle"), coverage=Coverage(100, 90))
    assert whole.complete
    assert replace(whole, coverage=Coverage(100, 9, ignored=90)).complete
    for gap in ({"coverage": Coverage(100, 89)}, {"no_pte": True}, {"not_checked": ("backend",)}):
        assert not replace(whole, **gap).complete
    assert [worst_status(each) for each in ([0, 4], [4, 1], [3, 4, 1])] == [4, 1, 3]


@pytest.mark.parametrize(
    ("measure", "flags"),
    [
        (Measure("top-1 agreement", 0.4), ["--min-agreement"]),
        (Measure("top-1 accuracy", 0.5, 0.8), ["--min-accuracy"]),
        (Measure("top-1 accuracy", 0.5, 0.52), []),
        (Measure("overlap", 0.0), []),
    ],
)
def test_a_collapsed_measure_needs_a_goal(measure, flags):
    assert [gap.way_out.split()[1] for gap in collapsed([measure])] == flags


def test_a_measure_of_the_user_s_own_does_not_stand_under_clean_without_comment():
    report = replace(opdrift.load(RELEASED / "bundle"), verdict="clean", measures=(Measure("overlap", 0.0),))
    assert words.scope(report)[1].startswith("Your own measure")


@pytest.mark.parametrize(("precision", "status"), [("fp32", 1), ("int8", 0)])
def test_compare_takes_its_limit_from_the_programs_precision(cli, model_file, precision, status):
    built = model_file(HEALTHY, name="built")
    assert cli("compile", built, "--target", "xnnpack", "--precision", precision, "-o", "m.pte").status == 0
    retrained = extended(model_file(HEALTHY), "ModelUnderTest.mix.weight.data *= 1.02\n")
    assert cli("compare", retrained, "--pte", "m.pte").status == status
    assert cli("compare", retrained, "--pte", "m.pte", "--min-sqnr", "20").status == 0


def test_random_numbers_excuse_any_value_but_not_nan(cli, model_file):
    model = model_file("return torch.rand(5) + x.sum()", inputs="torch.zeros(2)")
    for folder, value in {"drawn": 0.5, "broken": np.nan}.items():
        Path(folder).mkdir()
        np.save(f"{folder}/0.npy", np.full(5, value, "float32"))
    assert [cli("compare", model, "--outputs", folder, "--strict").status for folder in ("drawn", "broken")] == [4, 1]


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("form", [(), ("--html",)])
def test_show_on_a_full_disk_is_refused(tmp_path, form, unbuffered):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    with (tmp_path / "page").open("wb") as page:
        command = [sys.executable, "-B", "-m", "opdrift", "show", RELEASED / "bundle", *form]
        environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        run = subprocess.run(command, stdout=page, stderr=subprocess.PIPE, env=environment, preexec_fn=small_files)
    assert (run.returncode, b"could not be written whole" in run.stderr, b"Traceback" in run.stderr) == (2, True, False)


def test_a_log_and_a_summary_of_gigabytes_are_not_read_whole(tmp_path):
    def little_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    folder, report = shutil.copytree(RELEASED / "bundle", tmp_path / "bundle"), opdrift.load(RELEASED / "bundle")
    crash = replace(report.findings[0], cause="crash")
    files = (*{*report.files, "summary.yaml", "artifacts/worker.log"},)
    (folder / "report.json").write_bytes(bundle.encode(replace(report, findings=(crash,), files=files)))
    for name in ("summary.yaml", "artifacts/worker.log"):
        with (folder / name).open("wb") as file:
            file.truncate(3 << 29)
    for command in (["show", folder, "--html"], ["pack", folder, "--redact"]):
        run = subprocess.run([sys.executable, "-m", "opdrift", *command], capture_output=True, preexec_fn=little_memory)
        assert (run.returncode in (0, 1), run.stderr) == (True, b"")


def test_a_small_zip_of_millions_of_records_is_refused(cli):
    with zipfile.ZipFile("many.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("report.json", '{"format": 1, "listing": [' + '{"file":"a","line":1},' * 3_000_000 + "{}]}")
    result = cli("show", "many.zip")
    assert (result.status, "records, which is the limit" in result.err) == (2, True)


@pytest.mark.parametrize(
    "more", [{"reading": {"layuot": "nhwc"}}, {"overrides": [{"node": "a", "change": "cpu", "to": 1}]}]
)
def test_a_misspelt_key_inside_a_recipe_is_refused(cli, model_file, more):
    Path("recipe.json").write_text(json.dumps({"target": "xnnpack", "precision": "fp32", **more}))
    result = cli("check", model_file(HEALTHY), "--recipe", "recipe.json")
    assert (result.status, "has no field" in result.err) == (2, True)


@pytest.mark.parametrize("row", ["x,x,1,2", "a,b,1,2", "x,x,x,1", "1e999,2,3,4"])
def test_a_row_with_a_slip_is_refused(tmp_path, row):
    (file := tmp_path / "data.csv").write_text(f"{row}\n1,2,3,4\n")
    with pytest.raises(opdrift.BadInput, match="line 1"):
        text.read(file)


def test_values_that_overflow_their_dtype_are_refused(cli, model_file):
    np.save("huge.npy", np.full((1, 4, 9, 11), 1e40))
    result = cli("check", model_file(HEALTHY), "--target", "xnnpack", "--inputs", "huge.npy")
    assert (result.status, "huge.npy" in result.err, "float32 cannot hold" in result.err) == (2, True, True)
    loud = model_file(HEALTHY, inputs="torch.randn(1, 4, 9, 11) * 1e6")
    assert "float16 cannot hold" in cli("check", loud, "--target", "xnnpack", "--precision", "fp16").err


def test_a_gap_is_said_beside_a_finding_and_limits_its_fix(cli, model_file):
    body = RESIZE.replace("return torch.tanh(self.mix(x))", "x = self.mix(x)")
    body += "    return torch.cond(x.sum() > 1e9, lambda t: t.cos(), lambda t: t.sin(), (x,))"
    checked = cli("check", model_file(body), "--target", "xnnpack", "--out", "out")
    assert (checked.status, "The check is incomplete: " in checked.out) == (1, True)
    fixed = cli("fix", "out")
    assert (fixed.status, fixed.out.split()[0], "was proved" in fixed.out) == (4, "INCOMPLETE", False)
    assert "With the fix, the check is incomplete: " in fixed.out
    assert "Like A, B is incomplete" in cli("diff", "out", "out").out


def test_a_recipe_whose_calibration_data_has_moved_names_the_flag(cli, model_file):
    Path("recipe.json").write_text('{"target": "xnnpack", "precision": "int8", "calibration": "/gone/data.npy"}')
    refused = cli("check", model_file(HEALTHY), "--recipe", "recipe.json")
    assert (refused.status, "which is not here. Give --calibration" in refused.err) == (2, True)
