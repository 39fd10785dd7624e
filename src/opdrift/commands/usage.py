"""The parser of the command line: each command's summary, example and flags, and the hints for a mistyped word."""

import argparse
import difflib
import textwrap
from collections.abc import Callable, Collection, Sequence
from importlib import metadata
from typing import NamedTuple

from opdrift.commands import check, compare, compile, diff, dump, kit, pack, remedies, run, show, survey, sweep
from opdrift.commands import target_list as listing
from opdrift.core import targets


class Command(NamedTuple):
    name: str
    describe: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]
    example: str

    @property
    def summary(self) -> str:
        return self.run.__doc__ or ""


_WIDTH = 118
_EXIT_STATUS = "Exit status: 0 clean, 1 diverged, 2 bad input or usage, 3 could not lower or run, 4 incomplete."
_COMMON = (
    Command("check", check.describe, check.run, "model.py --target tosa --inputs samples.npy --reduce --fix"),
    Command("run", run.describe, run.run, "--reduce --fix export.py --your-flag"),
    Command("fix", remedies.describe_fix, remedies.fix, "opdrift-out/model --min-agreement 0.95"),
    Command("reduce", remedies.describe, remedies.reduce, "opdrift-out/model"),
    Command("show", show.describe, show.run, "opdrift-out/model --operators"),
    Command("targets", listing.describe, listing.run, "--json"),
)
_FURTHER = {
    "On a device": (
        Command("compare", compare.describe, compare.run, "model.py --pte model.pte --outputs board-outputs"),
        Command("compile", compile.describe, compile.run, "model.py --target ethos-u55-128 -o model.pte"),
        Command("ingest", kit.describe, kit.run, "kit dumps"),
    ),
    "In CI, and for backends": (
        Command("diff", diff.describe, diff.run, "baseline opdrift-out/model --max-size-growth 5"),
        Command("sweep", sweep.describe, sweep.run, "nets/*.py --target xnnpack,tosa --precision int8"),
        Command("survey", survey.describe, survey.run, "--target tosa --ops avg_pool2d"),
    ),
    "To look closer, or to share": (
        Command("dump", dump.describe, dump.run, "model.py --target qnn --module decoder"),
        Command("pack", pack.describe, pack.run, "opdrift-out/model --redact"),
    ),
}


class Parser(NamedTuple):
    main: argparse.ArgumentParser
    commands: dict[str, argparse.ArgumentParser]


def sections() -> dict[str, Sequence[Command]]:
    own = [Command(*command) for vendor in targets.command_lines() for command in vendor.commands()]
    return {"Most users need these": _COMMON, **_FURTHER, **({"For one vendor's targets": own} if own else {})}


def parser() -> Parser:
    listed = sections()
    main = argparse.ArgumentParser(
        prog="opdrift",
        usage="opdrift COMMAND [flags]",
        description=_overview(listed),
        epilog=_EXIT_STATUS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    main.add_argument("--version", action="version", version=f"opdrift {metadata.version('opdrift')}")
    adding = main.add_subparsers(prog="opdrift", metavar="COMMAND", required=True, help=argparse.SUPPRESS).add_parser
    return Parser(main, {each.name: _described(adding, each) for section in listed.values() for each in section})


def _overview(listed: dict[str, Sequence[Command]]) -> str:
    lines = ["Find the operator and source line that an ExecuTorch lowering got wrong. To begin:", ""]
    lines += ["  opdrift check model.py --target xnnpack", "  opdrift run your_export_script.py"]
    for title, commands in listed.items():
        lines += ["", f"{title}:"]
        lines += (
            textwrap.fill(each.summary, _WIDTH, initial_indent=f"  {each.name:<9}", subsequent_indent=" " * 11)
            for each in commands
        )
    return "\n".join([*lines, "", "`opdrift COMMAND --help` has an example and the flags."])


def _described(add_parser: Callable[..., argparse.ArgumentParser], command: Command) -> argparse.ArgumentParser:
    own = add_parser(
        command.name,
        description=f"{textwrap.fill(command.summary, _WIDTH)}\n\nexample:\n  opdrift {command.name} {command.example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation that works today would break when a flag is added
    )
    own.set_defaults(run=command.run)
    command.describe(own)
    places = (_place(action) for action in own._actions if not action.option_strings)
    own.usage = own.usage or " ".join(["%(prog)s", *places, "[flags]"])
    return own


def _place(action: argparse.Action) -> str:
    name = str(action.metavar or action.dest.upper())
    return {"+": f"{name}...", "?": f"[{name}]", "*": f"[{name}...]"}.get(str(action.nargs), name)


def parse(words: list[str]) -> argparse.Namespace:
    main, commands = parser()
    if not words:
        main.exit(2, main.format_help())
    if not words[0].startswith("-") and words[0] not in commands:
        main.error(f"there is no command {words[0]}.{_nearest(words[0], commands)} `opdrift --help` lists them.")
    arguments, unknown = main.parse_known_args(words, argparse.Namespace(words=words))
    if unknown:
        own = commands.get(words[0], main)
        flags = [flag for action in own._actions if action.help != argparse.SUPPRESS for flag in action.option_strings]
        flag = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
        what = f"there is no flag {flag}.{_nearest(flag, flags)}" if flag else f"{unknown[0]} is one argument too many."
        own.error(f"{what} `{own.prog} --help` lists what it takes.")
    return arguments


def _nearest(word: str, known: Collection[str]) -> str:
    """Without their dashes, since those make all flags look alike."""
    names = {each.lstrip("-"): each for each in known}
    bare = word.lstrip("-").lower()
    near = [name for name in names if len(bare) > 2 and name.startswith(bare)] or difflib.get_close_matches(bare, names)
    return f" Did you mean {names[near[0]]}?" if near else ""
