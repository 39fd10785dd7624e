"""ExecuTorch's aarch64 runtime under QEMU: what that needs, and its runner. Nothing here imports torch."""

import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from opdrift.backend import BadInput, children

_COMPILER, _EMULATORS = "aarch64-linux-gnu-g++", ("qemu-aarch64-static", "qemu-aarch64")
_SOURCE = Path(__file__).with_name("runner.cpp")
_LIBRARIES = ("", "_kernels_optimized", "_kernels_quantized", "_backend_xnnpack", "_threadpool")


def wheel() -> Path:
    """Where the aarch64 wheel of the installed ExecuTorch is unpacked."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "opdrift/aarch64" / _release()


def lacks() -> str | None:
    if platform.system() != "Linux":
        return "QEMU runs single programs only on Linux. Use such a machine or container."
    if tuple(map(int, re.findall(r"\d+", _release())[:2])) < (1, 6):
        return f"the wheel of ExecuTorch {_release()} has no runtime libraries to build a runner on. Use 1.6 or later."
    missing = {"g++-aarch64-linux-gnu": not shutil.which(_COMPILER), "qemu-user-static": not _emulator()}
    packages = [name for name, absent in missing.items() if absent]
    steps = [f"sudo apt-get install {' '.join(packages)}"] * bool(packages)
    if not (wheel() / "executorch/lib/libexecutorch.so").exists():
        install = [sys.executable, "-m", "pip", "install", "--no-deps", "--platform", "manylinux_2_28_aarch64"]
        steps.append(shlex.join([*install, "--target", str(wheel()), f"executorch=={_release()}"]))
    what = "it needs a cross compiler, QEMU and ExecuTorch's aarch64 wheel"
    return f"{what}. Install what is missing with: {' && '.join(steps)}" if steps else None


@functools.cache
def command(core: str) -> list[str]:
    """It takes the flags of `executor_runner` after these words."""
    emulator = _emulator() or _EMULATORS[0]
    known = children.run([emulator, "-cpu", "help"]).stdout.split()[2:]
    if core not in known:
        raise BadInput(f"--core {core}: this QEMU has no such core. It has {', '.join(known)}.")
    loader = Path(children.run([_COMPILER, "-print-file-name=ld-linux-aarch64.so.1"]).stdout.strip()).resolve()
    return [emulator, "-cpu", core, "-L", str(loader.parents[1]), str(_runner())]


def _runner() -> Path:
    root = wheel() / "executorch"
    if (runner := wheel() / f"runner-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]}").exists():
        return runner
    flags = ["-std=c++17", "-O1", "-DC10_USING_CUSTOM_GENERATED_MACROS", f"-I{root}/include"]
    flags += [f"-I{root}/include/executorch/runtime/core/portable_type/c10", f"-L{root}/lib"]
    # The libraries register their kernels as they load, so none may be dropped as unused.
    flags += [
        "-Wl,-rpath,$ORIGIN/executorch/lib",
        "-Wl,--no-as-needed",
        *(f"-lexecutorch{name}" for name in _LIBRARIES),
    ]
    with tempfile.TemporaryDirectory(dir=wheel()) as folder:
        if (done := children.run([_COMPILER, _SOURCE, "-o", f"{folder}/runner", *flags])).returncode:
            cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[-300:])
            raise BadInput(f"The aarch64 runner does not compile ({cause}). Remove {wheel()}; see `opdrift targets`.")
        Path(folder, "runner").replace(runner)
    return runner


def _emulator() -> str | None:
    return next(filter(None, map(shutil.which, _EMULATORS)), None)


def _release() -> str:
    return metadata.version("executorch").partition("+")[0]
