"""Generates export scripts from seeds, and holds opdrift's verdict on each against plain ExecuTorch and PyTorch.

python -m benchmarks.verdicts --seeds 10000 10500 --out /tmp/verdicts
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.verdicts.choices import BACKENDS
from opdrift.core import targets

MOST_FALSE_ALARMS, MOST_INCOMPLETE = 0.01, 0.02


def results(seeds, backends, out, jobs):
    environment = {name: value for each in backends for name, value in targets.find(each).environment().items()}
    weights = json.dumps({name: BACKENDS[name] for name in backends})
    logs = [out / f"lane-{number}.jsonl" for number in range(jobs)]
    lanes = []
    for number, log in enumerate(logs):
        with log.open("w") as stream:
            command = [sys.executable, "-m", "benchmarks.verdicts.lane", out, weights, *map(str, seeds[number::jobs])]
            lanes.append(
                subprocess.Popen(command, stdout=stream, env=os.environ | environment, cwd=Path(__file__).parents[2])
            )
    if any([lane.wait() for lane in lanes]):  # noqa: C419
        sys.exit("A lane failed.")
    return [json.loads(line) for log in logs for line in log.read_text().splitlines()]


def outcome(row):
    """A refusal counts against opdrift too."""
    if row["answer"] == "faulty":
        return {0: "false CLEAN", 1: "found", 3: "found"}.get(row["status"], "faulty, with no verdict")
    if row["answer"] == "healthy":
        return {0: "clean", 4: "incomplete"}.get(row["status"], "false alarm")
    return "no answer"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 500), metavar=("FIRST", "END"))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, required=True, help="for each seed's script, logs and bundle")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = results(range(*arguments.seeds), arguments.backends, arguments.out.resolve(), arguments.jobs)
    for row in (row for row in rows if outcome(row) not in ("found", "clean")):
        print(f"{outcome(row)}: seed {row['seed']}, {row['backend']}, put in {row['fault']}, errors {row['errors']}")
    for backend in (*arguments.backends, None):
        counts = Counter(outcome(row) for row in rows if backend in (None, row["backend"]))
        print(f"{backend or 'all'}: " + ", ".join(f"{count} {name}" for name, count in sorted(counts.items())))
    healthy = sum(row["answer"] == "healthy" for row in rows)
    return int(
        bool(counts["false CLEAN"])
        or counts["false alarm"] > MOST_FALSE_ALARMS * healthy
        or counts["incomplete"] > MOST_INCOMPLETE * healthy
    )


if __name__ == "__main__":
    sys.exit(main())
