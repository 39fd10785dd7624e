"""What a check prints: one screen, with the verdict first and the next command last."""

import math
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from stories import TESTS

import opdrift
from opdrift.core import words
from opdrift.core.report import MAX_SQNR, Gap, Limit, Measure, lacking
from opdrift.render import summary, terminal

TWO_FAULTS = """\
x = self.stem(x)
larger = F.interpolate(x, scale_factor=1.5, mode="bilinear")  # FAULT
return larger, F.interpolate(self.mix(x), scale_factor=0.8, mode="bilinear")  # FAULT
"""


def rows(text):
    return sum(max(math.ceil(len(line) / 120), 1) for line in text.splitlines())


@pytest.fixture
def stored():
    return opdrift.load(TESTS / "released/format-1/bundle")


def printed(report, capsys):
    summary.show(terminal.console(), report, "my bundle")
    return capsys.readouterr().out


def test_a_clean_check_has_at_most_8_rows_and_verbose_has_the_rest(cli, model_file):
    command = ("check", model_file("return self.mix(self.stem(x).relu())"), "--target", "ethos-u55-128", "--out", "out")
    short, whole = cli(*command).out, cli(*command, "-v").out
    assert short.startswith("CLEAN") and rows(short) <= 8
    assert "not from an NPU" in short and "Compared 3 of 3 operators" in short
    assert all(text in whole and text not in short for text in ("Noisiest tensors", "The compiler's estimates"))


def test_two_findings_with_reproducers_and_a_fix_have_at_most_25_rows(cli, model_file):
    model = model_file(TWO_FAULTS)
    text = cli("check", model, "--target", "ethos-u85-256", "--reduce", "--fix", "--out", "out").out
    report = opdrift.load("out")
    assert len(report.findings) == 2 and report.fix.verified and rows(text) <= 25, text
    assert all(f"Note: {note}" in text for note in report.notes)
    for name in ("repro/finding-1.py", "repro/finding-2.py", "fixed.pte", "recipe.json", "fix.txt"):
        assert f"out/{name}" in text and Path("out", name).is_file()
    assert "opdrift fix" not in text and "opdrift reduce" not in text


def test_the_commands_that_it_offers_can_be_pasted(cli, model_file):
    model = model_file('return F.interpolate(x, scale_factor=0.8, mode="bilinear")  # FAULT')
    text = cli("check", model, "--target", "xnnpack", "--out", "my bundle").out
    commands = [shlex.split(line.partition(": opdrift ")[2]) for line in text.splitlines() if ": opdrift " in line]
    assert [command[0] for command in commands] == ["fix", "reduce", "show"]
    assert [cli(*command).status for command in commands] == [0, 0, 0]


def test_what_limits_the_verdict_stays_however_full_the_screen_is(stored, capsys):
    doubt = "The NPU may not share this error."
    finding = replace(stored.findings[0], evidence=(*(f"Experiment {n}." for n in range(30)), doubt))
    notes = tuple(f"Limit {n}." for n in range(20))
    text = printed(replace(stored, findings=(finding,) * 12, notes=notes, not_checked=("runtime",)), capsys)
    assert all(each in text for each in (*notes, doubt, "Stages not checked: runtime.", "lists the other 4"))
    assert "Experiment" not in text
    text = printed(lacking(replace(stored, verdict="clean", findings=(), fix=None), Gap("a gap", "Close it.")), capsys)
    assert text.startswith("INCOMPLETE  a gap") and "To complete the check: Close it." in text


def test_the_first_line_of_a_diverged_check_does_not_read_as_a_clean_one(stored):
    def headline(sqnr_db, **changes):
        return words.headline(replace(stored, outputs=(replace(stored.outputs[0], sqnr_db=sqnr_db),), **changes))

    assert headline(MAX_SQNR) == "1 finding at the backend stage, not seen in these outputs"
    assert headline(90).startswith("1 finding at the backend stage; output 0: SQNR 90.0 dB")
    met = (Limit(Measure("top-1 agreement", 1), 0.9, False, True),)
    assert headline(5, goal=met).startswith("1 finding at the backend stage; the goal is met")
    assert headline(5).startswith("output 0: SQNR 5.0 dB")
