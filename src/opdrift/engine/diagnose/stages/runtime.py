"""The `runtime` stage: the lowered graph against the .pte, on the ExecuTorch runtime or as a device recorded it."""

import itertools
from dataclasses import replace
from typing import Any, Literal

import torch

from opdrift.core.report import MAX_SQNR
from opdrift.core.thresholds import DECISIVE_DB, ROUNDING_DB
from opdrift.core.words import size
from opdrift.engine.diagnose import blame, metrics
from opdrift.engine.diagnose.case import Case, Fault, Mismatch
from opdrift.engine.diagnose.explain import causes
from opdrift.engine.diagnose.focus import FocusedJudge, needed
from opdrift.engine.diagnose.replay import Replay
from opdrift.engine.diagnose.stages import memory
from opdrift.engine.diagnose.stages.randomness import DRAWS
from opdrift.engine.diagnose.stages.sequence import Carried
from opdrift.engine.diagnose.stages.watching import Watching
from opdrift.engine.diagnose.tolerance import Judge
from opdrift.engine.execute.trace import Trace, Tracer, from_target, to_target
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import DELEGATE, GETITEM, Sample, TensorSpec, delegate_calls
from opdrift.engine.protocol import Arithmetic
from opdrift.engine.record import pte

_Variant = Literal["plain", "exposed", "unshared"]
_COSTLY = 500_000_000
"""Where exposing takes more bytes than this, it is done only for outputs that differ by more than rounding."""


class RuntimeStage:
    def __init__(self, case: Case, tracer: Tracer, watching: Watching) -> None:
        assert case.recording.pte is not None
        self._case, self._recording, self._pte = case, case.recording, case.recording.pte
        self._tracer, self._watching = tracer, watching
        graph = self._graph = case.recording.lowered
        self.replay = Replay(FocusedJudge(case, graph))
        self._carried = Carried(graph)
        wanted = needed(graph, case.ignored)
        wanted = None if wanted is None else {*wanted, *tracer.kept, *graph.state, *graph.updates.values()}
        varying = graph.varying | operators.random_values(graph)
        self._exposed = {
            name: place
            for name, place in case.recording.emitted.items()
            if name in varying and _can_copy(graph.nodes[name].spec) and (wanted is None or name in wanted)
        }
        # The exposing program is built, and then loaded.
        self._bytes = 2 * len(self._pte) + sum(s.nbytes for name in self._exposed if (s := graph.nodes[name].spec))
        self._spared_at = MAX_SQNR
        self._programs: dict[_Variant, bytes] = {"plain": self._pte}
        self._methods: dict[_Variant, pte.LoadedMethod] = {}
        self._faults: list[Fault] = []
        self._outputs_differ = False
        # State lives in the loaded method, so a fresh one needs a new load.
        self._reuses = case.sequence or (case.executor.stays_loaded and not graph.state)

    def add(self, index: int, sample: Sample, trace: Trace) -> list[Any]:
        """Run the .pte, and return its outputs."""
        outputs = self._outputs("plain", sample)
        agreement = metrics.worst_sqnr(trace.outputs, outputs)
        same = agreement == MAX_SQNR
        self._outputs_differ |= agreement < ROUNDING_DB
        self.replay.judge.minds_nan |= metrics.drops_nan(trace.outputs, outputs)
        self.replay.judge.minds_shapes |= metrics.misshapen(trace.outputs, outputs)
        if same:
            self._watching.saw(MAX_SQNR)
        # In a sequence, the exposing program has to see every call once it has begun.
        following = self._case.sequence and "exposed" in self._methods
        if not same and (fault := self._aliasing(index, sample, trace, outputs)):
            self._faults = blame.distinct([*self._faults, fault])
            same = True
        if not (same or following or self._case.settings.verify) and agreement >= ROUNDING_DB and self._bytes > _COSTLY:
            self._spared_at, same = min(self._spared_at, agreement), True
        if self._exposed and (following or not same):
            for earlier in itertools.islice(self._case.samples, index if self._case.sequence and not following else 0):
                self._carry(self.observe(earlier))
            observed = self.observe(sample) | self._uncopied(outputs)
            self.replay.add(index, to_target(self._recording, self._carried.given(sample)), observed)
            self._carry(observed)
            self._compare_delegates(trace, observed)
        if index == 0 and self._exposed and self._graph.updates and not self._case.sequence:
            self._faults += self._not_carried(sample)
        return outputs

    @property
    def notes(self) -> tuple[str, ...]:
        text = (
            f"The runtime's own CPU kernels were checked only by the outputs, which agree with the watched run's to "
            f"{self._spared_at:.1f} dB. --verify compares each kernel, with about {size(self._bytes)} more memory."
        )
        return (text,) if self._spared_at < MAX_SQNR else ()

    def observe(self, sample: Sample, method: pte.LoadedMethod | None = None) -> dict[str, torch.Tensor]:
        """The lowered graph's values, as the runtime has them."""
        results = (method or self._method("exposed"))(self._inputs(sample))
        return dict(zip(reversed(self._exposed), reversed(results), strict=False))

    def _uncopied(self, outputs: list[Any]) -> dict[str, torch.Tensor]:
        """The outputs that the exposing program has no copy of, for their layout."""
        specs = zip(self._graph.outputs, self._graph.output_specs, outputs, strict=True)
        return {
            ref.name: value for ref, spec, value in specs if spec and not _can_copy(spec) and spec.dtype == value.dtype
        }

    def close(self) -> None:
        self._methods.clear()
        self._programs = {"plain": self._pte}

    def _inputs(self, sample: Sample) -> list[Any]:
        return _dense(to_target(self._recording, self._carried.own(sample)))

    def _outputs(self, variant: _Variant, sample: Sample) -> list[Any]:
        results = self._method(variant)(self._inputs(sample))
        # Mutated inputs come first.
        return from_target(self._recording, results[len(results) - len(self._graph.outputs) :])

    def _carry(self, observed: dict[str, torch.Tensor]) -> None:
        if all(update in observed for update in self._graph.updates.values()):
            self._carried.keep(observed)

    def faults(self) -> list[Fault]:
        replayed = map(self._described, blame.faults_of(self.replay, "runtime", self._recording))
        # A KV cache may start from anything, since a call reads only what has been written.
        harmful = (
            fault
            for fault in replayed
            if self._outputs_differ or fault.cause != "state" or (self._case.sequence and fault.sample)
        )
        return blame.distinct([*self._faults, *harmful])

    def _aliasing(self, index: int, sample: Sample, trace: Trace, outputs: list[Any]) -> Fault | None:
        planned = list(map(metrics.sqnr, trace.outputs, outputs))
        if min(planned, default=MAX_SQNR) >= ROUNDING_DB or (index and self._case.sequence):
            return None
        runs = []
        for _ in range(DRAWS if operators.random_outputs(self._graph) else 1):
            runs.append(list(map(metrics.sqnr, trace.outputs, self._outputs("unshared", sample))))
            self._methods.pop("unshared", None)
        apart = [min(figures) for figures in zip(*runs, strict=True)]
        cured = [n for n, sqnr in enumerate(planned) if sqnr < ROUNDING_DB and apart[n] >= max(sqnr, 0) + DECISIVE_DB]
        if not cured:
            return None
        worst = min(cured, key=planned.__getitem__)
        return memory.overlap_fault(
            self._recording, index, Mismatch(trace.outputs[worst], outputs[worst]), apart[worst]
        )

    def _not_carried(self, sample: Sample) -> list[Fault]:
        """Call twice: the second call must start from what the first left."""
        method = self._method("exposed")
        first, second = self.observe(sample, method), self.observe(sample, method)
        faults = []
        for name, update in self._graph.updates.items():
            if name in second and update in first and metrics.sqnr(first[update], second[name]) < ROUNDING_DB:
                ids = blame.to_blame(self._recording, self._reader_origin(name))[:1]
                summary = f"Reads the buffer {name.removeprefix('b_')}, which does not carry over to the next call."
                mismatch, deviation = (
                    Mismatch(first[update], second[name]),
                    metrics.distance(first[update], second[name]),
                )
                faults.append(Fault("runtime", ids, summary, deviation, 0, mismatch, "state"))
        return faults

    def _method(self, variant: _Variant) -> pte.LoadedMethod:
        """The method with fresh state or, in a sequence, as the last call left it."""
        name = self._recording.method
        if variant not in self._programs:
            self._programs[variant] = (
                pte.exposing(self._pte, name, self._exposed)
                if variant == "exposed"
                else pte.without_reuse(self._pte, self._recording)
            )
        method = self._methods.get(variant) or pte.LoadedMethod(self._programs[variant], name)
        if self._reuses:
            self._methods[variant] = method
        return method

    def _compare_delegates(self, trace: Trace, observed: dict[str, torch.Tensor]) -> None:
        """Each plain delegate of the .pte against the watched one, on the same inputs."""
        values = trace.lowered | observed
        for call in delegate_calls(self._graph):
            partition = self._recording.partitions[self._graph.constants[call.reads[0]]]
            if not all(name in values for name in call.reads) or operators.random_outputs(partition.graph):
                continue
            results = self._tracer.run_nodes([call], values)[call.name]
            for reader in self._graph.readers[call.name]:
                if reader.target == GETITEM and reader.name in observed:
                    self._watching.saw(metrics.sqnr(results[reader.args[1]], observed[reader.name]), partition.index)

    def _described(self, fault: Fault) -> Fault:
        assert fault.mismatch is not None and fault.mismatch.segment is not None
        node = self._graph.nodes[fault.mismatch.segment.end]
        if node.is_call:
            where = "The runtime's own CPU kernel computes this, outside any delegate."
            return causes.explained(replace(fault, evidence=(where,)), self.replay.judge)
        ids = blame.to_blame(self._recording, self._reader_origin(node.name))[:1]
        if node.name not in self._graph.state:
            summary = f"The runtime reads the input {node.name} in another memory order than the sample has."
            return replace(fault, ids=ids, summary=summary, cause="layout")
        zeros = not fault.mismatch.actual.any()
        lost = "carry over to the next call" if self._case.sequence and fault.sample else "start from its initial value"
        summary = f"Reads the buffer {node.name.removeprefix('b_')}, which does not {lost}."
        evidence = ("The runtime starts it from zeros.",) if zeros else ()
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


def _can_copy(spec: TensorSpec | None) -> bool:
    """The runtime's kernel for that takes two layouts."""
    return spec is not None and spec.dim_order in (tuple(range(len(spec.shape))), (0, 2, 3, 1), (0, 2, 3, 4, 1))


def _dense(sample: Sample) -> list[Any]:
    """The runtime takes two layouts. An application would have to copy any other, too."""
    return [
        v.contiguous() if isinstance(v, torch.Tensor) and not v.is_contiguous(memory_format=torch.channels_last) else v
        for v in sample
    ]


class RecordedRuntime:
    """Replays each CPU kernel of the lowered graph on the device's values."""

    notes = ()

    def __init__(self, case: Case, watching: Watching) -> None:
        self._recording, self._watching = case.recording, watching
        self.replay = Replay(Judge(case.recording.lowered, Arithmetic(), case.tolerances))

    def add(self, index: int, sample: Sample, trace: Trace) -> list[Any]:
        self.replay.add(index, sample, trace.on_device)
        if trace.run is None or (agreement := trace.run.agreement_db) is None:
            return trace.outputs
        self._watching.saw(agreement)
        pairs = zip(trace.run.outputs, trace.outputs, strict=True)
        return [seen if agreement == MAX_SQNR or shipped is None else shipped for shipped, seen in pairs]

    def observe(self, sample: Sample) -> dict[str, Any]:
        """Nothing more: the trace has the runtime's values already."""
        return {}

    def close(self) -> None:
        """It has loaded nothing."""

    def faults(self) -> list[Fault]:
        return [self._described(fault) for fault in blame.faults_of(self.replay, "runtime", self._recording)]

    def _described(self, fault: Fault) -> Fault:
        assert fault.mismatch is not None and fault.mismatch.segment is not None
        if set(self._recording.lowered.state).isdisjoint(fault.mismatch.segment.nodes):
            where = "The runtime's own CPU kernel computes this, outside any delegate."
            return causes.explained(replace(fault, evidence=(where,)), self.replay.judge)
        doubt = "It reads a mutable buffer, which a dump does not show. That may not start from its initial value."
        return replace(fault, evidence=(doubt,))


def without_echoes(faults: list[Fault]) -> list[Fault]:
    """A recorded trace holds the kernels' results, so the `backend` stage sees each `runtime` fault too."""
    kernels = {name for fault in faults if fault.stage == "runtime" for name in fault.ids}
    return [fault for fault in faults if fault.stage != "backend" or kernels.isdisjoint(fault.ids)]
