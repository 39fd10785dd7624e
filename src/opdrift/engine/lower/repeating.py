"""Makes a script's whole lowering again from its recorded calls. No other line of the script runs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from torch.export import ExportedProgram

from opdrift.core import capture_folder
from opdrift.core.capture_folder import Captured
from opdrift.engine.graph.ir import Sample
from opdrift.engine.load import archive
from opdrift.engine.lower.applying import Applying
from opdrift.engine.lower.lowerer import ScriptLowerer
from opdrift.engine.lower.replaying import Replay
from opdrift.engine.record import pickling
from opdrift.engine.record.data import History, Recording, ScriptCall
from opdrift.engine.record.interception import TO_EXECUTORCH

Start = Literal["export", "lower"]
"""The model's first graph, from which it is quantized again; or the graph that the script gave to the lowering.

Only the second holds what training or plain code did to the graph.
"""


class Repeater:
    def __init__(self, captured: Captured, lowerer: ScriptLowerer) -> None:
        self._captured, self._lowerer, self._calls = captured, lowerer, tuple(lowerer.calls)
        if captured.unfinished and self._calls[-1].kind != "emit":
            self._calls += (ScriptCall(0, "emit", TO_EXECUTORCH, pickling.dumps({})),)
        self._lowers = next(position for position, call in enumerate(self._calls) if call.kind == "lower")
        self._files: dict[Start, Path] = {
            "lower": capture_folder.given_to(captured.root, self._calls[self._lowers].number),
            "export": capture_folder.program(captured.root, captured.description().models[lowerer.method]),
        }

    def starts(self, requantizing: bool) -> list[Start]:
        """Those that were saved and allow the change, the cheapest first."""
        prepares = any(call.kind == "prepare" for call in self._calls)
        wanted: list[Start] = ["lower", "export"] if not requantizing else ["export"] if prepares else []
        return [start for start in wanted if self._files[start].exists()]

    @property
    def lost_calibration(self) -> bool:
        """Whether the script calibrated on more than was kept."""
        return any((self._calibration(call) / capture_folder.LEFT_OUT).exists() for call in self._calls)

    def program(self, start: Start) -> ExportedProgram:
        return archive.from_archive(self._files[start], needs_example=start == "export")

    def calibration(self) -> Iterator[Sample]:
        return (sample for call in self._calls for sample in self._calls_after(call))

    def lowered(self, start: Start, applying: Applying) -> Recording:
        lowerer, program, own = self._lowerer, self.program(start), self._lowerer.recording
        with Replay.of(lowerer.method, program, lowerer.backends, applying) as replay:
            history = History(own.sites, own.exported, own.prepared, own.scale_groups, own.rewrites)
            if start == "export":
                replay.programs.add(program)
            elif self._captured.recordings.exists():
                replay.programs.resume(program, own.reference, history)
            else:  # the script's process died, and left only the model's first graph
                replay.programs.add(program, history)
            for call in self._calls[self._lowers if start == "lower" else 0 :]:
                replay.make(call)
                replay.calibrate(self._calls_after(call))
            return replace(replay.recording(), keys=own.keys, gaps=own.gaps)

    def _calibration(self, call: ScriptCall) -> Path:
        return capture_folder.calibration(self._captured.root, call.number)

    def _calls_after(self, call: ScriptCall) -> Iterator[Sample]:
        return (torch.load(file, weights_only=True)[0] for file in sorted(self._calibration(call).glob("*.pt")))
