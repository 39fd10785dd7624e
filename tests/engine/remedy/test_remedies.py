"""Crashes are located, reproducers fail without opdrift, and fixes make a check clean."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
from stories import HEALTHY, NO_OUT_VARIANT, RESIZE, blamed, extended, marked

import opdrift
from opdrift.engine.record.recorder import Recorder
from opdrift.engine.remedy.attempts import CheckedRecipe, Log
from opdrift.engine.remedy.fix_search import search as search_fix
from opdrift.engine.remedy.search import Budget, Search
from opdrift.engine.remedy.subgraph import SubgraphSource
from opdrift.render import fix_words


def without_opdrift(script, tmp_path):
    (tmp_path / "blocked").mkdir(exist_ok=True)
    (tmp_path / "blocked/opdrift.py").write_text("raise ImportError('opdrift is not installed')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "blocked"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)


def test_reduce_and_fix_on_a_bundle(check, cli, model_file, tmp_path, monkeypatch):
    model = model_file(RESIZE)
    check(model, "tosa", "int8")
    assert cli("reduce", "out").status == 0
    script = Path("out", opdrift.load("out").findings[0].reproducer)
    text = script.read_text()
    assert (text.count("torch.ops."), len(text.splitlines()) <= 40) == (1, True)
    assert sorted(path.name for path in script.parent.iterdir()) == ["finding-1.md", "finding-1.py"]
    assert "executorch: 1.6.0" in script.with_suffix(".md").read_text()
    result = without_opdrift(script, tmp_path)
    assert (result.returncode, "expected:" in result.stdout, "actual:" in result.stdout) == (1, True, True)

    # Another machine has another key.
    shutil.make_archive("sent", "zip", "out")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
        refused = cli("fix", "sent.zip")
    assert (refused.status, "--trust" in refused.err, Path("sent").exists()) == (2, True, False)

    assert cli("fix", "sent.zip", "--trust").status == 0
    fix = opdrift.load("sent").fix
    assert (fix.before.cpu_operators, fix.after.cpu_operators, fix.after.partitions) == (0, 1, 2)
    assert fix.before.sqnr_db < 20 < fix.after.sqnr_db
    assert cli("check", model, "--recipe", "sent/recipe.json", "--out", "sent").status == 0
    other = cli("check", model_file(HEALTHY, name="other"), "--recipe", "sent/recipe.json")
    assert (other.status, "has no operator 'upsample_bilinear2d'" in other.err) == (2, True)


def test_a_crash_is_located_reduced_and_fixed(check, model_file):
    model = model_file("x = self.stem(x)\nx = self.mix(x).max(-1, keepdim=True)[0]  # FAULT\nreturn x.tanh()")
    report = check(model, "xnnpack", "fp32", "--reduce", "--fix")
    assert (report.verdict, blamed(report)) == ("error", [("backend", marked(model), "crash")])
    assert report.findings[0].op == "aten.max.dim"
    assert Path("out", report.findings[0].reproducer).read_text().count("torch.ops.") == 1
    assert report.fix.verified


def test_a_missing_kernel_is_found_by_bisection(check, model_file):
    body = """
        x = self.mix(self.stem(x).relu())
        x = torch.special.bessel_j0(x)  # FAULT
        return (x + 1).tanh()
    """
    model = model_file(body)
    (finding,) = check(model, "xnnpack", "fp32").findings
    assert (finding.cause, {source.line for source in finding.source}) == ("crash", marked(model))


def test_when_nothing_helps_it_says_so(check, cli, model_file):
    model = model_file("return x * x  # FAULT", inputs="torch.randn(2, 16) * 900")
    report = check(model, "xnnpack", "fp16", "--fix")
    assert (report.fix.verified, report.fix.recipe, report.fix.attempts) == (False, None, 1)
    out_of_time = cli("fix", "out", "--budget", "0")
    assert (out_of_time.status, "No fix" in out_of_time.out, opdrift.load("out").fix.out_of_time) == (1, True, True)


def test_the_search_needs_few_attempts_in_a_long_model():
    layers = [torch.nn.Tanh() for _ in range(64)]
    layers[40:42] = torch.nn.Sigmoid(), torch.nn.ReLU()
    sample = (torch.ones(2),)
    graph, _ = Recorder().adopt(torch.export.export(torch.nn.Sequential(*layers), sample))
    attempts = []
    search = Search(
        SubgraphSource(graph, sample), lambda s: attempts.append(s) or {"sigmoid", "relu"} <= set(s.ids), Budget(60)
    )
    assert search.near([search.last_needed()]) == ["sigmoid", "relu"]
    assert len(attempts) <= 10


def test_a_recipe_that_yields_no_pte_is_no_verified_fix(check, model_file):
    report = check(model_file(RESIZE), "tosa", "fp32")
    clean = replace(report, findings=(), verdict="clean")

    def searched(**changes):
        log = Log(
            CheckedRecipe(report), lambda r: CheckedRecipe(replace(clean, recipe=r, **changes)), None, shrinks=True
        )
        return search_fix(report, ["forward"], log, Budget(60), lambda own, _: own, lambda *_: None)

    without_pte = searched(no_pte=True)
    assert (without_pte.verified, without_pte.recipe, without_pte.attempts) == (False, None, 1)
    assert searched().verified


def test_a_model_that_never_had_a_pte_gets_its_fix_as_a_partial_one(check, model_file):
    model = model_file(RESIZE.replace("torch.tanh(", "torch.ops.library.no_out_variant("))
    model.write_text(model.read_text().replace("class Model", f"{NO_OUT_VARIANT}\nclass Model"))
    report = check(model, "tosa", "fp32", "--fix")
    assert (report.no_pte, report.fix.after.findings, report.fix.verified) == (True, 0, False)
    assert "incomplete: no .pte could be made" in fix_words.lines(report)[1]


def test_a_finding_in_a_second_method_is_reduced_from_the_bundle(check, cli, model_file):
    shrink = "Model.shrink = lambda self, x: F.interpolate(x, scale_factor=0.8, mode='bilinear')\n"
    check(extended(model_file(HEALTHY), f"{shrink}ModelMethods = {{'shrink': ModelInputs}}\n"), "xnnpack", "fp32")
    assert cli("reduce", "out").status == 0
    assert [finding.nodes[0].method for finding in opdrift.load("out").findings] == ["shrink"]
