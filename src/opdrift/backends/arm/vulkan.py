"""Finds the software Vulkan driver and Arm's tools that run a VGF on it. Nothing here imports torch."""

import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from opdrift.backend import children

VARIABLE = "OPDRIFT_VULKAN"
_CONVERTER = "MODEL_CONVERTER_PATH"
PACKAGES = ("mesa-lavapipe>=26.2", "libvulkan-loader")


def prefix() -> Path:
    """The conda environment that holds lavapipe and the loader, or is to hold them."""
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen).absolute()
    own = Path(sys.prefix)
    return own if (own / "conda-meta").is_dir() and _driver(own) else own / "vulkan"


def converter() -> dict[str, str]:
    """ExecuTorch before 1.6 looks for the converter on PATH, where it is not unless the environment is activated."""
    own = shutil.which("model-converter", path=sysconfig.get_path("scripts"))
    found = _CONVERTER in os.environ or shutil.which("model-converter")
    return {_CONVERTER: own} if own and not found else {}


def lacks() -> str | None:
    if platform.system() != "Linux":
        return "opdrift runs a VGF only on Linux. Use such a machine or container, or the target tosa."
    if _driver(prefix()) and (prefix() / "lib" / "libvulkan.so.1").exists():
        return _converter_fails()
    command = shlex.join(["micromamba", "create", "-p", str(prefix()), "-c", "conda-forge", *PACKAGES])
    return f"the Vulkan driver lavapipe is missing. Install it with: {command} (or set {VARIABLE} to such a folder)"


def _converter_fails() -> str | None:
    """The build that ExecuTorch 1.5 pins needs glibc 2.38, though its wheel installs on older systems."""
    own = program("model_converter", "model-converter") if find_spec("model_converter") else None
    if own is None or not own.exists() or _CONVERTER in os.environ:
        return None
    started = children.run([own, "--version"])
    if not (missing := re.search(r"version .(GLIBC_[\d.]+). not found", started.stderr)):
        return None
    return f"Arm's VGF converter needs {missing[1]}, which this system lacks. Use a newer Linux, or ExecuTorch 1.6."


def environment() -> dict[str, str]:
    """For a process that runs a VGF. The worker must not have these: the driver brings its own C++ library."""
    layers = _package("emulation_layer") / "deploy"
    libraries = [layers / "lib64", layers / "lib", prefix() / "lib", *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "VK_ICD_FILENAMES": str(_driver(prefix())),
        "VK_DRIVER_FILES": str(_driver(prefix())),
        "VK_LAYER_PATH": str(layers / "share" / "vulkan" / "explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
    }


def program(package: str, name: str) -> Path:
    """The binary itself, since the package's launcher costs a Python start and hides a signal."""
    return _package(package) / "binaries" / "bin" / name


def _package(name: str) -> Path:
    spec = find_spec(name)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def _driver(folder: Path) -> Path | None:
    return min((folder / "share" / "vulkan" / "icd.d").glob("lvp_icd*.json"), default=None)
