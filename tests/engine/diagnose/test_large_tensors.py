"""Large tensors are judged in pieces and freed early, with the same results."""

import math

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from opdrift.core.job import Settings
from opdrift.core.recipe import Recipe
from opdrift.engine.diagnose.case import Case
from opdrift.engine.diagnose.ladder import Ladder
from opdrift.engine.execute import host, trace
from opdrift.engine.execute.host import HostExecutor
from opdrift.engine.graph import metrics, spilling, weights
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.protocol import backend_for
from opdrift.engine.record import snapshot
from opdrift.engine.record.recorder import Recorder


@pytest.mark.parametrize("spoiled", [None, math.nan, math.inf])
def test_pieces_give_the_figures_of_the_whole(spoiled):
    generator = torch.Generator().manual_seed(0)
    expected = torch.randn(700, 1000, generator=generator, dtype=torch.float64).t()
    actual = (expected + 1e-3 * torch.randn(1000, 700, generator=generator)).float()
    actual[-1, -1] += 0.5
    error = (expected - actual).abs()
    worst = float((error / (expected.abs() + expected.abs().mean())).max())
    sqnr = 10 * math.log10(expected.square().sum() / error.square().sum())
    if spoiled is not None:
        actual[-1, 0] = spoiled
    found = metrics.distance(expected, actual)
    if spoiled is None:
        assert (found.error, found.sqnr_db) == (pytest.approx(worst, rel=1e-3), pytest.approx(sqnr, abs=0.01))
    else:
        assert (found.error, found.sqnr_db < 0) == (None, True)


class Model(nn.Module):
    def __init__(self, lost_state):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 4)
        self.register_buffer("total", torch.ones(4) if lost_state else None)

    def forward(self, x):
        x = self.last(self.norm(self.first(x)).erf())
        return x if self.total is None else x + self.total.add_(1)


def climbed(model, **settings):
    backend, sample = backend_for(Recipe("xnnpack", "fp32")), (torch.randn(8, 64),)
    with Recorder([backend.watch]) as recorder:
        program = torch.export.export(model, sample)
        to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
    return Ladder.of_samples(
        Case(*recorder.recordings, HostExecutor.of(backend), [sample] * 2, Settings(backend.recipe, **settings))
    )


@pytest.fixture
def all_is_large(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(host, "_COSTLY", 0)
    monkeypatch.setattr(trace, "_LARGE", -1_000_000)


@pytest.mark.parametrize("verify", [False, True])
def test_the_kernels_of_a_large_model_are_compared_one_by_one_on_request(all_is_large, verify):
    ladder = climbed(Model(lost_state=False), verify=verify)
    assert (ladder.faults(), len(ladder.backend.replay.outcomes) >= 4) == ([], True)
    assert (any("only by the outputs" in note for note in ladder.session.notes()), ladder.session.watching.state) == (
        (False, "unchanged") if verify else (True, "not-checked")
    )


def test_a_runtime_fault_of_a_large_model_is_located(all_is_large):
    assert [(fault.stage, fault.cause) for fault in climbed(Model(lost_state=True)).faults()] == [("runtime", "state")]


@pytest.fixture
def all_spills(monkeypatch):
    monkeypatch.setattr(spilling, "_SMALLEST", 1)
    monkeypatch.setattr(spilling, "_FILE_BYTES", 10_000)
    monkeypatch.setattr(spilling, "store", spilling.SpillStore())
    spilling.store.most_bytes = 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
def test_a_spilled_tensor_keeps_its_values_and_layout(all_spills, dtype):
    tensors = [(torch.randn(2, 9, 7, 5) * 9).to(dtype).permute(order) for order in ((0, 1, 2, 3), (0, 3, 1, 2))] * 3
    spilled = list(spilling.store.releasing(map(spilling.store.kept, tensors)))
    for before, after in zip(tensors, spilled, strict=True):
        assert (after.data_ptr() != before.data_ptr(), after.stride()) == (True, before.stride())
        assert torch.equal(before, after)


def test_spilling_changes_no_figure(request):
    def figures():
        torch.manual_seed(0)
        stage = climbed(Model(lost_state=False)).backend
        return [outcome.deviation for outcome in stage.replay.outcomes], stage.cumulative

    in_memory = figures()
    request.getfixturevalue("all_spills")
    assert figures() == in_memory
    assert spilling.store._file.used


@pytest.mark.parametrize("quantized", [False, True])
def test_a_weight_read_in_blocks_gives_the_layers_result(monkeypatch, quantized):
    torch.manual_seed(0)
    integers, scales = torch.randint(-8, 8, (50, 64), dtype=torch.int8), torch.rand(50, 2)
    layer, sample = nn.Linear(64, 50), (torch.randn(1, 3, 64),)

    class Packed(nn.Module):
        def forward(self, x):
            weight = torch.ops.torchao.dequantize_affine(integers, [1, 32], scales, scales.round(), torch.int8, -8, 7)
            return nn.functional.linear(x, weight, scales[:, 0])

    model = Packed() if quantized else layer
    run = Interpreter(snapshot.of_program(torch.export.export(model, sample)), torch.float64)
    (whole,) = run.outputs(run.run(sample))
    monkeypatch.setattr(weights, "_LARGE", 1)
    monkeypatch.setattr(weights, "_BLOCK", 7 * 64)
    values = run.run(sample)
    assert any(isinstance(value, weights.Packed) for value in values.values()) == quantized
    unaware = type("Unaware", (Interpreter,), {})(run.graph).run(sample)
    assert not any(isinstance(value, weights.Packed) for value in unaware.values())
    torch.testing.assert_close(run.outputs(values)[0], whole, rtol=1e-12, atol=1e-12)
