"""A fault that shows only on the user's board: `compare`, and `show` on a bare .pte."""

import json
import runpy
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from stories import HEALTHY, RELEASED, RESIZE, TESTS, marked
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import opdrift
from opdrift.core.errors import DeviceFailed
from opdrift.core.runner import RunnerCommand

SIDE_FILES = ("debug_buffer.bin", "i0.bin", "etrecord.bin", "net_etrecord.bin", "_input_0_0.raw", "uart.log")
SHAPE = (1, 4, 3, 5)
BOARD = shlex.join([sys.executable, str(TESTS / "stand_ins/board.py")])
RUNNER = BOARD + " --model_path {pte} --inputs={inputs} --output_file {output_dir}/out"


@pytest.fixture
def pair(model_file, tmp_path):
    """A model that NumPy can stand in for, with three samples in samples.npz. Gives the right outputs of each."""
    model_file("return x + y, x * y", arguments="x, y", inputs=f"torch.randn{SHAPE}, torch.randn{SHAPE}")
    x, y = np.random.default_rng(0).normal(size=(2, 3, *SHAPE)).astype(np.float32)
    np.savez(tmp_path / "samples.npz", x=x, y=y)
    return x, y, np.stack([x + y, x * y], 1)


@pytest.fixture
def compare(cli):
    def run(*flags, model="model.py"):
        result = cli("compare", model, "--out", "out", *flags)
        assert result.status != 2, result.err
        report = opdrift.load("out")
        assert result.status == {"clean": 0 if report.complete else 4, "diverged": 1, "error": 3}[report.verdict]
        return report

    return run


@pytest.fixture
def refused(cli):
    def run(*flags, model="model.py"):
        result = cli("compare", model, "--out", "out", *flags)
        assert result.status == 2 and not Path("out").exists(), result.out
        return result.err

    return run


def pulled(outputs, name="output_{sample}_{output}.raw", samples="samples.npz"):
    """Writes what a board left, and gives the flags that name it."""
    for sample, tensors in enumerate(outputs):
        for output, tensor in enumerate(tensors):
            file = Path("pulled", name.format(sample=sample, output=output))
            file.parent.mkdir(parents=True, exist_ok=True)
            np.save(file, tensor) if file.suffix == ".npy" else np.ascontiguousarray(tensor).tofile(file)
    return "--outputs", "pulled", *(("--inputs", samples) if samples else ())


def loaded(model):
    names = runpy.run_path(str(model))
    return names["ModelUnderTest"], names["ModelInputs"]


def built(model, name="model.pte"):
    lowered = to_edge_transform_and_lower(torch.export.export(*loaded(model)), partitioner=[XnnpackPartitioner()])
    Path(name).write_bytes(lowered.to_executorch().buffer)
    return name


def said(finding):
    return " ".join((finding.summary, *finding.evidence))


def causes(report):
    return [finding.cause for finding in report.findings]


@pytest.mark.parametrize(
    "name",
    [
        "output_{sample}_{output}.raw",
        "{sample:04}.bin/{output:04}.bin",
        "run {sample}/out-{output}.bin",
        "s{sample}-{output}.BIN",
        "sample-{sample}/outputs/output_0_{output}.raw",
        "{sample}/{output}.npy",
    ],
)
def test_right_outputs_are_clean_in_each_runners_layout(compare, pair, name):
    flags = pulled(pair[2], name)
    for stray in (".DS_Store", "._0.bin", "input_0_0.raw", "0000.txt", "debug_output.bin", *SIDE_FILES):
        Path("pulled", stray).write_bytes(b"stray")
    report = compare(*flags)
    assert (report.verdict, report.samples, report.not_checked) == ("clean", 3, ("prepare", "quantize", "backend"))
    assert np.array_equal(report.tensors["sample-2"]["output.1.board"], pair[2][2, 1])


def test_twelve_samples_are_paired_in_natural_order_from_files_or_one_stack(compare, model_file):
    model_file("return x * 2")
    np.save("x.npy", x := np.random.default_rng(0).normal(size=(12, 1, 4, 9, 11)).astype(np.float32))
    assert compare(*pulled(x[:, None] * 2, "{sample}.bin", "x.npy")).verdict == "clean"
    np.save("stack.npy", x[:, 0].astype(np.float64) * 2)
    assert compare("--inputs", "x.npy", "--outputs", "stack.npy").verdict == "clean"


def quantized(values, dtype=np.int8, zero_point=-3):
    return (np.round(values / 0.05) + zero_point).astype(dtype)


def half_written(values):
    return np.where(np.arange(values.size).reshape(values.shape) < 32, values, 0)


def nhwc(values):
    return values.transpose(0, 2, 3, 1)


SYMPTOMS = {
    "zeros": (np.zeros_like, "constant", "may also never have been written"),
    "one value": (lambda v: np.full_like(v, 1.5), "constant", "is 1.5 everywhere"),
    "debug fill": (lambda v: np.full(v.size * 4, 0xCD, np.uint8), "never-written", "0xCD"),
    "poison": (lambda v: np.full(v.size, 0xDEADBEEF, np.uint32), "never-written", "0xDEADBEEF"),
    "empty": (lambda v: v[:0], "never-written", "empty file"),
    "half written": (half_written, "never-written", "ends after 32 of its 60 values"),
    "channels last": (nhwc, "layout", "[0, 2, 3, 1], channels last"),
    "transposed": (lambda v: v.swapaxes(2, 3), "layout", "[0, 1, 3, 2]"),
    "int8": (quantized, "still-quantized", "zero point -3"),
    "uint8": (lambda v: quantized(v, np.uint8, 128), "still-quantized", "output1=uint8"),
    "int8, channels last": (lambda v: nhwc(quantized(v)), "still-quantized", "channels last"),
    "cast, not dequantized": (lambda v: quantized(v, np.float32), "still-quantized", "as float32"),
    "half": (lambda v: v.astype(np.float16), "dtype", "output1=float16"),
    "noise": (lambda v: v + np.random.default_rng(1).normal(size=v.shape).astype(v.dtype), None, "No stage is ruled"),
    "another gain": (lambda v: v * 3, None, "-6.0 dB"),
    "shuffled": (lambda v: np.random.default_rng(1).permutation(v.ravel()), None, "is wrong"),
    "random bytes": (lambda v: np.random.default_rng(1).integers(0, 256, v.size, np.uint8), None, "has 60 bytes"),
}


@pytest.mark.parametrize("symptom", SYMPTOMS)
def test_a_symptom_is_named_only_if_an_experiment_confirms_it(compare, pair, symptom):
    spoil, cause, words = SYMPTOMS[symptom]
    (finding,) = compare(*pulled([(first, spoil(second)) for first, second in pair[2]])).findings
    assert (finding.stage, finding.cause) == ("runtime", cause)
    assert finding.summary.startswith("Output 1 ") and words in said(finding)


def test_faults_between_outputs_and_samples(compare, pair):
    x, _, right = pair
    (swapped,) = compare(*pulled(right[:, ::-1])).findings
    assert swapped.cause == "swapped" and "are swapped" in swapped.summary
    assert causes(compare(*pulled(right[[0, 2, 1]]))) == ["swapped"] * 2
    assert causes(compare(*pulled(right[[0, 0, 0]]))) == ["constant"] * 2
    assert causes(compare(*pulled(zip(x, right[:, 1], strict=True)))) == ["never-written"]
    # A permutation that mends one sample and harms the others explains nothing.
    assert causes(compare(*pulled([(right[0, 0], nhwc(right[0, 1])), *right[1:]]))) == [None]


def test_a_board_that_was_fed_wrongly_is_told_so(compare, model_file):
    module, (x,) = loaded(model_file(HEALTHY))
    for fed, words in ((torch.ones_like(x), "all ones"), (x.permute(0, 2, 3, 1).reshape(x.shape), "channels-last")):
        (finding,) = compare(*pulled([[module(fed).detach().numpy()]], samples=None)).findings
        assert finding.cause == "wrong-input" and words in finding.summary


def test_quantized_outputs_are_clean_once_their_scale_is_given(compare, pair):
    flags = pulled([(first, quantized(second)) for first, second in pair[2]])
    assert compare(*flags, "--stored", "output1=int8,0.05,-3").verdict == "clean"
    assert causes(compare(*flags, "--stored", "output1=int8,0.1,-3")) == ["scale"]


def test_files_that_do_not_fit_are_refused(refused, pair):
    flags = pulled(pair[2])
    assert "6 files (output_0_0.raw" in refused("--outputs", "pulled")
    Path("pulled/output_2_1.raw").write_bytes(pair[2][2, 1].tobytes()[:100])
    assert "output_2_1.raw: has 100 bytes, but output 1 is float32 [1, 4, 3, 5], 240 bytes" in refused(*flags)
    Path("pulled/output_2_1.raw").unlink()
    assert "5 files" in refused(*flags)
    Path("named").mkdir()
    for name, tensor in zip(("sum", "product"), pair[2][0], strict=True):
        tensor.tofile(f"named/{name}.bin")
    assert "do not say which output" in refused("--outputs", "named")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "nothing to compare"),
        (("--outputs", "nowhere"), "no such file or folder"),
        (("--pte", "nowhere.pte"), "nowhere.pte: cannot be read"),
        (("--outputs", ".", "--runner", "true"), "do not go together"),
        (("--outputs", ".", "--precision", "int8"), "Add --target"),
        (("--outputs", ".", "--stored", "output0=int8,0,1"), "is not like"),
        (("--outputs", ".", "--stored", "output2=int8"), "has 2 outputs"),
        (("--runner", "true {outdir}"), "{outdir} is no placeholder"),
        (("--runner", "true"), "has no {output_dir}"),
        (("--runner", "true '{output_dir}"), "quotes"),
        (("--runner", "true && ls {output_dir}"), "no shell"),
        (("--runner", "./absent {output_dir}"), "not a program"),
        (("--runner", "true {input2} {output_dir}"), "last is {input1}"),
        (("--runner", RUNNER), "there is no program"),
    ],
)
def test_bad_usage_is_refused(refused, pair, flags, words):
    assert words in refused(*flags)


def test_the_runner_gets_each_sample_whatever_the_paths_are_called(compare, pair):
    pte = built("model.py", "my model, $(v2).pte")
    report = compare("--pte", pte, "--inputs", "samples.npz", "--runner", RUNNER)
    assert (report.verdict, report.samples) == ("clean", 3)
    listed = BOARD + " --input_list_path {input_list} --output_file {output_dir}/out --gain 2"
    (finding,) = compare("--pte", pte, "--runner", listed).findings
    assert "The .pte is right here, so the fault lies on the board's side" in said(finding)


@pytest.mark.parametrize(
    ("script", "cause", "words"),
    [
        ("echo no device >&2; exit 7", "crash", "status 7. It said: no device"),
        ("echo done", "never-written", "left 0 of 2 outputs"),
    ],
)
def test_a_failing_runner_is_reported_with_its_log(compare, pair, script, cause, words):
    report = compare("--runner", shlex.join(["sh", "-c", script, "{output_dir}"]))
    assert (report.verdict, causes(report)) == ("error", [cause]) and words in said(report.findings[0])
    assert script in Path("out/artifacts/runner.log").read_text()


def test_a_hung_runner_is_ended_with_its_children(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hung = RunnerCommand.parse("sh -c 'sleep 600 & echo $! > child; wait' {output_dir}")
    with pytest.raises(DeviceFailed, match="did not end within 3 s") as failure:
        hung.run({"sample": "0", "output_dir": "."}, Path("log"), 3)
    assert failure.value.cause == "timeout"
    child = int(Path("child").read_text())
    with suppress(psutil.NoSuchProcess):
        _, alive = psutil.wait_procs([psutil.Process(child)], 2)
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_with_a_target_the_board_runs_the_checks_own_program(compare, pair):
    report = compare("--target", "xnnpack", "--runner", RUNNER + " --gain 2")
    (finding,) = report.findings
    assert "arises after the simulation" in said(finding) and report.coverage.compared == 2
    assert {"output.1.pytorch", "output.1.target", "output.1.board"} <= report.tensors["sample-0"].keys()


def test_a_fault_that_the_simulator_shares_is_blamed_on_its_operator_alone(compare, model_file):
    model = model_file(RESIZE)
    report = compare("--target", "xnnpack", "--pte", built(model))
    assert [(f.stage, {line.line for line in f.source}) for f in report.findings] == [("backend", marked(model))]
    assert "shares the simulation's error" in report.notes[-1]
    module, inputs = loaded(model)
    report = compare("--target", "xnnpack", *pulled([[module(*inputs).detach().numpy()]], samples=None))
    assert "the board does not share the error" in report.notes[-1]


def test_a_program_built_from_other_weights_is_not_blamed_on_the_board(compare, model_file):
    stale = model_file(HEALTHY, init="nn.init.normal_(self.mix.weight)", name="stale")
    model_file(HEALTHY)
    (finding,) = compare("--pte", built(stale), "--target", "xnnpack").findings
    assert finding.cause is None and "how the .pte was built" in said(finding)
    module, _ = loaded(stale)
    outputs = pulled([[module(*loaded("model.py")[1]).detach().numpy()]], samples=None)
    assert "not on the board's side" in said(compare("--pte", "model.pte", *outputs).findings[0])


def test_a_program_with_quantized_inputs_and_outputs(cli, compare, refused, model_file):
    module, inputs = loaded(model_file("return self.stem(x)"))
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(xnnpack_quantizer.get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(module, inputs).module(), quantizer)
    prepared(*inputs)
    program = torch.export.export(convert_pt2e(prepared), inputs)
    edge = to_edge(program)
    edge = edge.transform([first := QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])]).to_backend(
        XnnpackPartitioner()
    )
    Path("scales.pte").write_bytes(edge.to_executorch().buffer)
    edge._config_methods = None
    Path("bare.pte").write_bytes(edge.to_executorch().buffer)
    scale, zero_point, *_ = first.quant_args[0]

    assert f"int8 [1, 4, 9, 11], contiguous, scale {scale:.9g}" in cli("show", "scales.pte").out
    report = compare("--pte", "scales.pte")
    assert report.verdict == "clean" and 30 < report.outputs[0].sqnr_db < 60
    assert cli("compare", "model.py", "--pte", "scales.pte", "--write-inputs", "raw").status == 0
    written = np.fromfile("raw/inputs/0000.bin", np.int8).astype(float)
    assert np.abs((written - zero_point) * scale - inputs[0].numpy().ravel()).max() <= scale * 0.51
    assert causes(compare("--pte", "bare.pte", "--stored", f"input0=int8,{scale},{zero_point}")) == ["still-quantized"]
    assert "Add --stored input0=int8,SCALE,ZERO_POINT" in cli("compare", "model.py", "--pte", "bare.pte").err


def test_a_program_with_several_methods_and_another_layout(cli, compare, model_file):
    module, (x,) = loaded(model_file("return torch.relu(x + x)"))
    methods = {
        "encode": torch.export.export(module, (x.to(memory_format=torch.channels_last),)),
        "decode": torch.export.export(
            module, (torch.zeros(2, 3),), dynamic_shapes=({0: torch.export.Dim("n", max=8)},)
        ),
    }
    Path("two.pte").write_bytes(to_edge(methods, constant_methods={"rate": 16000}).to_executorch().buffer)
    shown = cli("show", "two.pte").out
    for words in ("float32 [1, 4, 9, 11], channels-last", "float32 up to [8, 3]", "aten::relu.out", "rate = 16000"):
        assert words in shown
    assert "decode, encode. Choose one with --method" in cli("compare", "model.py", "--pte", "two.pte").err
    assert "but the model's is" in cli("compare", "model.py", "--pte", "two.pte", "--method", "decode").err
    encode = ("--pte", "two.pte", "--method", "encode")
    assert compare(*encode).verdict == "clean"
    cli("compare", "model.py", *encode, "--write-inputs", "raw")
    raw = np.fromfile(Path("raw", Path("raw/input_list.txt").read_text().strip()), np.float32)
    assert np.array_equal(raw, nhwc(x.numpy()).ravel())
    assert compare(*encode, *pulled([[raw.clip(0) * 2]], samples=None)).verdict == "clean"


def test_mutated_inputs_state_and_plain_numbers_do_not_shift_the_outputs(compare, model_file):
    body = "x.mul_(n)\nself.seen.add_(x)\nreturn self.seen + 1"
    init = 'self.register_buffer("seen", torch.zeros(2, 6))'
    model = model_file(body, init=init, arguments="x, n", inputs="torch.randn(2, 6), 3")
    Path("model.pte").write_bytes(to_edge(torch.export.export(*loaded(model))).to_executorch().buffer)
    np.save("x.npy", x := np.random.default_rng(0).normal(size=(2, 2, 6)).astype(np.float32))
    assert compare("--pte", "model.pte", "--inputs", "x.npy").verdict == "clean"
    from_board = "--pte", "model.pte", *pulled([(v * 3, v * 3 + 1) for v in x], samples="x.npy")
    assert [(each := compare(*from_board)).verdict, each.complete] == ["clean", False]
    assert compare(*from_board, "--no-sequence").complete


def test_an_input_that_arms_scripts_left_is_no_output(refused, model_file):
    model_file("return x * 2")
    Path("pulled").mkdir()
    for name in ("x.bin", "i0.bin"):
        Path("pulled", name).write_bytes(bytes(4 * 4 * 9 * 11))
    assert "holds no file" in refused("--outputs", "pulled")


def test_plain_numbers_get_their_files(cli, model_file):
    model_file("return x * gain + n if on else x", arguments="x, gain, n, on", inputs="torch.randn(2), 0.5, 3, True")
    assert cli("compare", "model.py", "--write-inputs", "raw").status == 0
    files = [Path("raw", name).read_bytes() for name in Path("raw/input_list.txt").read_text().split()]
    assert files[1:] == [np.float64(0.5).tobytes(), np.int64(3).tobytes(), b"\1"]


def test_a_backend_that_this_machine_lacks_points_at_the_runner(cli, compare, refused, pair):
    assert cli("compile", "model.py", "--target", "ethos-u55-128", "--output", "npu.pte").status == 0
    assert json.loads(cli("show", "npu.pte", "--json").out)["missing_backends"] == ["EthosUBackend"]
    message = refused("--pte", "npu.pte")
    assert "needs the backend EthosUBackend" in message and "--runner" in message
    report = compare("--pte", "npu.pte", "--runner", RUNNER)
    assert report.verdict == "clean" and "was run only on the board" in report.notes[-2]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:200], "cut short or damaged"),
        (lambda whole: whole[:-20], "cut short or damaged"),
        (lambda whole: whole[:8] + b"\xff" * 500, "cut short or damaged"),
        (lambda whole: b"PK\3\4" + whole, "not an ExecuTorch program"),
        (lambda whole: whole[:4] + b"BP08" + whole[8:], "bundled program"),
    ],
)
def test_a_damaged_program_gets_a_clear_message(cli, damage, words):
    Path("bad.pte").write_bytes(damage((RELEASED / "bundle/artifacts/model.pte").read_bytes()))
    result = cli("show", "bad.pte")
    assert result.status == 2 and result.err.startswith("opdrift: bad.pte: ") and words in result.err


def test_a_second_method_is_compared_with_the_models_own(compare, model_file):
    model = model_file("return x + 1")
    model.write_text(
        model.read_text() + "Model.halve = lambda self, x: x / 2\nModelMethods = {'halve': (torch.arange(12.),)}"
    )
    flags = ("--method", "halve", "--target", "xnnpack")
    report = compare(*flags, *pulled([[np.arange(12, dtype=np.int8)]], samples=None))
    assert causes(report) == ["still-quantized"] and "fitted scale 0.5 and zero point 0" in said(report.findings[0])
    assert [(output.method, output.sqnr_db > 100) for output in report.outputs] == [("halve", False), ("forward", True)]


@pytest.mark.slow
def test_a_program_for_qnn_runs_on_the_emulator_without_a_target(check, compare, model_file):
    simulated = check(model_file(HEALTHY), "qnn", "int8").outputs[0].sqnr_db
    Path("out/artifacts/model.pte").rename("qnn.pte")
    report = compare("--pte", "qnn.pte")
    assert (report.verdict, report.outputs[0].sqnr_db) == ("clean", simulated)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_large_sparse_output_is_recognised_in_any_order(compare, model_file, dtype):
    module, inputs = loaded(model_file("return (x - 3).relu()", inputs="torch.randn(2, 3, 4, 24, 32)"))
    integers = np.round(module(*inputs).numpy() / 0.01 + 7).astype(dtype)
    (finding,) = compare(*pulled([[integers.transpose(4, 2, 0, 3, 1)]], samples=None)).findings
    assert finding.cause == "still-quantized" and "[4, 2, 0, 3, 1]" in said(finding) and "point 7" in said(finding)
