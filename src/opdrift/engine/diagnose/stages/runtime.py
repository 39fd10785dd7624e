"""The `runtime` stage: the lowered graph against the .pte, as the runtime of this machine or of a device ran it."""

from dataclasses import replace
from typing import Any

from opdrift.core.report import Stage
from opdrift.core.thresholds import DECISIVE_DB, ROUNDING_DB
from opdrift.engine.diagnose import blame
from opdrift.engine.diagnose.case import Case, Fault, Mismatch
from opdrift.engine.diagnose.explain import causes
from opdrift.engine.diagnose.module_filter import FocusedJudge
from opdrift.engine.diagnose.output_judge import Miss
from opdrift.engine.diagnose.randomness import DRAWS
from opdrift.engine.diagnose.replay import Replay
from opdrift.engine.diagnose.stages import memory
from opdrift.engine.diagnose.state import State
from opdrift.engine.execute.executor import Session
from opdrift.engine.execute.trace import Trace, to_target
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.ir import CONSTANT, DELEGATE, Sample

_UNSHARED = (
    "Each method of a .pte has buffers of its own, unless an export script sets `share_mutable_buffers` in its "
    "`MemoryPlanningPass`. `opdrift run` checks such a script."
)
_ON_CPU = "The runtime's own CPU kernel computes this, outside any delegate."


class RuntimeStage:
    def __init__(self, case: Case, session: Session, state: State) -> None:
        self._recording, self._graph, self._session = case.recording, case.recording.lowered, session
        self._state, self._carried = state, state.carried("runtime", case.recording.method, self._graph)
        self.replay = Replay(FocusedJudge(case, self._graph))
        self._overlaps: list[Fault] = []
        self._outputs_differ = False
        self._later = set[int]()
        """The calls that went on from an earlier one."""

    def add(self, index: int, sample: Sample, trace: Trace, fresh: bool) -> None:
        assert trace.shipped is not None
        differ = (kept := metrics.worst_sqnr(trace.outputs, trace.shipped)) < ROUNDING_DB
        self._outputs_differ |= differ
        self._later.update(() if fresh else [index])
        self.replay.judge.minds_nan = metrics.drops_nan(trace.outputs, trace.shipped)
        self.replay.judge.minds_shapes = metrics.misshapen(trace.outputs, trace.shipped)
        overlap = self._aliasing(index, trace.outputs, trace.shipped) if differ and fresh else None
        self._overlaps = blame.distinct([*self._overlaps, *filter(None, [overlap])])
        if observed := {} if overlap else self._session.on_runtime(trace):
            self.replay.add(index, to_target(self._recording, self._carried.given(sample, observed)), observed, kept)
        self._carried.keep(observed)

    def faults(self) -> list[Fault]:
        replayed = map(self._described, blame.faults_of(self.replay, "runtime", self._recording))
        return blame.distinct([*self._overlaps, *filter(self._is_harmful, replayed)])

    def unlike_the_simulation(self, miss: Miss) -> Fault:
        """For an output that is clearly worse as it ships, where no CPU kernel is wrong."""
        fault, watching = miss.unlocated(), self._session.watching
        agreement = f"As it ships, {miss.name} agrees with the watched run's only to {miss.sqnr_db:.1f} dB"
        if watching.state != "changed":
            summary = f"{agreement}, and is the worse of the two."
            return replace(fault, summary=summary, evidence=("No operator that was compared is wrong.",))
        which = "The program" if watching.partition is None else f"The delegate of partition {watching.partition}"
        evidence = (
            f"{agreement}.",
            "Watching hides this fault, so no operator can be named. It may lie in a fusion or in reused memory.",
        )
        summary = f"{which} is wrong as it ships, and better with its inner tensors exposed."
        stage: Stage = "runtime" if watching.partition is None else "backend"
        return replace(fault, stage=stage, summary=summary, evidence=evidence)

    def _is_harmful(self, fault: Fault) -> bool:
        """A KV cache may start from anything, since a call reads only what has been written."""
        assert fault.mismatch is not None and fault.mismatch.segment is not None
        buffer = self._carried.buffers.get(fault.mismatch.segment.end)
        if fault.cause != "state" or buffer is None:
            return fault.cause != "state" or self._outputs_differ
        # A method that only overwrites a buffer loses nothing by having a copy of its own.
        stale = fault.sample in self._later and not self._state.spans_methods
        return buffer.key in self._state.read and (self._outputs_differ or stale)

    def _aliasing(self, index: int, watched: list[Any], shipped: list[Any]) -> Fault | None:
        planned, runs = list(map(metrics.sqnr, watched, shipped)), []
        for _ in range(DRAWS if operators.random_outputs(self._graph) else 1):
            if (outputs := self._session.without_reuse()) is None:
                return None
            runs.append(list(map(metrics.sqnr, watched, outputs)))
        apart = [min(figures) for figures in zip(*runs, strict=True)]
        cured = [n for n, sqnr in enumerate(planned) if sqnr < ROUNDING_DB and apart[n] >= max(sqnr, 0) + DECISIVE_DB]
        if not cured:
            return None
        worst = min(cured, key=planned.__getitem__)
        return memory.overlap_fault(self._recording, index, Mismatch(watched[worst], shipped[worst]), apart[worst])

    def _described(self, fault: Fault) -> Fault:
        assert fault.mismatch is not None and fault.mismatch.segment is not None
        node = self._graph.nodes[fault.mismatch.segment.end]
        if node.is_call and set(self._graph.state).isdisjoint(fault.mismatch.segment.nodes):
            return causes.explained(replace(fault, evidence=(_ON_CPU,)), self.replay.judge)
        if node.is_call:
            doubt = "It reads a mutable buffer, which a dump does not show. That may not start from its initial value."
            return replace(fault, evidence=(doubt,))
        ids = blame.to_blame(self._recording, self._reader_origin(node.name))[:1]
        if node.name not in self._graph.state and node.target == CONSTANT:
            path = dict(self._graph.stored).get(node.name, node.name)
            summary = f"Reads the weight {path}, for which the .ptd has other values than the model."
            why = "The file may be stale or overwritten. It holds one tensor of each name, so methods can clash too."
            return replace(fault, ids=ids, summary=summary, cause="weights", evidence=(why,))
        if node.name not in self._graph.state:
            summary = f"The runtime reads the input {node.name} in another memory order than the sample has."
            return replace(fault, ids=ids, summary=summary, cause="layout")
        path, later = self._graph.paths.get(node.name, node.name), fault.sample in self._later
        lost = "hold what the calls before it wrote" if later else "start from its initial value"
        summary = f"Reads the buffer {path}, which does not {lost}."
        evidence = () if later or fault.mismatch.actual.any() else ("The runtime starts it from zeros.",)
        if later and self._state.spans_methods and not self._recording.shares_buffers:
            evidence = (_UNSHARED,)
        return replace(fault, ids=ids, summary=summary, cause="state", evidence=evidence)

    def _reader_origin(self, name: str) -> tuple[str, ...]:
        """The first operator that reads an input or a buffer, be it inside a delegate."""
        node = self._graph.nodes[name]
        while not node.origin and self._graph.readers[node.name]:
            name, node = node.name, self._graph.readers[node.name][0]
            if node.target == DELEGATE:
                inside = self._recording.partitions[self._graph.constants[node.reads[0]]].graph
                position = [getattr(argument, "name", None) for argument in node.args[1:]].index(name)
                return blame.nearest_origin(inside, inside.inputs[position].name)
        return node.origin


def without_echoes(faults: list[Fault]) -> list[Fault]:
    """A device's trace holds the kernels' results, so the `backend` stage sees each of their faults too."""
    kernels = {name for fault in faults if fault.stage == "runtime" and _is_of_kernel(fault) for name in fault.ids}
    return [fault for fault in faults if fault.stage != "backend" or kernels.isdisjoint(fault.ids)]


def _is_of_kernel(fault: Fault) -> bool:
    segment = fault.mismatch and fault.mismatch.segment
    return bool(
        segment and segment.nodes and segment.inputs != (segment.end,) and fault.cause not in ("state", "weights")
    )
