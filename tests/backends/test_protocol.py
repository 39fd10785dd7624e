"""`opdrift.backend`: a package of its own can add a backend, and nothing is published without need."""

import os
import re
import subprocess
import sys

import pytest
from stories import TESTS, blamed, marked

import opdrift
from opdrift import backend
from opdrift.backend import cli, hints
from opdrift.bundle import survey_folder


def test_the_example_backend_is_installed_and_its_fault_is_found_and_fixed(tmp_path):
    site, example = tmp_path / "site", TESTS.parent / "examples/toy_backend"
    install = ["pip", "install", "-q", "-p", sys.executable, "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "uv", *install, example], check=True)
    model = example / "model.py"
    command = [sys.executable, "-m", "opdrift", "check", model, "--target", "toy", "--fix", "--out", tmp_path / "out"]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": str(site)}).returncode == 1

    report = opdrift.load(tmp_path / "out")
    assert blamed(report) == [("backend", marked(model), "argument-ignored")]
    assert (report.executed_on, report.coverage.compared, report.coverage.largest_segment) == ("toy simulator", 5, 1)
    assert (report.fix.verified, report.fix.after.partitions) == (True, 2)

    # Its author surveys it, edits it, and surveys it again.
    survey = [sys.executable, "-m", "opdrift", "survey", "--target", "toy", "--like", model, "--per-operator", "1"]
    survey += ["--no-reproducers", "--jobs", "1", "--out", tmp_path / "survey"]

    def starts_over():
        run = subprocess.run(survey, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True)
        assert survey_folder.load(tmp_path / "survey").cases, run.stderr
        return "starts over" in run.stderr

    assert (starts_over(), starts_over()) == (False, False)
    source = max(site.rglob("*.py"), key=lambda file: file.stat().st_size)
    source.write_text(source.read_text() + "# changed")
    assert starts_over() and survey_folder.load(tmp_path / "survey/survey.earlier-1").cases


def test_each_published_name_exists_is_documented_and_is_used_by_a_built_in_backend():
    sources = "".join(path.read_text() for path in (TESTS.parent / "src/opdrift/backends").rglob("*.py"))
    manual = (TESTS.parent / "docs/backends.md").read_text()
    for module in (backend, cli, hints):
        for name in module.__all__:
            assert getattr(module, name) is not None
            assert f"`{name}`" in manual
            assert re.search(rf"from {module.__name__} import (\([^)]*|.*)\b{name}\b", sources), name
    with pytest.raises(AttributeError):
        backend.Ladder  # noqa: B018
