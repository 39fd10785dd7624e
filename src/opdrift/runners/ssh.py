"""A Linux board, through the `ssh` on the path. Files travel by `tar`, since a small sshd has no sftp."""

import shlex
import shutil
import subprocess
import tarfile
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from opdrift.core import children
from opdrift.core.errors import BadInput
from opdrift.runners.shell import Shell, ShellRunner

_NO_CONNECTION = 255
_PASSED_ON = {"-p": "PORT", "-i": "KEY", "-F": "CONFIG", "-J": "HOST", "-o": "OPTION"}


class Ssh(Shell):
    def __init__(self, host: str, options: Sequence[str], parent: str) -> None:
        if shutil.which("ssh") is None:
            raise BadInput("`ssh` is not on the PATH. Install OpenSSH's client.")
        super().__init__(parent)
        # Of two values, ssh takes the first. No terminal is there to ask for a password.
        self._host, self._words = host, ["ssh", *options, "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", "-T", host]
        self._used = False

    def push(self, files: Iterable[tuple[Path, str]]) -> None:
        with tempfile.TemporaryFile() as stream:
            with tarfile.open(fileobj=stream, mode="w", dereference=True, format=tarfile.GNU_FORMAT) as archive:
                for file, name in files:
                    archive.add(file, name)
            stream.seek(0)
            self._require(self.shell("copying files", "tar -xmof -", stdin=stream), "copying files")

    def pull(self, name: str, into: Path) -> None:
        with tempfile.TemporaryFile() as stream:
            self._require(
                self.shell("fetching the outputs", f"tar -cf - {name}", stdout=stream), "fetching the outputs"
            )
            stream.seek(0)
            try:
                with tarfile.open(fileobj=stream) as archive:
                    # By their last names alone, so that nothing lands outside the folder.
                    for member in archive:
                        if member.isfile() and (content := archive.extractfile(member)):
                            (into / Path(member.name).name).write_bytes(content.read())
            except tarfile.TarError:
                raise BadInput(
                    f"The outputs from {self._host} are garbled. Stop its shell's start-up files from printing."
                ) from None

    def close(self) -> None:
        if self._used:
            children.run([*self._words, f"rm -rf {shlex.quote(self.folder)}"])

    def shell(self, doing: str, command: str, **streams: Any) -> "subprocess.CompletedProcess[str]":
        folder = shlex.quote(self.folder)
        script = f"umask 077 && mkdir -p {folder} && cd {folder} || exit\n{command}"
        done = children.run([*self._words, f"sh -c {shlex.quote(script)}"], **streams)
        self._used |= done.returncode != _NO_CONNECTION
        if done.returncode == _NO_CONNECTION:
            self._require(done, doing)
        return done

    def _require(self, done: "subprocess.CompletedProcess[str]", doing: str) -> None:
        if done.returncode:
            said = " ".join((done.stderr or "").strip().splitlines()[-2:]) or f"status {done.returncode}"
            raise BadInput(f"On {self._host}, {doing} failed: {said}")


class SshRunner(ShellRunner):
    @classmethod
    def describe(cls, parser: ArgumentParser) -> None:
        parser.add_argument("host", metavar="[USER@]HOST")
        super().describe(parser)
        parser.add_argument("--folder", default=".cache/opdrift", metavar="DIR")
        for flag, name in _PASSED_ON.items():
            parser.add_argument(flag, action="append", default=[], metavar=name)

    def connect(self) -> Ssh:
        given = vars(self.arguments)
        options = [word for flag in _PASSED_ON for value in given[flag[1]] for word in (flag, value)]
        return Ssh(given["host"], options, given["folder"].removeprefix("~/"))
