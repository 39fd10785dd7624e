"""What each feature costs through each interface, in CPU time of one run, beside the same work without opdrift.

python benchmarks/interfaces.py tests/models/small_cnn.py tests/models/resnet50.py --samples 1 200

Each model file has one float input, and is lowered for xnnpack in int8.
"""

import argparse
import os
import runpy
import sys
import tempfile
from pathlib import Path

from overhead import PLAIN, cost
from samples import CALIBRATING, write_samples

TARGET = ("--target", "xnnpack", "--precision", "int8")
LOADING = """
import runpy
model = runpy.run_path({model!r})
given = model["ModelUnderTest"], model["ModelInputs"]
data = dict(target="xnnpack", precision="int8", samples={samples!r}, calibration={calibration!r})
"""
IN_PYTHON = LOADING + "import opdrift\nopdrift.check(*given, **data, out='python')"
IN_PYTEST = (
    LOADING
    + """
from opdrift.comparators import AllClose
def test_it(opdrift):
    opdrift.assert_matches(*given, **data, compare=AllClose(atol=1e9))
"""
)
WITH_A_FAULT = """
import runpy, torch
model = runpy.run_path({model!r})
class Faulty(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model["ModelUnderTest"]
    def forward(self, x):
        return self.inner(x), {fault}
ModelUnderTest, ModelInputs = Faulty().eval(), model["ModelInputs"]
"""
# Both are real in ExecuTorch 1.6.
WRONG = "torch.nn.functional.interpolate(x, scale_factor=0.8, mode='bilinear')"
CRASH = "torch.nn.functional.adaptive_max_pool2d(x, 3)"
ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "OPDRIFT_CACHE": "off"}


def python(*words, **variables):
    return cost([sys.executable, *words], ENVIRONMENT | variables, statuses=(0, 1, 3, 4))[0]


def opdrift(*words, **variables):
    return python("-m", "opdrift", *words, **variables)


def show(what, seconds, against, baseline):
    print(f"| {what} | {seconds:.1f} s | {against} | {baseline:.1f} s | {seconds / baseline:.2f} |", flush=True)


def written(name, text):
    Path(name).write_text(text)
    return name


def interfaces(model, example, count):
    """Leaves the bundle `check`."""
    samples, calibration = (
        os.fspath(write_samples(Path(name).resolve(), example, number, seed))
        for seed, (name, number) in enumerate({f"samples-{count}": count, f"data-{count}": CALIBRATING}.items())
    )
    names = {"model": model, "samples": samples, "calibration": calibration}
    data, script = ("--inputs", samples, "--calibration", calibration), (PLAIN / "xnnpack.py", model, "int8", "0")
    plain = python(*script, SAMPLES=samples, CALIBRATION=calibration)

    def beside_plain(what, seconds):
        show(f"{what}, {count} sample{'s' * (count > 1)}", seconds, "the plain loop", plain)

    beside_plain("`check`", opdrift("check", model, *TARGET, *data, "--out", "check"))
    beside_plain("`opdrift.check`", python("-c", IN_PYTHON.format(**names)))
    beside_plain("pytest", python("-m", "pytest", written("test_it.py", IN_PYTEST.format(**names))))
    beside_plain("`run`", opdrift("run", "--inputs", samples, "--out", "run", *script, CALIBRATION=calibration))
    cached = [opdrift("check", model, *TARGET, *data, "--out", "cached", OPDRIFT_CACHE="cache") for _ in range(2)]
    beside_plain("`check` from the cache", cached[1])
    swept = opdrift(
        "sweep", model, "--targets", "xnnpack", "--precisions", "int8,fp32", *data, "--out", f"sweep-{count}"
    )
    floats = python(PLAIN / "xnnpack.py", model, "fp32", "0", SAMPLES=samples)
    show(f"`sweep` of two precisions, {count} sample{'s' * (count > 1)}", swept, "both loops", plain + floats)


def findings(model):
    clean = opdrift("check", model, *TARGET, "--out", "clean")
    wrong, crashing = (
        written(f"{n}.py", WITH_A_FAULT.format(model=model, fault=f)) for n, f in (("a", WRONG), ("b", CRASH))
    )
    show("a finding", opdrift("check", wrong, *TARGET, "--out", "wrong"), "a clean check", clean)
    show("a crash, located", opdrift("check", crashing, *TARGET, "--out", "crash"), "a clean check", clean)
    show("`reduce`", opdrift("reduce", "wrong"), "a clean check", clean)
    show("`fix`", opdrift("fix", "wrong"), "a clean check", clean)
    show(
        "`survey` of the model's operators",
        opdrift("survey", *TARGET, "--like", model, "--no-reproducers"),
        "a clean check",
        clean,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=os.path.abspath)
    parser.add_argument("--samples", type=int, nargs="+", default=[1, 200])
    arguments = parser.parse_args()
    for model in arguments.models:
        print(f"\n{Path(model).name}\n\n| what | CPU time | beside | which takes | ratio |\n|---|---|---|---|---|")
        example = runpy.run_path(model)["ModelInputs"][0].numpy()
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            for count in arguments.samples:
                interfaces(model, example, count)
            findings(model)
            torch = python("-c", "import torch")
            show("start-up: `--help`", opdrift("--help"), "`import torch`", torch)
            show("`show` of the largest bundle", opdrift("show", "check"), "`import torch`", torch)
            show("`diff` of two such", opdrift("diff", "check", "cached"), "`import torch`", torch)
            os.chdir(Path(model).parent)


if __name__ == "__main__":
    main()
