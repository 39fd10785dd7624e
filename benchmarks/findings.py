"""What a check with a finding costs beside a healthy one, in CPU time of one run.

FOLDER has models in `cases/`, and a `labels.jsonl` whose lines have `case`, `target`, `precision` and `kind`
(clean, fault or crash). Each target's worker is warm, so no figure includes its imports.
"""

import argparse
import json
import random
import statistics
from collections import defaultdict
from pathlib import Path

from cache import tree_seconds

from opdrift.core import targets
from opdrift.core.job import Job, Settings, Subject, Workspace
from opdrift.driver import pipeline


def check(folder, label, out):
    recipe = targets.recipe_for(label["target"], label["precision"], {})
    job = Job(Subject(folder / "cases" / f"{label['case']}.py"), Settings(recipe), Workspace(cache=False))
    before = tree_seconds()
    pipeline.check(job, out / "{target}-{precision}-{case}".format(**label))
    return tree_seconds() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the parent of the bundles")
    parser.add_argument("--target", nargs="+")
    parser.add_argument("--healthy", type=float, default=1, help="the share of the healthy cases to draw")
    arguments = parser.parse_args()
    groups, seconds = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for label in map(json.loads, (arguments.folder / "labels.jsonl").read_text().splitlines()):
        if not arguments.target or label["target"] in arguments.target:
            groups[label["target"], label["precision"]][label["kind"]].append(label)
    for _, kinds in sorted(groups.items()):
        healthy = random.Random(0).sample(kinds["clean"], max(1, round(arguments.healthy * len(kinds["clean"]))))
        for _ in range(2):  # the worker warms up at its second job
            check(arguments.folder, healthy[0], arguments.out)
        for label in (*healthy, *kinds["fault"], *kinds["crash"]):
            seconds[label["kind"]].append(spent := check(arguments.folder, label, arguments.out))
            print("{target} {precision} {case} {kind}".format(**label), f"{spent:.1f} s", flush=True)
    for kind, spent in seconds.items():
        print(f"{kind}: {len(spent)} cases, {statistics.mean(spent):.2f} s on average")
    ratio = statistics.mean(seconds["fault"] + seconds["crash"]) / statistics.mean(seconds["clean"])
    print(f"A case with a finding takes {ratio:.2f}x the time of a healthy one.")


if __name__ == "__main__":
    main()
