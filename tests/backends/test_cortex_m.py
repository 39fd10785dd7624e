"""The target `cortex-m`, on its Python kernels."""

from stories import blamed, extended, marked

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
