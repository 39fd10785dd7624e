"""A failure is put where it belongs, what came before it is kept, and no model leaves a trace for the next."""

import errno
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from stories import HEALTHY, blamed, extended, marked

import opdrift
from opdrift.core import isolation
from opdrift.core.job import Job, Settings, Subject
from opdrift.core.recipe import Recipe
from opdrift.driver import pipeline
from opdrift.engine.load import archive

SHARED_WEIGHT = {
    "forward": """
        x = self.stem(x)
        return self.one(self.mix(x)) + self.two(self.mix(x.relu()))  # FAULT
    """,
    "init": """
        self.one, self.two = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.one.running_var.fill_(9)
        self.two.running_var.fill_(0.1)
    """,
}
BROKEN_COMPILER = """
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
XnnpackBackend.preprocess = staticmethod(lambda *_: 1 / 0)
"""


def test_a_crash_keeps_the_findings_of_the_stages_before_it(check, model_file):
    model = extended(model_file(**SHARED_WEIGHT), BROKEN_COMPILER)
    report = check(model, "xnnpack", "int8", "--budget", "0")
    assert (report.verdict, report.findings[0].cause, report.not_checked) == ("error", "crash", ("backend", "runtime"))
    assert blamed(report)[1][:2] == ("prepare", marked(model))


def test_a_backend_that_fails_on_everything_gets_no_operator_blamed(check, model_file):
    check(model_file(HEALTHY, name="warming"), "xnnpack", "fp32")
    (finding,) = check(
        extended(model_file("return torch.erf(self.stem(x))"), BROKEN_COMPILER), "xnnpack", "fp32"
    ).findings
    assert (finding.cause, finding.op) == ("crash", None)


@pytest.mark.fault_of("1.6")
def test_a_crash_that_no_operator_causes_is_put_on_none(check, model_file):
    unused = "torch.ones(2, 3, 4).permute(2, 0, 1).to(torch.float8_e4m3fnuz)"
    model = model_file("return x.relu()", arguments="x, y", inputs=f"torch.ones(4), {unused}")
    assert [(finding.cause, finding.op) for finding in check(model, "xnnpack", "fp32").findings] == [("crash", None)]


def test_a_program_that_does_not_fit_on_the_disk_raises_and_leaves_no_file(tmp_path):
    program, file = torch.export.export(torch.nn.Linear(256, 256), (torch.ones(256),)), tmp_path / "model.pt2"

    def save():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            archive.save(program, file)
        except OSError as error:
            return error.errno

    assert (isolation.isolated(save, 100), file.exists()) == (errno.EFBIG, False)


@pytest.mark.parametrize("forward", ["return torch.positive(x)", "return torch.cartesian_prod(x)"])
def test_an_operator_that_decomposes_to_nothing_is_clean(check, model_file, forward):
    assert check(model_file(forward, inputs="torch.randn(3)"), "xnnpack", "fp32").verdict == "clean"


def test_a_scalar_inside_a_partition_does_not_end_the_watching(check, model_file):
    report = check(model_file("return x - torch.tanh(x)", inputs="torch.tensor(0.7)"), "xnnpack", "fp32")
    assert (report.verdict, report.coverage.compared) == ("clean", 2)
    assert not any("boundaries" in note for note in report.notes)


@pytest.mark.fault_of("1.6")
def test_a_value_in_an_unusual_layout_does_not_end_the_check(check, model_file):
    report = check(model_file("return torch.nonzero(x)", inputs="torch.randn(5, 5).relu()"), "xnnpack", "fp32")
    assert [(finding.stage, finding.op) for finding in report.findings] == [("runtime", "aten.nonzero.default")]


def test_a_crash_is_located_without_lowering_the_whole_model_again(model_file, tmp_path):
    model = model_file(
        "x = self.mix(self.stem(x).relu())\nx = F.adaptive_max_pool2d(x, 3)  # FAULT\nreturn x.sigmoid()"
    )
    steps = []
    job = Job(Subject(model), Settings(Recipe("xnnpack", "fp32")))
    report = pipeline.check(job, tmp_path / "out", lambda stage, doing: steps.append(doing))
    assert blamed(report) == [("backend", marked(model), "crash")]
    assert [step for step in steps if "the failure" in step] == ["looking for the failure in 1 operator(s)"]


def test_a_memory_limit_stops_the_work_and_keeps_the_earlier_bundle(cli, check, model_file):
    check(model_file(HEALTHY), "xnnpack", "fp32", "--max-memory", "6GiB")
    hungry = extended(
        model_file(HEALTHY, name="hungry"), "import time\nheld = torch.ones(400_000_000)\ntime.sleep(60)\n"
    )
    result = cli("check", hungry, "--target", "xnnpack", "--out", "out", "--max-memory", "1.5GB")
    assert (result.status, opdrift.load("out").verdict) == (2, "clean")
    assert "more than the 1.5 GB of --max-memory" in result.err
    assert "8 is no size" in cli("check", hungry, "--target", "xnnpack", "--max-memory", "8").err


def test_searches_side_by_side_keep_their_order_and_outlast_a_lost_fork():
    parent = os.getpid()
    searches = [lambda: os.getpid() == parent, lambda: os.getpid() == parent or os._exit(1), lambda: "last"]
    assert isolation.together(searches, 2) == [False, True, "last"]


def test_a_failure_in_opdrifts_own_code_blames_no_operator(cli, model_file):
    slip = "from opdrift.backends.arm import reference_model\nreference_model.math = None\n"
    result = cli("check", extended(model_file(HEALTHY), slip), "--target", "tosa", "--out", "out")
    assert (result.status, blamed(opdrift.load("out"))) == (3, [("backend", set(), "internal")])
    assert "opdrift itself failed" in result.out
    assert "Please report it" in result.out


def test_a_failure_of_export_is_put_on_its_line(check, model_file):
    model = model_file("x = self.stem(x)\nif x.sum() > 0:  # FAULT\n    x = -x\nreturn x")
    assert blamed(check(model, "xnnpack", "fp32")) == [("export", marked(model), "crash")]


def test_a_crash_that_needs_several_operators_names_the_one_in_the_message_first(check, model_file):
    forward = """
        joined = torch.cat([self.stem(x), x], 1)  # FAULT
        copy = joined.clone()
        copy[:, ::2] = copy[:, ::2].sigmoid()
        return copy, joined
    """
    model = model_file(forward)
    (finding,) = check(model, "xnnpack", "fp32").findings
    assert (finding.cause, {finding.source[0].line}) == ("crash", marked(model))
    assert not any("on its own" in sentence for sentence in finding.evidence)


def test_each_model_of_a_call_has_its_own_modules_settings_and_directory(cli, model_file, tmp_path):
    bodies = {"first": "return x", "second": "return torch.nn.functional.interpolate(x, None, 0.8, 'bilinear')"}
    for name, body in bodies.items():
        (folder := tmp_path / "code" / name).mkdir(parents=True)
        (folder / "layer.py").write_text(f"import torch\ndef apply(x):\n    {body}\n")
        prelude = (
            f"import os, sys\nsys.path.insert(0, {str(folder)!r})\nimport layer\n"
            "assert 'LEFT' not in os.environ and not torch.are_deterministic_algorithms_enabled()\n"
            f"os.environ['LEFT'] = '1'\ntorch.use_deterministic_algorithms(True)\nos.chdir({str(folder)!r})\n"
        )
        extended(model_file("return layer.apply(self.stem(x))", name=name), prelude)
    np.save("samples.npy", np.random.default_rng(0).normal(size=(2, 1, 4, 9, 11)))
    result = cli("check", "first.py", "second.py", "--target", "xnnpack", "--inputs", "samples.npy", "--out", "out")
    reports = [opdrift.load(Path("out", name)) for name in ("first", "second")]
    assert [(report.verdict, report.samples) for report in reports] == [("clean", 2), ("diverged", 2)], result.err


def test_a_check_that_fails_only_when_watched_compares_the_boundaries(check, model_file):
    shy = """
from opdrift.backends.arm.backend import TosaBackend
def opened(self, partition, watched, original=TosaBackend.open):
    return 1 / 0 if watched and partition.interior else original(self, partition, False)
TosaBackend.open = opened
"""
    report = check(extended(model_file(HEALTHY), shy), "tosa", "fp32")
    assert report.verdict == "clean"
    assert "only partition boundaries were compared" in report.notes[-1]
