"""Finds QNN's libraries: in the user's SDK, or else in Qualcomm's wheel. Nothing here loads them or torch."""

import atexit
import functools
import hashlib
import os
import platform
import re
import shutil
import tempfile
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from opdrift.backend.cli import install_command

HOST_LIBRARIES = Path("lib/x86_64-linux-clang")
_BUILT_FOR: dict[tuple[int, ...], str] = {(1, 4): "2.37", (1, 5): "2.37", (1, 6): "2.51"}
"""The QNN of each ExecuTorch's wheel. With the older, no emulator of the extra `qnn` starts."""
_EMULATOR = "libQnnHtp.so"
_WHEEL_INFO = "build_and_package_info.py"
# Tells the worker that QNN_SDK_ROOT is opdrift's doing.
_LINKED = "OPDRIFT_LINKED_QNN"
_WHEEL_GLIBC = (2, 35)


def own() -> Path | None:
    """The SDK that the user has set up, if any."""
    root = os.environ.get("QNN_SDK_ROOT")
    return Path(root).absolute() if root and root != os.environ.get(_LINKED) else None


def version() -> str | None:
    """Of the SDK in use, as its own description gives it."""
    root, wheel = own(), _wheel()
    files = [root / "sdk.yaml", root / HOST_LIBRARIES / _WHEEL_INFO] if root else [wheel / _WHEEL_INFO] if wheel else []
    for file in files:
        with suppress(OSError):
            if found := re.search(r"^(?:qnn_)?version\W+(\d+(?:\.\d+)+)", file.read_text(errors="replace"), re.M):
                return found[1]
    return None


def notes() -> tuple[str, ...]:
    found, root, (release, wanted) = version(), own(), _executorch()
    if root and _needs_own_sdk():
        return (f"ExecuTorch {release} is built for QNN {wanted}, and opdrift is untested with that SDK.",)
    if wanted is None or f"{found}.".startswith(f"{wanted}.") or not (found or root):
        return ()
    which = f"The SDK in QNN_SDK_ROOT ({root})" if root else "The installed emulator"
    way_out = "Unset QNN_SDK_ROOT to use the emulator of the extra `qnn`" if root else "onnxruntime-qnn 2.7.0 has that"
    return (
        f"{which} is QNN {found or 'of an unknown version'}, but ExecuTorch {release} is built for {wanted}: "
        f"another may fail, or round otherwise than the tolerances allow. {way_out}.",
    )


def lacks() -> str | None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "Qualcomm's HTP emulator runs on x86-64 Linux only. Use such a machine or container."
    if root := own():
        if (root / HOST_LIBRARIES / _EMULATOR).is_file():
            return None
        return (
            f"QNN_SDK_ROOT is {root}, which has no {HOST_LIBRARIES / _EMULATOR}. "
            "Point it at the SDK's top folder, or unset it to use the emulator of the extra `qnn`."
        )
    if _needs_own_sdk():
        release, wanted = _executorch()
        return (
            f"ExecuTorch {release} needs Qualcomm's own SDK{f', version {wanted}' * bool(wanted)}: the emulator of the "
            "extra `qnn` does not start with it. Set QNN_SDK_ROOT to that SDK, or use ExecuTorch 1.6."
        )
    wheel = _wheel()
    if wheel is None or not (wheel / _EMULATOR).is_file():
        return f"the HTP emulator is missing. Set QNN_SDK_ROOT, or install it with: {install_command('qnn')}"
    library, version = platform.libc_ver()
    if library == "glibc" and tuple(map(int, version.split(".")[:2])) < _WHEEL_GLIBC:
        return f"the HTP emulator needs glibc 2.35, and this system has {version}. Use a newer system or container."
    return None


def environment() -> dict[str, str]:
    """With QNN_SDK_ROOT set, ExecuTorch never starts its download. The loader reads its path only at start-up."""
    wheel = _wheel()
    root = own() or (wheel and _as_sdk(wheel))
    if root is None:
        return {"QNN_SDK_ROOT": ""}
    search = (str(root / HOST_LIBRARIES), os.environ.get("LD_LIBRARY_PATH"))
    variables = {"QNN_SDK_ROOT": str(root), "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search))}
    return variables if own() else variables | {_LINKED: str(root)}


def _series() -> tuple[int, ...]:
    with suppress(metadata.PackageNotFoundError):
        return tuple(map(int, re.findall(r"\d+", metadata.version("executorch"))[:2]))
    return max(_BUILT_FOR)


def _executorch() -> tuple[str, str | None]:
    """The installed release, and the QNN that it is built for."""
    return ".".join(map(str, _series())), _BUILT_FOR.get(_series())


def _needs_own_sdk() -> bool:
    return _series() < (1, 6)


def _wheel() -> Path | None:
    spec = find_spec("onnxruntime_qnn")
    return Path(spec.origin).parent if spec and spec.origin else None


def _as_sdk(wheel: Path) -> Path:
    """A folder that is shaped like the SDK, through a link to the wheel's libraries."""
    with suppress(OSError, RuntimeError):
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        return _linked(cache / "opdrift" / f"qnn-{hashlib.sha256(bytes(wheel)).hexdigest()[:12]}", wheel)
    return _linked(_temporary(), wheel)


def _linked(root: Path, wheel: Path) -> Path:
    link = root / HOST_LIBRARIES
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(wheel)
    if not link.samefile(wheel):
        raise FileExistsError(link)
    return root


@functools.cache
def _temporary() -> Path:
    folder = tempfile.mkdtemp(prefix="opdrift-qnn-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
