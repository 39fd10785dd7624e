"""Judges some seeds, and prints a line for each: `python -m benchmarks.verdicts.lane FOLDER BACKENDS SEED...`.

Each script runs twice, in forks of this process, which spares it the imports: plainly, and under `opdrift run`.
"""

import importlib
import json
import os
import runpy
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

from benchmarks.verdicts import choices, scripts
from opdrift import commands
from opdrift.core import children
from opdrift.core.isolation import Died, isolated
from opdrift.driver import script
from opdrift.engine.capture import launch

_SECONDS = 300
_IMPORTED = {
    "xnnpack": ("executorch.backends.xnnpack.partition.xnnpack_partitioner",),
    "tosa": ("executorch.backends.arm.tosa.partitioner", "executorch.backends.arm.quantizer"),
}
# The relative errors up to which a script is healthy, and from which it is faulty. Between them it has no answer.
_BOUNDS = {"fp32": (1e-4, 0.01), "fp16": (0.01, 0.1), "int8": (0.05, 0.15), "int4": (0.25, 0.5)}


def answer(own, errors):
    if errors is None:
        return "faulty"
    kind = "int4" if own.quantization == "int4" else "int8" if own.quantization != "none" else "fp32"
    bounds = _BOUNDS["fp16" if (own.backend, kind) == ("qnn", "fp32") else kind]
    pairs = [(errors[0], bounds), (errors[1], _BOUNDS["int8"] if kind == "int4" else bounds)]
    if any(error >= wrong for error, (_, wrong) in pairs):
        return "faulty"
    return "healthy" if all(error <= right for error, (right, _) in pairs) else "unclear"


def in_fork(log, work):
    def logged():
        for descriptor in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        return work()

    return isolated(logged, _SECONDS)


def judged(own, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "oracle.py").write_text(scripts.oracle(own))
    (folder / "export.py").write_text(scripts.script(own))
    try:
        errors = in_fork(folder / "oracle.log", lambda: runpy.run_path(str(folder / "oracle.py"))["ERRORS"])
    except Died:
        errors = None

    def status_of(command):
        try:
            return in_fork(folder / "export.log", lambda: launch.main(*command[3:]))
        except Died as death:
            return death.status or 1

    def started(command, **_):
        return nullcontext(SimpleNamespace(wait=lambda: status_of(command)))

    script.children = SimpleNamespace(scratch=children.scratch, started=started)
    with (folder / "opdrift.log").open("w") as log, redirect_stdout(log):
        status = commands.main(["run", "--out", str(folder / "bundle"), str(folder / "export.py")])
    return {**asdict(own), "errors": errors, "answer": answer(own, errors), "status": status}


def main(folder, backends, *seeds):
    weights = json.loads(backends)
    for module in (
        "opdrift.engine.capture.script_tracer",
        *(name for each in weights for name in _IMPORTED.get(each, ())),
    ):
        importlib.import_module(module)
    # A worker serves one backend's environment, so each backend's scripts go together.
    for own in sorted((choices.drawn(int(seed), weights) for seed in seeds), key=lambda own: own.backend):
        print(json.dumps(judged(own, Path(folder, str(own.seed)))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
