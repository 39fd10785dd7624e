"""A few of the generated export scripts get the verdict that plain ExecuTorch and PyTorch give them."""

import json
import subprocess
import sys

import pytest
from stories import TESTS


def judged(folder, *flags):
    command = [sys.executable, "-m", "benchmarks.verdicts", *flags, "--jobs", "1", "--out", folder]
    finished = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return [json.loads(line) for line in (folder / "lane-0.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_generated_scripts_get_the_right_verdict(tmp_path):
    rows = judged(tmp_path, "--seeds", "0", "10", "--backends", "portable", "xnnpack")
    assert {(row["answer"], row["status"] in (1, 3)) for row in rows} == {("healthy", False), ("faulty", True)}


def test_state_on_qnn_survives_a_second_load_of_the_same_blob(tmp_path):
    (row,) = judged(tmp_path, "--seeds", "10253", "10254")
    assert (row["backend"], row["state"], row["answer"], row["status"]) == ("qnn", "inplace", "healthy", 0)
