"""What gathering adds to a pytest run of one test, as a ratio of CPU time taken in one run.

python benchmarks/gathering.py tests/models/resnet18.py --target xnnpack --precision int8
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

# A second run differs from the first by more than gathering costs, so its share is timed inside one run.
SUITE = """
import os, runpy
from opdrift.pytest_plugin.fixture import Opdrift
from opdrift.worker import client

def seconds():
    return sum(os.times()[:4])

def test_model(opdrift, monkeypatch):
    def timed(*arguments, finish=Opdrift._finish, **named):
        client.stop()  # a worker's time counts once it has ended
        before = seconds()
        assert finish(*arguments, **named)
        test, gathering = before - start, seconds() - before
        print(f"\\nRESULT test {{test:.1f}} s, gathering {{gathering:.2f}} s, adds {{gathering / test:.1%}}")

    model = runpy.run_path({model!r})
    monkeypatch.setattr(Opdrift, "_finish", timed)
    start = seconds()
    opdrift.assert_matches(model["ModelUnderTest"], model["ModelInputs"], target={target!r}, precision={precision!r})
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--target", required=True)
    parser.add_argument("--precision")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        suite = SUITE.format(model=str(given.model.resolve()), target=given.target, precision=given.precision)
        (Path(folder) / "test_model.py").write_text(suite)
        command = [sys.executable, "-m", "pytest", "-s", "--opdrift-gather=always"]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    results = [line.removeprefix("RESULT ") for line in output.splitlines() if line.startswith("RESULT ")]
    print(f"{given.target}: {results[0]}" if results else output)
    return 0 if results else 1


if __name__ == "__main__":
    sys.exit(main())
