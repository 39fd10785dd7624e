"""`--max-size` asks for the best build that fits, with the 4-bit weights that each vendor has."""

from pathlib import Path

import numpy as np
import pytest

import opdrift

# The second branch hardly matters to the output, so its weights are the ones to round coarsely.
BRANCHES = {
    "forward": "return self.loud(x) + self.quiet(x)",
    "init": "self.loud, self.quiet = nn.Linear(512, 256), nn.Linear(512, 256)\nself.quiet.weight.data /= 16",
    "inputs": "torch.randn(8, 512)",
}
LAYER_BYTES = 512 * 256


@pytest.fixture
def data():
    for name, count in (("calibration", 8), ("test", 2)):
        np.save(f"{name}.npy", np.random.default_rng(count).normal(size=(count, 8, 512)).astype("float32"))
    return "--calibration", "calibration.npy", "--inputs", "test.npy"


@pytest.mark.parametrize("target", ["xnnpack", "tosa", "ethos-u85-256", "qnn"])
def test_the_layer_that_matters_least_gets_four_bits(check, cli, model_file, data, target):
    before = check(model_file(**BRANCHES), target, "int8", *data)
    most = before.size_bytes - LAYER_BYTES // 4
    assert cli("fix", "out", "--max-size", f"{most / 1000}KB").status == 0
    fix = opdrift.load("out").fix
    assert fix.verified and fix.recipe.nodes("4bit") == {"linear_1"}
    assert Path("out/fixed.pte").stat().st_size == fix.size <= most
    assert fix.after.cpu_operators <= fix.before.cpu_operators + (target == "xnnpack")


def test_spare_room_gives_a_group_wise_build_eight_bits_where_they_help_most(check, model_file, data):
    flags = "--scheme", "groupwise", "--min-sqnr", "10", "--fix", "--max-size", f"{1.75 * LAYER_BYTES / 1000}KB"
    fix = check(model_file(**BRANCHES), "xnnpack", "int8", *data, *flags).fix
    assert fix.recipe.nodes("8bit") == {"linear"} and fix.after.sqnr_db > fix.before.sqnr_db + 10


def test_a_size_that_nothing_reaches_gives_the_smallest_build_and_is_not_called_fixed(check, cli, model_file, data):
    check(model_file(**BRANCHES), "tosa", "int8", *data, "--min-sqnr", "10")
    fixing = cli("fix", "out", "--max-size", "10KB")
    said, fix = " ".join(fixing.out.split()), opdrift.load("out").fix
    assert fixing.status == 1 and said.startswith("NOT FIXED") and "--max-size allows 10,000. Allow more" in said
    assert fix.recipe.nodes("4bit") == {"linear", "linear_1"} and not fix.verified


def test_a_float_build_fits_or_is_told_to_quantize(check, cli, model_file):
    check(model_file(**BRANCHES), "xnnpack", "fp32")
    fitting, too_large = (cli("fix", "out", "--max-size", size) for size in ("2MB", "1MB"))
    assert (fitting.status, fitting.out.split()[0], too_large.status) == (0, "FITS", 1)
    assert "Quantize it" in " ".join(too_large.out.split())
    checking = cli("check", model_file(**BRANCHES), "--target", "xnnpack", "--fix", "--max-size", "8000B")
    assert checking.status == 1 and "no build fits --max-size" in checking.out.splitlines()[0]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--max-size", "1MB"], "Add --fix"),
        (["--fix", "--max-size", "105"], "105 is no size"),
        (["--set", "4bit:loud"], "has no 4-bit weights"),
        (["--set", "4bit::add"], "has no add that can take `4bit`"),
    ],
)
def test_bad_input_is_refused(cli, model_file, flags, said):
    refused = cli("check", model_file(**BRANCHES), "--target", "xnnpack", "--precision", "int8", *flags)
    assert refused.status == 2 and said in refused.err
