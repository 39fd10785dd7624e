"""`opdrift run` and `opdrift.capture()`: lowerings that the user's own code makes."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from modules import IMAGE, RESIZE_OP, Resizing, found, xnnpack_quantizer
from stories import TESTS, blamed, marked
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import opdrift
from opdrift.core import targets
from opdrift.engine.capture import recorder, runtime_hooks, untagging
from opdrift.engine.diagnose import passes
from opdrift.engine.hooks import locate
from opdrift.engine.record import custom_operators, interception

pytestmark = pytest.mark.fault_of("1.6")
SCRIPTS = TESTS / "scripts"
PLANTED = [("backend", marked(SCRIPTS / "small_net.py"), "argument-ignored")]


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_plainly(script, folder):
    environment = os.environ | targets.find("qnn").environment()
    subprocess.run([sys.executable, script, "made"], cwd=folder, env=environment, check=True, capture_output=True)
    return files((folder / "made").rename(folder / f"plain-{len(list(folder.glob('plain-*')))}"))


@pytest.mark.parametrize(
    ("script", "target"),
    [
        ("xnnpack", "xnnpack"),
        ("ethos_u", "ethos-u85-256"),
        pytest.param("qnn", "qnn", marks=pytest.mark.slow),
    ],
)
def test_a_script_makes_its_own_files_and_the_planted_resize_is_found(cli, tmp_path, script, target):
    script = SCRIPTS / f"export_{script}.py"
    assert cli("run", "--out", "out", script, "made").status == 1
    report, made = opdrift.load("out"), files(Path("made").rename("watched"))
    assert blamed(report) == PLANTED
    assert (report.recipe.target, report.recipe.precision, report.scripted) == (target, "int8", True)
    assert (report.coverage.compared, "export" in report.not_checked) == (5, False)
    # Three calibration batches and the example. The XNNPACK script also runs its .pte.
    assert report.samples == 4 + (target == "xnnpack")

    plain = run_plainly(script, tmp_path)
    assert made.keys() == plain.keys()
    if differing := [name for name in plain if plain[name] != made[name]]:
        again = run_plainly(script, tmp_path)
        assert [name for name in differing if again[name] == plain[name]] == []


@pytest.mark.slow
def test_arm_s_own_compiler_runs_as_a_module(cli, model_file):
    from stories import RESIZE

    model, compiler = model_file(RESIZE), "executorch.backends.arm.scripts.aot_arm_compiler"
    result = cli("run", "--json", "-m", compiler, "-m", model, "-t", "ethos-u85-256", "-d", "-q", "-o", "model.pte")
    (report,) = json.loads(result.out)
    assert (result.status, report["recipe"]["target"], Path("model.pte").exists()) == (1, "ethos-u85-256", True)
    assert blamed(opdrift.load("opdrift-out/aot_arm_compiler")) == [("backend", marked(model), "argument-ignored")]


def test_qualcomm_s_wrapper_with_strict_export(cli):
    assert cli("run", "--out", "out", SCRIPTS / "export_qnn.py", "made").status == 1
    report = opdrift.load("out")
    assert (blamed(report), report.recipe.options, report.not_checked) == (PLANTED, {"soc": "SM8550"}, ())


@pytest.mark.slow
def test_a_decoder_with_two_methods_and_a_quantized_cache_on_qnn(cli):
    assert cli("run", "--out", "out", SCRIPTS / "export_qnn_decoder.py", "decoder.pte").status == 1
    report = opdrift.load("out")
    assert (report.recipe.precision, report.coverage.compared) == ("16a4w", report.coverage.operators)
    assert {row.method for row in report.operators} == {"kv_forward", "prefill_forward"}
    # QNN dumps the result of `select` on its input's scale, but the operators that read it are right.
    assert [finding for finding in report.findings if finding.stage != "quantize"] == []
    assert any("select" in note and "set aside" in note for note in report.notes)


def test_a_script_that_fails_after_lowering_is_still_diagnosed(cli):
    Path("export.py").write_text(
        "import sys, torch\nfrom executorch.exir import to_edge\n"
        "to_edge(torch.export.export(torch.nn.Tanh(), (torch.ones(3),))).to_executorch()\n"
        "raise ValueError(sys.argv[1:])\n"
    )
    result = cli("run", "export.py", "--out", "mine")
    assert (result.status, opdrift.load("opdrift-out/export").verdict) == (3, "clean")
    assert "export.py failed" in result.err


@pytest.mark.parametrize("words", [["missing.py"], ["-m", "no_such_module"], []])
def test_what_cannot_be_run_is_refused(cli, words):
    result = cli("run", *words)
    assert (result.status, "no such" in result.err) == (2, True)


def test_a_folder_of_other_files_is_refused_before_the_script_runs(cli):
    Path("export.py").write_text("open('ran', 'w')")
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    assert (cli("run", "--out", "mine", "export.py").status, Path("ran").exists()) == (2, False)


def lowered(program, **settings):
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], **settings).to_executorch()


def exported(factor=2.0, example=IMAGE):
    return torch.export.export(Resizing(factor).eval(), (example,))


def converted(program, quantizer, data=(IMAGE,)):
    prepared = prepare_pt2e(program.module(), quantizer)
    for batch in data:
        prepared(batch)
    return convert_pt2e(prepared)


def test_each_lowering_gets_a_bundle_with_its_own_quantization(tmp_path):
    with opdrift.capture(tmp_path / "out") as reports:
        program = exported()
        modules = [converted(program, xnnpack_quantizer(act_qmin=-n, act_qmax=n - 1)) for n in (2, 128)]
        for module in modules:
            lowered(torch.export.export(module, (IMAGE,)))
        to_edge(exported(0.8)).to_backend(XnnpackPartitioner())
    assert [{finding.stage for finding in report.findings} for report in reports] == [{"quantize"}, set(), {"backend"}]
    assert reports[0].findings[0].source
    assert opdrift.load(tmp_path / "out/lowering-3").not_checked == ("runtime",)


def test_a_goal_decides_the_verdict_of_a_captured_lowering(tmp_path):
    with opdrift.capture(tmp_path, goal={"min_cosine": 0.9999999}) as reports:
        lowered(torch.export.export(converted(exported(), xnnpack_quantizer()), (IMAGE,)))
    assert (reports[0].verdict, reports[0].goal[0].met, reports[0].outputs[0].sqnr_db > 20) == ("diverged", False, True)


def test_a_run_in_another_layout_than_the_export_is_a_finding(tmp_path):
    from executorch.runtime import Runtime

    with opdrift.capture(tmp_path) as reports:
        loaded = Runtime.get().load_program(lowered(exported()).buffer)
        loaded.load_method("forward").execute([IMAGE.contiguous(memory_format=torch.channels_last)])
    (finding,) = reports[0].findings
    assert (finding.stage, finding.cause, finding.module) == ("runtime", "layout", "stem")
    assert "exported contiguous, but the script gives it channels-last" in finding.summary


def test_a_random_example_does_not_count_against_the_calibration(tmp_path):
    with opdrift.capture(tmp_path, max_samples=2) as reports:
        module = converted(exported(example=IMAGE * 100), xnnpack_quantizer(), [IMAGE, -IMAGE, IMAGE / 2])
        lowered(torch.export.export(module, (IMAGE * 100,)))
    assert (reports[0].verdict, reports[0].samples) == ("clean", 3)


def test_several_methods_and_quantized_inputs_and_outputs(tmp_path):
    from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs

    with opdrift.capture(tmp_path) as reports:
        programs = {
            name: torch.export.export(converted(exported(factor), xnnpack_quantizer()), (IMAGE,))
            for name, factor in (("forward", 2.0), ("shrink", 0.8))
        }
        edge = to_edge(programs)
        edge = edge.transform({"forward": [QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])]})
        built = edge.to_backend(XnnpackPartitioner()).to_executorch()
    assert built.exported_program("forward").graph.find_nodes(op="placeholder")[-1].meta["val"].dtype == torch.int8
    (report,) = reports
    assert (found(report), report.findings[0].nodes[0].method) == ([("backend", RESIZE_OP)], "shrink")
    assert (report.outputs[0].method, report.outputs[0].sqnr_db > 25, report.not_checked) == ("forward", True, ())


def test_a_backend_that_cannot_run_here_is_named_as_not_checked(tmp_path):
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    with opdrift.capture(tmp_path) as reports:
        to_edge_transform_and_lower(exported(), partitioner=[VulkanPartitioner()]).to_executorch()
    (report,) = reports
    assert (report.verdict, report.not_checked, report.coverage.compared) == ("clean", ("backend", "runtime"), 0)
    assert any("VulkanBackend (1 partition) was not checked" in note for note in report.notes)
    assert not report.complete


def test_an_unknown_backend_that_the_runtime_has_is_compared_inside_its_delegate(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "for_delegate", lambda name: targets.OTHER)
    with opdrift.capture(tmp_path) as reports:
        lowered(exported(0.8))
    (finding,) = reports[0].findings
    assert [node.id for node in finding.nodes] == ["upsample_bilinear2d"]
    assert (reports[0].coverage.largest_segment, any("boundaries" in note for note in reports[0].notes)) == (1, False)


@pytest.mark.slow
def test_training_for_quantization_is_not_taken_for_training_mode(tmp_path):
    from torchao.quantization.pt2e import move_exported_model_to_eval

    model = runpy.run_path(str(SCRIPTS / "small_net.py"))["SmallNet"]()
    with opdrift.capture(tmp_path) as reports:
        example = (IMAGE[:, :3].clone(),)
        prepared = prepare_qat_pt2e(torch.export.export(model, example).module(), xnnpack_quantizer(is_qat=True))
        prepared(*example).square().mean().backward()
        torch.optim.SGD(prepared.parameters(), lr=0.1).step()
        lowered(torch.export.export(move_exported_model_to_eval(convert_pt2e(prepared)), example))
    assert (blamed(reports[0]), reports[0].not_checked) == (PLANTED, ())


def test_a_saved_program_has_no_tags_and_can_be_lowered_later(tmp_path):
    with opdrift.capture(tmp_path / "out") as reports:
        torch.export.save(exported(0.8), tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
        assert not any(node.meta.get("custom") for node in program.graph.nodes)
        lowered(program)
    assert found(reports[0]) == [("backend", RESIZE_OP)]


def test_a_model_that_is_changed_after_export_is_not_accused(tmp_path):
    with opdrift.capture(tmp_path) as reports:
        lowered(torch.export.export(model := Resizing(2.0).eval(), (IMAGE,)))
        model.factor = 3.0
    assert (reports[0].verdict, reports[0].not_checked, reports[0].complete) == ("clean", (), True)


def test_a_block_without_a_lowering_says_so(tmp_path):
    with pytest.raises(opdrift.BadInput, match="made no lowering"), opdrift.capture(tmp_path):
        exported()


@pytest.mark.parametrize(
    "module",
    [recorder, runtime_hooks, untagging, interception, custom_operators, passes],
    ids=lambda module: module.__name__,
)
def test_every_hooked_name_is_in_this_release(module):
    paths = [
        value for name, value in vars(module).items() if name.isupper() and isinstance(value, str) and ":" in value
    ]
    assert paths
    for path in paths:
        assert callable(getattr(*locate(path))), path


def test_cortex_m_kernels_are_served_by_python(tmp_path):
    from executorch.backends.cortex_m.passes.replace_quant_nodes_pass import ReplaceQuantNodesPass
    from executorch.exir import EdgeCompileConfig

    with opdrift.capture(tmp_path) as reports:
        program = torch.export.export(converted(exported(), xnnpack_quantizer()), (IMAGE,))
        edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
        edge.transform([ReplaceQuantNodesPass()]).to_executorch()
    assert (reports[0].verdict, reports[0].not_checked, reports[0].coverage.compared) == ("clean", (), 3)
    assert reports[0].complete and any("cortex_m::" in note for note in reports[0].notes)


def test_what_partitions_are_given_is_no_sample_of_the_data(tmp_path):
    class Split(torch.nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).cumsum(-1))

    torch.manual_seed(0)
    model, data, example = (
        Split(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).eval(),
        torch.rand(4, 8),
        torch.randn(4, 8) * 9,
    )
    with opdrift.capture(tmp_path) as reports:
        module = converted(torch.export.export(model, (example,)), xnnpack_quantizer(), [data])
        edge = to_edge_transform_and_lower(torch.export.export(module, (example,)), partitioner=[XnnpackPartitioner()])
        edge.exported_program().module()(data)
        edge.to_executorch()
    assert (reports[0].findings, reports[0].samples) == ((), 2)


def test_weights_that_change_after_lowering_refuse_that_lowering_alone(tmp_path):
    with (
        pytest.raises(opdrift.BadInput, match=r"lowering 2 .* changed the weights"),
        opdrift.capture(tmp_path) as reports,
    ):
        lowered(exported())
        to_edge(torch.export.export(model := Resizing(2.0).eval(), (IMAGE,))).to_backend(XnnpackPartitioner())
        model.stem.weight.data.mul_(2)
    assert [report.verdict for report in reports] == ["clean"]

    with opdrift.capture(tmp_path):
        lowered(exported())
    assert (tmp_path / "report.json").exists() and not (tmp_path / "lowering-1").exists()


def test_a_model_made_of_lowered_modules_is_refused_and_the_old_bundle_stays(tmp_path):
    from executorch.exir.backend.backend_api import to_backend

    class Composed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            part = to_edge(torch.export.export(torch.nn.Sigmoid(), (IMAGE,))).exported_program()
            self.part = to_backend("XnnpackBackend", part, [])

        def forward(self, x):
            return self.part(x)[0] * 2

    with opdrift.capture(tmp_path):
        lowered(exported())
    with pytest.raises(opdrift.BadInput, match="lowered before"), opdrift.capture(tmp_path):
        to_edge(torch.export.export(Composed(), (IMAGE,))).to_executorch()
    assert opdrift.load(tmp_path).coverage.compared == 3


def test_a_model_that_exports_otherwise_than_it_runs_is_found_and_left_untouched(tmp_path):
    class TwoFaced(torch.nn.Module):
        def forward(self, x):
            calls.append(1)
            return x.sin() if torch.compiler.is_exporting() else x.cos()

    calls = []
    with opdrift.capture(tmp_path) as reports:
        lowered(torch.export.export(TwoFaced(), (IMAGE,)))
        before = len(calls)
    assert (found(reports[0]), len(calls)) == ([("export", "aten.sin.default")], before)


def test_torchao_s_dynamic_quantization_in_a_script(tmp_path):
    from modules import ROWS, perceptron
    from torchao import quantization as ao

    config = ao.Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=ao.PerGroup(32))
    ao.quantize_(model := perceptron(), config)
    with opdrift.capture(tmp_path) as reports:
        lowered(torch.export.export(model, (ROWS,)))
    assert [(row.op, row.compared) for row in reports[0].operators] == [
        (f"aten.{op}.default", True) for op in ("linear", "relu", "linear")
    ]
    assert reports[0].findings == ()
