"""A task's own measures: agreement of classes, accuracy against labels, and the user's function."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import opdrift
from opdrift import BadInput
from opdrift.bundle.measures import Measures
from opdrift.commands import options
from opdrift.core import job, targets
from opdrift.core.report import Measure

PYTORCH = np.array([[9, 5, 1, 0], [1, 9, 5, 0], [0, 1, 9, 5], [5, 0, 1, 9]], "float32")
TARGET = np.array([[9, 5, 1, 0], [1, 5, 9, 0], [0, 5, 9, 1], [np.nan, 0, 1, 9]], "float32")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def task(*flags):
    parser = argparse.ArgumentParser()
    options.add_inputs(parser)
    options.add_measures(parser)
    return options.measures(parser.parse_args(flags))


def measured(chosen, shape=(1, 4), samples=4):
    Path("tensors").mkdir(exist_ok=True)
    for index, (target, pytorch) in enumerate(zip(TARGET, PYTORCH, strict=True)):
        outputs = {"output.0.target": target.reshape(shape), "output.0.pytorch": pytorch.reshape(shape)}
        safetensors.numpy.save_file(outputs, f"tensors/sample-{index}.safetensors")
    report = job.blank_report(job.Job(job.Subject(), job.Settings(targets.recipe_for("xnnpack"))))
    report.samples = samples
    return chosen.measured(report, Path())


@pytest.mark.parametrize("shape", [(1, 4), (4,), (1, 1, 4), (1, 4, 1, 1)])
def test_agreement_and_accuracy(shape):
    assert measured(Measures.of(2, [0, 1, 3, 3]), shape).measures == (
        Measure("top-2 agreement", 0.5, None, 4),
        Measure("top-1 accuracy", 0.25, 0.75, 4),
        Measure("top-2 accuracy", 0.5, 1.0, 4),
    )


def test_the_users_function_comes_from_a_file_with_neighbours(capsys):
    Path("my code").mkdir()
    Path("my code/measure_truth.py").write_text("BEST = [0, 1, 3, 3]")
    Path("my code/m.py").write_text(
        "from measure_truth import BEST\n"
        "def gap(target, pytorch):\n    print('noise')\n    return abs(target - pytorch)[0, 1]\n"
        "def hits(target, pytorch, sample):\n    return {'hit': pytorch.argmax() == BEST[sample]}\n"
    )
    assert measured(task("--measure", "my code/m.py:gap")).measures == (Measure("gap", 2.0, None, 4),)
    assert measured(task("--measure", "my code/m.py:hits")).measures == (Measure("hit", 0.75, None, 4),)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("chosen", "keywords", "reason"),
    [
        (Measures.of(labels=[0, 1, 2]), {}, "3 labels for 4 predictions"),
        (Measures.of(labels=[1, 2, 3, 4]), {}, "a label is 4"),
        (Measures.of(4), {}, "has 4 classes"),
        (Measures.of(1), {"shape": (1, 1, 2, 2)}, "axis of classes"),
        (Measures.of(1), {"samples": 0}, "did not run"),
        (Measures.of(1), {"samples": 5}, "outputs of sample 4"),
        (Measures.of(function=lambda a, b: 1 / 0), {}, "sample 0 it raised ZeroDivisionError"),
        (Measures.of(function=lambda a, b: a - b), {}, "not one number"),
        (Measures.of(function=lambda a, b: a.sum()), {}, "sample 3 it gave nan"),
    ],
)
def test_a_mismatch_after_the_run_is_a_note(chosen, keywords, reason):
    report = measured(chosen, **keywords)
    assert report.measures == () and reason in report.notes[-1]


@pytest.fixture
def photos(_in_a_folder):
    for name in ("10/b 2.JPG", "10/b 10.jpg", "2/a.png"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).touch()


@pytest.mark.parametrize(
    "content",
    [
        "1\n0\n0\n",
        "\ufefflabel\r\n1\r\n\r\n0\r\n0.0\r\n",
        "[1, 0, 0]",
        "b 10.jpg 0\na.png 1\nother.png 5\nb 2.JPG 0",
        'label;file;note\n0;"10\\b 2.JPG";ok\n1E+00;2/a.png;ok\n0;10/b 10.jpg;ok',
    ],
)
def test_labels_however_they_were_saved(photos, content):
    Path("labels.csv").write_bytes(content.encode())
    assert task("--inputs", "photos", "--labels", "labels.csv").labels.tolist() == [1, 0, 0]


def test_folders_are_numbered_as_torchvision_numbers_them(photos):
    assert task("--inputs", "photos", "--labels", "photos").labels.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("flag", "value", "content", "cause"),
    [
        ("--labels", "gone.txt", "", "no such file"),
        ("--labels", "a.txt", "1\n0", "2 labels for 3 images"),
        ("--labels", "a.txt", "1\n0.5\n0", "class numbers"),
        ("--labels", "a.txt", "1\n-1\n0", "class numbers"),
        ("--labels", "a.txt", "cat\ndog\ncat", "no row of numbers"),
        ("--labels", "a.txt", "1,7\n2,0\n3,0", "number the rows"),
        ("--labels", "a.txt", "a.png,1\nb 2.JPG,0", "no line for photos/10/b 10.jpg"),
        ("--labels", "a.txt", "a.png,cat\nb 2.JPG,0", "line 1: .*one class number"),
        ("--measure", "a.py", "", "FILE.py:FUNCTION"),
        ("--measure", "a.py:f", "def f(", "cannot be run .SyntaxError"),
        ("--measure", "a.py:f", "f = 3", "defines no function f"),
        ("--measure", "a.py:f", "def f(x): pass", "f cannot be called"),
    ],
)
def test_what_can_be_known_is_refused_before_lowering(photos, flag, value, content, cause):
    for name in ("a.txt", "a.py"):
        Path(name).write_text(content)
    with pytest.raises(BadInput, match=cause):
        task("--inputs", "photos", flag, value)


def test_the_command_and_the_api_report_the_measures(check, model_file):
    np.save("data.npy", data := np.random.default_rng(0).normal(size=(6, 1, 4)).astype("float32"))
    np.savetxt("labels.txt", [*data[:3].argmax(-1), *data[3:].argmin(-1)])
    Path("m.py").write_text("def gap(target, pytorch):\n    return abs(target - pytorch).max()")
    expected = (Measure("top-1 agreement", 1, None, 6), Measure("top-1 accuracy", 0.5, 0.5, 6))
    flags = ("--inputs", "data.npy", "--top-k", 1, "--labels", "labels.txt", "--measure", "m.py:gap")
    report = check(model_file("return x + x", inputs="torch.randn(1, 4)"), "xnnpack", "fp32", *flags)
    assert report.measures == (*expected, Measure("gap", 0, None, 6))
    data.tofile("data.raw")
    given = {"samples": "data.raw", "reading": {"raw_dtype": "float32"}, "top_k": 1, "labels": "labels.txt"}
    report = opdrift.check(torch.nn.Sigmoid(), torch.randn(1, 4), target="xnnpack", precision="fp32", **given)
    assert report.measures == expected
