"""One Android device or Linux board, through the `adb` on the path."""

import shutil
import subprocess
from argparse import ArgumentParser
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from opdrift.core import children
from opdrift.core.errors import BadInput
from opdrift.runners.shell import Shell, ShellRunner

_CLEAN_UP_SECONDS = 30


class Adb(Shell):
    def __init__(self, serial: str | None) -> None:
        """Without a serial, adb's own choice: that of $ANDROID_SERIAL, or the only one."""
        if shutil.which("adb") is None:
            raise BadInput("The device needs `adb`, which is not on the PATH. Install Android's platform tools.")
        super().__init__("/data/local/tmp")
        self.name, self._words = f"device {serial or 'on adb'}", ["adb", "-s", serial] if serial else ["adb"]
        self._used = False
        if trouble := self._trouble():
            raise BadInput(f"The {self.name} cannot be used ({trouble}). `adb devices` lists the attached ones.")

    def is_android(self) -> bool:
        return bool(self._call("asking for its system", "shell", "command -v getprop || true").strip())

    def soc(self) -> str:
        """Empty if the device does not say."""
        command = "getprop ro.soc.model 2>/dev/null | grep . || cat /sys/devices/soc0/machine 2>/dev/null || true"
        return self._call("asking for its SoC", "shell", command).strip().upper()

    def push(self, files: Iterable[tuple[Path, str]]) -> None:
        self._used = True
        self._call("making a folder", "shell", f"mkdir -p {self.folder}")
        for path, name in files:
            self._call(f"copying {name}", "push", str(path.resolve()), f"{self.folder}/{name}")

    def shell(self, doing: str, command: str, **streams: Any) -> "subprocess.CompletedProcess[str]":
        self._used = True
        result = self._run("shell", f"mkdir -p {self.folder} && cd {self.folder} || exit\n{command}", **streams)
        if result.returncode:
            self._require_present(doing)
        return result

    def pull(self, name: str, into: Path) -> None:
        self._call(f"fetching {name}", "pull", f"{self.folder}/{name}", str(into))

    def close(self) -> None:
        if self._used:
            with suppress(subprocess.TimeoutExpired):
                self._run("shell", f"rm -rf {self.folder}", timeout=_CLEAN_UP_SECONDS)

    def _call(self, doing: str, *arguments: str) -> str:
        result = self._run(*arguments)
        if result.returncode:
            self._require_present(doing)
            raise BadInput(f"On the {self.name}, {doing} failed ({_last_line(result)}). Check it with `adb shell`.")
        return result.stdout

    def _require_present(self, doing: str) -> None:
        if trouble := self._trouble():
            left = f" {self.folder} may be left on it." if self._used else ""
            raise BadInput(f"The {self.name} dropped off while {doing} ({trouble}). Connect it and run again.{left}")

    def _trouble(self) -> str | None:
        result = self._run("get-state")
        return None if not result.returncode and result.stdout.split()[-1:] == ["device"] else _last_line(result)

    def _run(self, *arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
        return children.run([*self._words, *arguments], **options)


class AdbRunner(ShellRunner):
    @classmethod
    def describe(cls, parser: ArgumentParser) -> None:
        super().describe(parser)
        parser.add_argument("-s", dest="serial", metavar="SERIAL")

    def connect(self) -> Adb:
        return Adb(self.arguments.serial)


def _last_line(result: subprocess.CompletedProcess[str]) -> str:
    lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
    said = next((line for line in lines if "error" in line.lower()), lines[-1] if lines else "")
    return said.strip()[:300] or f"adb exited with status {result.returncode}"
