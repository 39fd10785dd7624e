"""How opdrift's own time grows with the operators.

python benchmarks/scaling.py --target xnnpack --precision fp32
"""

import argparse
import gc
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

from opdrift.bundle import staging
from opdrift.core import targets
from opdrift.core.job import Job, Route, Settings, Subject, Workspace
from opdrift.core.progress import quietly
from opdrift.driver import finishing
from opdrift.engine import hooks

CHAIN = """
import torch

class Block(torch.nn.Linear):
    def forward(self, x):
        return x + torch.tanh(super().forward(x)) * 0.1

ModelUnderTest = torch.nn.Sequential(*(Block(16, 16) for _ in range({operators} // 4))).eval()
ModelInputs = (torch.randn(4, 16),)
"""
spent = Counter()


def cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def counted(function, account):
    def call(*args, **kwargs):
        start = cpu_seconds()
        try:
            return function(*args, **kwargs)
        finally:
            spent[account] += cpu_seconds() - start

    return call


def by_operators(arguments, folder):
    """opdrift's share is all but export, quantizing and lowering, and what its hooks do inside those."""
    hooked = hooks.hooked

    def counting(path, wrapper):
        def wrap(original, *args, **kwargs):
            return wrapper(counted(original, "theirs"), *args, **kwargs)

        return hooked(path, counted(wrap, "ours"))

    hooks.hooked = counting
    from opdrift.engine.jobs import pipeline
    from opdrift.engine.load.model import Eager
    from opdrift.engine.lower import lowering
    from opdrift.engine.record.recorder import Recorder

    lowering.lower, Eager.export = counted(lowering.lower, "theirs"), counted(Eager.export, "theirs")
    Recorder.adopt = counted(Recorder.adopt, "ours")
    gc.set_threshold(100_000, 50, 100)  # as in the worker

    def measured(operators):
        (model := folder / f"chain{operators}.py").write_text(CHAIN.format(operators=operators))
        spent.clear()
        start, recipe = cpu_seconds(), targets.recipe_for(arguments.target, arguments.precision)
        with staging.staged(folder / "out") as bundle:
            job = Job(Subject(model), Settings(recipe), Workspace(bundle, cache=False))
            report = finishing.finish(bundle, pipeline.diagnose(job, Route(), quietly))
        assert report.coverage.compared == operators
        whole = cpu_seconds() - start
        return whole, whole - spent["theirs"] + spent["ours"]

    measured(8)  # the imports count for neither size
    first = None
    for operators in (200, 2000):
        whole, own = measured(operators)
        first = first or own
        print(
            f"{operators} operators: {whole:.1f} s, of which opdrift's own {own:.1f} s, {own / first:.1f}x", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", required=True)
    parser.add_argument("--precision", default="int8")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        by_operators(arguments, Path(folder))


if __name__ == "__main__":
    main()
