"""Runs ExecuTorch's own runners on a device that has a shell, however that is reached."""

import hashlib
import os
import shlex
import subprocess
import uuid
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from opdrift.core.errors import BadInput
from opdrift.core.runner import BuiltInRunner

_STORE = "opdrift-files"
_MOST_SPARE = 8
"""Of the files that a run does not use, the device keeps so many."""

# A run works on links or copies of its own, since another check may drop a file from the store at any time.
_TAKE = """\
mkdir -p -m 700 ../{store} || exit
for file in {digests}; do
  {{ ln "../{store}/$file" . || cp "../{store}/$file" .; }} 2>/dev/null && touch -c "../{store}/$file" && echo "$file"
done
exit 0"""
_RUN = """\
# The input ends when opdrift has gone. If no line comes first, this connection has no input to tell by.
exec 3<&0 </dev/null
(trap '' HUP; read -r _ || exit; read -r _; rm -rf "$PWD"; kill -9 0) <&3 >/dev/null 2>&1 &
watchdog=$!
trap 'kill $watchdog 2>/dev/null' EXIT
store=../{store}
for file in {sent}; do ln "$file" "$store/" || {{ cp "$file" copy && mv copy "$store/$file"; }}; done 2>/dev/null
ls -t "$store" | tail -n +{first_stale} | while read -r file; do rm -f "$store/$file"; done
set -e
{links}
mkdir in out
export LD_LIBRARY_PATH="$PWD${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" ADSP_LIBRARY_PATH="$PWD"
since=$(date '+%m-%d %H:%M:%S.000')
set +e
{run}
status=$?
# An Android build logs only there.
command -v logcat >/dev/null && logcat -d -T "$since" -s ExecuTorch
exit $status
"""
_ONE_CALL = "cp calls/*/* in; {runner} {flags}"
# In server mode the runner reads its input files anew for each line. An output shows that it has done so.
_SEVERAL_CALLS = """\
for call in calls/*; do
  cp "$call"/* in && rm -f "$mark" && echo
  until [ -e "$mark" ] || [ -e ended ]; do sleep 0.01; mark=${{mark:-$(ls out/* 2>/dev/null | head -n 1)}}; done
done | {{ {runner} {flags} --server_mode=true; ended=$?; touch ended; exit $ended; }}"""
_QUALCOMM = """\
for call in calls/*; do echo "$call"/*; done >list.txt
{runner} --model_path model.pte --input_list_path list.txt --output_folder_path in &&
  mv in/output_{last}_* out"""


class Shell(ABC):
    """A folder of its own on a device, so that two checks can share that."""

    def __init__(self, parent: str) -> None:
        self.folder = f"{parent}/opdrift-{uuid.uuid4().hex[:12]}"

    @abstractmethod
    def push(self, files: Iterable[tuple[Path, str]]) -> None:
        """Copy files or folders into the folder, each under the given name."""

    @abstractmethod
    def shell(self, doing: str, command: str, **streams: Any) -> "subprocess.CompletedProcess[str]":
        """Run the command in the folder, which is made if need be. Raises `BadInput` if the device is gone."""

    @abstractmethod
    def pull(self, name: str, into: Path) -> None:
        """Copy a folder from there into this one."""

    @abstractmethod
    def close(self) -> None:
        """Remove the folder."""


class ShellRunner(BuiltInRunner):
    makes_calls = True

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        self._on_device = arguments.program.startswith(":")
        own = [] if self._on_device else [Path(arguments.program)]
        self._files = [file.expanduser() for file in (*own, *arguments.push)]
        for file in (file for file in self._files if not file.is_file()):
            raise BadInput(f"--runner: {file}: no such file. A runner that is on the device already is named :PATH.")

    @classmethod
    def describe(cls, parser: ArgumentParser) -> None:
        parser.add_argument("program", metavar="EXECUTOR_RUNNER")
        parser.add_argument("--push", type=Path, nargs="+", action="extend", default=[], metavar="FILE")

    @abstractmethod
    def connect(self) -> Shell: ...

    def run(self, pte: Path, inputs: Path, outputs: Path, options: Mapping[str, str]) -> int:
        data = next(pte.parent.glob("*.ptd"), None)
        files = {file.name: file for file in self._files} | {"model.pte": pte} | ({"model.ptd": data} if data else {})
        stored = {name: _digest(file) for name, file in files.items()}
        with closing(self.connect()) as device:
            listing = device.shell(
                "listing its files", _TAKE.format(store=_STORE, digests=" ".join(set(stored.values())))
            )
            if listing.returncode:
                raise BadInput(f"No folder can be made on the device: {listing.stderr.strip()}")
            missing = {digest: files[name] for name, digest in stored.items() if digest not in listing.stdout.split()}
            device.push([*((file, digest) for digest, file in missing.items()), (inputs, "calls")])
            print("Sent the inputs", *(name for name in stored if stored[name] in missing), sep=", ", flush=True)
            links = (f"chmod u+x {digest}; ln -s {digest} {shlex.quote(name)}" for name, digest in stored.items())
            script = _RUN.format(
                store=_STORE,
                sent=" ".join(missing),
                links="\n".join(links),
                first_stale=len(stored) + _MOST_SPARE + 1,
                run=self._command(sorted(inputs.iterdir()), data is not None),
            )
            alive, own_end = os.pipe()
            os.write(own_end, b"\n")
            done = device.shell("running the program", script, stdin=alive, stdout=None, stderr=None)
            if not done.returncode:
                device.pull("out", outputs)
            return done.returncode

    def _command(self, calls: list[Path], has_data: bool) -> str:
        program = self.arguments.program
        runner = shlex.quote(program[1:].removeprefix("~/") if self._on_device else f"./{Path(program).name}")
        runner = f'"$HOME"/{runner}' if program.startswith(":~/") else runner
        if Path(program.removeprefix(":")).name.startswith("qnn_"):
            if has_data:
                raise BadInput("qnn_executor_runner takes no .ptd file. Keep the weights in the .pte.")
            return _QUALCOMM.format(runner=runner, last=len(calls) - 1)
        names = ",".join(f"in/{file.name}" for file in sorted(calls[0].iterdir()))
        flags = f"--model_path model.pte --inputs {shlex.quote(names)} --output_file out/out"
        flags += " --data_path model.ptd" if has_data else ""
        return (_SEVERAL_CALLS if calls[1:] else _ONE_CALL).format(runner=runner, flags=flags)


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:32]
