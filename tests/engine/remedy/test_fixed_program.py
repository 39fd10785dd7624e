"""A fix ends in the program that was proved, at an honest price, and says what else was tried."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.runtime import Runtime
from safetensors.torch import load_file
from stories import RESIZE
from torch import nn
from torchao.quantization.pt2e import quantize_pt2e

import opdrift
from opdrift.engine.graph import metrics

MIRROR = {
    "forward": "x = self.stem(x)\nreturn (x + x.flip(3)).relu()  # FAULT",
    "inputs": "torch.randn(1, 4, 5, 6).contiguous(memory_format=torch.channels_last)",
}
GROUPED = {"forward": "return self.up(x)  # FAULT", "init": "self.up = nn.ConvTranspose2d(4, 6, 3, 2, groups=2)"}
WITH_A_PTD = """
import pathlib, torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from {} import ModelInputs, ModelUnderTest

module = torch.export.export(ModelUnderTest, ModelInputs).module()
delegate_external_constants_pass_unlifted(module=module, gen_tag_fn=lambda _: "weights")
program = torch.export.export(module, ModelInputs)
built = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
pathlib.Path("model.pte").write_bytes(built.buffer)
built.write_tensor_data_to_file(".")
"""


def sqnr_in_plain_executorch(file, order=torch.contiguous_format):
    sample = load_file("out/tensors/sample-0.safetensors")
    program = Runtime.get().load_program(Path(file).read_bytes())
    (output,) = program.load_method("forward").execute([sample["input.0"].contiguous(memory_format=order)])
    return metrics.sqnr(sample["output.0.pytorch"], output)


def test_fixed_pte_is_the_program_that_was_proved(check, cli, model_file):
    fix = check(model_file(RESIZE), "xnnpack", "fp32", "--fix").fix
    assert Path("out/fixed.pte").stat().st_size == fix.after.size_bytes
    assert sqnr_in_plain_executorch("out/artifacts/model.pte") < 20
    assert sqnr_in_plain_executorch("out/fixed.pte") == pytest.approx(fix.after.sqnr_db, abs=0.1)
    assert "The program that was proved is fixed.pte" in cli("show", "out").out
    assert cli("pack", "out", "--redact", "--out", "shared.zip").status == 0
    assert "fixed.pte" not in opdrift.load("shared.zip").files


def test_a_kernel_that_misreads_channels_last_gets_contiguous_tensors(check, model_file):
    fix = check(model_file(**MIRROR), "xnnpack", "fp32", "--fix").fix
    assert (fix.verified, fix.recipe.nodes("contiguous")) == (True, {"flip"})
    assert sqnr_in_plain_executorch("out/fixed.pte", torch.channels_last) > 100


def test_a_layer_that_the_quantizer_fails_on_is_left_in_float(check, model_file):
    fix = check(model_file(**GROUPED), "tosa", "int8", "--fix").fix
    assert (fix.verified, fix.recipe.nodes("float")) == (True, {"conv_transpose2d"})


def test_work_that_moves_to_the_cpu_stands_beside_the_cycles(check, cli, model_file):
    fix = check(model_file(RESIZE), "ethos-u85-256", "int8", "--fix").fix
    assert fix.after.cpu_work >= fix.before.cpu_work + 8 * 7 * 8
    work = f"{fix.before.cpu_work:,} -> {fix.after.cpu_work:,}"
    assert f"They leave out the work on the CPU: multiply-accumulates and elements written {work}." in " ".join(
        cli("show", "out").out.split()
    )


def test_without_a_fix_each_attempt_says_why_it_failed_and_no_file_is_left(check, cli, model_file):
    check(model_file("return torch.rsub(self.stem(x), 1, alpha=3)  # FAULT"), "tosa", "int8")
    said = " ".join(cli("fix", "out").out.split())
    assert said.startswith("NOT FIXED") and "in float. It leaves 1 finding, first prepare, aten.rsub" in said
    assert not Path("out/fixed.pte").exists()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 16)
        self.register_buffer("total", torch.zeros(4, 16))

    def forward(self, x):
        self.total.copy_(self.total + self.first(x))
        return self.last(self.total)


def exported_by_a_script(model):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
    from executorch.exir import to_edge_transform_and_lower

    samples = torch.tensor(np.random.default_rng(0).normal(size=(6, 4, 16))).float()
    quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(is_per_channel=True))
    model.total.zero_()
    with torch.no_grad():
        prepared = quantize_pt2e.prepare_pt2e(torch.export.export(model, (samples[0],)).module(), quantizer)
        for sample in samples:
            prepared(sample)
        total = (converted := quantize_pt2e.convert_pt2e(prepared)).total.clone()
    program = torch.export.export(converted, (samples[0],))
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer, total


def recipe_file(tmp_path, **fields):
    (file := tmp_path / "recipe.json").write_text(json.dumps({"target": "xnnpack", "precision": "int8", **fields}))
    return file


def test_apply_recipe_holds_for_its_block_and_leaves_the_buffers_as_calibration_did(tmp_path):
    model = Counting().eval()
    plain, total = exported_by_a_script(model)
    with opdrift.apply_recipe(recipe_file(tmp_path, quantization={"gptq": True, "bias_correction": True})):
        fixed, after = exported_by_a_script(model)
    assert fixed != plain and torch.equal(total, after)
    assert exported_by_a_script(model)[0] == plain


def test_apply_recipe_changes_only_the_lowering_that_the_recipe_is_for(tmp_path):
    model, second = Counting().eval(), {"calls": {"prepare": 2, "lower": 2, "emit": 2}, "precision": "int8"}
    plain = exported_by_a_script(model)[0]
    with opdrift.apply_recipe(recipe_file(tmp_path, rules=[{"change": "float", "module": "last"}], lowering=second)):
        assert [exported_by_a_script(model)[0] == plain for _ in range(3)] == [True, False, True]


def test_apply_recipe_refuses_the_recipe_of_another_model(tmp_path):
    file = recipe_file(tmp_path, overrides=[{"node": "conv2d", "change": "float"}])
    with pytest.raises(opdrift.BadInput, match="conv2d"), opdrift.apply_recipe(file):
        exported_by_a_script(Counting().eval())


def test_apply_recipe_refuses_another_backend_and_a_recipe_that_meets_no_lowering(tmp_path):
    other = recipe_file(tmp_path, target="tosa", overrides=[{"node": "linear", "change": "cpu"}])
    with pytest.raises(opdrift.BadInput, match="another backend"), opdrift.apply_recipe(other):
        exported_by_a_script(Counting().eval())
    later = recipe_file(
        tmp_path, quantization={"gptq": True}, lowering={"calls": {"prepare": 2, "lower": 2}, "precision": "int8"}
    )
    with pytest.raises(opdrift.BadInput, match="was not applied"), opdrift.apply_recipe(later):
        exported_by_a_script(Counting().eval())


def prepared_layer(rows):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq

    quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(is_per_channel=True))
    torch.manual_seed(0)
    return quantize_pt2e.prepare_pt2e(
        torch.export.export(nn.Sequential(nn.Linear(64, 8)).eval(), (rows,)).module(), quantizer
    )


def test_apply_recipe_follows_each_prepared_graph_and_its_copies(tmp_path):
    rows = (torch.randn(32, 1) + torch.randn(32, 64) / 8).requires_grad_() * 1

    def results():
        first, second = prepared_layer(rows.detach()), prepared_layer(rows.detach())
        first(rows.detach()), second(rows)
        modules = first, copy.deepcopy(second), second
        return [quantize_pt2e.convert_pt2e(module)(rows.detach()) for module in modules]

    plain, lowering = results(), {"calls": {"prepare": 2}, "precision": "int8"}
    with opdrift.apply_recipe(recipe_file(tmp_path, quantization={"gptq": True}, lowering=lowering)):
        assert list(map(torch.equal, results(), plain)) == [True, False, False]


def test_apply_recipe_refuses_calibration_that_it_cannot_see(tmp_path):
    file, rows = recipe_file(tmp_path, quantization={"equalize": True}), torch.randn(4, 64)
    with pytest.raises(opdrift.BadInput, match="forward"), opdrift.apply_recipe(file):
        (prepared := prepared_layer(rows)).forward(rows)
        quantize_pt2e.convert_pt2e(prepared)


@pytest.mark.slow
def test_weights_that_a_script_keeps_in_a_ptd_lie_beside_fixed_pte(cli, model_file):
    Path("export.py").write_text(WITH_A_PTD.format(model_file(RESIZE).stem))
    cli("run", "--fix", "--out", "out", "export.py")
    report = opdrift.load("out")
    assert report.fix.verified and {"fixed.pte", "weights.ptd"} <= set(report.files)
    assert cli("run", "--recipe", "out/recipe.json", "--out", "again", "export.py").status == 0
    assert all(
        Path("out", own).read_bytes() == Path(name).read_bytes()
        for own, name in (("fixed.pte", "model.pte"), ("weights.ptd", "weights.ptd"))
    )


def test_a_fix_that_leaves_a_measure_collapsed_or_unmeasured_is_incomplete(cli, model_file):
    ties = "self.head = nn.Linear(16, 10)\nself.head.weight.data *= 0.002\nself.head.bias.data[:] = 5"
    body = 'y = F.interpolate(self.stem(x), scale_factor=1.5, mode="bilinear")  # FAULT\n'
    model = model_file(f"{body}return self.head(x.flatten(1)[:, :16]), y", init=ties, inputs="torch.randn(1, 4, 9, 11)")
    np.save("samples.npy", np.random.default_rng(0).standard_normal((16, 1, 4, 9, 11), np.float32))
    flags = "--inputs", "samples.npy", "--top-k", 1, "--target", "xnnpack", "--precision", "int8"
    cli("check", model, *flags, "--fix", "--out", "out")
    (gap,) = opdrift.load("out").fix.missing
    assert "agreement is only" in gap.reason
    assert (run := cli("fix", "out")).status == 4 and "not measured again" in run.out
    assert cli("check", model, *flags, "--recipe", "out/recipe.json", "--out", "again").status == 4
    assert (run := cli("fix", "again", "--max-size", "1MB", "--budget", 1)).status == 4 and "INCOMPLETE" in run.out
