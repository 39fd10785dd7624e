"""The accuracy benchmark's faults bite and are located, and its scoring can fail."""

import subprocess
import sys
from importlib import import_module

import pytest
from stories import TESTS

ROOT = TESTS.parent
COMMON = {"scale", "weight", "bias", "axes", "padding"}
BITING = {
    "tiny.xnnpack.int8": COMMON | {"zero point"},
    "tiny.tosa.int8": COMMON | {"zero point"},
    "tiny.tosa.fp32": COMMON | {"activation"},
    "tiny.qnn.int8": COMMON | {"zero point"},
    "tiny.neutron-ir.int8": COMMON | {"zero point"},
}


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: import_module(f"benchmarks.accuracy.{name}")


@pytest.mark.slow
def test_each_kind_of_fault_bites_on_each_backend_and_is_located(part, tmp_path):
    command = [sys.executable, "-m", "benchmarks.accuracy", "--tiny", "--out", tmp_path]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for configuration, kinds in BITING.items():
        runs = part("results").read(tmp_path / f"{configuration}.seed-0.jsonl")
        assert [run.findings for run in runs if not run.fault] == [()] * 3
        faulty = [run for run in runs if run.fault and run.fault.size]
        assert {run.fault.kind for run in faulty} >= kinds, configuration
        for run in (run for run in faulty if run.fault.counts):
            assert [(found.stage, found.operators[0]) for found in run.findings] == [("backend", *run.fault.operators)]
    assert "`QNNIntermediateDebugger`, largest jump" in finished.stdout


def test_wrong_answers_count_against_a_method(part):
    results, scoring = part("results"), part("scoring")

    def run(broken, blamed, errors):
        fault = broken and results.Injected("scale", "", (broken,), "", 8, "LSB")
        findings = tuple(results.Accusation("backend", tuple(names), "") for names in blamed)
        rows = tuple(results.Row((name,), {"error": error}) for name, error in zip("abc", errors, strict=True))
        return results.Run("model", fault, findings, {"table": rows})

    runs = [
        run(None, ["c"], (1, 2, 3)),
        run("a", ["a"], (9, 9, 9)),
        run("b", ["c", "b"], (1, 5, 20)),
        run("c", ["abcde"], (1, 2, 4)),
    ]
    assert scoring.score(runs) == scoring.Score(located=1, faults=3, alarms=1, healthy=1)
    assert scoring.at_best(runs, "table", scoring.first_past) == scoring.Score(3, 3, 0, 1)
    assert scoring.at_best(runs, "table", scoring.largest_jump) == scoring.Score(2, 3, 0, 1)
    assert not part("tables").holds(runs)
