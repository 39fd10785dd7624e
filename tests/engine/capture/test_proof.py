"""`capture()` holds the shipped files against the model as the user wrote it, through all of the user's calls."""

import shutil

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from stories import slow
from torch import nn
from torchao import quantization
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantize_pt2e

import opdrift
from opdrift.core import words


@pytest.fixture
def captured(tmp_path):
    def run(script, **arguments):
        torch.manual_seed(0)
        with opdrift.capture(tmp_path / "out", **arguments) as reports:
            script()
        (report,) = reports
        return report

    return run


def built(models, example, passes=None, delegate=False, **config):
    programs = {name: torch.export.export(model.eval(), example) for name, model in models.items()}
    edge = to_edge_transform_and_lower(programs, passes, [XnnpackPartitioner()] if delegate else None)
    return edge.to_executorch(ExecutorchBackendConfig(**config))


def is_proven(report):
    return (report.verdict, report.complete, report.findings) == ("clean", True, ())


class Saturating(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        if op == ops.edge.aten.relu.default:
            op, args = ops.edge.aten.hardtanh.default, (*args, 0.0, 50.0)
        return super().call_operator(op, args, kwargs, meta)


def twenty_calls(passes):
    program = built({"forward": nn.Sequential(nn.Linear(6, 6), nn.ReLU())}, (torch.randn(2, 6),), passes)
    method = Runtime.get().load_program(program.buffer).load_method("forward")
    for call in range(20):
        method.execute([torch.randn(2, 6) * (500 if call == 17 else 1)])


def test_a_late_call_is_judged(captured):
    (finding,) = captured(lambda: twenty_calls([Saturating()])).findings
    assert (finding.op, finding.sample) == ("aten.relu.default", 17)


def test_calls_that_were_left_out_are_a_gap(captured):
    report = captured(lambda: twenty_calls(None), max_samples=5)
    assert (report.verdict, [gap.reason for gap in report.missing]) == (
        "clean",
        ["15 later calls of the .pte went unjudged"],
    )


def test_a_lowering_without_a_pte_proves_nothing(captured):
    example, partitioners = (torch.randn(4),), [XnnpackPartitioner()]
    report = captured(lambda: to_edge_transform_and_lower(torch.export.export(nn.Tanh(), example), None, partitioners))
    assert (report.verdict, report.complete) == ("clean", False)
    assert "to_executorch" in report.missing[0].way_out


class Adding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(5))

    def forward(self, x):
        self.total.add_(x)
        return x * 2


class Reading(nn.Module):
    def __init__(self, adding):
        super().__init__()
        self.register_buffer("total", adding.total)

    def forward(self, x):
        self.total.mul_(0.5)
        return self.total + x


@pytest.mark.parametrize("shared", [True, False])
def test_one_method_must_see_what_another_wrote(captured, shared):
    adding, planning = Adding(), MemoryPlanningPass(share_mutable_buffers=shared)
    models, config = {"add": adding, "read": Reading(adding)}, {"emit_mutable_buffer_names": True}
    report = captured(lambda: built(models, (torch.randn(5),), memory_planning_pass=planning, **config))
    if shared:
        assert is_proven(report)
    else:
        assert {(each.nodes[0].method, each.cause) for each in report.findings} == {("read", "state")}


@pytest.mark.parametrize("names", [("head", "other"), ("head", "head")])
def test_the_weights_of_every_ptd_are_loaded(captured, names):
    def script():
        models = {method: nn.Sequential() for method in ("first", "second")}
        for model, name in zip(models.values(), names, strict=True):
            model.add_module(name, nn.Linear(6, 6))
        built(models, (torch.randn(2, 6),), external_constants=lambda node: "biases" if "bias" in node.name else "rest")

    report = captured(script)
    if len(set(names)) == 2:
        assert is_proven(report) and "runtime" not in report.not_checked
    else:
        assert {finding.cause for finding in report.findings} == {"weights"}


def normed(eps):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8, eps=eps), nn.ReLU())
    model[0].weight.data *= 0.02
    for _ in range(200):
        model(torch.randn(4, 3, 8, 8))
    return model


@pytest.mark.parametrize("eps", [slow(1e-5), 1e-3])
@pytest.mark.parametrize("trains", [True, False])
def test_training_and_the_switch_to_eval_are_charged_with_what_they_change(captured, eps, trains):
    def script():
        example = (torch.randn(4, 3, 8, 8),)
        graph = torch.export.export(normed(eps), example).module()
        if trains:
            quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(True, is_qat=True))
            graph = quantize_pt2e.prepare_qat_pt2e(graph, quantizer)
            for _ in range(8):
                graph(torch.randn(4, 3, 8, 8))
            graph = quantize_pt2e.convert_pt2e(graph)
        program = torch.export.export(pt2e.move_exported_model_to_eval(graph), example)
        to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()

    report = captured(script)
    if eps == 1e-5:
        assert is_proven(report)
    else:
        assert report.verdict == "diverged" and "eps" in " ".join(
            (report.findings[0].summary, *report.findings[0].evidence)
        )


@pytest.mark.parametrize("outliers", [False, True])
def test_quantize_is_a_finding_only_where_a_layer_loses_more_than_its_bits_explain(captured, outliers):
    def script():
        model, example = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3))), torch.randn(4, 64)
        if outliers:
            model[0].weight.data[:, 5], example[:, 5] = 9.0, 0
        config = quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, quantization.PerGroup(64))
        quantization.quantize_(model, config)
        built({"forward": model}, (example,), delegate=True)

    report = captured(script)
    if outliers:
        assert [(finding.stage, finding.module) for finding in report.findings] == [("quantize", "0")]
    else:
        assert is_proven(report) and 12 < report.outputs[0].sqnr_db < 22


def test_a_part_of_a_quantized_model_is_still_compared_with_its_float_layers(captured):
    def script():
        model, example = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)), torch.randn(4, 64)
        model[0].weight.data[:, 5], example[:, 5] = 40.0, 0
        config = quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, quantization.PerGroup(64))
        quantization.quantize_(model, config)
        built({"forward": nn.Sequential(nn.Tanh(), model[0])}, (example,), delegate=True)

    assert [(finding.stage, finding.module) for finding in captured(script).findings] == [("quantize", "1")]


@pytest.mark.parametrize(
    ("places", "verdicts"),
    [
        ((("a", "0.pte"), ("a", "1.pte")), ["diverged", "clean"]),
        ((("a", "0.pte"), ("b", "1.pte")), ["clean", "clean"]),
        ((("a", "0.pte"), ("a", "0.pte")), ["clean", "clean"]),
    ],
    ids=["one overwrites the other's weights", "a folder each", "the second replaces the first"],
)
def test_the_ptd_that_counts_is_the_one_left_on_disk(tmp_path, places, verdicts):
    example = torch.randn(2, 6)
    with opdrift.capture(tmp_path / "out") as reports:
        for name, file in places:
            (folder := tmp_path / name).mkdir(exist_ok=True)
            program = built({"forward": nn.Linear(6, 6)}, (example,), external_constants=True)
            (folder / file).write_bytes(program.buffer)
            program.write_tensor_data_to_file(folder)
            loaded = Runtime.get().load_program(folder / file, data_path=next(folder.glob("*.ptd")))
            loaded.load_method("forward").execute([example])
    assert [report.verdict for report in reports] == verdicts


@pytest.mark.parametrize(
    ("story", "outcomes"),
    [
        ("weights apart", ["diverged", "clean"]),
        ("moved", ["diverged", "clean"]),
        ("copied", ["clean", "clean"]),
        ("stale", ["clean", "diverged"]),
        ("forgotten", ["incomplete", "incomplete"]),
    ],
)
def test_each_pte_on_disk_needs_its_own_weights_there(tmp_path, story, outcomes):
    (folder := tmp_path / "made").mkdir()
    (weights := tmp_path / "weights" if story == "weights apart" else folder).mkdir(exist_ok=True)
    with opdrift.capture(tmp_path / "out") as reports:
        for number in range(2):
            program = built({"forward": nn.Linear(6, 6)}, (torch.randn(2, 6),), external_constants=True)
            (folder / f"{number}.pte").write_bytes(program.buffer)
            if story != "forgotten" and (story, number) != ("stale", 1):
                program.write_tensor_data_to_file(weights)
            if story == "copied":
                shutil.copy(next(folder.glob("_*.ptd")), folder / f"{number}.ptd")
        if story == "moved":
            folder.rename(tmp_path / "release")
    assert [words.outcome(report.verdict, report.complete) for report in reports] == outcomes


def test_a_delay_line_is_followed_beyond_the_script_s_two_calls(captured):
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.older = nn.Buffer(torch.zeros(6)), nn.Buffer(torch.zeros(6))

        def forward(self, x):
            result = x + self.older
            self.older.copy_(self.last * 0.5)
            self.last.add_(x)
            return result

    def script():
        program = built({"forward": Delay()}, (torch.randn(6),))
        method = Runtime.get().load_program(program.buffer).load_method("forward")
        for _ in range(2):
            method.execute([torch.randn(6)])

    report = captured(script)
    assert (report.samples, report.added_calls) == (5, 3)


@pytest.mark.parametrize("holder", ["two names", "a bare weight"])
def test_a_quantized_layer_that_is_held_in_another_way_is_never_clean(captured, holder):
    class Holder(nn.Module):
        def __init__(self, layer):
            super().__init__()
            if holder == "two names":
                self.first = self.second = layer
            else:
                self.weight = layer.weight

        def forward(self, x):
            return self.second(x) if holder == "two names" else nn.functional.linear(x, self.weight)

    def script():
        model, example = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64)), torch.randn(4, 64)
        model[0].weight.data[:, 5], example[:, 5] = 30.0, 0
        config = quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, quantization.PerGroup(32))
        quantization.quantize_(model, config)
        built({"forward": Holder(model[0])}, (example,), delegate=True)

    report = captured(script)
    assert words.outcome(report.verdict, report.complete) == ("diverged" if holder == "two names" else "incomplete")


def test_a_stale_ptd_that_the_script_loads_is_found(captured, tmp_path):
    example = torch.randn(2, 6)
    built({"forward": nn.Linear(6, 6)}, (example,), external_constants=True).write_tensor_data_to_file(tmp_path)

    def script():
        program = built({"forward": nn.Linear(6, 6)}, (example,), external_constants=True)
        loaded = Runtime.get().load_program(program.buffer, data_path=next(tmp_path.glob("*.ptd")))
        loaded.load_method("forward").execute([example])

    assert {finding.cause for finding in captured(script).findings} == {"weights"}


def test_float_weights_that_are_gone_are_a_gap(captured):
    def script():
        model, example = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), (torch.randn(4, 8),)
        quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config())
        prepared = quantize_pt2e.prepare_pt2e(torch.export.export(model, example).module(), quantizer)
        prepared(*example)
        converted = quantize_pt2e.convert_pt2e(prepared)
        model[0].weight.data.mul_(3)
        program = torch.export.export(converted, example)
        to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()

    report = captured(script)
    assert (report.findings, report.complete) == ((), False)
    assert "changed the float weights" in report.missing[0].reason
