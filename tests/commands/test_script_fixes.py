"""A fix is proved in a script's recorded calls. The script itself runs once, and again only under `run --recipe`."""

import json
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.runtime import Runtime
from modules import IMAGE, RESIZE_OP, Resizing, found, xnnpack_quantizer
from stories import JOINED_SCALES, RELEASED, RESIZE, TESTS
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e

import opdrift
from opdrift.core import limits

pytestmark = pytest.mark.fault_of("1.6")

HEAD = """\
import concurrent.futures, fcntl, mmap, multiprocessing, os, pathlib, subprocess, tempfile, torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
from executorch.exir import to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

def ran(step):
    subprocess.run(["sh", "-c", f"echo {step} >> steps.txt"], check=True)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = torch.nn.Conv2d(4, 8, 3, padding=1), torch.nn.Conv2d(8, 4, 1)

    def forward(self, x):
        return self.head(torch.nn.functional.interpolate(self.stem(x), scale_factor=0.8, mode="bilinear"))

torch.manual_seed(0)
data = torch.randn(200, 4, 9, 11)
ran("start")
quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config())
prepared = prepare_pt2e(torch.export.export(Net().eval(), (data[:1],)).module(), quantizer)
"""
EVERY_STYLE = """\
assert not os.path.exists("model.pte")
lock = open("export.lock", "x")
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
for batch in torch.utils.data.DataLoader(data[:100], num_workers=1):
    prepared(batch)
list(threads.map(prepared, data[100:].split(1)))
assert processes.map(abs, [-1]) == [1]
ran("calibrated")
with open("result.txt", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
    mapped[0] += 1
os.truncate("result.txt", os.path.getsize("result.txt") - 1)
program = torch.export.export(convert_pt2e(prepared), (data[:1],))
with folder:
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    pathlib.Path(folder.name, "graph.txt").write_text(str(lowered.exported_program().graph))
    ran("lowered")
    pathlib.Path("model.pte").write_bytes(lowered.to_executorch().buffer)
"""
POOLS = """\
processes, threads = multiprocessing.get_context("fork").Pool(1), concurrent.futures.ThreadPoolExecutor(1)
folder = tempfile.TemporaryDirectory()
"""
PLAIN = """\
prepared(data[:1])
program = torch.export.export(convert_pt2e(prepared), (data[:1],))
built = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
pathlib.Path("model.pte").write_bytes(built.buffer)
"""


def pasteable(printed):
    return shlex.split(next(line for line in printed.splitlines() if "opdrift run " in line).rpartition("opdrift ")[2])


def test_a_script_of_every_style_gets_its_fix_and_runs_once(cli):
    Path("export.py").write_text(HEAD.replace("torch.manual_seed(0)", f"{POOLS}torch.manual_seed(0)") + EVERY_STYLE)
    Path("result.txt").write_text("abc")
    assert cli("run", "--fix", "--out", "out", "export.py").status == 1
    report = opdrift.load("out")
    assert (found(report), report.fix.verified) == ([("backend", RESIZE_OP)], True)
    assert (Path("steps.txt").read_text(), Path("result.txt").read_text()) == ("start\ncalibrated\nlowered\n", "bb")


@pytest.mark.slow
def test_a_bundle_is_reduced_and_fixed_without_its_script_and_the_recipe_fixes_the_script_s_file(cli, monkeypatch):
    Path("export.py").write_text(HEAD + PLAIN)
    assert cli("run", "--min-sqnr", "21", "--out", "out", "export.py", "my data").status == 1
    faulty = Path("model.pte").read_bytes()
    Path("export.py").rename("elsewhere")
    with monkeypatch.context() as stranger:
        stranger.setenv("XDG_STATE_HOME", str(Path("state").resolve()))
        assert "--trust" in cli("fix", "out").err
    assert cli("reduce", "out").status == 0
    fixed = cli("fix", "out")
    assert (fixed.status, Path("steps.txt").read_text()) == (0, "start\n")

    Path("elsewhere").rename("export.py")
    command = pasteable(fixed.out)
    assert command == ["run", "--recipe", "out/recipe.json", "--min-sqnr", "21", "export.py", "my data"]
    assert cli(*command).status == 0
    again = opdrift.load("opdrift-out/export")
    assert again.outputs[0].sqnr_db == pytest.approx(opdrift.load("out").fix.after.sqnr_db, abs=0.01)
    assert faulty != Path("model.pte").read_bytes() == Path("opdrift-out/export/artifacts/model.pte").read_bytes()


def test_an_older_bundle_gives_the_command_to_run(cli):
    shutil.copytree(RELEASED / "bundle", "old")
    report = json.loads(Path("old/report.json").read_text())
    report |= {"model": "export.py", "scripted": True, "files": [*report["files"], "artifacts/command.json"]}
    Path("old/report.json").write_text(json.dumps(report))
    command = {"words": ["export.py", "my data"], "directory": str(Path.cwd()), "most_samples": None, "lowering": 0}
    Path("old/artifacts/command.json").write_text(json.dumps(command))
    Path("export.py").write_text("open('ran', 'w')")
    result = cli("fix", "old", "--trust")
    assert (result.status, Path("ran").exists()) == (2, False)
    assert pasteable(result.err) == ["run", "--fix", "export.py", "my data"]


def lowered(program):
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()


def test_a_recipe_changes_only_its_own_lowering(tmp_path):
    def script():
        torch.manual_seed(0)
        edge = to_edge(torch.export.export(Resizing(0.8).eval(), (IMAGE,)))
        return [bytes(edge.to_backend(XnnpackPartitioner()).to_executorch().buffer) for _ in range(2)]

    with opdrift.capture(tmp_path / "out", fix=True):
        before = script()
    with opdrift.capture(tmp_path / "again", recipe=tmp_path / "out/lowering-2/recipe.json") as reports:
        after = script()
    assert [report.verdict for report in reports] == ["diverged", "clean"]
    assert (after[0] == before[0], after[1] == before[1]) == (True, False)
    outputs = Runtime.get().load_program(after[1]).load_method("forward").execute([IMAGE])
    torch.manual_seed(0)
    torch.testing.assert_close(outputs[0], Resizing(0.8)(IMAGE), atol=1e-4, rtol=1e-4)


def test_each_of_several_lowerings_takes_its_own_recipe(tmp_path):
    def script():
        for factor in (0.8, 2.0, 0.7):
            lowered(torch.export.export(Resizing(factor).eval(), (IMAGE,)))

    with opdrift.capture(tmp_path / "out", fix=True):
        script()
    with opdrift.capture(tmp_path / "again", recipe=sorted(tmp_path.glob("out/*/recipe.json"))) as reports:
        script()
    assert [(each.verdict, len(each.recipe.overrides)) for each in reports] == [
        ("clean", 1),
        ("clean", 0),
        ("clean", 1),
    ]


def test_a_small_edit_that_the_calls_do_not_repeat_is_not_hidden_by_a_large_fault(tmp_path):
    model = nn.Sequential(Resizing(0.8), nn.LeakyReLU(0.01)).eval()
    with opdrift.capture(tmp_path, fix=True) as reports:
        edge = to_edge(torch.export.export(model, (IMAGE,)))
        leaky = next(node for node in edge.exported_program().graph.nodes if "leaky" in str(node.target))
        leaky.args = (leaky.args[0], 0.0)
        edge.exported_program().graph_module.recompile()
        edge.to_backend(XnnpackPartitioner()).to_executorch()
    assert (len(reports[0].findings), reports[0].fix.verified) == (2, False)
    assert "another program" in reports[0].fix.doubt


@pytest.mark.parametrize(
    ("recipe", "says"),
    [
        ({"overrides": [{"node": "tanh", "change": "cpu"}]}, "has no operator 'tanh'"),
        ({"precision": "int8", "quantization": {"equalize": True}}, "did not go through prepare_pt2e"),
        ({"initialize_state": True, "lowering": {"calls": {"lower": 2}, "precision": "fp32"}}, "did not make"),
        ({"target": "tosa", "initialize_state": True}, "the script lowers for xnnpack"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(tmp_path, recipe, says):
    (file := tmp_path / "recipe.json").write_text(json.dumps({"target": "xnnpack", "precision": "fp32", **recipe}))
    with pytest.raises(opdrift.BadInput, match=says), opdrift.capture(tmp_path / "out", recipe=file):
        lowered(torch.export.export(Resizing(2.0).eval(), (IMAGE,)))


def test_a_script_that_trains_gets_a_verified_fix(tmp_path):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq

    torch.manual_seed(0)
    with opdrift.capture(tmp_path, fix=True) as reports:
        quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(is_qat=True))
        graph = quantize_pt2e.prepare_qat_pt2e(torch.export.export(Resizing(0.8), (IMAGE,)).module(), quantizer)
        optimizer = torch.optim.SGD(graph.parameters(), lr=0.003)
        for _ in range(5):
            optimizer.zero_grad()
            graph(IMAGE).square().mean().backward()
            optimizer.step()
        lowered(torch.export.export(move_exported_model_to_eval(quantize_pt2e.convert_pt2e(graph)), (IMAGE,)))
    assert (found(reports[0]), reports[0].fix.verified) == ([("backend", RESIZE_OP)], True)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.scores = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return torch.cat([self.boxes(x) * 300, self.scores(x).sigmoid()], 1)


def joined(calls, edit=lambda prepared: None):
    torch.manual_seed(0)
    prepared = quantize_pt2e.prepare_pt2e(torch.export.export(Joined().eval(), (IMAGE,)).module(), xnnpack_quantizer())
    for call in range(calls):
        prepared(torch.randn_like(IMAGE) * (4 + call / 50))
    edit(prepared)
    lowered(torch.export.export(quantize_pt2e.convert_pt2e(prepared), (IMAGE,)))


@pytest.mark.slow
def test_quantization_is_repeated_on_every_calibration_call(tmp_path, monkeypatch):
    with opdrift.capture(tmp_path / "all", fix=True) as reports:
        joined(200)
    assert (reports[0].findings[0].stage, reports[0].fix.verified) == ("quantize", True)
    monkeypatch.setattr(limits, "MAX_CALIBRATION_BYTES", 10 * IMAGE.nbytes)
    with opdrift.capture(tmp_path / "some", fix=True) as reports:
        joined(200)
    assert (reports[0].fix.verified, "of calibration data" in reports[0].fix.doubt) == (False, True)


def test_a_fix_is_not_verified_where_the_calls_give_another_program_and_the_recipe_then_proves_it(tmp_path):
    def widen(prepared):
        for observer in (each for each in prepared.modules() if hasattr(each, "histogram")):
            observer(observer.max_val.reshape(1).repeat(100_000) * 1.5)

    with opdrift.capture(tmp_path / "out", fix=True) as reports:
        joined(4, widen)
    assert (reports[0].fix.verified, "another program" in reports[0].fix.doubt) == (False, True)
    with opdrift.capture(tmp_path / "again", recipe=tmp_path / "out/recipe.json") as reports:
        joined(4, widen)
    assert reports[0].verdict == "clean"


def fixed_twice(cli, *script):
    """The faulty operators, once the search has verified a fix and the script has passed under it."""
    result = cli("run", "--fix", "--out", "out", *script)
    report = opdrift.load("out")
    assert (result.status, report.fix.verified) == (1, True), report.fix
    assert cli(*pasteable(result.out)).status == 0
    return found(report)


@pytest.mark.slow
def test_a_fix_through_arm_s_compiler(cli, model_file):
    flags = "-m", model_file(RESIZE), "--target", "ethos-u85-256", "--delegate", "--quantize", "-i", "made"
    assert fixed_twice(cli, "-m", "executorch.backends.arm.scripts.aot_arm_compiler", *flags) == [
        ("backend", RESIZE_OP)
    ]


def test_a_fix_through_qualcomm_s_wrapper(cli, model_file):
    Path("export.py").write_text(
        textwrap.dedent(f"""
            from executorch.backends.qualcomm import export_utils
            from {model_file(RESIZE).stem} import ModelInputs, ModelUnderTest
            config = export_utils.QnnConfig(soc_model="SM8650", build_folder="build-x86", compile_only=True)
            export_utils.build_executorch_binary(
                ModelUnderTest, config, "model", [ModelInputs], quant_dtype=export_utils.QuantDtype.use_8a8w
            )
        """)
    )
    assert fixed_twice(cli, "export.py") == [("backend", RESIZE_OP)]


@pytest.mark.slow
def test_more_bits_on_qnn_for_a_model_that_joins_tensors(cli, model_file):
    script = TESTS / "scripts/export_model.py", model_file(JOINED_SCALES), "qnn", "int8"
    assert fixed_twice(cli, *script) == [("quantize", "aten.cat.default")]
    assert opdrift.load("opdrift-out/export_model").cost.operators["16-bit"]
