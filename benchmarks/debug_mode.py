"""What Arm's debug mode adds to the CPU time of `opdrift compile`, as ratios taken in one run.

python benchmarks/debug_mode.py tests/models/resnet18.py --target tosa
"""

import argparse
import statistics
import sys
import tempfile

from overhead import cost

MODES = {"off": [], "json": ["--enable_debug_mode", "json"], "tosa": ["--enable_debug_mode", "tosa"]}


def seconds(model, target, flags):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "opdrift", "compile", model, "--target", target, "-o", out, "-i", out]
        return cost([*command, *flags], {})[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--target", default="tosa")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds = [
        {mode: seconds(arguments.model, arguments.target, flags) for mode, flags in MODES.items()}
        for _ in range(arguments.rounds)
    ]
    medians = {mode: statistics.median(times[mode] for times in rounds) for mode in MODES}
    for mode, median in medians.items():
        print(f"{mode}: {median:.1f} s, {median / medians['off']:.2f}x")


if __name__ == "__main__":
    main()
