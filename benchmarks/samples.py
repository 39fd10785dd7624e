"""What a check of a whole test set costs beside a plain loop: lowering, then the backend and PyTorch on each sample.

python benchmarks/samples.py tests/models/resnet18.py --target xnnpack --samples 500 5000
"""

import argparse
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from overhead import PLAIN, check, cost

from opdrift.core import targets

CALIBRATING = 8


def write_samples(folder, example, count, seed):
    """The example, moved, with another contrast and some noise."""
    folder.mkdir()
    random = np.random.default_rng(seed)
    for index in range(count):
        moved = np.roll(example, random.integers(0, example.shape[-2:]), (-2, -1))
        varied = moved * random.uniform(0.6, 1) + random.normal(0, 0.05, example.shape)
        np.save(folder / f"{index:05}.npy", varied.astype(np.float32))
    return folder


def timed(measure, *arguments, **options):
    start = time.monotonic()
    return (*measure(*arguments, **options), time.monotonic() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model file with one float input")
    parser.add_argument("--target", required=True)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--samples", type=int, nargs="+", required=True)
    arguments = parser.parse_args()
    (example,) = runpy.run_path(arguments.model)["ModelInputs"]
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **targets.find(arguments.target).environment()}
    for count in arguments.samples:
        with tempfile.TemporaryDirectory() as folder:
            data = write_samples(Path(folder, "samples"), example.numpy(), count, 0)
            calibration = write_samples(Path(folder, "calibration"), example.numpy(), CALIBRATING, 1)
            flags = ["--target", arguments.target, "--precision", arguments.precision, "--no-cache", "--inputs", data]
            own = timed(check, arguments.model, *flags, "--calibration", calibration)
            command = [sys.executable, PLAIN / f"{arguments.target}.py", arguments.model, arguments.precision, "0"]
            named = {"SAMPLES": os.fspath(data), "CALIBRATION": os.fspath(calibration)}
            plain = timed(cost, command, environment | named)
        figures = zip(("CPU seconds", "MB", "wall seconds"), own, plain, strict=True)
        shown = (f"{what} {ours:.0f} against {theirs:.0f} ({ours / theirs:.2f}x)" for what, ours, theirs in figures)
        print(f"{arguments.target}, {count} samples: {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
