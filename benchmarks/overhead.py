"""What a check costs beside lowering and running the model plainly, as a ratio taken in one run.

python benchmarks/overhead.py tests/models/resnet18.py --target xnnpack tosa --precision fp32 int8
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from opdrift import backends

PLAIN = Path(__file__).parent / "plain"


def cost(command, environment):
    """CPU seconds of the whole process tree, and the peak memory of its largest process in MB."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 1) or (command[2] != "opdrift" and status):
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read().decode()[-2000:]}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--target", nargs="+", required=True)
    parser.add_argument("--precision", nargs="+", default=["int8"])
    arguments = parser.parse_args()
    for target in arguments.target:
        # Idle OpenMP threads would count against the plain run, since opdrift's worker lets them sleep.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **backends.find(target).environment()}
        for precision in arguments.precision:
            plain = cost([sys.executable, PLAIN / f"{target}.py", arguments.model, precision], environment)
            with tempfile.TemporaryDirectory() as out:
                flags = ["--target", target, "--precision", precision, "--out", out, "--no-cache"]
                check = cost([sys.executable, "-m", "opdrift", "check", arguments.model, *flags], {})
            print(
                f"{target} {precision}: plain {plain[0]:.1f} s, {plain[1]:.0f} MB; check {check[0]:.1f} s, "
                f"{check[1]:.0f} MB; time {check[0] / plain[0]:.2f}x, memory {check[1] / plain[1]:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
