"""The help, and the hints for a mistyped word."""

import runpy
import shlex

import pytest
from stories import TESTS

from opdrift.commands import usage

COMMANDS = [command for section in usage.sections().values() for command in section]


def test_the_help_leads_with_the_common_commands_and_lists_all(cli):
    listed = [line.split()[0] for line in cli("--help").out.splitlines() if line.startswith("  ")]
    assert [name for name in listed if name in usage.parser().commands] == [command.name for command in COMMANDS]
    assert [command.name for command in COMMANDS[:3]] == ["check", "run", "fix"]
    assert cli().status == 2


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_each_command_has_an_example_that_parses(cli, command):
    assert f"opdrift {command.name} {command.example}" in cli(command.name, "--help").out
    assert usage.parse([command.name, *shlex.split(command.example)]).run is command.run


def test_the_common_flags_come_first(cli):
    text = cli("check", "--help").out
    common, rare = ("--target T", "--inputs PATH", "--out DIR", "--fix  "), ("--mean R", "--gptq", "--timeout S")
    assert max(map(text.index, common)) < min(map(text.index, rare))


@pytest.mark.parametrize(
    ("words", "nearest"),
    [
        ("chek model.py", "check"),
        ("check model.py --tagret tosa", "--target"),
        ("check model.py --min_sqnr=3", "--min-sqnr"),
        ("check model.py --calib data", "--calibration"),
        ("run --fxi model.py", "--fix"),
        ("check model.py --target xnpack", "xnnpack"),
        ("dump model.py --target xnnpack --module stme", "stem"),
    ],
)
def test_a_mistyped_word_gets_the_nearest_valid_one(cli, model_file, words, nearest):
    model_file("return self.stem(x)")
    result = cli(*words.split())
    assert result.status == 2 and f"Did you mean {nearest}?" in result.err


def test_the_page_of_flags_is_what_the_parser_gives():
    docs = TESTS.parent / "docs"
    assert runpy.run_path(docs / "flags.py")["page"]() == (docs / "flags.md").read_text(encoding="utf-8")
