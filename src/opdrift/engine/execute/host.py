"""The executor on this machine: the ExecuTorch runtime runs the .pte, and simulators serve what it lacks."""

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opdrift.core.report import MAX_SQNR, Gap
from opdrift.core.thresholds import ROUNDING_DB
from opdrift.core.words import size
from opdrift.engine.execute.executor import Executor, Session, SessionRequest
from opdrift.engine.execute.serving import Edit, Served, ServedProgram
from opdrift.engine.execute.simulators import Simulators
from opdrift.engine.execute.trace import Trace, Tracer, from_target, to_target
from opdrift.engine.graph import metrics, operators, spilling
from opdrift.engine.graph.ir import GETITEM, Sample, TensorSpec, delegate_calls, own_inputs
from opdrift.engine.protocol import Backend
from opdrift.engine.record import pte
from opdrift.engine.record.data import Partition, Recording

_COSTLY = 500_000_000
"""Where exposing takes more bytes than this, it is done only for outputs that differ by more than rounding."""
_NO_PTE = Gap("the script wrote no .pte of this lowering", "Have it call `to_executorch`.")


@dataclass(frozen=True)
class HostExecutor(Executor):
    runs_pte: bool = True
    """False after the runtime has failed, to check the stages before it."""
    apart: bool | None = None
    """Whether each method has memory of its own, where the user's way of loading says."""
    resumes = True

    @staticmethod
    def of(backend: Backend) -> "HostExecutor":
        return HostExecutor((simulators := Simulators(backend)).name, simulators)

    def open(self, request: SessionRequest) -> Session:
        return _HostSession(self, request)

    def carries_state(self, recording: Recording) -> bool:
        """A simulator's runner is called anew each time."""
        return all(self.simulators.in_runtime(each) or not each.graph.state for each in recording.partitions)

    def run_plainly(self, recording: Recording, sample: Sample) -> None:
        self.open(SessionRequest(recording)).unwatched(0, sample)

    def runs_unwatched(self, recording: Recording) -> bool:
        return True


class _Program:
    """One .pte and its edited twins. A twin catches up on the calls since the last load when it is asked for one."""

    def __init__(self, executor: HostExecutor) -> None:
        self._executor = executor
        self.methods: dict[str, tuple[Recording, Served]] = {}
        self._calls: list[tuple[str, Sample]] = []
        self._variants: dict[str, ServedProgram] = {}
        self._made: dict[str, int] = {}
        self.in_python = set[str]()
        """The kernels that were served."""
        _PROGRAMS.add(self)

    def call(self, method: str, inputs: Sample, fresh: bool) -> list[Any]:
        self.note(method, inputs, fresh)
        return self.again("plain", None)

    def note(self, method: str, inputs: Sample, fresh: bool) -> None:
        """Add a call, for the variants to catch up on."""
        if fresh or not self._stateful:
            self._calls, self._made = [], {}
        self._calls.append((method, tuple(map(spilling.store.kept, inputs))))
        if (fresh and self._stateful) or self._was_disturbed:
            self._unload()
        self._build("plain", None)

    def again(self, variant: str, edit: Edit | None) -> list[Any]:
        """The last call's outputs on a variant."""
        self._build(variant, edit)
        repeated = self._stateful and self._made.get(variant) == len(self._calls)
        if repeated or (variant not in self._made and any(each.graph.state for each in self._partitions)):
            self._unload()
        program, made = self._variants[variant], self._made.get(variant, 0) % len(self._calls)
        self._made[variant] = len(self._calls)
        for earlier in self._calls[made:-1]:
            program(*earlier)
        return program(*self._calls[-1])

    def close(self) -> None:
        self._variants, self._made = {}, {}

    def _unload(self) -> None:
        """All at once. QNN gives all loads of one blob the same delegate, with one state and one end."""
        self._made = {}
        for program in self._variants.values():
            program.unload()

    @property
    def _partitions(self) -> list[Partition]:
        return [each for recording, _ in self.methods.values() for each in recording.partitions]

    @property
    def _was_disturbed(self) -> bool:
        """A watched run loads the very blob of a partition that it cannot see into."""
        unseen = (not (each.interior and each.interior.taps) for each in self._partitions)
        return not self._executor.simulators.stays_loaded and any(unseen)

    @property
    def _stateful(self) -> bool:
        return any(recording.has_state for recording, _ in self.methods.values())

    def _build(self, variant: str, edit: Edit | None) -> None:
        if variant in self._variants:
            return
        recording, apart = next(iter(self.methods.values()))[0], self._executor.apart
        assert recording.pte is not None
        if apart is None:  # in one memory, methods would overwrite each other's buffers
            apart = not recording.shares_buffers and (len(self.methods) > 1 or bool(recording.data))
        served = {method: each for method, (_, each) in self.methods.items()}
        data = [content for _, content in recording.data]
        self._variants[variant] = ServedProgram(recording.pte, data, served, apart, edit)
        self.in_python |= self._variants[variant].kernels


_PROGRAMS: weakref.WeakSet[_Program] = weakref.WeakSet()


def _close_all() -> None:
    """A loaded delegate's threads do not survive a fork, and the child would wait for them for ever."""
    for program in _PROGRAMS:
        program.close()


os.register_at_fork(before=_close_all)


class _HostSession(Session):
    def __init__(self, executor: HostExecutor, request: SessionRequest) -> None:
        super().__init__(request)
        recording, self._simulators = request.recording, executor.simulators
        self._recording, self._graph, self._executor = recording, recording.lowered, executor
        served = [each for each in recording.partitions if not self._simulators.in_runtime(each)]
        self._tracer = Tracer(recording, self._simulators, wanted=request.wanted, remembered=served)
        self._plain = Tracer(recording, self._simulators, watched=False, remembered=served)
        self._program: _Program | None = None
        if executor.runs_pte and recording.pte is not None:
            self._program = request.peers.setdefault(id(recording.pte), _Program(executor))
            self._program.methods[recording.method] = recording, Served(served, self._serve)
        graph, wanted = self._graph, request.on_runtime
        wanted = None if wanted is None else {*wanted, *self._tracer.kept, *graph.state, *graph.updates.values()}
        # Weights in a .ptd are found by name when the program is loaded, and so may be another's.
        varying = graph.varying | operators.random_values(graph) | set(graph.constants if recording.data else ())
        self._exposed = {
            name: place
            for name, place in recording.emitted.items()
            if name in varying and _can_copy(graph.nodes[name].spec) and (wanted is None or name in wanted)
        }
        # The exposing program is built, and then loaded.
        specs = (graph.nodes[name].spec for name in self._exposed)
        self._bytes = 2 * len(recording.pte or b"") + sum(spec.nbytes for spec in specs if spec)
        self._spared_at = MAX_SQNR

    def watched(self, index: int, sample: Sample) -> Trace:
        self.request.progress("backend", f"running sample {index} on the backend")
        return self._tracer.trace(sample)

    def shipped(self, index: int, sample: Sample, fresh: bool) -> list[Any] | None:
        if self._program is None:
            return None
        self.request.progress("runtime", f"running sample {index} on the runtime")
        results = self._program.call(self._recording.method, self._inputs(sample), fresh)
        self.written_inputs = results[: len(results) - len(self._graph.outputs)]
        return self._outputs(results)

    def unwatched(self, index: int, sample: Sample) -> Trace:
        # Only a watched run can tell the backend's failures from the runtime's, and most are the backend's.
        self.request.progress("backend", f"running sample {index} on the target")
        if self._program:
            shipped = self._outputs(self._program.call(self._recording.method, self._inputs(sample), True))
            return Trace(shipped, {}, {}, shipped=shipped)
        values = self._plain.run(to_target(self._recording, sample), wanted=())
        return Trace(from_target(self._recording, self._plain.outputs(values)), {}, {})

    def made_elsewhere(self, sample: Sample) -> None:
        if self._program:
            self._program.note(self._recording.method, self._inputs(sample), fresh=True)

    def on_runtime(self, trace: Trace, anyhow: bool = False) -> Mapping[str, torch.Tensor]:
        if self._program is None or trace.shipped is None:
            return {}
        agreement = metrics.worst_sqnr(trace.outputs, trace.shipped)
        if agreement == MAX_SQNR:
            self.watching.saw(MAX_SQNR)
        if not self._exposed or (agreement == MAX_SQNR and not (anyhow or self._graph.state)):
            return {}
        if agreement >= ROUNDING_DB and self._bytes > _COSTLY and not (anyhow or self.request.verify):
            self._spared_at = min(self._spared_at, agreement)
            return {}
        method = self._recording.method
        results = self._program.again(f"exposed {method}", partial(pte.expose, method, self._exposed))
        observed = dict(zip(reversed(self._exposed), reversed(results), strict=False)) | self._uncopied(trace.shipped)
        if agreement < MAX_SQNR:
            self._compare_delegates(trace.lowered | observed, observed)
        return observed

    def without_reuse(self) -> list[Any] | None:
        recording = self._recording
        if self._program is None:
            return None
        variant = f"unshared {recording.method}"
        return self._outputs(self._program.again(variant, partial(pte.end_reuse, recording)))

    def notes(self) -> Sequence[str]:
        notes = list(super().notes())
        if kernels := sorted(self._program.in_python if self._program else ()):
            libraries = " or ".join(dict.fromkeys(name.partition("::")[0] for name in kernels))
            lacks = f"{libraries} kernels" if kernels[2:] else f"kernel for {' or '.join(kernels)}"
            notes.append(f"This runtime has no {lacks}, so Python ran that. A fault in the device's own is not seen.")
        if self._spared_at < MAX_SQNR:
            notes.append(
                "The runtime's own CPU kernels were checked only by the outputs, which agree with the watched run's to "
                f"{self._spared_at:.1f} dB. --verify compares each kernel, with about {size(self._bytes)} more memory."
            )
        return notes

    def gaps(self) -> Sequence[Gap]:
        return (_NO_PTE,) if self._executor.runs_pte and not (self._program or self._recording.no_pte) else ()

    def close(self) -> None:
        if self._program:
            self._program.close()

    def _serve(self, partition: Partition, inputs: Sequence[Any]) -> Sequence[Any]:
        """A simulator can take seconds, so it is not asked what is known already."""
        if (known := self._plain.recalled(partition, inputs)) is not None:
            return known
        watched = self._tracer.recalled(partition, inputs)
        proven = self.watching.state == "unchanged" and self._simulators.backend_of(partition).transparent
        if watched is not None and proven and not self.request.verify:
            return watched
        outputs = self._plain.delegate(partition, inputs)
        if watched is not None and not operators.random_outputs(partition.graph):
            self.watching.saw(metrics.worst_sqnr(watched, outputs), partition.index)
        return outputs

    def _inputs(self, sample: Sample) -> Sample:
        return to_target(self._recording, own_inputs(self._graph, sample))

    def _outputs(self, results: list[Any]) -> list[Any]:
        # Mutated inputs come first.
        return from_target(self._recording, results[len(results) - len(self._graph.outputs) :])

    def _uncopied(self, outputs: list[Any]) -> dict[str, torch.Tensor]:
        """The outputs that the exposing program has no copy of, for their layout."""
        specs = zip(self._graph.outputs, self._graph.output_specs, outputs, strict=True)
        return {
            ref.name: value for ref, spec, value in specs if spec and not _can_copy(spec) and spec.dtype == value.dtype
        }

    def _compare_delegates(self, values: dict[str, Any], observed: Mapping[str, torch.Tensor]) -> None:
        """Each plain delegate of the .pte against the watched one, on the same inputs."""
        for call in delegate_calls(self._graph):
            partition = self._recording.partitions[self._graph.constants[call.reads[0]]]
            if not all(name in values for name in call.reads) or operators.random_outputs(partition.graph):
                continue
            results = self._tracer.run_nodes([call], values)[call.name]
            for reader in self._graph.readers[call.name]:
                if reader.target == GETITEM and reader.name in observed:
                    self.watching.saw(metrics.sqnr(results[reader.args[1]], observed[reader.name]), partition.index)


def _can_copy(spec: TensorSpec | None) -> bool:
    """The runtime's kernel for that takes two layouts."""
    return spec is not None and spec.dim_order in (tuple(range(len(spec.shape))), (0, 2, 3, 1), (0, 2, 3, 4, 1))
