"""What a check costs beside a plain lowering and run, and beside ExecuTorch's own debugger, as ratios of one run.

python benchmarks/overhead.py tests/models/resnet18.py --target xnnpack tosa --precision fp32 int8
"""

import argparse
import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from opdrift.core import machine, targets

PLAIN = Path(__file__).parent / "plain"
SET_CHILD_SUBREAPER = 36


def cost(command, environment, statuses=(0, 1)):
    """CPU seconds of the whole process tree, and the peak of its summed resident memory in MB."""
    # A process that outlives its parent is handed to this one, so that its time counts too.
    ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1)
    before = os.times()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, machine.resident_bytes(process.pid, peak))
            time.sleep(0.5)
        _, status, usage = ended
        time.sleep(2)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if os.waitstatus_to_exitcode(status) not in statuses or (command[2] != "opdrift" and status):
            log.seek(0)
            raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{log.read().decode()[-2000:]}")
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    # The kernel knows the largest process's peak exactly, where sampling may miss it.
    return seconds, max(peak / 1e6, usage.ru_maxrss * 1024 / 1e6)


def check(model, *flags, environment=None):
    with tempfile.TemporaryDirectory() as out:
        return cost([sys.executable, "-m", "opdrift", "check", model, *flags, "--out", out], environment or {})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--target", nargs="+", required=True)
    parser.add_argument("--precision", nargs="+", default=["int8"])
    parser.add_argument("--decode", default="0", help="tokens after the prompt, for a language model on xnnpack")
    parser.add_argument("--no-peers", action="store_true", help="leave out ExecuTorch's own debugger")
    arguments = parser.parse_args()
    flags = ["--no-cache", *["--decode", arguments.decode] * (arguments.decode != "0")]
    for target in arguments.target:
        # Idle OpenMP threads would count against the plain run, since opdrift's worker lets them sleep.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **targets.find(target).environment()}
        for precision in arguments.precision:
            own = check(arguments.model, "--target", target, "--precision", precision, *flags)
            print(f"{target} {precision}: check {own[0]:.1f} s, {own[1]:.0f} MB", flush=True)
            for script in sorted(PLAIN.glob(f"{target}.py" if arguments.no_peers else f"{target}*.py")):
                command = [sys.executable, script, arguments.model, precision, arguments.decode]
                try:
                    seconds, memory = cost(command, environment)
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
