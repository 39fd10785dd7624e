import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sample_bundles import made

import opdrift
from opdrift.bundle import encode
from opdrift.core.report import Gap, Limit, Measure, OutputQuality

pytestmark = pytest.mark.fault_of("1.6")
RESIZE = "upsample_bilinear2d"


@pytest.fixture
def bundle(tmp_path_factory):
    return lambda name: made(tmp_path_factory, name)


@pytest.fixture
def changed(bundle, tmp_path_factory):
    """A real bundle's report with other values in some fields."""

    def write(name, **fields):
        folder = tmp_path_factory.mktemp("changed")
        (folder / "report.json").write_bytes(encode(replace(opdrift.load(bundle(name)), **fields)))
        return folder

    return write


def fates(cli, *arguments):
    run = cli("diff", *arguments, "--json")
    return run.status, [change["fate"] for change in json.loads(run.out)["findings"]]


def test_a_new_finding_is_a_regression_and_its_going_is_none(cli, bundle):
    run = cli("diff", bundle("clean"), bundle("diverged"))
    assert run.status == 1
    assert run.out.startswith("REGRESSION  1 new finding; output 0 fell")
    assert f"New: backend  aten.{RESIZE}" in run.out and "changed in 1 of 6 matched operators" in run.out
    assert fates(cli, bundle("diverged"), bundle("clean")) == (0, ["gone"])


def test_a_known_finding_passes_also_from_a_zip(cli, bundle):
    archive = shutil.make_archive("known", "zip", bundle("diverged"))
    run = cli("diff", archive, bundle("diverged"))
    assert run.status == 0 and run.out.startswith("NO REGRESSION  B has 1 finding")
    assert "changed in 0 of 6" in run.out


def test_a_finding_is_matched_across_targets_and_precisions(cli, bundle):
    assert fates(cli, bundle("diverged"), bundle("int8")) == (0, ["kept"])


def test_operators_are_matched_by_provenance_when_ids_and_lines_shift(cli, bundle, changed):
    assert fates(cli, bundle("diverged"), bundle("longer"), "--max-drop", 100) == (0, ["kept"])
    unseen = tuple(replace(operator, local=None) for operator in opdrift.load(bundle("longer")).operators)
    found = json.loads(cli("diff", bundle("diverged"), changed("longer", operators=unseen), "--json").out)
    pairs = {change["before"]["id"]: change["after"]["id"] for change in found["operators"]}
    assert (pairs["conv2d"], pairs["conv2d_1"], len(pairs)) == ("conv2d_1", "conv2d_2", 6)


def test_a_redacted_bundle_is_matched_with_a_whole_one(cli, bundle):
    cli("pack", bundle("longer"), "--redact", "--out", "redacted.zip")
    assert fates(cli, bundle("diverged"), "redacted.zip", "--max-drop", 100) == (0, ["kept"])


def test_the_same_fault_on_another_operator_is_new(cli, bundle, changed):
    (finding,) = opdrift.load(bundle("diverged")).findings
    moved = replace(finding, nodes=(replace(finding.nodes[0], id="tanh"),))
    assert fates(cli, bundle("diverged"), changed("diverged", findings=(moved,))) == (1, ["new", "gone"])


def test_a_finding_that_gets_worse_is_a_regression(cli, bundle, changed):
    (finding,) = opdrift.load(bundle("diverged")).findings
    worse = replace(finding, deviation=replace(finding.deviation, sqnr_db=finding.deviation.sqnr_db - 10))
    assert fates(cli, bundle("diverged"), changed("diverged", findings=(worse,))) == (1, ["worse"])


@pytest.mark.parametrize(
    ("before", "after", "flags", "status"),
    [(40, 38, [], 0), (40, 36, [], 1), (40, 36, ["--max-drop", 5], 0), (300, 120, [], 0), (300, 60, [], 1)],
)
def test_an_output_may_lose_only_so_much(cli, changed, before, after, flags, status):
    sides = [changed("clean", outputs=(OutputQuality(0, sqnr),)) for sqnr in (before, after)]
    assert cli("diff", *sides, *flags).status == status


def test_a_narrower_precision_may_cost_quality_unless_a_limit_is_given(cli, bundle, changed):
    recipe = replace(opdrift.load(bundle("clean")).recipe, precision="int8")
    narrow = changed("clean", recipe=recipe, outputs=(OutputQuality(0, 35),))
    run = cli("diff", bundle("clean"), narrow)
    assert run.status == 0 and "unless --max-drop" in run.out
    assert cli("diff", bundle("clean"), narrow, "--max-drop", 10).status == 1


def test_a_failed_run_is_a_regression_and_cures_nothing(cli, bundle):
    assert fates(cli, bundle("diverged"), bundle("crashed")) == (1, ["new", "unchecked"])
    assert fates(cli, bundle("crashed"), bundle("diverged")) == (0, ["revealed", "gone"])
    assert fates(cli, bundle("crashed"), bundle("crashed")) == (0, ["kept"])


def test_a_finding_is_not_gone_where_nothing_was_compared(cli, bundle, changed):
    unseen = tuple(replace(o, compared=False, local=None) for o in opdrift.load(bundle("clean")).operators)
    blind = changed("clean", operators=unseen)
    assert fates(cli, bundle("diverged"), blind) == (0, ["unchecked"])
    assert "B did not compare 6 operators" in cli("diff", bundle("diverged"), blind).out


@pytest.mark.parametrize("name", ["diverged", "crashed"])
def test_unrelated_models_are_refused(cli, bundle, name):
    run = cli("diff", bundle(name), bundle("other"))
    assert (run.status, run.out) == (2, "") and "unrelated models" in run.err


def test_bad_arguments_are_refused(cli, bundle):
    assert "no such bundle" in cli("diff", bundle("clean"), "nowhere").err
    assert cli("diff", bundle("clean"), bundle("clean"), "--max-drop", "nan").status == 2


def test_the_gate_of_the_docs_fails_when_accuracy_falls_though_each_build_matches_its_own_model(cli, model_file):
    np.save("test.npy", images := np.random.default_rng(0).normal(size=(64, 1, 4, 9, 11)).astype("float32"))
    Path("labels.txt").write_text("\n".join(map(str, images[:, 0, :, 0, 0].argmax(1))))

    def gate(noise, inputs="test.npy"):
        model = model_file(f"return x[:, :, 0, 0] + {noise} * x[:, :, 1, 1]")
        flags = "--target", "xnnpack", "--inputs", inputs, "--labels", "labels.txt"
        assert cli("check", model, *flags, "--out", "today").status == 0
        if not Path("baseline").exists():
            Path("baseline").mkdir()
            shutil.copy("today/report.json", "baseline")
        return cli("diff", "baseline", "today", "--max-size-growth", 5, "--max-more-on-cpu", 0)

    assert gate(0.1).status == 0
    assert (run := gate(0.15)).status == 0 and "different samples" not in run.out
    assert (run := gate(1.0)).status == 1 and "REGRESSION  top-1 accuracy went from 0.9" in run.out
    np.save("other.npy", images + 1)
    assert (run := gate(0.1, "other.npy")).status == 0 and "different samples" in run.out


def test_costs_are_shown_and_fail_only_past_a_limit_and_a_gap_always_does(cli, bundle, changed):
    report = opdrift.load(bundle("clean"))
    moved = (replace(report.operators[0], on_cpu=True), *report.operators[1:])
    after = changed("clean", size_bytes=report.size_bytes * 11 // 10, operators=moved)
    assert (run := cli("diff", bundle("clean"), after)).status == 0 and "bytes of the .pte went from" in run.out
    limits = ("--max-size-growth", 11), ("--max-size-growth", 9), ("--max-more-on-cpu", 1), ("--max-more-on-cpu", 0)
    assert [cli("diff", bundle("clean"), after, *limit).status for limit in limits] == [0, 1, 0, 1]
    run = cli("diff", bundle("clean"), changed("clean", missing=(Gap("a branch was not entered"),)))
    assert run.status == 1 and "no longer complete: a branch was not entered" in run.out


def test_a_divergence_is_worse_when_it_rises_and_your_own_measure_only_under_a_goal(cli, changed):
    def status(name, before, after, at_most=None):
        sides = (Measure(name, value, count=64, interval=(value - 0.01, value + 0.01)) for value in (before, after))
        fields = ({"measures": (m,)} if at_most is None else {"goal": (Limit(m, 1, at_most, True),)} for m in sides)
        return cli("diff", *(changed("clean", **each) for each in fields)).status

    assert [status("KL divergence", 0.05, after) for after in (0.02, 0.06, 0.07)] == [0, 0, 1]
    assert [status("mine", 0.5, 0.4, at_most) for at_most in (None, True, False)] == [0, 0, 1]


def test_a_perfect_score_can_fall_and_a_measure_must_not_go_missing(cli, changed):
    perfect, fallen = Measure("mine", 1.0, 1.0, count=64), Measure("mine", 0.8, 0.1, count=64, interval=(0.75, 0.85))
    before, after = (changed("clean", goal=(Limit(each, 0.5, False, True),)) for each in (perfect, fallen))
    assert [cli("diff", before, other).status for other in (before, after)] == [0, 1]
    assert (run := cli("diff", before, changed("clean"))).status == 1 and "mine is no longer measured" in run.out


def test_a_limit_that_could_not_be_applied_is_named(cli, bundle, changed):
    run = cli("diff", bundle("clean"), changed("clean", size_bytes=None), "--max-size-growth", 1)
    assert run.status == 0 and "A limit was not applied" in run.out


def test_a_further_gap_fails_an_incomplete_check_and_a_last_digit_fails_nothing(cli, changed):
    one, two = (changed("clean", missing=tuple(map(Gap, gaps))) for gaps in (["this"], ["this", "that"]))
    assert [cli("diff", *pair).status for pair in ((one, one), (one, two), (two, one))] == [0, 1, 0]
    cosines = (Measure("mine", value, count=64, interval=(value - 1e-12, value)) for value in (1, 1 - 1e-9))
    assert cli("diff", *(changed("clean", goal=(Limit(each, 0.5, False, True),)) for each in cosines)).status == 0
