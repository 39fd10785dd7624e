import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

# With `cpu`, an operator that no backend takes parts the model in two.
BODY = """
x = self.block(self.stem(x))
x = F.avg_pool2d(x, 2){cpu}
return (self.mix(x) + x).permute(0, 2, 1, 3).sigmoid()
"""
BLOCK = "self.block = nn.Sequential(nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))\nself.block[2].running_var *= 4"


@pytest.fixture
def model(model_file):
    return lambda cpu="": model_file(BODY.format(cpu=cpu), init=BLOCK)


def pytorch_values(path):
    script = runpy.run_path(str(path))
    program = torch.export.export(script["ModelUnderTest"], script["ModelInputs"])
    interpreter = torch.fx.Interpreter(program.module(check_guards=False), garbage_collect_values=False)
    with torch.no_grad():
        output = interpreter.run(*script["ModelInputs"])
    values = {node.name: value for node, value in interpreter.env.items()}
    return values | {"input.0": script["ModelInputs"][0], "output.0": output}


def index_of(folder):
    return json.loads(Path(folder, "index.json").read_text())


@pytest.mark.parametrize(
    ("target", "precision", "cpu", "partitions", "tolerance"),
    [
        ("qnn", "fp16", "", 1, 0.01),
        ("qnn", "int8", "", 1, 0.04),
        ("qnn", "16a8w", ".fmod(50)", 2, 0.02),
        ("qnn", "fp16", ".fmod(50)", 2, 0.01),
        ("xnnpack", "fp32", "", 1, 1e-5),
        ("tosa", "int8", "", 1, 0.04),
    ],
)
def test_each_tensor_equals_pytorchs(cli, model, target, precision, cpu, partitions, tolerance):
    path = model(cpu)
    assert cli("dump", path, "--target", target, "--precision", precision, "--out", "out").status == 0
    index, expected = index_of("out"), pytorch_values(path)
    tensors = safetensors.numpy.load_file("out/sample-0.safetensors")
    assert set(tensors) == {entry["name"] for entry in index["tensors"]}
    assert set(tensors) >= {"input.0", "relu", "batch_norm", "avg_pool2d", "conv2d_2", "add", "sigmoid", "output.0"}
    assert len({entry["partition"] for entry in index["tensors"]} - {None}) == partitions
    # The convolution's own result exists nowhere once the batch norm is folded into it.
    assert "conv2d_1" in index["without_tensor"]
    for entry in index["tensors"]:
        actual, wanted = tensors[entry["name"]], expected[entry["name"]].detach().numpy()
        assert actual.shape == wanted.shape == tuple(entry["shape"]), entry["name"]
        assert np.abs(actual - wanted).max() <= tolerance * np.abs(wanted).max(), entry["name"]
        assert not entry["doubtful"]


def test_raw_integers_the_index_and_an_etdump_that_the_inspector_opens(cli, model):
    from executorch.devtools import Inspector

    path = model()
    assert (
        cli("dump", path, "--target", "qnn", "--precision", "16a4w", "--raw", "--format", "npy", "--out", "o").status
        == 0
    )
    entry = next(entry for entry in index_of("o")["tensors"] if entry["name"] == "conv2d_2")
    assert (entry["node"], entry["op"], entry["module"]) == ("conv2d_2", "aten.conv2d.default", "mix")
    assert "self.mix(x)" in path.read_text().splitlines()[entry["source"]["line"] - 1]
    raw = np.load("o/sample-0/conv2d_2.raw.npy")
    assert raw.dtype == entry["dtype"] == "uint16"
    dequantized = (raw.astype(np.float32) - entry["zero_point"]) * np.float32(entry["scale"])
    np.testing.assert_allclose(np.load("o/sample-0/conv2d_2.npy"), dequantized, rtol=1e-6)

    inspector = Inspector(etdump_path="o/sample-0/etdump.etdp", debug_buffer_path="o/sample-0/debug_output.bin")
    events = [event for block in inspector.event_blocks for event in block.events]
    (event,) = (event for event in events if event.delegate_debug_identifier == entry["backend_name"])
    np.testing.assert_array_equal(event.debug_data[0].numpy().transpose(0, 3, 1, 2), raw)


def test_filters_and_text(cli, model):
    np.save("samples.npy", np.random.default_rng(0).standard_normal((3, 1, 4, 9, 11), dtype=np.float32))
    common = ("dump", model(), "--target", "xnnpack", "--inputs", "samples.npy", "--out", "out")
    assert cli(*common, "--op", "conv2d", "--op", "aten.add.*").status == 0
    assert {entry["op"] for entry in index_of("out")["tensors"]} == {"aten.conv2d.default", "aten.add.Tensor"}
    assert cli(*common).status == 0
    whole = safetensors.numpy.load_file("out/sample-2.safetensors")

    assert cli(*common, "--module", "block", "--sample", "2", "--format", "txt").status == 0
    files = {path.as_posix() for path in Path("out").glob("sample-*/*")} | set(map(str, Path("out").glob("*.safe*")))
    assert files == {"out/sample-2/relu.txt", "out/sample-2/batch_norm.txt"}
    assert Path("out/sample-2/relu.txt").read_text().startswith("# float32 [1, 8, 9, 11]\n")
    np.testing.assert_array_equal(np.loadtxt("out/sample-2/relu.txt", np.float32).reshape(1, 8, 9, 11), whole["relu"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--module", "blok"), "--module blok matches no operator. Did you mean block.2? The model has block, mix,"),
        (("--op", "conv2d", "--op", "gelu"), "--op gelu matches no operator."),
        (("--sample", "1"), "There is no sample 1"),
    ],
)
def test_a_filter_that_matches_nothing_is_refused(cli, model, flags, message):
    result = cli("dump", model(), "--target", "xnnpack", "--out", "out", *flags)
    assert (result.status, message in result.err) == (2, True), result.err
    assert not Path("out").exists()


def test_a_folder_with_other_files_is_not_replaced(cli, model):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    result = cli("dump", model(), "--target", "xnnpack", "--out", "out")
    assert (result.status, Path("out/notes.txt").read_text()) == (2, "mine")
    assert "no part of a dump" in result.err
