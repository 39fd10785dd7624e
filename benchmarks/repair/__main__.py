"""Sets `opdrift fix` beside whole-model settings, NNCF and AIMET, on the same models and data.

python -m benchmarks.repair --out DIR --peers PACKAGES [--only minilm.xnnpack ...] [--tools fix nncf ...]

PACKAGES is a folder with NNCF and AIMET; docs/measurements.md says how to fill it. Results that DIR holds are kept.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import opdrift
from opdrift.core.words import shares

HERE = Path(__file__).parent
GOALS = {"minilm.xnnpack": 20, "vit.xnnpack": 20, "distilgpt2.xnnpack": 20, "resnet18.tosa": 28, "minilm.tosa": 20}
SETTINGS = {
    "xnnpack": ["--observer minmax", "--scheme dynamic"],
    "tosa": ["--observer minmax", "--precision 16a8w --observer minmax"],
}
NO_LIMIT = "--min-sqnr=-100"


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path
    peers: str

    @property
    def model(self):
        return HERE / "models" / f"{self.name.partition('.')[0]}.py"

    @property
    def target(self):
        return self.name.partition(".")[2]

    def run(self, *words, **environment):
        """The CPU seconds of a command and its children, and the last line of its log."""
        quiet = {"OPDRIFT_CACHE": "off", "OMP_WAIT_POLICY": "PASSIVE"}
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        with (self.folder / "log.txt").open("a") as log:
            subprocess.run(
                [sys.executable, *map(str, words)], env=os.environ | quiet | environment, stdout=log, stderr=log
            )
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        return seconds, (self.folder / "log.txt").read_text().strip().rpartition("\n")[2]

    def check(self, out, *flags):
        data = ("--inputs", self.folder / "test", "--calibration", self.folder / "calibration")
        words = ("check", self.model, "--target", self.target, "--precision", "int8", *data, "--top-k", 1, *flags)
        seconds, _ = self.run("-m", "opdrift", *words, "--out", self.folder / out)
        report = opdrift.load(self.folder / out)
        if report.verdict == "error":
            return {"seconds": seconds, "failure": report.findings[0].summary}
        sqnr = min(output.sqnr_db for output in report.outputs)
        return {"seconds": seconds, "sqnr_db": sqnr, "macs": report.cost.macs, "bytes": report.size_bytes}


def default(case):
    return {"default": case.check("default", "--min-sqnr", GOALS[case.name])}


def settings(case):
    return {flags: case.check("setting", NO_LIMIT, *flags.split()) for flags in SETTINGS[case.target]}


def fix(case):
    words = ("fix", case.folder / "default", "--budget", 3600, "--out", case.folder / "fixed")
    seconds, _ = case.run("-m", "opdrift", *words)
    found = opdrift.load(case.folder / "fixed").fix
    after = found.after or found.before
    row = {"seconds": seconds, "sqnr_db": after.sqnr_db, "macs": after.cost.macs, "bytes": after.size_bytes}
    rows = {f"opdrift fix: {'; '.join(found.changes)}": row}
    # Where that costs more than the default, the search's best build that does not is the one to compare.
    free = [each for each in found.tried if not each.lowered and all(c.startswith("--") for c in each.changes)]
    if not all(change.startswith("--") for change in found.changes) and free:
        flags = " ".join(max(free, key=lambda each: each.price.sqnr_db).changes)
        rows[f"its best with no wider operator: {flags}"] = case.check("setting", NO_LIMIT, *flags.split())
    return rows


def peer(tool, case):
    (result := case.folder / "peer.json").unlink(missing_ok=True)
    words = (HERE / "peers.py", tool, case.model, case.target, GOALS[case.name], result)
    seconds, last = case.run(*words, PYTHONPATH=case.peers)
    return {tool: {"seconds": seconds, **(json.loads(result.read_text()) if result.exists() else {"failure": last})}}


TOOLS = {
    "default": default,
    "settings": settings,
    "fix": fix,
    **{name: partial(peer, name) for name in ("nncf", "nncf-exact", "aimet", "aimet-8-bit")},
}


def show(case):
    rows = {}
    for file in filter(Path.exists, (case.folder / f"{tool}.json" for tool in TOOLS)):
        rows |= json.loads(file.read_text())
    print(f"\n{case.name}, goal {GOALS[case.name]} dB")
    first = rows.get("default", {})
    for name, row in rows.items():
        cells = [row.get("failure") or f"{row['sqnr_db']:.1f} dB, multiply-accumulates {shares(row['macs'])}"]
        cells += [
            f"{row[key] / first[key]:.2f}x the {key}" for key in ("bytes", "seconds") if row.get(key) and first.get(key)
        ]
        print(f"  {name}: {', '.join(cells)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peers", default="")
    parser.add_argument("--only", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=list(TOOLS))
    arguments = parser.parse_args()
    for name in arguments.only:
        case = Case(name, arguments.out.resolve() / name, arguments.peers)
        if not (case.folder / "test").exists():
            case.folder.mkdir(parents=True, exist_ok=True)
            case.run(HERE / "peers.py", "data", case.model, case.folder)
        for tool in (tool for tool in TOOLS if tool in arguments.tools):
            if not (file := case.folder / f"{tool}.json").exists():
                file.write_text(json.dumps(TOOLS[tool](case)))
        show(case)


if __name__ == "__main__":
    main()
