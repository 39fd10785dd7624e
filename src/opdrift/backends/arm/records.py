"""The debug record of a TOSA operator: Arm's fields, and opdrift's two beside them. It imports no torch."""

import re
from dataclasses import dataclass, field
from typing import Any

from opdrift.backend.cli import Source

JSON = ".debug.json"

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in (?P<function>.*)(?:\n(?!\s*File ")(?P<text>.*))?')
_TOOLING = re.compile(
    r"^<|[/\\](site|dist)-packages[/\\]torch(ao)?[/\\]|[/\\]executorch[/\\](exir|backends(?![/\\]\w+[/\\]test))[/\\]"
)


@dataclass(frozen=True)
class Exported:
    """An operator of the exported graph."""

    node_name: str
    """Its id, as findings and recipes give it. Empty where only Arm's fields are known."""
    operator_name: str
    module: str
    stack: tuple[Source, ...]
    """Outermost first."""
    fused: tuple["Exported", ...] = ()
    """The other exported operators that went into the same TOSA operator."""

    @property
    def source(self) -> Source | None:
        return self.stack[-1] if self.stack else None


@dataclass(frozen=True)
class Record:
    """Of Arm's three dictionaries, `tosa_info` is left out where the record is embedded."""

    event_id: int
    aten_info: dict[str, Any]
    tosa_info: dict[str, Any] = field(default_factory=dict)
    torch_info: dict[str, Any] = field(default_factory=dict)
    exported_info: Exported | None = None
    source_info: Source | None = None

    def exported(self) -> Exported | None:
        """Where the operator comes from. In a record that Arm's compiler wrote, that may be lost."""
        if self.exported_info is not None:
            return self.exported_info
        stack, module = users_stack(self.torch_info), module_path(self.torch_info)
        return Exported("", str(self.aten_info.get("operator_name", "")), module, stack) if stack or module else None


def users_stack(torch_info: Any) -> tuple[Source, ...]:
    """The frames of Arm's `stack_trace`, without those of PyTorch and of the passes."""
    lines = torch_info.get("stack_trace")
    frames = _FRAME.finditer("\n".join(map(str, lines)) if isinstance(lines, list) else "")
    return tuple(
        Source(frame["file"], int(frame["line"]), frame["function"], (frame["text"] or "").strip())
        for frame in frames
        if not _TOOLING.search(frame["file"])
    )


def module_path(torch_info: Any) -> str:
    modules = torch_info.get("nn_module_stack")
    entries = modules.values() if isinstance(modules, dict) else ()
    paths = [str(entry[0]) for entry in entries if isinstance(entry, list | tuple) and entry]
    return paths[-1].removeprefix("L['self']").removeprefix(".") if paths else ""
