"""Arm's simulator of a Corstone board, the FVP, with the semihosting runner that a checkout of ExecuTorch builds."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from opdrift.backend import BadInput, children
from opdrift.backend.cli import BuiltInRunner

_BUILD, _TOOLS = "backends/arm/scripts/build_executor_runner.sh", "examples/arm/arm-scratch/setup_path.sh"
_LONGEST_COMMAND = 256  # the FVP cuts off the rest
_SETTINGS = {"accelerator-config": "target", "system-config": "system_config", "memory-mode": "memory_mode"}
_ERROR = re.compile(r"^[EF][: ]|Hard fault|Assertion", re.MULTILINE)


@dataclass(frozen=True)
class _Board:
    program: str
    board: str
    subsystem: str
    more: tuple[str, ...] = ()

    @staticmethod
    def of(target: str) -> "_Board":
        if "u85" in target:  # for any Cortex-M alone, the script builds for a Corstone-300
            more = "vis_hdlcd.disable_visualisation=1", "mps4_board.uart0.unbuffered_output=1"
            return _Board("FVP_Corstone_SSE-320", "mps4_board", "mps4_board.subsystem.", more)
        return _Board(f"FVP_Corstone_SSE-300_Ethos-U{65 if 'u65' in target else 55}", "mps3_board", "")

    def command(self, macs: str, runner: Path, folder: str, arguments: str) -> list[str]:
        board = ("visualisation.disable-visualisation=1", "telnetterminal0.start_telnet=0", "uart0.out_file=-")
        host = ("enable=1", "stack_base=0", "heap_limit=0", f"cwd={folder}", f"cmd_line={arguments}")
        parameters = (
            f"{self.subsystem}ethosu.num_macs={macs}",
            f"{self.subsystem}ethosu.extra_args=--fast",
            *(f"{self.board}.{each}" for each in (*board, "uart0.shutdown_on_eot=1")),
            *(f"{self.subsystem}cpu0.semihosting-{each}" for each in host),
            *self.more,
        )
        return [self.program, *(word for each in parameters for word in ("-C", each)), "-a", str(runner)]


class FvpRunner(BuiltInRunner):
    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        self._root = arguments.checkout.expanduser().resolve()
        if not (self._root / _BUILD).is_file():
            raise BadInput(f"--runner: {self._root} has no {_BUILD}. Name a checkout of ExecuTorch.")
        if not (self._root / _TOOLS).is_file():
            raise BadInput(f"--runner: {self._root} lacks Arm's tools. Run examples/arm/setup.sh there.")

    @classmethod
    def describe(cls, parser: ArgumentParser) -> None:
        parser.add_argument("checkout", type=Path, metavar="EXECUTORCH_CHECKOUT")
        parser.add_argument("--target", metavar="CORE")
        parser.add_argument("-D", dest="definitions", action="append", default=[], metavar="NAME=VALUE")

    def run(self, pte: Path, inputs: Path, outputs: Path, options: Mapping[str, str]) -> int:
        if any(pte.parent.glob("*.ptd")):
            raise BadInput("Arm's runner takes no .ptd file. Keep the weights in the .pte.")
        settings, operators = _needs(pte)
        if not (settings or operators) and (last := _builds() / "last.json").exists():
            settings = json.loads(last.read_text())  # any runner will do, so a self-test tries the one that failed
        settings = {"target": self.arguments.target or f"cortex-{options.get('cpu', 'm55')}"} | settings
        _builds().mkdir(parents=True, exist_ok=True)
        (_builds() / "last.json").write_text(json.dumps(settings))
        runner, target = self._built(settings, operators), settings["target"]
        with tempfile.TemporaryDirectory() as folder:
            files = {"m": pte} | {str(number): file for number, file in enumerate(sorted(inputs.iterdir()))}
            for name, file in files.items():
                shutil.copyfile(file, Path(folder, name))
            arguments = " ".join(("runner -m m -o out", *(f"-i {name}" for name in list(files)[1:])))
            if len(arguments) > _LONGEST_COMMAND:
                raise BadInput(f"The FVP's command line has no room for {len(files) - 1} inputs. Join some of them.")
            macs = target.rpartition("-")[2] if target.startswith("ethos") else "128"
            words = _Board.of(target).command(macs, runner, folder, arguments)
            done = children.run(["bash", "-c", 'source "$0" && exec "$@" 2>&1', self._root / _TOOLS, *words])
            print(done.stdout, done.stderr, sep="", end="")
            for file in Path(folder).glob("out-*.bin"):
                shutil.copy(file, outputs)
        # The FVP's own status is 0 whatever the program did.
        return done.returncode or int(not any(outputs.iterdir()) and bool(_ERROR.search(done.stdout)))

    def _built(self, settings: dict[str, str], operators: set[str]) -> Path:
        """One for each Ethos-U and memory mode. It is built again only for a kernel that it lacks."""
        flags = [f"--{name}={value}" for name, value in sorted(settings.items())]
        flags.append(f"--extra_build_flags={' '.join(f'-D{each}' for each in self.arguments.definitions)}")
        commit = children.run(["bash", "-c", "git rev-parse HEAD"], cwd=self._root).stdout
        key = hashlib.sha256(repr((self._root, commit, flags)).encode()).hexdigest()[:12]
        folder = _builds() / key
        listed = folder / "operators.txt"
        known = set(listed.read_text().split()) if listed.exists() else None
        if known is None or not operators <= known:
            wanted = sorted(operators.union(known or ()))
            flags += ["--pte=semihosting", f"--output={folder}", f"--select_ops_list={','.join(wanted)}"]
            listed.unlink(missing_ok=True)
            if children.run(["bash", self._root / _BUILD, *flags], cwd=self._root, stdout=None, stderr=None).returncode:
                raise BadInput(f"Arm's runner could not be built. The log has the output of {_BUILD}.")
            listed.write_text("\n".join(wanted))
        return next(file for file in folder.rglob("arm_executor_runner") if file.is_file())


def _builds() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "opdrift/fvp"


def _needs(pte: Path) -> tuple[dict[str, str], set[str]]:
    """The settings of Arm's build script that fit the program, and its CPU kernels. The script's defaults do not."""
    from executorch.exir._serialize._program import deserialize_pte_binary

    plan = deserialize_pte_binary(pte.read_bytes()).program.execution_plan[0]
    specs = b" ".join(bytes(spec.value) for delegate in plan.delegates for spec in delegate.compile_specs)
    flags = dict(re.findall(r"--([\w-]+)=(\S+)", specs.decode(errors="replace")))
    operators = {".".join(filter(None, (each.name, each.overload))) for each in plan.operators}
    return {name: flags[flag] for flag, name in _SETTINGS.items() if flag in flags}, operators
