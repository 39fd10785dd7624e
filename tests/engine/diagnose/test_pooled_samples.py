"""What only several samples together show."""

import numpy as np
import pytest
import torch

from opdrift.engine.diagnose.output_parts import lost_channels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_repeated_sample_is_no_evidence_of_a_lost_channel(dtype):
    torch.manual_seed(0)
    right = (torch.randn(8, 1, 6) * torch.tensor([1, 1, 1, 1, 1, 0.001])).to(dtype)
    pairs = [(each, each * torch.tensor([1, 1, 1, 1, 1, 0], dtype=dtype)) for each in right]
    assert len(lost_channels(pairs)) == len(lost_channels(pairs * 3)) == 1
    assert not lost_channels(pairs[:1] * 16) and not lost_channels(pairs[:2] * 8)


def test_calibration_data_that_lacks_one_sign_is_the_cause(check, model_file):
    images = np.random.default_rng(0).random((4, 1, 4, 9, 11), np.float32)
    np.save("calibration.npy", images)
    np.save("samples.npy", images * 2 - 1)
    data = "--calibration", "calibration.npy", "--inputs", "samples.npy"
    report = check(model_file("return self.mix(self.stem(x).relu())"), "xnnpack", "int8", *data)
    assert [finding.cause for finding in report.findings] == ["calibration"]
