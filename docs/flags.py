"""Prints flags.md from the command line's parser: python docs/flags.py > docs/flags.md"""

import argparse
import re
from collections import defaultdict

from opdrift.commands import usage

OPENING = """# Commands and flags

This page is made from the parser by `python docs/flags.py`. `opdrift COMMAND --help` prints the same for one command.
"""


def cell(text):
    """Words that Markdown would take for its own become code."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = (re.sub(r"[^\s,;()]*(?:--\w|[*<{_])[^\s,;()]*(?<![.:])", r"`\g<0>`", part) for part in parts[::2])
    return "".join(parts).replace("|", "\\|")


def spelled(action):
    value = action.metavar or "|".join(action.choices or ()) or ("" if action.nargs == 0 else action.dest.upper())
    return cell(f"`{' '.join(filter(None, [', '.join(action.option_strings), value]))}`")


def page():
    parsers, lines = usage.parser().commands, [OPENING, "| command | what it does | example |", "|---|---|---|"]
    for command in (command for section in usage.sections().values() for command in section):
        lines.append(f"| `{command.name}` | {cell(command.summary)} | `opdrift {command.name} {command.example}` |")
    groups = defaultdict(lambda: defaultdict(list))
    for name, parser in parsers.items():
        for group in parser._action_groups:
            for action in group._group_actions:
                if action.dest != "help" and action.help != argparse.SUPPRESS:
                    text = cell(action.help % vars(action))
                    groups[group.title, group.description][spelled(action), text].append(name)
    for (title, description), rows in groups.items():
        lines += ["", f"## {title[0].upper()}{title[1:]}", *(["", cell(description)] if description else [])]
        lines += ["", "| argument | meaning | commands |", "|---|---|---|"]
        ordered = sorted(rows.items(), key=lambda row: row[0][0]) if title == "options" else rows.items()
        lines += (f"| {flag} | {text} | {', '.join(names)} |" for (flag, text), names in ordered)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
