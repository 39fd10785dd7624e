"""How often opdrift blames the right operator, with one fault at a time injected into the backend's side.

python -m benchmarks.accuracy [--seed N] [--only resnet.tosa ...] [--out DIR]

The status is 1 if fewer than 99% of the faults are located first, or more than 1% of healthy runs have a finding.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from opdrift.core import targets, worker
from opdrift.core.job import Workspace

from . import plan, results, tables


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of names such as resnet.tosa.int8")
    parser.add_argument("--tiny", action="store_true", help="a small model with random weights, to try the benchmark")
    parser.add_argument("--out", type=Path, help="keeps every run; a configuration that is there is not run again")
    arguments = parser.parse_args()
    known = plan.TINY if arguments.tiny else plan.FULL
    chosen = [each for each in known if any(part in str(each) for part in arguments.only)]
    if not chosen:
        parser.error(f"--only matches none of {', '.join(map(str, known))}")
    folder = (arguments.out or Path(tempfile.mkdtemp(prefix="opdrift-accuracy-"))).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    environment = {name: value for each in chosen for name, value in targets.find(each.target).environment().items()}
    search = (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search))
    runs = []
    for configuration in chosen:
        file = folder / f"{configuration}.seed-{arguments.seed}.jsonl"
        print(file, file=sys.stderr)
        if not file.exists():
            how = {"log": file.with_suffix(".log"), "environment": environment, "timeout": Workspace.timeout}
            results.write(file, worker.call(f"{__package__}.running:run", configuration, arguments.seed, **how))
        runs += results.read(file)
    print(tables.report(runs))
    return 0 if tables.holds(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
