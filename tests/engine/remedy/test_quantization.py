"""From "int8 ruins my model" to a build that meets the goal: goals, the sensitivity analysis, and the search."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pasting import pasted
from stories import HEALTHY, RESIZE, TESTS
from torch import nn

import opdrift

# One channel of the hidden layer is 300 times the others, and the next layer hardly reads it.
OUTLIER = {
    "forward": "return self.head(torch.tanh(self.down(self.up(x).relu())))",
    "init": """
        self.up, self.down, self.head = nn.Linear(16, 32), nn.Linear(32, 16), nn.Linear(16, 10)
        self.up.weight.data[3] *= 300
        self.down.weight.data[:, 3] /= 3000
    """,
    "inputs": "torch.randn(8, 16)",
}
# The same, where a second reader of the tensor keeps its channels from being rescaled.
SHARED_OUTLIER = OUTLIER | {"forward": "x = self.up(x)\nreturn self.head(self.down(x) + x[:, 8:24])"}
DATA = ("--calibration", "calibration.npy", "--inputs", "test.npy")


@pytest.fixture
def data(tmp_path):
    rows = np.random.default_rng(0).standard_normal((20, 8, 16)).astype(np.float32)
    np.save(tmp_path / "calibration.npy", rows[:16])
    np.save(tmp_path / "test.npy", rows[16:])


def test_a_ruined_model_is_explained_repaired_and_compiled(check, cli, model_file, data):
    model = model_file(**OUTLIER)
    found = check(model, "xnnpack", "int8", *DATA).sensitivity
    worst = min(found.scales, key=lambda scale: scale.sqnr_db)
    assert (worst.id, worst.weight, worst.bits, worst.simulated) == ("relu", False, 8, True)
    assert found.activations_sqnr_db < 15 < 30 < found.weights_sqnr_db
    assert "relu" in cli("show", "out", "--sensitivity").out.partition("clipped")[2].splitlines()[1]

    fixed = cli("fix", "out")
    assert (fixed.status, fixed.out.split()[0], "DIVERGED" in fixed.out) == (0, "FIXED", False)
    fix = opdrift.load("out").fix
    assert (fix.recipe.quantization.equalize, fix.recipe.overrides, fix.flattered) == (True, (), False)
    assert fix.recipe.calibration == str(Path("calibration.npy").resolve())
    assert fix.before.sqnr_db < 15 < 20 < fix.after.sqnr_db
    assert fix.after.cost.macs == {"8-bit": 8 * (16 * 32 + 32 * 16 + 16 * 10), "16-bit": 0, "float": 0}
    assert [attempt.chosen for attempt in fix.tried if attempt.lowered] == [True]

    assert cli("compile", model, "--recipe", "out/recipe.json", "-o", "model.pte").status == 0
    assert Path("model.pte").stat().st_size == fix.after.size_bytes
    Path("export.py").write_text(
        pasted((TESTS / "scripts/export_model.py").read_text(), Path("out/fix.txt").read_text())
    )
    script = subprocess.run([sys.executable, "export.py", model, "xnnpack", "int8"], capture_output=True, text=True)
    assert float(script.stdout.split()[-1]) > 20, script.stderr


def test_on_an_npu_the_search_widens_and_leaves_nothing_to_the_cpu(check, cli, model_file, data):
    model = model_file(**SHARED_OUTLIER)
    fix = check(model, "ethos-u85-256", "int8", *DATA, "--fix").fix
    assert (fix.verified, fix.after.cpu_operators, fix.after.sqnr_db > 20, bool(fix.snippet)) == (True, 0, True, True)
    # The layer that makes the outlier only writes 16 bits, and the one that reads it gets even channels.
    assert (fix.after.cost.macs["16-bit"], fix.recipe.nodes("equalize")) == (0, {"linear_1"})
    assert "linear" in fix.recipe.nodes("16bit-result")
    assert cli("check", model, "--recipe", "out/recipe.json", "--inputs", "test.npy", "--out", "again").status == 0


def test_a_search_without_calibration_data_or_without_time_says_so(check, cli, model_file):
    check(model_file(**OUTLIER), "xnnpack", "int8")
    hurried = cli("fix", "out", "--budget", "0")
    assert (hurried.status, hurried.out.split()[:2], "--budget" in hurried.out) == (1, ["NOT", "FIXED"], True)
    assert "The proof is flattered" in cli("fix", "out").out


def test_a_fix_never_calibrates_on_the_samples(check, model_file, tmp_path):
    np.save(tmp_path / "dim.npy", np.random.default_rng(0).standard_normal((4, 4, 9, 11)) / 10)
    fix = check(model_file(HEALTHY), "xnnpack", "int8", "--calibration", "dim.npy", "--fix").fix
    assert fix.attempts
    assert fix.recipe is None or fix.recipe.calibration.endswith("dim.npy")


def test_a_goal_decides_the_verdict_and_fix_works_towards_it(check, cli, model_file, data):
    model = model_file(**OUTLIER)
    met = check(model, "xnnpack", "int8", *DATA, "--min-cosine", "0.5")
    assert (met.verdict, met.outputs[0].sqnr_db < 20, met.sensitivity) == ("clean", True, None)
    (limit,) = met.goal
    sides = (
        [met.tensors[f"sample-{n}"][f"output.0.{side}"].ravel() for side in ("target", "pytorch")] for n in range(4)
    )
    cosines = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in sides]
    assert (limit.measure.target, limit.measure.worst_sample) == (pytest.approx(np.mean(cosines)), np.argmin(cosines))

    Path("error.py").write_text("def largest(target, pytorch):\n    return abs(target - pytorch).max()\n")
    assert cli("fix", "out", "--measure", "error.py:largest", "--max-measure", "0.03").status == 0
    fix = opdrift.load("out").fix
    assert fix.after.goal[0].measure.target <= 0.03 < fix.before.goal[0].measure.target
    forgotten = cli("fix", "out")
    assert (forgotten.status, "--measure" in forgotten.err) == (2, True)


def test_a_missed_goal_is_a_finding_where_the_sqnr_is_fine_and_a_met_one_hides_no_fault(check, model_file):
    (finding,) = check(model_file(HEALTHY), "xnnpack", "int8", "--min-cosine", "0.9999999").findings
    assert (finding.stage, finding.cause, finding.sample) == ("quantize", "goal", 0)
    report = check(model_file(RESIZE), "xnnpack", "fp32", "--min-cosine", "0")
    assert (report.goal[0].met, [finding.stage for finding in report.findings]) == (True, ["backend"])


def test_a_goal_for_the_classes_excuses_no_other_output(check, model_file, data):
    two = OUTLIER | {"forward": "return self.head(x), self.down(self.up(x).relu())"}
    report = check(model_file(**two), "xnnpack", "int8", *DATA, "--min-agreement", "0.8")
    assert (report.goal[0].met, {finding.stage for finding in report.findings}) == (True, {"quantize"})


def test_outputs_that_cannot_be_measured_miss_the_goal_and_a_wrong_goal_blames_nothing(check, cli, model_file):
    Path("error.py").write_text("def mean(target, pytorch):\n    return abs(target - pytorch.astype(float)).mean()\n")
    model = model_file("return x * x", inputs="torch.randn(2, 16) * 900")
    report = check(model, "xnnpack", "fp16", "--measure", "error.py:mean", "--max-measure", "1")
    assert (report.verdict, any("cannot be measured" in note for note in report.notes)) == ("diverged", True)
    refused = cli("check", model, "--target", "xnnpack", "--measure", "error.py:mean", "--min-measure", "1")
    assert (refused.status, "no build can do better" in refused.err) == (2, True)


def test_from_python_a_goal_takes_a_function_that_cannot_be_imported():
    torch.manual_seed(0)
    model, factor = nn.Linear(16, 4).eval(), 2

    def run(**more):
        return opdrift.check(model, torch.randn(4, 16), target="xnnpack", precision="int8", **more)

    report = run(measure=lambda target, pytorch: factor, goal={"max_measure": 1}, quantization={"observer": "mse"})
    assert (report.verdict, report.goal[0].measure.target, report.recipe.quantization.observer) == (
        "diverged",
        2,
        "mse",
    )
    with pytest.raises(opdrift.BadInput, match="2 labels for 4 predictions"):
        run(labels=[0, 1], goal={"min_accuracy": 0.1})
    with pytest.raises(opdrift.BadInput, match="min_cosine"):
        run(goal={"cosine": 0.9})


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--target xnnpack --precision int8 --min-accuracy 0.9", "--labels"),
        ("--target xnnpack --precision int8 --min-agreement 95", "between 0 and 1"),
        (
            "--target xnnpack --precision int8 --set float:nowhere",
            "nowhere: no module has such a name. The nearest are",
        ),
        ("--target xnnpack --precision int8 --set wide:stem", "is no rule"),
        ("--target xnnpack --precision int8 --recipe typo.json", "has no field 'observers'"),
        ("--target xnnpack --observer mse", "quantizes nothing"),
        ("--target xnnpack --precision int8 --scheme dynamic --observer mse", "cannot go with an observer"),
        ("--target tosa --scheme dynamic", "dynamic on xnnpack int8"),
    ],
)
def test_what_cannot_be_done_is_refused(cli, model_file, flags, says):
    Path("typo.json").write_text(
        json.dumps({"target": "xnnpack", "precision": "int8", "quantization": {"observers": 1}})
    )
    result = cli("check", model_file(HEALTHY), *flags.split())
    assert (result.status, says in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    ("target", "precision", "flags"),
    [
        ("tosa", "int8", "--set 16bit:stem --set 16bit::relu"),  # a fused ReLU must survive a symmetric range
        ("tosa", "16a8w", "--observer mse --weight-ranges mse --equalize --bias-correction"),
        ("qnn", "int8", "--observer percentile --weight-ranges mse --equalize --bias-correction"),
        ("neutron-ir", "int8", "--observer minmax --weight-ranges mse --bias-correction"),
    ],
)
def test_the_remedies_lower_and_accuse_nothing(check, model_file, target, precision, flags):
    layers = "self.stem, self.mix = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 8, 1)"
    model = model_file("return self.mix(self.stem(x).relu())", init=layers, inputs="torch.randn(1, 32, 6, 6)")
    report = check(model, target, precision, *flags.split())
    assert (report.findings, report.complete, any(row.on_cpu for row in report.operators)) == ((), True, False)


def test_a_table_can_follow_a_layer_that_only_writes_16_bits(check, model_file):
    model = model_file("return F.gelu(self.only(x))", init="self.only = nn.Linear(8, 8)", inputs="torch.randn(1, 4, 8)")
    report = check(model, "tosa", "int8", "--set", "16bit-result:only", "--set", "16bit::gelu")
    assert (report.verdict, report.cost.macs["16-bit"], report.cost.operators["16-bit"]) == ("clean", 0, 1)


def test_the_simulation_of_dynamic_scales_is_that_of_the_runtime(check, model_file):
    rows = "torch.randn(8, 16) * torch.tensor([30.0] + [1] * 7)[:, None]"
    model = model_file("return F.normalize(self.only(x))", init="self.only = nn.Linear(16, 64)", inputs=rows)
    report = check(model, "xnnpack", "int8", "--scheme", "dynamic", "--sensitivity")
    (output,) = report.outputs
    assert output.quantized_sqnr_db + 10 < output.sqnr_db == pytest.approx(report.sensitivity.sqnr_db, abs=1)


def test_groupwise_weights_take_half_the_room_and_a_fix_gives_back_their_bits(check, model_file):
    layers = "self.wide, self.odd = nn.Linear(256, 200), nn.Linear(200, 8)"
    model = model_file("return self.odd(self.wide(x))", init=layers, inputs="torch.randn(1024, 256)")
    report = check(model, "xnnpack", "int8", "--scheme", "groupwise", "--min-sqnr", "30", "--fix")
    weights = {scale.module: scale for scale in report.sensitivity.scales if scale.weight}
    assert {module: scale.bits for module, scale in weights.items()} == {"wide": 4, "odd": 8}
    assert [(finding.stage, finding.module) for finding in report.findings] == [("quantize", "wide")]
    assert report.outputs[0].sqnr_db == pytest.approx(weights["wide"].sqnr_db, abs=0.5)
    assert not any(row.on_cpu for row in report.operators)
    assert report.cost.weight_bytes == 256 * 200 // 2 + 200 * 8 + 4 * 208
    assert (report.fix.verified, report.fix.changes) == (True, ("--scheme dynamic",))
    (forecast,) = (each for each in report.sensitivity.forecasts if each.remedy == "--scheme dynamic")
    assert forecast.sqnr_db == pytest.approx(report.fix.after.sqnr_db, abs=1)
    # With that weight in float, the dynamic scales and the other weight still make their noise.
    restored = float(re.search(r"and ([\d.]+) dB with this scale's", report.findings[0].evidence[0])[1])
    assert restored < report.sensitivity.activations_sqnr_db
    assert "input x" in [scale.input for scale in report.sensitivity.scales]
    assert report.size_bytes < 0.7 * report.fix.after.size_bytes


def test_equalizing_helps_groupwise_weights(check, model_file):
    layers = """
        self.norm, self.only = nn.LayerNorm(64), nn.Linear(64, 16)
        self.norm.weight.data[0] = 300
        self.only.weight.data[:, 0] /= 300
    """
    model = model_file("return self.only(self.norm(x))", init=layers, inputs="torch.randn(32, 64)")
    plain, equalized = (
        check(model, "xnnpack", "int8", "--scheme", "groupwise", *more) for more in ([], ["--equalize"])
    )
    assert equalized.outputs[0].sqnr_db > plain.outputs[0].sqnr_db + 6


def test_the_search_follows_the_buffers_of_a_sequence(check, model_file, tmp_path):
    layers = """
        self.first, self.head = nn.Linear(64, 64), nn.Linear(64, 5)
        self.register_buffer("last", torch.zeros(4, 64))
        self.first.bias.data[0], self.head.weight.data[:, 0] = 200, 0
    """
    body = "late = self.head(self.last)\nself.last.copy_(self.first(x))\nreturn late"
    torch.save(list(torch.randn(4, 4, 64, generator=torch.Generator().manual_seed(0))), tmp_path / "calls.pt")
    model = model_file(body, init=layers, inputs="torch.randn(4, 64)")
    report = check(model, "xnnpack", "int8", "--inputs", "calls.pt", "--sequence", "--fix")
    assert report.fix.tried[0].price.sqnr_db == pytest.approx(report.outputs[0].sqnr_db, abs=1)
    assert report.fix.verified


def test_a_script_gets_lines_that_were_searched_on_its_own_calibration(cli, model_file, data):
    result = cli(
        "run",
        "--inputs",
        "test.npy",
        "--fix",
        "--out",
        "out",
        TESTS / "scripts/export_model.py",
        model_file(**OUTLIER),
        "xnnpack",
        "int8",
    )
    fix = opdrift.load("out").fix
    assert (fix.verified, fix.flattered, fix.recipe.quantization.equalize) == (True, False, True), result.out
