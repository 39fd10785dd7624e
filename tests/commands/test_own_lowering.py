"""Experiments with the user's own quantizer, passes and partitioners: faulty passes, crashes and remedies."""

import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass, PassResult
from modules import IMAGE, RESIZE_OP, Resizing, found, xnnpack_quantizer
from pasting import pasted
from stories import TESTS, slow
from torch import nn

import opdrift
from opdrift.core import targets

pytestmark = pytest.mark.fault_of("1.6")
SCRIPT = TESTS / "scripts/export_own.py"
LEAKY = "aten.leaky_relu.default"


def line_of(comment):
    return next(number for number, line in enumerate(SCRIPT.read_text().splitlines(), 1) if line.endswith(comment))


def files(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def reproduced(bundle, finding, tmp_path):
    """The reproducer's text, once it has failed in a process that cannot import opdrift."""
    (blocked := tmp_path / "blocked").mkdir(exist_ok=True)
    (blocked / "opdrift.py").write_text("raise ImportError")
    script = Path(bundle, finding.reproducer or finding.no_reproducer)
    run = subprocess.run([sys.executable, script], env=os.environ | {"PYTHONPATH": str(blocked)}, capture_output=True)
    assert run.returncode == 1
    assert (b"FAULT" if finding.cause != "crash" else finding.summary.rpartition(": ")[2].encode()) in run.stderr
    return script.read_text()


@pytest.mark.parametrize(
    ("backend", "place", "stage"),
    [
        ("xnnpack", "edge", "backend"),
        slow("qnn", "quantized", "backend"),
        slow("xnnpack", "float", "prepare"),
        slow("xnnpack", "quantized", "backend"),
        slow("ethos-u55", "float", "prepare"),
        slow("ethos-u55", "quantized", "backend"),
        slow("ethos-u55", "edge", "backend"),
        slow("qnn", "float", "prepare"),
    ],
)
def test_a_faulty_pass_gets_its_line_its_class_and_a_reproducer(cli, tmp_path, backend, place, stage):
    result = cli("run", "--reduce", "--fix", "--out", "out", SCRIPT, backend, place, "made")
    (finding,) = (report := opdrift.load("out")).findings
    assert (result.status, finding.stage, finding.faulty_pass) == (1, stage, "Tighten")
    assert [source.line for source in finding.source] == [line_of("the pass's line")]
    assert (finding.pass_source.file, finding.pass_source.line) == (str(SCRIPT), line_of("the pass's class"))
    assert (report.fix.attempts, "Mend that pass" in result.out) == (0, True)
    assert "CHEAP_LIMIT = 0.5\nclass Tighten(" in reproduced("out", finding, tmp_path)


@pytest.mark.parametrize("backend", ["ethos-u55", "xnnpack", "qnn"])
@pytest.mark.slow
def test_a_fix_is_proved_in_the_script_and_makes_a_second_run_clean(cli, backend):
    assert cli("run", "--fix", "--out", "out", SCRIPT, backend, "backend", "made").status == 1
    report = opdrift.load("out")
    wrong = "aten.celu.default" if backend == "ethos-u55" else RESIZE_OP
    assert (found(report), report.fix.verified) == ([("backend", wrong)], True)
    made = {path: content for path, (content, _) in files("made").items()}
    assert max(when for _, when in files("made").values()) == Path("made/model.pte").stat().st_mtime_ns
    plain = [sys.executable, SCRIPT, backend, "backend", "made"]
    subprocess.run(plain, check=True, capture_output=True, env=os.environ | targets.find("qnn").environment())
    # Two plain runs already give different files on QNN.
    differing = [path.name for path, (content, _) in files("made").items() if made[path] != content]
    assert differing == [] or (backend, differing) == ("qnn", ["model.pte"])

    Path("fixed.py").write_text(pasted(SCRIPT.read_text(), report.fix.snippet))
    assert cli("run", "--out", "again", "fixed.py", backend, "backend", "made").status == 0
    worst = min(output.sqnr_db for output in opdrift.load("again").outputs)
    assert worst == pytest.approx(report.fix.after.sqnr_db, abs=1)


SHORT = """
import pathlib, shutil, torch, torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge
from executorch.exir.pass_base import ExportPass
{definitions}
class Net(torch.nn.Module):
    def forward(self, x):
        x = {operation}  # line
        return x.sigmoid() * 2
log = open("log.txt", "a")
edge = to_edge(torch.export.export(Net(), (torch.arange(396.0).reshape(1, 4, 9, 11).sin(),)))
print("exported", file=log, flush=True)
lowered = edge.transform([{passes}]).to_backend(XnnpackPartitioner())
pathlib.Path("graph.txt").write_text(str(lowered.exported_program().graph))
pathlib.Path("model.pte").write_bytes(lowered.to_executorch().buffer)
"""


def short_script(operation, definitions="", passes=""):
    text = SHORT.format(operation=operation, definitions=textwrap.dedent(definitions), passes=passes)
    Path("export.py").write_text(text)
    return next(number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# line"))


def test_a_lowering_that_kills_the_script_is_located(cli):
    dying = """
        import os
        class Dying(ExportPass):
            def call_operator(self, op, *rest):
                return os.abort() if "tanh" in op.__name__ else super().call_operator(op, *rest)
    """
    line = short_script("x.relu().tanh()", dying, "Dying()")
    assert cli("run", "--out", "out", "export.py").status == 3
    (finding,) = opdrift.load("out").findings
    assert (finding.cause, finding.op, finding.source[0].line) == ("crash", "aten.tanh.default", line)


def test_operators_that_the_script_itself_defines(cli):
    definitions = """
        GAIN = 3
        @torch.library.custom_op("mine::scaled", mutates_args=())
        def scaled(x: torch.Tensor) -> torch.Tensor:
            return x * GAIN
        scaled.register_fake(torch.empty_like)
        library = torch.library.Library("mine", "FRAGMENT")
        library.define("shifted(Tensor x) -> Tensor")
        library.impl("shifted", lambda x: x + GAIN, "CompositeExplicitAutograd")
        for name in ("scaled", "shifted"):
            library.define(f"{name}.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
    """
    line = short_script(
        'F.interpolate(torch.ops.mine.shifted(scaled(x)), scale_factor=0.8, mode="bilinear")', definitions
    )
    assert cli("run", "--out", "out", "export.py").status == 1
    report = opdrift.load("out")
    assert (found(report), report.findings[0].source[0].line) == ([("backend", RESIZE_OP)], line)
    assert [row.op for row in report.operators if row.compared][:2] == ["mine.scaled.default", "mine.shifted.default"]


class Halving(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        leaks = op == exir_ops.edge.aten.leaky_relu.default
        return super().call_operator(op, (args[0], 0.5) if leaks else args, kwargs, meta)


def leaky():
    torch.manual_seed(0)
    return torch.export.export(nn.Sequential(nn.Conv2d(4, 4, 1), nn.LeakyReLU(0.1), nn.Tanh()).eval(), (IMAGE,))


def lowered(program, *passes, **settings):
    return to_edge_transform_and_lower(program, list(passes), [XnnpackPartitioner(**settings)]).to_executorch()


def test_a_pass_that_is_a_function_is_named_and_its_bundle_can_be_reduced_later(cli, tmp_path):
    def halve(module):
        for node in (node for node in module.graph.nodes if "leaky" in str(node.target)):
            node.args = (node.args[0], 0.5)
        return PassResult(module, True)

    with opdrift.capture("out") as reports:
        lowered(leaky(), halve)
    assert (found(reports[0]), reports[0].findings[0].faulty_pass) == ([("backend", LEAKY)], "halve")
    assert reports[0].findings[0].pass_source.text == "def halve(module):"
    assert cli("reduce", "out").status == 0
    assert "Mend that pass" in cli("fix", "out").out


def test_a_pass_that_raises_is_located_with_a_reproducer_and_the_exception_goes_on(tmp_path):
    class Raising(ExportPass):
        def __init__(self):
            super().__init__()
            self.table = torch.zeros(1 << 19)

        def call_operator(self, op, *rest):
            if "leaky" in op.__name__ and self.table.numel():
                raise ValueError("cannot take this slope")
            return super().call_operator(op, *rest)

    with pytest.raises(Exception, match="Raising"), opdrift.capture(tmp_path / "out", reduce=True) as reports:
        lowered(leaky(), Raising())
    (finding,) = reports[0].findings
    assert (reports[0].verdict, finding.op, finding.cause, finding.faulty_pass) == ("error", LEAKY, "crash", "Raising")
    assert "class Raising(" in reproduced(tmp_path / "out", finding, tmp_path)


def test_a_failure_that_the_script_catches_is_no_finding(tmp_path):
    with opdrift.capture(tmp_path) as reports:
        with pytest.raises(Exception, match="lambda"):
            lowered(leaky(), lambda module: 1 / 0)
        lowered(leaky())
    assert [report.verdict for report in reports] == ["clean"]


def test_a_crash_in_the_backend_is_located_and_fixed_in_the_block(tmp_path):
    class Peak(nn.Module):
        def forward(self, x):
            return x.sigmoid().max(-1, keepdim=True)[0].tanh()

    with pytest.raises(Exception), opdrift.capture(tmp_path, fix=True) as reports:  # noqa: B017
        lowered(torch.export.export(Peak(), (IMAGE,)))
    assert (reports[0].findings[0].op, reports[0].fix.verified) == ("aten.max.dim", True)


def test_a_healthy_pass_is_not_blamed_for_the_backend_and_every_method_is_reduced(tmp_path):
    programs = {name: torch.export.export(Resizing(n).eval(), (IMAGE,)) for name, n in (("a", 2.0), ("b", 0.8))}
    with opdrift.capture(tmp_path, reduce=True) as reports:
        to_edge_transform_and_lower(programs, {"b": [Halving()]}, {name: [XnnpackPartitioner()] for name in programs})
    (finding,) = reports[0].findings
    assert (finding.op, finding.nodes[0].method, finding.faulty_pass) == (RESIZE_OP, "b", None)
    assert "Halving" not in (tmp_path / finding.reproducer).read_text()


def test_a_fault_of_the_script_s_configuration_is_reproduced_with_its_own_objects(tmp_path):
    with opdrift.capture(tmp_path / "out", reduce=True) as reports:
        to_edge(leaky()).to_executorch(ExecutorchBackendConfig(passes=[Halving()]))
    (finding,) = reports[0].findings
    assert (finding.stage, finding.op, reports[0].recipe.target) == ("runtime", LEAKY, "portable")
    assert "pickle.load" in reproduced(tmp_path / "out", finding, tmp_path)


def test_settings_that_cannot_be_copied_are_said_to_be_missing_from_the_experiments(tmp_path):
    rewriter = Halving()
    rewriter.lock = threading.Lock()
    with opdrift.capture(tmp_path) as reports:
        lowered(leaky(), rewriter)
    (finding,) = reports[0].findings
    assert (finding.op, finding.faulty_pass, "target's defaults" in finding.evidence[-1]) == (LEAKY, None, True)
    assert any("cannot be copied" in note for note in reports[0].notes)


@pytest.mark.slow
def test_a_quantizer_given_to_check_keeps_its_settings_for_a_module_in_the_experiments(tmp_path):
    from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import get_symmetric_quantization_config

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(11, 11) for _ in range(3))).eval()
    quantizer = xnnpack_quantizer().set_module_name("2", get_symmetric_quantization_config(act_qmin=-2, act_qmax=1))
    out = tmp_path / "out"
    report = opdrift.check(model, (IMAGE,), target="xnnpack", quantizer=quantizer, reduce=True, fix=True, out=out)
    assert ({finding.stage for finding in report.findings}, report.fix.verified) == ({"quantize"}, True)
    assert {each.node for each in report.fix.recipe.overrides} <= {"linear_2"}
    assert 'settings["quantizer"]' in reproduced(out, report.findings[0], tmp_path)


def test_check_takes_a_custom_operator_of_the_caller_s_along():
    @torch.library.custom_op("callers::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    class Doubling(Resizing):
        def forward(self, x):
            return super().forward(doubled(x))

    doubled.register_fake(torch.empty_like)
    report = opdrift.check(Doubling().eval(), (IMAGE,), target="tosa", precision="fp32")
    assert (found(report), report.coverage.compared) == ([("backend", RESIZE_OP)], 4)
