"""`opdrift targets`."""

import argparse
import json
from contextlib import suppress
from importlib import metadata

from opdrift.core.targets import installed, untested


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of objects")


def run(arguments: argparse.Namespace) -> int:
    """List the targets: which run on this machine, and how to install the rest."""
    targets = [(target, target.obstacle()) for target in installed().values()]
    if arguments.json:
        rows = [
            {"name": t.name, "precisions": t.precisions, "executed_on": t.executed_on, "obstacle": obstacle}
            for t, obstacle in targets
        ]
        print(json.dumps(rows, indent=2))
        return 0
    names = max(len(target.name) for target, _ in targets)
    precisions = max(len(", ".join(target.precisions)) for target, _ in targets)
    for target, obstacle in targets:
        ready = (
            f"lowers here; running needs {target.runs_with}"
            if target.runs_with
            else f"ready, on the {target.executed_on}"
        )
        state = f"not here: {obstacle}" if obstacle else ready
        print(f"{target.name:{names}}  {', '.join(target.precisions):{precisions}}  {state}")
    print("The first precision is the default.")
    with suppress(metadata.PackageNotFoundError):
        print(*untested(found := metadata.version("executorch")) or [f"This is for ExecuTorch {found}."])
    return 0
