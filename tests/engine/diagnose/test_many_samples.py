"""Beyond 16 samples, all outputs are judged and some samples are watched."""

import random

import numpy as np
import pytest
import torch
from stories import HEALTHY, RESIZE, blamed, extended, marked
from torch import nn

import opdrift
from opdrift.engine.diagnose.selection import Summary, chosen

RARE_OVERFLOW = """
    inverse = 1 / x[:, :1]
    square = inverse * inverse  # FAULT
    return x * inverse * torch.rsqrt(square + 1)
"""
OTHER_WHEN_EXPORTED = """
    if torch.compiler.is_exporting():
        x = torch.where(x[:, :1] == 0.125, -x, x)  # FAULT
    return x * 2
"""
FAILING_SIMULATOR = """
import os, tosa_reference_model
def run(graph, arrays, real=tosa_reference_model.run):
    return {} if any((array == 0.125).any() for array in arrays) else real(graph, arrays)
tosa_reference_model.run = run
"""
COUNTING = """
    if not torch.compiler.is_exporting():
        with open({log!r}, "a") as log:
            log.write(".")
"""


def rows(count):
    """The first column is far from zero."""
    samples = np.random.default_rng(0).standard_normal((count, 2, 16)).astype("float32")
    samples[:, :, 0] = np.abs(samples[:, :, 0]) + 0.5
    return samples


def images(count):
    return np.random.default_rng(0).standard_normal((count, 1, 4, 9, 11)).astype("float32") * 4


@pytest.mark.parametrize(("target", "precision"), [("xnnpack", "int8"), ("tosa", "int8"), ("qnn", "fp16")])
def test_all_outputs_give_the_figures_that_watching_all_gives(check, cli, model_file, target, precision):
    model = model_file(HEALTHY)
    np.save("samples.npy", images(40))
    whole = check(model, target, precision, "--inputs", "samples.npy", "--verify")
    outputs = {name: dict(tensors) for name, tensors in whole.tensors.items()}
    some = check(model, target, precision, "--inputs", "samples.npy")
    assert (whole.samples, whole.unwatched) == (40, 0) and some.samples == 40 and 20 <= some.unwatched <= 24
    assert (some.verdict, some.complete, some.watching, some.data) == ("clean", True, "unchanged", whole.data)
    assert some.outputs[0].worst_sample == whole.outputs[0].worst_sample
    assert some.outputs[0].sqnr_db == pytest.approx(whole.outputs[0].sqnr_db, abs=0.02)
    assert outputs.keys() == set(some.tensors)
    for name, tensors in outputs.items():
        np.testing.assert_array_equal(tensors["output.0.target"], some.tensors[name]["output.0.target"])
        np.testing.assert_allclose(tensors["output.0.pytorch"], some.tensors[name]["output.0.pytorch"], atol=1e-5)
    shown = cli("show", "out").out
    assert f"{precision}, {40 - some.unwatched} samples." in shown and "outputs of all 40 samples" in shown


def test_sixteen_samples_are_all_watched(check, model_file):
    np.save("samples.npy", images(16))
    report = check(model_file(HEALTHY), "xnnpack", "fp32", "--inputs", "samples.npy")
    assert (report.samples, report.unwatched) == (16, 0)


@pytest.mark.parametrize("place", [0, 311, 499])
def test_a_fault_of_one_sample_in_500_is_located(check, model_file, place):
    model, samples = model_file(RARE_OVERFLOW, inputs="torch.rand(2, 16) + 1"), rows(500)
    samples[place, 0, 0] = 0.002
    np.save("samples.npy", samples)
    report = check(model, "xnnpack", "fp16", "--inputs", "samples.npy")
    assert blamed(report) == [("backend", marked(model), "overflow")]
    assert (report.samples, report.findings[0].sample) == (500, place) and report.unwatched > 450


def test_a_goal_that_is_met_does_not_hide_a_rare_fault(check, model_file):
    model, samples = model_file(RARE_OVERFLOW, inputs="torch.rand(2, 16) + 1"), rows(200)
    samples[77, 0, 0] = 0.002
    np.save("samples.npy", samples)
    report = check(model, "xnnpack", "fp16", "--inputs", "samples.npy", "--min-agreement", "0.9")
    assert report.goal[0].met and blamed(report) == [("backend", marked(model), "overflow")]


def test_an_export_that_differs_on_one_sample_is_charged_to_the_export(check, model_file):
    model, samples = model_file(OTHER_WHEN_EXPORTED, inputs="torch.rand(2, 16)"), rows(100)
    samples[60, 1, 0] = 0.125
    np.save("samples.npy", samples)
    report = check(model, "xnnpack", "fp32", "--inputs", "samples.npy")
    assert blamed(report) == [("export", marked(model), None)] and report.findings[0].sample == 60
    assert report.samples == 100


class OtherWhenExported(nn.Module):
    def forward(self, x):
        if torch.compiler.is_exporting():
            x = torch.where(x[:, :1] == 0.125, -x, x)
        return x * 2


def test_so_it_is_from_python():
    samples = torch.from_numpy(rows(100))
    arguments = {"target": "xnnpack", "precision": "fp32", "samples": samples.unbind()}
    clean = opdrift.check(OtherWhenExported(), (torch.rand(2, 16),), **arguments)
    assert (clean.verdict, clean.samples) == ("clean", 100) and clean.unwatched
    samples[60, 1, 0] = 0.125
    (finding,) = opdrift.check(OtherWhenExported(), (torch.rand(2, 16),), **arguments).findings
    assert (finding.stage, finding.sample) == ("export", 60) and "torch.where" in finding.source[0].text


def test_a_module_that_changes_itself_late_is_compared_on_every_call(check, model_file):
    body = """
        if not torch.compiler.is_exporting() and x[0, 0] == 0.125:
            self.gain = 1.01
        return x * self.gain
    """
    model, samples = model_file(body, init="self.gain = 1.0", inputs="torch.rand(2, 16)"), rows(60)
    samples[59, 0, 0] = 0.125
    np.save("samples.npy", samples)
    assert [each.stage for each in check(model, "xnnpack", "int8", "--inputs", "samples.npy").findings] == ["export"]


def test_the_one_sample_in_another_branch_or_shape_is_watched(check, model_file, tmp_path):
    body = "return torch.cond(x[0, 0] > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))"
    model = model_file(body, inputs="torch.rand(2, 16)")
    extended(model, 'ModelDynamicShapes = ({0: torch.export.Dim("n", max=8)},)')
    samples = [torch.from_numpy(each) for each in rows(60)]
    samples[20][0, 0], samples[40] = -0.1, samples[40].repeat(2, 1)
    torch.save(samples, "samples.pt")
    report = check(model, "portable", "fp32", "--inputs", "samples.pt")
    assert (report.verdict, report.complete, report.samples) == ("clean", True, 60) and report.unwatched
    assert not any("another branch" in note for note in report.notes)


@pytest.mark.parametrize("failure", ["os.abort()", "1 / 0"])
def test_a_crash_on_one_sample_names_that_sample_and_its_line(check, model_file, failure):
    model, samples = model_file("y = x * 2  # FAULT\nreturn y.tanh()", inputs="torch.rand(2, 16)"), rows(50)
    samples[33, 0, 0] = 0.125
    np.save("samples.npy", samples)
    report = check(extended(model, FAILING_SIMULATOR.format(failure)), "tosa", "fp32", "--inputs", "samples.npy")
    assert blamed(report) == [("backend", marked(model), "crash")] and report.findings[0].sample == 33


def test_the_module_runs_once_for_a_check_and_its_search(check, model_file, tmp_path):
    model = model_file(COUNTING.format(log=str(log := tmp_path / "calls")) + RESIZE)
    np.save("samples.npy", images(200))
    report = check(model, "xnnpack", "fp32", "--inputs", "samples.npy", "--fix")
    assert report.fix.verified and 200 < len(log.read_text()) < 250


def test_and_once_for_the_targets_of_a_sweep(cli, model_file, tmp_path):
    model = model_file(COUNTING.format(log=str(log := tmp_path / "calls")) + HEALTHY)
    np.save("samples.npy", images(200))
    flags = ("--targets", "xnnpack,portable,tosa", "--precisions", "fp32", "--inputs", "samples.npy", "--out", "out")
    assert cli("sweep", model, *flags).status == 0
    assert 200 < len(log.read_text()) < 250


def test_a_long_check_shows_how_far_it_is_and_what_it_has_found(cli, model_file, monkeypatch):
    monkeypatch.setattr("opdrift.commands.output.BEAT_SECONDS", 0.01)
    monkeypatch.setattr("opdrift.commands.output.FOUND_SECONDS", 0.001)
    model = model_file('__import__("time").sleep(0.05)' + RESIZE.replace("\n    ", "\n"))
    np.save("samples.npy", images(60))
    result = cli("check", model, "--target", "xnnpack", "--precision", "fp32", "--inputs", "samples.npy", "--json")
    assert " of 60 samples, about " in result.err and " s left" in result.err
    found = [line for line in result.err.splitlines() if "found so far" in line]
    assert "In sample 0, output 0 keeps" in found[0] and f"model.py:{min(marked(model))}" in found[1]


def summaries(generator, count):
    def one(index):
        qualities = generator.gauss(30, 1), generator.gauss(20, 1)
        extremes = generator.choice([2.5, 2.6]), generator.random()
        return Summary(index, generator.randbytes(8), (generator.choice([4, 8]),), frozenset(), extremes, qualities)

    return [one(index) for index in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_has_what_is_rare_and_does_not_depend_on_the_order(seed):
    generator = random.Random(seed)
    samples = summaries(generator, generator.randrange(17, 300))
    rare = {
        0: {"qualities": (12, 20)},
        1: {"qualities": (18, 20)},
        2: {"qualities": (30, 5)},
        3: {"form": (16,)},
        4: {"branches": frozenset([1])},
        5: {"extremes": (90, 0.5)},
        6: {"extremes": (2.5, 90)},
    }
    samples[:7] = [Summary(**vars(samples[index]) | own) for index, own in rare.items()]
    found = chosen(samples, {7}, at_least=0)
    assert set(range(8)) <= found and len(found) <= 14
    generator.shuffle(samples)
    assert chosen(samples, {7}, at_least=0) == found
    assert len(chosen(samples, {7}, at_least=16)) == 16


@pytest.mark.parametrize("order", [1, -1])
def test_a_channel_that_only_several_samples_show_as_lost_is_found_in_any_order(check, model_file, order):
    init = "self.head = nn.Linear(16, 12)\nself.head.weight.data[3] *= 0.002\nself.head.bias.data[3] = 0"
    model = model_file("return self.head(x)", init=init, inputs="torch.randn(1, 16)")
    np.save("calibration.npy", samples := rows(100)[:, :1])
    np.save("samples.npy", samples[::order])
    report = check(model, "xnnpack", "int8", "--inputs", "samples.npy", "--calibration", "calibration.npy")
    assert [each.stage for each in report.findings] == ["quantize"]
    assert "Index 3 of the last axis" in report.findings[0].evidence[0]


def test_an_operand_of_a_concatenation_that_is_lost_in_one_sample_is_found(check, model_file):
    body = "return torch.cat([x[:, :12] + 1, x[:, 12:].abs()], 1)"
    samples = np.random.default_rng(0).uniform(0.5, 1, (100, 2, 16)).astype("float32")
    np.save("samples.npy", samples)
    arguments = model_file(body, inputs="torch.rand(2, 16)"), "xnnpack", "int8", "--inputs", "samples.npy"
    assert check(*arguments).verdict == "clean"
    samples[71, :, 12:] *= 0.015
    np.save("samples.npy", samples)
    assert [(each.stage, each.sample) for each in check(*arguments).findings] == [("quantize", 71)]


def test_a_sample_that_pytorch_rejects_is_not_charged_to_the_target(cli, model_file):
    model = model_file("return self.table(x)", init="self.table = nn.Embedding(9, 4)", inputs="torch.tensor([1, 2])")
    tokens = np.random.default_rng(0).integers(0, 9, (50, 2))
    tokens[37, 1] = 9
    np.save("samples.npy", tokens)
    run = cli("check", model, "--target", "xnnpack", "--inputs", "samples.npy")
    assert run.status == 2 and "sample 37" in run.err


def test_an_output_that_only_the_model_has_is_charged_to_the_export(check, model_file):
    body = "return (x, x * 2) if not torch.compiler.is_exporting() and x[0, 0] == 0.125 else (x * 2,)"
    samples = rows(40)
    samples[25, 0, 0] = 0.125
    np.save("samples.npy", samples)
    report = check(model_file(body, inputs="torch.rand(2, 16)"), "xnnpack", "fp32", "--inputs", "samples.npy")
    assert [(each.stage, each.sample) for each in report.findings] == [("export", 25)]
