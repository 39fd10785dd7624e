"""What a check costs beside a plain lowering and run, and beside ExecuTorch's own debugger, as ratios of one run.

python benchmarks/overhead.py tests/models/resnet18.py --target xnnpack tosa --precision fp32 int8
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from opdrift.core import targets

PLAIN = Path(__file__).parent / "plain"


def cost(command, environment):
    """CPU seconds of the whole process tree, and the peak of its summed resident memory in MB."""
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, resident(process))
            time.sleep(0.2)
        _, status, usage = ended
        if os.waitstatus_to_exitcode(status) not in (0, 1) or (command[2] != "opdrift" and status):
            log.seek(0)
            raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{log.read().decode()[-2000:]}")
    # The kernel knows the largest process's peak exactly, where sampling may miss it.
    return usage.ru_utime + usage.ru_stime, max(peak / 1e6, usage.ru_maxrss * 1024 / 1e6)


def resident(process):
    """Pages that a fork shares count once. A child that is about to start another program has none of its own."""
    with suppress(psutil.Error):
        children = [
            each for each in process.children(recursive=True) if each.memory_info() != each.parent().memory_info()
        ]
        return sum(each.memory_full_info().pss for each in (process, *children))
    return 0


def check(model, *flags, environment=None):
    with tempfile.TemporaryDirectory() as out:
        return cost([sys.executable, "-m", "opdrift", "check", model, *flags, "--out", out], environment or {})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--target", nargs="+", required=True)
    parser.add_argument("--precision", nargs="+", default=["int8"])
    arguments = parser.parse_args()
    for target in arguments.target:
        # Idle OpenMP threads would count against the plain run, since opdrift's worker lets them sleep.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **targets.find(target).environment()}
        for precision in arguments.precision:
            own = check(arguments.model, "--target", target, "--precision", precision, "--no-cache")
            print(f"{target} {precision}: check {own[0]:.1f} s, {own[1]:.0f} MB", flush=True)
            for script in sorted(PLAIN.glob(f"{target}*.py")):
                try:
                    seconds, memory = cost([sys.executable, script, arguments.model, precision], environment)
                except RuntimeError as error:
                    print(f"  {script.name}: failed with {str(error).strip().splitlines()[-1]}", flush=True)
                    continue
                print(
                    f"  {script.name}: {seconds:.1f} s, {memory:.0f} MB; "
                    f"the check takes {own[0] / seconds:.2f}x its time and {own[1] / memory:.2f}x its memory",
                    flush=True,
                )


if __name__ == "__main__":
    main()
