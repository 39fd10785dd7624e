"""Every command goes through one pipeline, with the same settings."""

import json
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from stories import HEALTHY, RELEASED, RESIZE, RUNNING_SUM, blamed, extended, marked

import opdrift
from opdrift.bundle import redaction
from opdrift.core import worker

SECOND_METHOD = """
Model.head = lambda self, y: self.mix(y).relu()
ModelMethods = {"head": (torch.randn(1, 8, 5, 5),)}
"""
# A kernel whose result changes from call to call, as one with a data race does. No recipe can cure it.
RACING = """
import itertools
calls = itertools.count()
if not hasattr(torch.ops.racing, "add"):
    @torch.library.custom_op("racing::add", mutates_args=())
    def racing(x: torch.Tensor) -> torch.Tensor:
        return x + 1e-6 * next(calls)
    racing.register_fake(torch.empty_like)
"""
# Stands for a vendor's compiler that hangs on a small graph: only an experiment's input is named `x_...`.
HANGING = """
import time
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
def preprocess(program, specs, original=XnnpackBackend.preprocess):
    time.sleep(600 * any(name.startswith("x_") for name in program.graph_signature.user_inputs))
    return original(program, specs)
XnnpackBackend.preprocess = staticmethod(preprocess)
"""


@pytest.mark.parametrize(("target", "precision"), [("xnnpack", "fp32"), ("xnnpack", "int8"), ("ethos-u55-128", "int8")])
def test_compile_puts_every_method_into_the_pte(cli, model_file, target, precision):
    model = extended(model_file(HEALTHY), SECOND_METHOD)
    assert cli("compile", model, "--target", target, "--precision", precision, "-o", "m.pte", "-i", "parts").status == 0
    methods = json.loads(cli("show", "m.pte", "--json").out)["methods"]
    assert {method["name"]: len(method["backends"]) > 0 for method in methods} == {"forward": True, "head": True}
    assert {"head-model_exported_program.pt2", "model_exported_program.pt2"} <= {
        p.name for p in Path("parts").iterdir()
    }
    for method in ("forward", "head") if target == "xnnpack" else ():
        assert cli("compare", model, "--pte", "m.pte", "--method", method, "--out", method).status == 0


def test_compile_takes_the_recipe_and_the_data_of_forward_and_names_what_the_other_method_lacks(cli, model_file):
    model = extended(model_file(RESIZE), SECOND_METHOD)
    overrides = [{"node": "upsample_bilinear2d", "change": "cpu"}]
    Path("recipe.json").write_text(json.dumps({"target": "xnnpack", "precision": "int8", "overrides": overrides}))
    np.save("data.npy", np.ones((2, 1, 4, 9, 11), "float32"))
    result = cli("compile", model, "--recipe", "recipe.json", "--calibration", "data.npy", "-o", "m.pte")
    assert (result.status, "has no folder head" in result.out) == (0, True), result.err


def test_compile_says_that_methods_do_not_share_a_buffer(cli, model_file):
    peek = "Model.peek = lambda self, y: self.seen + y\nModelMethods = {'peek': (torch.ones(1),)}\n"
    result = cli("compile", extended(model_file(**RUNNING_SUM), peek), "--target", "xnnpack", "-o", "m.pte")
    assert "own copy of the buffer seen, so peek does not see what forward writes" in result.out


def test_arms_own_command_line_compiles_only_forward(cli, model_file):
    result = cli("compile", "-m", extended(model_file(HEALTHY), SECOND_METHOD), "-t", "TOSA-1.0+FP", "-d")
    assert (result.status, "Only `forward` is in it, and not head" in result.out) == (0, True)


def test_a_runner_that_never_ran_makes_no_report_a_devices(cli, model_file):
    broken = "\nimport executorch.exir as e\ne.EdgeProgramManager.to_executorch = lambda *a, **k: e.no_such_name\n"
    model = extended(model_file(HEALTHY), broken)
    try:
        assert (
            cli("compare", model, "--target", "xnnpack", "--runner", "true {pte} {output_dir}", "--out", "out").status
            == 3
        )
    finally:
        worker.stop()  # it keeps the model's patch
    assert not opdrift.load("out").on_device


def test_a_dump_says_which_methods_it_leaves_out(cli, model_file):
    result = cli("dump", extended(model_file(HEALTHY), SECOND_METHOD), "--target", "xnnpack")
    assert "Only `forward` is in it, and not head" in result.out


def test_fix_on_a_bundle_repeats_the_checks_settings(cli, model_file, monkeypatch, tmp_path):
    from opdrift.driver import pipeline

    flags = ("--repeat", "3", "--verify", "--sequence", "--modules", "stem,mix", "--min-sqnr", "25")
    jobs, call = [], pipeline.call
    monkeypatch.setattr(pipeline, "call", lambda work, job, *a, **k: jobs.append(job) or call(work, job, *a, **k))
    assert cli("check", model_file(RESIZE), "--target", "xnnpack", "--out", "out", *flags).status == 1
    cli("fix", "out", "--budget", "0")
    checked, fixed = jobs
    assert fixed.settings == checked.settings
    assert (fixed.settings.repeat, fixed.settings.modules) == (3, ("stem", "mix"))


def test_no_change_fixes_a_result_that_varies(check, cli, model_file):
    model = model_file("return self.mix(torch.ops.racing.add(self.stem(x)))  # FAULT")
    model.write_text(model.read_text().replace("class Model", f"{RACING}\nclass Model"))
    assert [finding.cause for finding in check(model, "tosa", "fp32", "--repeat", "2").findings] == ["nondeterministic"]
    assert cli("fix", "out").status == 1
    fix = opdrift.load("out").fix
    assert (fix.attempts > 0, fix.recipe) == (True, None)


def test_an_experiment_that_hangs_is_given_up_within_the_timeout(cli, model_file):
    model = extended(model_file(RESIZE.replace("x = self.stem(x)", "x = x.repeat(1, 2, 1, 1).cumsum(1)")), HANGING)
    assert cli("check", model, "--target", "xnnpack", "--timeout", "40", "--out", "out").status == 1
    report = opdrift.load("out")
    assert blamed(report) == [("backend", marked(model), "argument-ignored")]
    assert "could not be lowered on its own" in report.findings[0].evidence[-1]


def test_redaction_keeps_every_field_but_those_that_it_means_to_drop():
    whole = replace(opdrift.load(RELEASED / "bundle"), on_device=True)
    kept, _ = redaction.redacted(whole, {})
    assert (kept.on_device, kept.settings) == (True, whole.settings)
    listed = {*redaction._KEPT[type(whole)].split(), *redaction._WRITTEN_ANEW[type(whole)]}
    assert {field.name for field in fields(whole)} - listed == {"listing", "files", "token_change", "command", "data"}


def test_reducing_again_drops_the_old_reason(check, cli, model_file):
    report = check(model_file(RESIZE), "xnnpack", "fp32", "--reduce", "--budget", "0")
    assert report.findings[0].no_reproducer == "time ran out"
    assert "No reproducer for finding 1: time ran out." in report.notes
    assert cli("reduce", "out").status == 0
    report = opdrift.load("out")
    assert (report.findings[0].no_reproducer, [note for note in report.notes if "reproducer" in note]) == (None, [])
