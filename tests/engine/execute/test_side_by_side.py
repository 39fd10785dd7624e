"""Calls in forks."""

import os
import pickle
import signal

import numpy as np
import pytest
import torch
from stories import blamed, marked

from opdrift.core.isolation import Died, mapped, pickled


@pytest.mark.parametrize("forks", [1, 3])
def test_results_come_in_order_and_a_crash_costs_one(forks):
    def square(number):
        if number == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return 1 // (number - 6) if number == 6 else number * number

    results = dict(mapped(square, range(10), forks))
    assert list(results) == list(range(10)) and all(isinstance(results.pop(number), Died) for number in (4, 6))
    assert results == {number: number * number for number in results}


@pytest.mark.parametrize(
    "tensor",
    [
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.randn(1, 3, 1, 1).to(memory_format=torch.channels_last),
        torch.randn(3).bfloat16(),
        torch.tensor(True),
        torch.empty(0, 3),
        torch.randn(2, dtype=torch.complex64).conj(),
        torch.randn(1000, 100)[7],
        torch.randn(1000, 10, 10).transpose(1, 2)[7],
    ],
)
def test_a_tensor_crosses_as_it_is_and_without_the_rest_of_its_memory(tensor):
    again = pickle.loads(content := pickled(tensor))
    assert torch.equal(again, tensor) and (again.dtype, again.stride()) == (tensor.dtype, tensor.stride())
    assert len(content) < 2000


def test_a_slow_simulator_locates_a_fault_from_traces_that_forks_made(check, model_file):
    body = """
        x = self.wide(self.stem(x))
        x = F.interpolate(x, scale_factor=0.8, mode="bilinear")  # FAULT
        return torch.tanh(self.mix(x))
    """
    init = "self.wide = nn.Sequential(nn.Conv2d(8, 256, 5), nn.Conv2d(256, 256, 5), nn.Conv2d(256, 8, 1))"
    model = model_file(body, init=init, inputs="torch.randn(1, 4, 29, 27)")
    np.save("samples.npy", np.random.default_rng(0).standard_normal((4, 1, 4, 29, 27)).astype("float32"))
    report = check(model, "tosa", "fp32", "--inputs", "samples.npy")
    assert [(stage, lines) for stage, lines, _ in blamed(report)] == [("backend", marked(model))]
    assert (report.samples, report.unwatched, report.watching) == (4, 0, "unchanged")
