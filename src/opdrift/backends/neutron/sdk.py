"""Where NXP's SDK, simulator and runner are on this machine. Nothing here imports torch."""

import os
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from opdrift.backend import BadInput

CHIP = "imxrt700"
MODULE = "eiq_neutron_sdk"


@dataclass(frozen=True)
class Tools:
    runner: Path
    firmware: Path
    nsys: Path
    config: Path


def tools() -> Tools:
    """The variables are those that NXP's tests and runner read."""
    spec = find_spec(MODULE)
    if spec is None or spec.origin is None:
        raise BadInput(f"NXP's eIQ Neutron SDK ({MODULE}) is not installed, and only NXP supplies it.")
    firmware = Path(spec.origin).parent / f"target/{CHIP}/cmodel/NeutronFirmware.elf"
    return Tools(
        _file("NXP_RUNNER_PATH", "nxp_executor_runner", shutil.which("nxp_executor_runner")),
        _file("NSYS_FIRMWARE_PATH", firmware.name, firmware),
        _file("NSYS_PATH", "NXP's simulator nsys", shutil.which("nsys")),
        _file("NSYS_CONFIG_PATH", f"neutron-{CHIP}.ini, from backends/nxp/tests in ExecuTorch's source,", None),
    )


def lacks() -> str | None:
    try:
        tools()
    except BadInput as error:
        return f"{error} The target neutron-ir needs none of NXP's tools, and checks all that precedes the compiler."
    return None


def _file(variable: str, what: str, default: Path | str | None) -> Path:
    path = os.environ.get(variable) or default
    if path is None or not Path(path).is_file():
        raise BadInput(f"{what} {f'is not at {path}' if path else 'was not found'}. Set {variable} to its path.")
    return Path(path).absolute()
