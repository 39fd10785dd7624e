"""A few of the generated export scripts get the verdict that plain ExecuTorch and PyTorch give them."""

import json
import subprocess
import sys

from stories import TESTS


def test_generated_scripts_get_the_right_verdict(tmp_path):
    flags = ["--seeds", "0", "10", "--backends", "portable", "xnnpack", "--jobs", "1", "--out", tmp_path]
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.verdicts", *flags], cwd=TESTS.parent, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    rows = [json.loads(line) for line in (tmp_path / "lane-0.jsonl").read_text().splitlines()]
    assert {(row["answer"], row["status"] in (1, 3)) for row in rows} == {("healthy", False), ("faulty", True)}
