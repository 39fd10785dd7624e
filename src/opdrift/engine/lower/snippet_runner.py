"""Runs the lines of a fix at their places in a lowering, as if they had been pasted into its script."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig
from torch import fx
from torch.export import ExportedProgram

from opdrift.engine.protocol import Place
from opdrift.engine.record.interception import TO_EDGE, TO_EDGE_AND_LOWER, Call, delegate_of, partitioners

_HEADINGS: dict[Place, str] = {
    "prepare": "Before prepare_pt2e(module, quantizer)",
    "calibrate": "After prepared = prepare_pt2e(...), before calibrating",
    "convert": "After calibrating, before convert_pt2e(prepared)",
    "program": "Before lowering `program`, the exported program",
    "partitioner": "After making each partitioner",
    "arguments": "Before {entry}(...), which must then be given {names}",
    "emit": "Before to_executorch(config); if you give no config, start with ExecutorchBackendConfig()",
}


@dataclass(frozen=True)
class Snippet:
    parts: Mapping[Place, str]
    entry_point: str | None = None
    """The vendor's function that the part `arguments` is for."""
    delegate: str | None = None
    """The backend whose partitioners the part `partitioner` is for; None for all."""

    @property
    def arguments(self) -> list[str]:
        """Those of the entry point that the part `arguments` sets."""
        assignments = (s for s in ast.parse(self.parts.get("arguments", "")).body if isinstance(s, ast.Assign))
        return list(dict.fromkeys(t.id for each in assignments for t in each.targets if isinstance(t, ast.Name)))

    @property
    def text(self) -> str:
        """The parts in order, each under a comment that says where it goes."""
        entry, names = (self.entry_point or "").rpartition(":")[2], ", ".join(f"{n}={n}" for n in self.arguments)
        headings = {place: heading.format(entry=entry, names=names) for place, heading in _HEADINGS.items()}
        return "\n\n".join(f"# {text}:\n{self.parts[place]}" for place, text in headings.items() if place in self.parts)


def marked(node: fx.Node, change: str) -> bool:
    computes = node.op == "call_function" and "quantize" not in str(node.target)
    return computes and f"fix_{change}" in node.meta.get("custom", {})


class Pasted:
    """Makes the calls of a lowering, with the snippet's parts between them."""

    def __init__(self, snippet: Snippet) -> None:
        self.snippet = snippet
        self._names: dict[str, Any] = {"__name__": "__main__", "torch": torch, "marked": marked}

    def run(self, call: Call) -> Any:
        if call.kind == "prepare":
            made = self._part("prepare", module=call.subject, quantizer=call.arguments["quantizer"])
            prepared = replace(call, subject=made["module"], arguments={"quantizer": made["quantizer"]}).run()
            return self._part("calibrate", prepared=prepared)["prepared"]
        if call.kind == "convert":
            self._part("convert", prepared=call.subject)
        if call.kind == "emit" and "emit" in self.snippet.parts:
            config = self._part("emit", config=call.arguments.get("config") or ExecutorchBackendConfig())["config"]
            call = replace(call, arguments={**call.arguments, "config": config})
        if call.kind == "lower" and "program" in self.snippet.parts:
            call, programs = programs_of(call)
            call = with_programs(call, {n: self._part("program", program=p)["program"] for n, p in programs.items()})
        if call.kind == "lower" and call.function not in (TO_EDGE, TO_EDGE_AND_LOWER):
            made = self._part("arguments", **call.arguments)
            call = replace(call, arguments={**call.arguments, **{name: made[name] for name in self.snippet.arguments}})
        if partitioners(call.arguments):
            call = replace(call, arguments={**call.arguments, "partitioner": self._each(call.arguments["partitioner"])})
        return call.run()

    def _part(self, place: Place, **given: Any) -> dict[str, Any]:
        self._names.update(given)
        exec(self.snippet.parts.get(place, ""), self._names)
        return self._names

    def _each(self, given: Any) -> Any:
        if isinstance(given, dict):
            return {method: self._each(each) for method, each in given.items()}
        if isinstance(given, list | tuple):
            return list(map(self._each, given))
        meant = self.snippet.delegate in (None, delegate_of(given))
        return self._part("partitioner", partitioner=given)["partitioner"] if meant else given


def programs_of(call: Call) -> tuple[Call, dict[str, ExportedProgram]]:
    """A call that lowers, and its programs by method. A vendor's entry point may be given modules instead."""
    programs = dict(call.subject) if isinstance(call.subject, dict) else {"forward": call.subject}
    for method, module in programs.items():
        if isinstance(module, torch.nn.Module):
            given: list[Any] = [call.arguments.get(name) for name in ("inputs", "dynamic_shapes")]
            inputs, shapes = (each[method] if isinstance(each, dict) and method in each else each for each in given)
            programs[method] = torch.export.export(module, inputs, dynamic_shapes=shapes, strict=True)
    return with_programs(call, programs), programs


def with_programs(call: Call, programs: dict[str, ExportedProgram]) -> Call:
    return replace(call, subject=programs if isinstance(call.subject, dict) else programs["forward"])
