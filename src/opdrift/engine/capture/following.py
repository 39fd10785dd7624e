"""Follows a script's lowering call by call, to repeat it on pieces, to look into its failure and to try fixes."""

import os
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from typing_extensions import Self

from opdrift.core import capture_folder, targets
from opdrift.core.capture_folder import Unfinished
from opdrift.core.errors import one_line
from opdrift.core.recipe import Recipe
from opdrift.core.report import Stage
from opdrift.engine.capture import pausing
from opdrift.engine.capture.history import CallHistory, graphs
from opdrift.engine.capture.outbox import Making
from opdrift.engine.capture.recorder import ScriptRecorder
from opdrift.engine.lower.pasting import Pasted
from opdrift.engine.protocol import backend_for
from opdrift.engine.record import sites
from opdrift.engine.record.data import ScriptCall
from opdrift.engine.record.interception import Call, Kind, delegate_of, intercepted, partitioners
from opdrift.engine.record.programs import AtenProgram
from opdrift.engine.record.recorder import Lowering, inside_lowering

_STAGES: dict[Kind, Stage] = {
    "pass": "prepare",
    "prepare": "prepare",
    "convert": "quantize",
    "lower": "backend",
    "transform": "backend",
    "partition": "backend",
    "emit": "runtime",
}
"""Of the calls whose failure is looked into."""


@dataclass(frozen=True)
class _OnTrial:
    trial: pausing.Trial
    first: ScriptCall
    """The call with which this fork began."""
    lines: Pasted

    def covers(self, making: Making) -> bool:
        return any(self.first in calls for calls in making.chains.values())


class Follower(ScriptRecorder):
    def __init__(
        self, root: Path, most_samples: int | None, sequence: bool | None, lifeline: int | None = None
    ) -> None:
        """With `lifeline`, copies of the process wait for fixes to try, until the other end of that pipe is closed."""
        super().__init__(root, most_samples, sequence)
        self._history, self._lifeline = CallHistory(), lifeline
        self._of_managers: WeakKeyDictionary[Any, Making] = WeakKeyDictionary()
        self._under_way: tuple[Unfinished, Lowering] | None = None
        self._trying: _OnTrial | None = None

    def __enter__(self) -> Self:
        super().__enter__()
        self._hooks.enter_context(intercepted(self._on_call, self._on_inner_lowering))
        return self

    def __exit__(self, kind: object = None, *more: object) -> None:
        if self._trying:
            traceback.print_exc()
            self._end_trial(self._trying, succeeded=kind is None)
        super().__exit__()

    def _on_call(self, call: Call) -> Any:
        """One call of the script's lowering: keep its arguments, make it, and note what came of it."""
        making = None
        # A quantizer exports small patterns of its own, and not only inside the calls that are followed.
        if self._listening and (call.kind in _STAGES or not inside_lowering()):
            with self._quietly("Following a call of the lowering"):
                making = self._begin(call)
        if making is None:
            return call.run()
        last = next(iter(making.chains.values()))[-1]
        if self._lifeline is not None and self._trying is None and pausing.is_first_to_change(making.chains):
            with self._quietly("Keeping the script ready for a fix"):
                if trial := pausing.pause(capture_folder.pause(self._root, last.number), self._lifeline):
                    self._trying = _OnTrial(trial, last, Pasted(trial.snippet))
                    self._process, self._hands_over = os.getpid(), False
        trying = self._trying if self._trying and self._trying.covers(making) else None
        if self._trying:
            _spare_intermediates(call)
        try:
            result = trying.lines.run(call) if trying else call.run()
        except Exception as error:
            if self._hands_over:
                with self._quietly("Recording a failed lowering"):
                    self._failed(call, error)
            raise
        with self._quietly("Following a call of the lowering"):
            self._end(call, result, making)
        if trying and trying.trial.ends_with(last):
            self._end_trial(trying, succeeded=True)
        return result

    def _begin(self, call: Call) -> Making | None:
        """None for a call on a graph that is none of the script's models."""
        subjects = call.subject.values() if isinstance(call.subject, dict) else [call.subject]
        for program in subjects if call.kind in ("module", "lower") else ():
            # It may have been loaded from a file, or exported before the recording began.
            if isinstance(program, ExportedProgram) and self.programs.parent(program.graph) is None:
                self._exported(program, None)
        earlier = self._of_managers.get(call.subject) if isinstance(call.subject, EdgeProgramManager) else None
        known = {method: self.programs.parent(graph) for method, graph in graphs(call.subject)}
        if not (earlier or call.kind in ("export", "lower") or any(known.values())):
            return None
        if call.kind == "pass" and not sites.is_vendors(type(call.arguments["self"])):
            self.programs.before_users_pass(call.subject)
        self._making = replace(earlier or Making({}), chains=self._history.extended(call))
        self._under_way = None
        self._announce(call, call)
        return self._making if self._making.chains else None

    def _on_inner_lowering(self, call: Call) -> None:
        """A vendor's entry point has exported the model and made its partitioners."""
        if self._listening and self._making.chains:
            with self._quietly("Following a call of the lowering"):
                self._announce(call, next(iter(self._making.chains.values()))[-1])

    def _announce(self, call: Call, outermost: Call | ScriptCall) -> None:
        making = self._making
        making.backends = making.backends | {
            delegate: {spec.key: bytes(spec.value) for spec in partitioner.delegation_spec.compile_specs}
            for partitioner in partitioners(call.arguments)
            if (delegate := delegate_of(partitioner))
        }
        making.is_decoder |= bool((call.arguments.get("constant_methods") or {}).get("use_kv_cache"))
        known = self._parents(call.subject)
        if outermost.kind not in _STAGES or not known or self._trying:
            return
        name = type(call.arguments["self"]).__name__ if call.kind == "pass" else outermost.function.split(":")[1]
        lowering = Lowering(known, {method: self.recording_of(method, program) for method, program in known.items()})
        self._under_way = Unfinished(_STAGES[outermost.kind], name), lowering
        # From here on, native code of backends runs, which may end the process.
        if outermost.kind in ("lower", "transform", "partition", "emit"):
            self._outbox.begin(*self._under_way, making)

    def _parents(self, subject: Any) -> dict[str, AtenProgram]:
        if isinstance(subject, EdgeProgramManager):
            return self._settle(subject, labels=False)
        found = {method: self.programs.parent(graph) for method, graph in graphs(subject)}
        return {method: program for method, program in found.items() if program}

    def _end(self, call: Call, result: Any, making: Making) -> None:
        if self._under_way and self._hands_over:
            self._outbox.withdraw()
        if isinstance(result, EdgeProgramManager):
            self._of_managers[result] = making
        if call.kind == "pass":
            result = getattr(result, "graph_module", call.subject)
        known = self.programs.parent(result.graph) if call.kind == "export" else None
        # Pieces are cut from a model's first graph, which has been through all that came before it.
        first = known is not None and known.source is result and known.root == known.number
        self._history.made(result, {"forward": ()} if first else making.chains)

    def _failed(self, call: Call, error: Exception) -> None:
        if self._under_way is None:
            return
        unfinished, lowering = self._under_way
        begun = [each for each in self.lowerings if not each.emitted and self._makings[each] is self._making]
        self.lowerings = [each for each in self.lowerings if each not in begun]
        lowered = call.kind == "emit" and bool(begun)
        lowering = begun[-1] if lowered else lowering
        log = sites.as_without_opdrift(error)
        self._makings[lowering] = self._making
        self._outbox.begin(
            replace(unfinished, reason=one_line(error), log=log, lowered=lowered), lowering, self._making
        )
        self._hand_over([lowering], self._outbox.unfinished)

    def _end_trial(self, trying: _OnTrial, succeeded: bool) -> NoReturn:
        own = [lowering for lowering in self.lowerings if trying.covers(self._makings[lowering])]
        self._hand_over(own[-1:] * succeeded, trying.trial.captured)
        os._exit(0)


def _spare_intermediates(call: Call) -> None:
    """A trial must not write over the intermediate files of the script's own lowering."""
    for partitioner in partitioners(call.arguments):
        target = targets.for_delegate(delegate_of(partitioner) or "")
        if target.obstacle(running=False) is None:
            backend_for(Recipe(target.name, target.precisions[0])).for_experiment(partitioner, None)
