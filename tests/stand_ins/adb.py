"""Stands in for `adb` and one phone, whose files lie under $PHONE.

The phone has the serial in $PHONE/serial. It drops off at a shell command that holds the text of $PHONE/drop-at.
Without $PHONE/ro.soc.model it is a Linux board, whose SoC is in $PHONE/machine.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

phone = Path(os.environ["PHONE"])
words = sys.argv[1:] if sys.argv[1] == "-s" else ["-s", (phone / "serial").read_text(), *sys.argv[1:]]
_, serial, command, *arguments = words
arguments = [argument.replace("/data/local/tmp", str(phone / "tmp")) for argument in arguments]
with (phone / "calls").open("a") as calls:
    print(*words[2:], file=calls)

if (phone / "drop-at").exists() and (phone / "drop-at").read_text() in " ".join(arguments):
    (phone / "serial").write_text("")
if not serial or serial != (phone / "serial").read_text():
    sys.exit(f"error: device '{serial}' not found")
if command == "get-state":
    print("device")
elif command == "shell":
    android = f"getprop() {{ cat {phone}/$1; }}; " * (phone / "ro.soc.model").exists()
    sys.exit(
        subprocess.call(
            ["sh", "-c", android + arguments[0].replace("/sys/devices/soc0", str(phone))], start_new_session=True
        )
    )
elif not Path(arguments[0]).exists():
    sys.exit(f"adb: error: failed to stat '{arguments[0]}': No such file or directory")
else:
    source, place = map(Path, arguments)
    place = place / source.name if place.is_dir() else place
    (shutil.copytree if source.is_dir() else shutil.copy)(source, place)
