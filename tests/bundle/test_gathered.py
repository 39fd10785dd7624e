"""NXP's layout, as `check --gather` writes it, and the comparators."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml

import opdrift
from opdrift.bundle import gathered
from opdrift.comparators import Accuracy, AllClose, ErrorStats, TopK
from opdrift.driver import finishing


def from_text(file):
    _, shape, dtype, values = Path(file).read_text().split("\n", 3)
    kind = np.dtype(dtype.partition(":")[2])
    numbers = [(float if kind.kind == "f" else int)(word) for word in values.strip("[]\n").split()]
    return np.array(numbers, kind).reshape(json.loads(shape.partition(":")[2]))


def test_several_inputs_and_separate_calibration_data_are_gathered(cli, model_file):
    inputs = "torch.randn(1, 4, 9, 11), torch.randn(1, 8, 9, 11)"
    model = model_file("return self.stem(x) + y, self.mix(y)", arguments="x, y", inputs=inputs)
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(3, 1, channels, 9, 11)).astype(np.float32) for channels in (4, 8))
    np.savez("calibration.npz", x=x, y=y)
    np.savez("samples.npz", x=x[1:], y=y[1:])
    flags = (
        "--target",
        "xnnpack",
        "--precision",
        "int8",
        "--inputs",
        "samples.npz",
        "--calibration",
        "calibration.npz",
    )
    for _ in range(2):  # the second run replaces both folder and zip
        assert cli("check", model, *flags, "--gather", "--out", "v1.0").status == 0

    assert Path("v1.0/model_dataset/calibration/0002/01.bin").read_bytes() == y[2].tobytes()
    assert Path("v1.0/model_dataset/test/0000/00.bin").read_bytes() == x[1].tobytes()
    quantized = from_text("v1.0/model_dataset_quant/0001/01.txt")
    assert quantized.dtype == np.int8 and np.corrcoef(quantized.ravel(), y[2].ravel())[0, 1] > 0.999
    report = opdrift.load("v1.0.zip")
    assert np.array_equal(from_text("v1.0/results_npu/0001/0001.txt"), report.tensors["sample-1"]["output.1.target"])
    assert sorted(zipfile.ZipFile("v1.0.zip").namelist()) == list(report.files)
    assert cli("show", "v1.0.zip").out.startswith("CLEAN")

    finishing.finish(Path("v1.0"), report)
    summary = yaml.safe_load(Path("v1.0/summary.yaml").read_text())
    assert (summary["test_name"], summary["outcome"], summary["git_commit"]) == ("model", "passed", None)


def test_gathering_never_replaces_a_strangers_zip(cli, model_file):
    Path("out.zip").write_text("mine")
    run = cli("check", model_file("return self.stem(x)"), "--target", "xnnpack", "--gather", "--out", "out")
    assert (run.status, Path("out.zip").read_text()) == (2, "mine")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_integer_differences_never_wrap(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    first, second = np.array([low, high, 3], dtype), np.array([high, low, 3], dtype)
    assert gathered.difference(first, second).tolist() == [high - low, high - low, 0]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 10_001)])
def test_text_tensors_read_back_exactly(tmp_path, dtype, shape):
    bits = np.random.default_rng(0).bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    array = np.frombuffer(bits, np.int8) > 0 if dtype == "bool" else np.frombuffer(bits, dtype)
    array = array.reshape(shape)
    for folder in (gathered.CPU, gathered.NPU):
        gathered.leave(tmp_path / folder, ["0000.bin/0000.bin"], [array])
    gathered.complete(tmp_path)
    assert (tmp_path / "results_npu/0000.bin/0000.bin").read_bytes() == array.tobytes()
    np.testing.assert_array_equal(from_text(tmp_path / "results_npu/0000.bin/0000.txt"), array, strict=True)
    assert not np.nan_to_num(from_text(tmp_path / "diff_cpu_npu_results/0000.bin/0000.txt")).any()


def objections(comparator, *pairs):
    results = [gathered.Result(index, 0, np.asarray(cpu), np.asarray(npu)) for index, (cpu, npu) in enumerate(pairs)]
    return list(comparator.objections(None, results))


def test_all_close_names_every_failing_sample():
    nan, inf = float("nan"), float("inf")
    pairs = [([1.0], [1.2]), ([1.0, nan, inf], [1.05, nan, inf]), ([1.0], [nan]), ([inf], [5.0])]
    found = objections(AllClose(atol=0.1), *pairs, (np.int8([-128]), np.int8([127])))
    assert [text.partition(",")[0] for text in found] == ["sample 0", "sample 2", "sample 3", "sample 4"]
    assert found[-1].endswith("by up to 255")


def test_error_statistics_are_limited_one_by_one():
    pair = ([0.0, 0.0, 0.0, 0.0], [2.0, 0.0, 0.0, 0.0])
    assert not objections(ErrorStats(max_mse=1, max_mae=0.5, max_error=2), pair)
    for limit in ({"max_mse": 0.9}, {"max_mae": 0.4}, {"max_error": 1.9}):
        assert "MSE 1, mean error 0.5, largest error 2" in objections(ErrorStats(**limit), pair)[0]


def test_top_k_ignores_order_and_ties():
    swapped, tied = ([3, 2, 1], [2, 3, 1]), ([3, 3, 1], [2, 3, 1])
    assert not objections(TopK(2), swapped, tied)
    assert objections(TopK(1), tied, swapped) == ["1 of 2 predictions agree; samples that differ: 1"]
    assert not objections(TopK(1, min_agreement=0.5), tied, swapped)
    assert objections(TopK(1), ([3.0, 2.0], [float("nan")] * 2))


def test_accuracy_is_held_against_the_cpus_and_a_minimum():
    pairs = [([[9, 1], [1, 9]], [[9, 1], [9, 1]]), ([[9, 1], [9, 1]], [[9, 1], [9, 1]])]
    assert objections(Accuracy([0, 1, 0, 1]), *pairs) == ["of 4 predictions, the target gets 2 right and the CPU 3"]
    assert not objections(Accuracy([[0, 1], [0, 1]], max_drop=0.25, minimum=0.5), *pairs)
    assert objections(Accuracy([0, 1, 0, 1], max_drop=1, minimum=0.6), *pairs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: TopK(2),
        lambda: TopK(output=1),
        lambda: Accuracy([0, 1]),
        lambda: Accuracy([2]),
        lambda: Accuracy(["cat"]),
        lambda: AllClose(atol=float("nan")),
        ErrorStats,
    ],
)
def test_a_comparator_that_could_not_judge_is_refused(make):
    with pytest.raises(opdrift.BadInput):
        objections(make(), ([1.0, 2.0], [1.0, 2.0]))
