"""How much faster a check is when its lowering is in the cache: from the command line, and in a warm process.

python benchmarks/cache.py tests/models/resnet18.py --target xnnpack --precision int8
"""

import argparse
import os
import runpy
import tempfile
import time

import psutil
from overhead import check

import opdrift


def tree_seconds():
    processes = (psutil.Process(), *psutil.Process().children(recursive=True))
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def timed(work):
    """CPU seconds of this process and its worker, and seconds on the clock."""
    cpu, clock = tree_seconds(), time.perf_counter()
    work()
    return tree_seconds() - cpu, time.perf_counter() - clock


def command(*words):
    clock = time.perf_counter()
    return check(*words)[0], time.perf_counter() - clock


def show(what, cold, cached):
    print(
        f"{what}: cold {cold[0]:.1f} s of CPU, cached {cached[0]:.1f} s, {cold[0] / cached[0]:.1f}x; "
        f"on the clock {cold[1]:.1f} s and {cached[1]:.1f} s, {cold[1] / cached[1]:.1f}x",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--target", required=True)
    parser.add_argument("--precision", default="int8")
    arguments = parser.parse_args()
    flags = ("--target", arguments.target, "--precision", arguments.precision)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPDRIFT_CACHE"] = f"{folder}/command"
        show("command", *(command(arguments.model, *flags) for _ in range(2)))

        script = runpy.run_path(arguments.model)

        def call(cached):
            model, inputs = script["ModelUnderTest"], script["ModelInputs"]
            assert opdrift.check(model, inputs, target=arguments.target, precision=arguments.precision).cached == cached

        # The first call starts the worker and loads its modules. It counts for neither side.
        os.environ["OPDRIFT_CACHE"] = f"{folder}/first"
        call(cached=False)
        os.environ["OPDRIFT_CACHE"] = f"{folder}/warm"
        cold = timed(lambda: call(cached=False))
        for number in (1, 2, 3):
            show(f"warm process, re-check {number}", cold, timed(lambda: call(cached=True)))


if __name__ == "__main__":
    main()
