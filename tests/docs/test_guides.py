"""Each guide is a story that runs.

In a `console` block, a line after `$ ` is a command, which must exit with 0 unless it ends in `# exits with N`. The
lines below it must be printed, in that order. Lines may be left out, `...` stands for any text, and figures may vary.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from stories import TESTS

from opdrift.core import targets

ROOT = TESTS.parent
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
# Not a source line's number, nor a part of a name such as `conv2d` or `int8`.
FIGURE = re.compile(r"(?<![\w:.])-?\d+([.,]\d+)*(e[-+]\d+)?(?!\w)")


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def steps(guide):
    """Each command, with its exit status and the output that the guide shows."""
    for block in blocks(guide, "console"):
        for step in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, _, shown = step.partition("\n")
            status = re.search(r"# exits with (\d+)$", command)
            yield shlex.split(command, comments=True), int(status[1]) if status else 0, shown


def without_figures(text):
    return FIGURE.sub("0", " ".join(text.split()))


def assert_shown(shown, printed):
    rest = without_figures(printed)
    for piece in re.split(r"\n|\.\.\.", shown):
        start = rest.find(wanted := without_figures(piece))
        assert start >= 0, f"{piece!r} is not in:\n{printed}"
        rest = rest[start + len(wanted) :]


@pytest.fixture
def shell(cli, tmp_path, monkeypatch):
    """Runs a command as in a fresh clone, and returns its status and output. `pip` installs into the test's folder."""
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    site = tmp_path / "site"

    def run(words):
        if words[0] == "opdrift" and not site.exists():  # This process has a warm worker, but sees no new package.
            result = cli(*words[1:])
            return result.status, result.out, result.err
        if words[:2] == ["pip", "install"]:
            words = ["uv", *words, "-p", sys.executable, "--no-deps", "--no-build-isolation", "--target", site]
        result = subprocess.run(words, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True)
        return result.returncode, result.stdout, result.stderr

    return run


@pytest.mark.fault_of("1.6")
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_runs_and_prints_what_it_shows(guide, shell):
    if guide.stem == "device" and not os.environ.get("CI") and targets.find("xnnpack-arm64").obstacle():
        pytest.skip("needs QEMU: run .ci/install-arm64")
    story = list(steps(guide))
    assert story
    for words, expected, shown in story:
        status, out, err = shell(words)
        assert status == expected, f"{shlex.join(words)}\n{out}{err}"
        assert_shown(shown, out)
    for path in re.findall(r"`(opdrift-out/[^`]+)`", guide.read_text()):
        assert Path(path).exists(), path


def test_the_readme_shows_the_output_of_the_first_guide():
    _, _, shown = next(steps(ROOT / "docs/guides/wrong-model.md"))
    assert shown in (ROOT / "README.md").read_text()


def test_code_that_a_guide_quotes_is_in_the_example():
    quotes = [block for guide in GUIDES for block in blocks(guide, "python|toml") if block.startswith("# examples/")]
    assert quotes
    for quote in quotes:
        name, _, code = quote.removeprefix("# ").partition("\n")
        assert code in (ROOT / name).read_text(), name
