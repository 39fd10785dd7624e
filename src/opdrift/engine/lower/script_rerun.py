"""Makes a script's whole lowering again from its recorded calls. No other line of the script runs."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, takewhile
from pathlib import Path
from typing import Literal

import torch
from torch.export import ExportedProgram

from opdrift.core import capture_folder
from opdrift.core.capture_folder import Captured
from opdrift.core.recipe import Recipe
from opdrift.engine.graph.ir import Sample
from opdrift.engine.load import archive
from opdrift.engine.lower.lowerer import ScriptLowerer
from opdrift.engine.lower.recipe_applier import RecipeApplier
from opdrift.engine.lower.script_steps import ScriptSteps
from opdrift.engine.record import pickling
from opdrift.engine.record.data import History, Recording, ScriptCall
from opdrift.engine.record.interception import TO_EXECUTORCH

Start = Literal["export", "lower"]
"""The model's first graph, from which it is quantized again; or the graph that the script gave to the lowering.

Only the second holds what training or plain code did to the graph.
"""


class Repeater:
    def __init__(self, captured: Captured, lowerers: Sequence[ScriptLowerer]) -> None:
        """There is a lowerer for each method. From the call that lowers them on, they all have the same calls."""
        self._captured, self._lowerers = captured, lowerers
        in_order = pickle.loads(captured.calls.read_bytes())  # the script's order decides that of the weights
        self._before = {name: tuple(takewhile(lambda c: c.kind != "lower", own)) for name, own in in_order.items()}
        self._joint = tuple(lowerers[0].calls[len(self._before[lowerers[0].method]) :])
        if captured.unfinished and self._joint[-1].kind != "emit":
            self._joint += (ScriptCall(0, "emit", TO_EXECUTORCH, pickling.dumps({})),)
        self._models = captured.description().models

    def starts(self, recipe: Recipe | None = None) -> list[Start]:
        """Those that were saved and allow the recipe's changes, the cheapest first."""
        prepares = any(call.kind == "prepare" for calls in self._before.values() for call in calls)
        requantizing = recipe is not None and (recipe.requantizes or (prepares and recipe.weights))
        wanted: list[Start] = ["lower", "export"] if not requantizing else ["export"] if prepares else []
        return [start for start in wanted if all(self._file(start, method).exists() for method in self._before)]

    @property
    def lost_calibration(self) -> bool:
        """Whether the script calibrated on more than was kept."""
        calls = (call for own in self._before.values() for call in own)
        return any((self._calibration(call) / capture_folder.LEFT_OUT).exists() for call in calls)

    def program(self, start: Start, method: str) -> ExportedProgram:
        return archive.from_archive(self._file(start, method), needs_example=start == "export")

    def calibration(self, method: str) -> list[Sample]:
        return [sample for call in self._before[method] for sample in self._calls_after(call)]

    def lowered(self, start: Start, applying: RecipeApplier) -> list[Recording]:
        """`applying` is left with the lines that it ran."""
        recipe, several, parts = applying.recipe, len(self._lowerers) > 1, []
        kernels = torch.backends.mkldnn.flags(self._joint[0].onednn, None, None, None)
        with kernels, ScriptSteps.of(self._lowerers[0].backends, recipe) as replay:
            for lowerer in sorted(self._lowerers, key=lambda each: list(self._before).index(each.method)):
                # Methods that share a prepared graph share its changes, as they will in the script.
                ordinal = recipe.lowering.prepares.get(lowerer.method) if recipe.lowering else None
                own = recipe.for_prepare(ordinal) if ordinal else recipe.of_methods(lowerer.method)
                parts.append(RecipeApplier(own) if several else applying)
                replay.begin(lowerer.method, program := self.program(start, lowerer.method), parts[-1])
                self._take_up(replay, start, program, lowerer.recording)
                for call in self._before[lowerer.method] if start == "export" else ():
                    replay.make(call)
                    replay.calibrate(self._calls_after(call))
            prepares = (any(call.kind == "prepare" for call in calls) for calls in self._before.values())
            replay.applying = applying.joining(list(compress(parts, prepares)) if several else ())
            for call in self._joint:
                with torch.set_grad_enabled(call.grad):
                    replay.make(call)
            made = ((replay.recording(each.method), each.recording) for each in self._lowerers)
            return [replace(new, keys=old.keys, gaps=old.gaps) for new, old in made]

    def _take_up(self, replay: ScriptSteps, start: Start, program: ExportedProgram, own: Recording) -> None:
        history = History(own.sites, own.exported, own.prepared, own.scale_groups, own.rewrites)
        if start == "export":
            replay.programs.add(program)
        elif self._captured.recordings.exists():
            replay.programs.resume(program, own.reference, history)
        else:  # the script's process died, and left only the model's first graph
            replay.programs.add(program, history)

    def _file(self, start: Start, method: str) -> Path:
        if start == "export":
            return capture_folder.program(self._captured.root, self._models[method])
        return capture_folder.given_to(self._captured.root, self._joint[0].number, method, self._models)

    def _calibration(self, call: ScriptCall) -> Path:
        return capture_folder.calibration(self._captured.root, call.number)

    def _calls_after(self, call: ScriptCall) -> Iterator[Sample]:
        return (torch.load(file, weights_only=True)[0] for file in sorted(self._calibration(call).glob("*.pt")))
