"""The target without a delegate."""

from pathlib import Path

from stories import HEALTHY, blamed, marked

UNSHUFFLE = "return F.pixel_unshuffle(x, 2)  # FAULT"
CHANNELS_LAST = "torch.randn(1, 4, 8, 12).contiguous(memory_format=torch.channels_last)"


def test_a_healthy_model_is_compared_whole_on_the_cpu_kernels(check, model_file):
    report = check(model_file(HEALTHY), "portable", "fp32", "--strict")
    assert (report.verdict, report.partitions, report.coverage.compared, report.notes) == ("clean", 0, 5, ())


def test_a_wrong_cpu_kernel_is_found_and_reduced(check, model_file):
    model = model_file(UNSHUFFLE, inputs=CHANNELS_LAST)
    report = check(model, "portable", "fp32", "--reduce", "--fix")
    assert [finding[:2] for finding in blamed(report)] == [("runtime", marked(model))]
    assert "Partitioner" not in Path("out", report.findings[0].reproducer).read_text()
    assert (report.fix.verified, {each.change for each in report.fix.recipe.overrides}) == (True, {"contiguous"})
