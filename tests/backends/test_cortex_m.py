"""The target `cortex-m`, on its Python kernels."""

from stories import blamed, extended, marked

import opdrift

CHANNELS_LAST = "torch.randn(1, 4, 9, 11).to(memory_format=torch.channels_last)"
RESIDUAL = """
    x = self.stem(x).relu()
    y = self.wide(self.mix(x))
    x = x + y  # FAULT
    return F.avg_pool2d(x, 2)
"""
WIDE = "self.wide = nn.Conv2d(8, 8, 3, padding=2, dilation=2)"
SHIFTED_ZERO_POINT = """
from executorch.backends.cortex_m.passes.aten_to_cortex_m_pass import AtenToCortexMPass
def planted(self, module, usual=AtenToCortexMPass.call):
    result = usual(self, module)
    for node in result.graph_module.graph.nodes:
        if "quantized_add" in str(node.target):
            node.update_arg(1, node.args[1] + 30)
    result.graph_module.recompile()
    return result
AtenToCortexMPass.call = planted
"""
EXPORTING = """
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.exir import to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
prepared = prepare_pt2e(torch.export.export(ModelUnderTest, ModelInputs).module(check_guards=False), CortexMQuantizer())
prepared(*ModelInputs)
program = torch.export.export(convert_pt2e(prepared), ModelInputs)
edge = to_edge_transform_and_lower(program, compile_config=cortex_m_edge_compile_config())
edge.transform(CortexMPassManager()).to_executorch()
"""


def test_a_healthy_cnn_is_clean_and_the_report_says_what_ran(check, model_file):
    report = check(model_file(RESIDUAL, init=WIDE, inputs=CHANNELS_LAST), "cortex-m", "int8")
    assert (report.verdict, report.complete, report.coverage.compared) == ("clean", True, 6)
    notes = " ".join(report.notes)
    assert "no cortex_m kernels, so Python ran that" in notes and "stay in float" not in notes


def test_convolutions_that_stay_in_float_are_named_and_not_blamed(check, model_file):
    report = check(
        model_file("return self.stem(x) * self.other(x)", init="self.other = nn.Conv2d(4, 8, 1)"), "cortex-m", "int8"
    )
    assert (report.verdict, report.complete) == ("clean", True)
    assert any(note.startswith("2 of 2 convolutions stay in float") for note in report.notes)


def test_a_planted_fault_is_located_and_fixed(check, model_file):
    model = extended(model_file(RESIDUAL, init=WIDE, inputs=CHANNELS_LAST), SHIFTED_ZERO_POINT)
    report = check(model, "cortex-m", "int8", "--fix")
    assert ([each[:2] for each in blamed(report)], report.fix.verified) == ([("backend", marked(model))], True)


def test_its_quantizer_drops_the_alpha_of_a_subtraction(check, model_file):
    model = model_file("x = self.stem(x)\nx = torch.rsub(x, 1.5, alpha=2)  # FAULT\nreturn self.mix(x)")
    report = check(model, "cortex-m", "int8", "--reduce")
    assert (blamed(report), bool(report.findings[0].reproducer)) == (
        [("prepare", marked(model), "argument-ignored")],
        True,
    )


def test_a_cpu_kernel_misreads_its_channels_last_tensors(check, model_file):
    model = model_file("x = self.stem(x).relu()\nx = x.flip(3)  # FAULT\nreturn self.mix(x)", inputs=CHANNELS_LAST)
    report = check(model, "cortex-m", "int8", "--reduce", "--fix")
    assert blamed(report) == [("runtime", marked(model), "layout")]
    assert (bool(report.findings[0].reproducer), report.fix.verified) == (True, True)


def test_a_script_is_known_by_its_kernels_and_a_crash_by_the_kernel_that_fails(cli, model_file):
    body = """
        wide = F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear")
        both = torch.cat([x.relu(), wide], 1)  # FAULT
        rows = both.flatten(2).transpose(1, 2)
        return torch.bmm(rows.transpose(1, 2), rows)
    """
    model = extended(model_file(body, inputs="torch.randn(1, 3, 8, 8)"), EXPORTING)
    assert cli("run", "--fix", "--out", "out", model).status == 3
    report = opdrift.load("out")
    lines = blamed(report)[0][1]
    assert (report.recipe.target, marked(model) <= lines, max(lines) == max(marked(model))) == ("cortex-m", True, True)
    assert report.fix.verified
