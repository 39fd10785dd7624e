"""The half of the backend protocol that the command's own process sees. It must not import torch."""

import json
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from urllib.parse import unquote, urlparse

DEVICE_OPTION = "device"
"""With this option, a target that has a `dumping_backend` is checked on the device that it names."""


@dataclass(frozen=True)
class Option:
    """A setting of one target. It becomes the flag `--<name>`, and a key of `Recipe.options`."""

    name: str
    help: str
    default: str | None = None
    choices: tuple[str, ...] = ()
    """Empty where any text will do."""


@dataclass(frozen=True)
class Target:
    name: str
    precisions: tuple[str, ...]
    """The default comes first."""
    executed_on: str
    backend: str
    """The `Backend` class, as `module:name`. Only the worker imports it."""
    extra: str
    """The extra of opdrift that installs it."""
    modules: tuple[str, ...] = ()
    """Top-level modules that it needs, beside ExecuTorch."""
    packages: tuple[str, ...] = ()
    """Distributions whose versions belong in a report."""
    options: tuple[Option, ...] = ()
    notes: tuple[str, ...] = ()
    """What every report on this target has to say."""
    halves_model: bool = False
    """Whether fp16 means `model.half()`, and not that the backend rounds a float32 graph."""
    dumping_backend: str | None = None
    """The `DumpingBackend` class, if the target's .pte can dump its tensors on a device."""
    environment: Callable[[], Mapping[str, str]] = dict
    """Variables that the worker needs from its start."""
    lacks: Callable[[], str | None] = lambda: None
    """What else is missing on this machine, with the way to get it."""
    lacks_to_run: Callable[[], str | None] = lambda: None
    """The same, for what compiling does not need."""
    delegate: str | None = None
    """ExecuTorch's name for the backend. A user's own lowering with it is run by the first such target."""

    def obstacle(self, running: bool = True) -> str | None:
        """Why the target cannot run, or else compile, on this machine, and what to do; None if it can."""
        for module in ("torch", "executorch", *self.modules):
            if find_spec(module) is None:
                return f"the module {module} is missing. Install it with: {install_command(self.extra)}"
        return self.lacks() or (self.lacks_to_run() if running else None)


def install_command(extra: str) -> str:
    """The pip command that adds an extra, from wherever opdrift was installed."""
    direct = json.loads(metadata.distribution("opdrift").read_text("direct_url.json") or "{}")
    url, editable = direct.get("url"), direct.get("dir_info", {}).get("editable")
    if url is None:
        what = f"opdrift[{extra}]"
    elif "vcs_info" in direct:
        what = f"opdrift[{extra}] @ git+{url}"
    else:
        what = f"{unquote(urlparse(url).path)}[{extra}]" if url.startswith("file:") else f"opdrift[{extra}] @ {url}"
    return shlex.join([sys.executable, "-m", "pip", "install", *["-e"] * bool(editable), what])
