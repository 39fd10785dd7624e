"""Past a limit opdrift refuses at once, and it writes no bundle that it cannot read."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from stories import RELEASED

import opdrift
from opdrift import BadInput, bundle
from opdrift.core import limits
from opdrift.driver import finishing
from opdrift.engine.load.archive import require_within_limits
from opdrift.engine.load.samples import Samples

OLD = RELEASED / "bundle"


def exported(build, *shape, dtype=torch.float32):
    """On the meta device, so that gigabytes cost nothing."""
    with torch.device("meta"):
        return torch.export.export(build(), (torch.zeros(shape, dtype=dtype),))


def language_model():
    """The vocabulary, width and 1.2 billion weights of a small Llama."""
    layers = [torch.nn.Linear(*sizes) for _ in range(22) for sizes in ((2048, 8192), (8192, 2048))]
    return torch.nn.Sequential(torch.nn.Embedding(128_256, 2048), *layers, torch.nn.Linear(2048, 128_256))


def test_a_language_model_of_a_billion_weights_passes_until_its_samples_fill_the_bundle():
    program = exported(language_model, 1, 2048, dtype=torch.int64)
    assert sum(weight.numel() for weight in program.parameters()) > 1.2e9 and limits.MAX_OPERATORS > 20_000
    require_within_limits("lm.py", program, samples=10)
    with pytest.raises(BadInput, match=r"^lm.py: its weights and 20 samples.*32 GiB"):
        require_within_limits("lm.py", program, samples=20)


@pytest.mark.parametrize(
    ("build", "shape", "cause"),
    [
        (lambda: torch.nn.Upsample(scale_factor=64), (1, 1, 1024, 1024), "tensor upsample.*4 GiB"),
        (lambda: torch.nn.Sequential(*(torch.nn.Linear(30_000, 30_000) for _ in range(3))), (30_000,), "its weights"),
        (torch.nn.ReLU, (1 << 30,), "one sample's inputs and outputs"),
    ],
)
def test_too_large_a_model(build, shape, cause):
    with pytest.raises(BadInput, match=cause):
        require_within_limits("model.py", exported(build, *shape))


def test_too_many_operators(monkeypatch):
    program = exported(lambda: torch.nn.Sequential(*(torch.nn.ReLU() for _ in range(3))), 1)
    monkeypatch.setattr(limits, "MAX_OPERATORS", 3)
    require_within_limits("model.py", program)
    monkeypatch.setattr(limits, "MAX_OPERATORS", 2)
    with pytest.raises(BadInput, match="3 operators; the limit is 2"):
        require_within_limits("model.py", program)


def test_too_many_samples_are_refused_before_the_first_is_read(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((limits.MAX_SAMPLES + 1, 2), "float32"))
    with pytest.raises(BadInput, match=r"a.npy: holds more than 100,000 samples"):
        next(iter(Samples(exported(torch.nn.ReLU, 2), tmp_path / "a.npy")))


def test_too_long_a_text(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(limits.MAX_TEXT_BYTES + 1)
    with pytest.raises(BadInput, match=r"a.csv.*256 MiB"):
        Samples(exported(torch.nn.ReLU, 2), tmp_path / "a.csv").count()


def test_what_could_not_be_read_back_is_left_out_with_a_note(tmp_path, monkeypatch):
    report = opdrift.load(OLD)
    (tmp_path / "tensors").mkdir()
    with (tmp_path / "tensors/finding-1.safetensors").open("wb") as file:
        file.truncate(bundle.MAX_FILE_BYTES + 1)
    monkeypatch.setattr(bundle, "MAX_REPORT_BYTES", 50_000)
    finishing.finish(tmp_path, bundle.within_limits(tmp_path, replace(report, operators=report.operators * 20)))
    kept = opdrift.load(tmp_path)
    assert kept.findings == (replace(report.findings[0], tensors=None),) and not kept.tensors
    assert "finding-1.safetensors was left out" in kept.notes[-2] and "operators was left out" in kept.notes[-1]


def test_the_command_refuses_before_lowering(cli, model_file):
    np.save("data.npy", np.zeros((300, 1), "float32"))
    model = model_file("return x.expand(1 << 24)", inputs="torch.zeros(1)")
    result = cli("check", model, "--target", "xnnpack", "--inputs", "data.npy", "--out", "out")
    assert result.status == 2 and "300 samples" in result.err and "32 GiB" in result.err
