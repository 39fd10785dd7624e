"""One Android device or Linux board, through the `adb` on the path."""

import shutil
import subprocess
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from opdrift.backend import BadInput, children

_CLEAN_UP_SECONDS = 30


class Adb:
    def __init__(self, serial: str) -> None:
        if shutil.which("adb") is None:
            raise BadInput("--device needs `adb`, which is not on the PATH. Install Android's platform tools.")
        self.serial = serial
        # A folder of its own, so that two checks can share a device.
        self.folder = f"/data/local/tmp/opdrift-{uuid.uuid4().hex[:12]}"
        self._used = False
        if trouble := self._trouble():
            raise BadInput(f"The device {serial} cannot be used ({trouble}). `adb devices` lists the attached ones.")

    def is_android(self) -> bool:
        return bool(self._call("asking for its system", "shell", "command -v getprop || true").strip())

    def soc(self) -> str:
        """Empty if the device does not say."""
        command = "getprop ro.soc.model 2>/dev/null | grep . || cat /sys/devices/soc0/machine 2>/dev/null || true"
        return self._call("asking for its SoC", "shell", command).strip().upper()

    def push(self, files: Iterable[tuple[Path, str]]) -> None:
        """Copy files or folders into the device's folder, each under the given name."""
        self._used = True
        self._call("making a folder", "shell", f"mkdir -p {self.folder}")
        for path, name in files:
            self._call(f"copying {name}", "push", str(path.resolve()), f"{self.folder}/{name}")

    def shell(self, doing: str, command: str) -> bool:
        """Run the command in the device's folder, and say whether it succeeded."""
        result = self._run("shell", f"cd {self.folder} && {command}")
        if result.returncode:
            self._require_present(doing)
        return not result.returncode

    def pull(self, name: str, into: Path) -> None:
        self._call(f"fetching {name}", "pull", f"{self.folder}/{name}", str(into))

    def clean_up(self) -> None:
        if self._used:
            with suppress(subprocess.TimeoutExpired):
                self._run("shell", f"rm -rf {self.folder}", timeout=_CLEAN_UP_SECONDS)

    def _call(self, doing: str, *arguments: str) -> str:
        result = self._run(*arguments)
        if result.returncode:
            self._require_present(doing)
            raise BadInput(
                f"On the device {self.serial}, {doing} failed ({_last_line(result)}). Check it with `adb shell`."
            )
        return result.stdout

    def _require_present(self, doing: str) -> None:
        if trouble := self._trouble():
            left = f" {self.folder} may be left on it." if self._used else ""
            raise BadInput(
                f"The device {self.serial} dropped off while {doing} ({trouble}). Connect it and run again.{left}"
            )

    def _trouble(self) -> str | None:
        result = self._run("get-state")
        return None if not result.returncode and result.stdout.split()[-1:] == ["device"] else _last_line(result)

    def _run(self, *arguments: str, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
        return children.run(["adb", "-s", self.serial, *arguments], timeout)


def _last_line(result: subprocess.CompletedProcess[str]) -> str:
    lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
    said = next((line for line in lines if "error" in line.lower()), lines[-1] if lines else "")
    return said.strip()[:300] or f"adb exited with status {result.returncode}"
