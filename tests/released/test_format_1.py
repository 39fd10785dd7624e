"""What the first release stored still serves. Commit 75993a0 wrote all of `format-1`, and dde06b3 `probe-kit-1`.

Pages and logs are left out for their size. The dumps came from Qualcomm's emulator, and from the aarch64 runtime.
"""

import json
import shutil
from pathlib import Path

import pytest
from stories import RELEASED, TESTS

import opdrift
from opdrift.bundle import manifests

pytestmark = pytest.mark.fault_of("1.6")
RESIZE = RELEASED / "resize.py"


def copied(name):
    return shutil.copytree(RELEASED / name, Path(name))


def test_a_bundle_of_format_1_opens_whole():
    bundle = RELEASED / "bundle"
    report = opdrift.load(bundle)
    (finding,) = report.findings
    assert (report.format, finding.module, finding.source[0].line, finding.cause) == (
        1,
        "decoder",
        17,
        "argument-ignored",
    )
    assert report.fix.verified
    assert all(report.tensors[group] for group in ("sample-0", finding.tensors))
    assert all((bundle / name).exists() for name in report.files)


def test_no_field_of_a_report_is_lost_or_changed(cli):
    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new

    shown = json.loads(cli("show", RELEASED / "bundle", "--json").out)
    assert within(json.loads((RELEASED / "bundle/report.json").read_text()), shown)
    usual = {"verify": False, "repeat": 1, "sequence": False, "decode": 0, "modules": []}
    assert shown["settings"] == {**usual, "goal": None, "sensitivity": False}


def test_a_bundle_is_reduced_again_with_its_prediction_in_the_bug_report(cli):
    assert cli("reduce", copied("bundle"), "--trust").status == 0
    assert "- Computed as if scale_factors were not given" in Path("bundle/repro/finding-1.md").read_text()


def test_a_zip_opens_and_its_pinned_range_is_not_calibrated_away(cli):
    assert opdrift.load(RELEASED / "pinned.zip").findings[0].pinned
    assert cli("fix", RELEASED / "pinned.zip", "--trust", "--out", "out").status == 0
    assert {override.change for override in opdrift.load("out").fix.recipe.overrides} == {"float"}


@pytest.mark.parametrize(("cause", "repeat"), [("nondeterministic", 5), (None, 1)])
def test_a_result_that_varied_is_checked_again_with_several_runs(tmp_path, cause, repeat):
    written = json.loads((RELEASED / "bundle/report.json").read_text())
    written["findings"][0]["cause"], written["notes"] = cause, ["No reproducer for finding 1: time ran out."]
    (tmp_path / "report.json").write_text(json.dumps(written))
    report = opdrift.load(tmp_path)
    assert (report.settings["repeat"], report.findings[0].no_reproducer) == (repeat, "time ran out")


def test_a_recipe_still_fixes_its_model(cli):
    model = TESTS.parent / "examples/upsampler.py"
    assert cli("check", model, "--recipe", RELEASED / "bundle/recipe.json", "--out", "out").status == 0
    assert [row.id for row in opdrift.load("out").operators if row.on_cpu] == ["upsample_bilinear2d"]


def test_a_kit_is_diagnosed(cli):
    assert cli("ingest", RELEASED / "kit", RELEASED / "kit-dumps", "--trust", "--out", "out").status == 1
    report = opdrift.load("out")
    (finding,) = report.findings
    assert (finding.op, finding.source[0].line, finding.cause) == ("aten.upsample_nearest2d.vec", 12, "wrong-mode")
    assert (report.coverage.compared, report.not_checked, report.on_device) == (2, (), True)


def test_a_probe_kit_is_diagnosed(cli):
    stored = TESTS / "released/probe-kit-1"
    assert cli("ingest", stored / "kit", stored / "dumps", "--trust", "--out", "out").status == 1
    report = opdrift.load("out")
    (finding,) = report.findings
    assert (finding.module, finding.source[0].line, finding.cause) == ("balance", 14, "overflow")
    assert (report.coverage.compared, report.not_checked, report.complete) == (5, (), True)


@pytest.mark.parametrize(
    ("manifest", "folder", "command"),
    [
        (manifests.DUMP, "dump", ("dump", RESIZE, "--target", "xnnpack", "--out")),
        (manifests.INPUTS, "inputs", ("compare", RESIZE, "--write-inputs")),
    ],
)
def test_a_folder_is_read_and_replaced_by_the_same_files(cli, manifest, folder, command):
    old = manifest.read(copied(folder))
    assert cli(*command, folder).status == 0
    new = manifest.read(Path(folder))
    assert (new.files, new.samples, getattr(new, "tensors", None) is None) == (old.files, old.samples, folder != "dump")


def test_a_compilation_answers_where(cli):
    (match,) = json.loads(cli("where", RELEASED / "compiled", "stem", "--json").out)
    assert (match["node"], match["source"]["line"], "CONV2D" in match["became"]) == ("conv2d", 12, True)


def test_a_sweep_opens_and_is_resumed(cli):
    (old,) = json.loads((copied("sweep") / "sweep.json").read_text())["opdrift_sweep"]
    assert opdrift.load(Path("sweep", old["bundle"])).verdict == old["verdict"] == "clean"
    (new,) = json.loads(cli("sweep", RESIZE, "--target", "xnnpack", "--out", "sweep", "--json").out)["opdrift_sweep"]
    assert new == old | {"complete": True, "coverage": old["coverage"] | {"ignored": 0}}
