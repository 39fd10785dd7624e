"""The calls that a script makes on its graphs and its .pte: kept as files, and read back as each method's samples."""

import itertools
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from opdrift.core import capture_folder, limits
from opdrift.core.capture_folder import LEFT_OUT, Captured
from opdrift.core.job import Job
from opdrift.core.report import Gap
from opdrift.core.words import counted
from opdrift.engine.execute.trace import sample_from_target
from opdrift.engine.graph.ir import Sample, TensorSpec, digest, refs
from opdrift.engine.load import language, order
from opdrift.engine.load.order import Turn
from opdrift.engine.load.samples import Samples, Signature
from opdrift.engine.load.subject import for_method
from opdrift.engine.record.data import Recording

Continuation = Callable[[Iterable[Sample]], Sequence[Sample]]
"""Gives the calls with which a language model goes on from a prompt."""


class SampleWriter:
    """Keeps the first calls, and the first in each other layout."""

    def __init__(self, folder: Path, most: int) -> None:
        self._folder, self._most = folder, most
        self._kept = self._left_out = 0
        self._layouts: set[object] = set()

    def add(self, leaves: Sequence[Any], load: int, method: str = "", apart: bool | None = None) -> None:
        """Calls with the same `load` share their buffers. `apart` is that of `HostExecutor`."""
        layout = tuple(value.dim_order() for value in leaves if isinstance(value, torch.Tensor))
        if self._kept >= self._most and layout in self._layouts:
            self._left_out += 1
            (self._folder / LEFT_OUT).write_text(str(self._left_out))
            return
        self._layouts.add(layout)
        _save(self._folder, self._kept, leaves, load, method, apart)
        self._kept += 1


class CalibrationWriter:
    """Keeps whole calls, to calibrate on them again, until they fill their share of the disk."""

    def __init__(self, root: Path) -> None:
        self._root, self._counts = root, Counter[int]()
        self._room = min(limits.MAX_CALIBRATION_BYTES, shutil.disk_usage(root).free // 8)

    def add(self, call: int, leaves: Sequence[Any]) -> None:
        folder = capture_folder.calibration(self._root, call)
        self._room -= sum(value.nbytes for value in leaves if isinstance(value, torch.Tensor))
        self._counts[call] += 1
        if self._room >= 0 and self._counts[call] <= limits.MAX_SAMPLES:
            _save(folder, self._counts[call], leaves)
        else:
            folder.mkdir(exist_ok=True)
            (folder / LEFT_OUT).touch()


def _save(folder: Path, number: int, leaves: Sequence[Any], *more: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.save((tuple(map(_detached, leaves)), *more), folder / f"{number:08}.pt")


def _detached(value: Any) -> Any:
    # A copy keeps the order of memory, and leaves the rest of a sliced batch behind.
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value


@dataclass
class MethodCalls:
    """One method's samples. Each pass reads them anew."""

    recording: Recording
    example: Sample
    calibrated_in: Path
    parts: list[Path | Iterable[Sample]] = field(default_factory=list)
    count: int = 0
    turns: list[Turn] = field(default_factory=list)
    stand_ins: set[int] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    as_fed: bool = True
    """False for the samples of --inputs."""

    def __iter__(self) -> Iterator[Sample]:
        for part in self.parts:
            yield from self.read([part]) if isinstance(part, Path) else part

    def __length_hint__(self) -> int:
        return self.count

    def add(self, part: Path | Iterable[Sample], count: int = 1, made_up: bool = False) -> None:
        self.stand_ins.update(range(self.count, self.count + count) if made_up else ())
        self.parts.append(part)
        self.count += count

    def calibration(self) -> Iterator[Sample]:
        """The calls that calibrated the quantizer."""
        return self.read(_files(self.calibrated_in))

    def read(self, files: Iterable[Path]) -> Iterator[Sample]:
        samples = (self.fitted(torch.load(file, weights_only=True)[0]) for file in files)
        return (sample for sample in samples if sample is not None)

    def fitted(self, leaves: Sample) -> Sample | None:
        """None for a call that the lowered method does not take."""
        inputs, sample = self.recording.reference.inputs, []
        if len(leaves) != len(inputs):
            return None
        for value, node, example in zip(sample_from_target(self.recording, leaves), inputs, self.example, strict=True):
            if node.spec is None:
                if isinstance(value, torch.Tensor) or value != example:
                    return None
            elif (value := _fitted(value, node.spec)) is None:
                return None
            sample.append(value)
        return tuple(sample)


@dataclass(frozen=True)
class _Kept:
    file: Path
    method: str
    load: int
    digest: bytes


class ScriptCalls:
    """The calls of one lowering's methods: the script's own, in its order, and those that a proof needs beside them."""

    def __init__(
        self, job: Job, captured: Captured, recordings: Sequence[Recording], signatures: Sequence[Signature]
    ) -> None:
        self._job, self._runs, self._position = job, captured.runs, 0
        folders = {name: capture_folder.calls(captured.root, m) for name, m in captured.description().models.items()}
        self._signatures = {each.method: signature for each, signature in zip(recordings, signatures, strict=True)}
        self.methods = {
            each.method: MethodCalls(each, self._signatures[each.method].example, folders[each.method])
            for each in recordings
        }
        self.consecutive = job.settings.consecutive(any(each.exported.state for each in recordings))
        self.apart: bool | None = None
        self.gaps: list[Gap] = []

    def planned(self, continuation: Continuation) -> "ScriptCalls":
        runs, given, first = list(self._kept(self._runs)), self._given(), next(iter(self.methods.values()))
        runs = [run for run in runs if run.method not in given]
        decodes, name = self._job.settings.decode > 0, first.recording.method
        if text := self._job.subject.text:
            usual = language.first_calls(first.recording.exported, text, self._job.settings.decode, self._job.subject)
            if name not in given and not any(run.method == name for run in runs):
                given[name], first.as_fed = Samples(self._signatures[name], None, usual=usual), False
        for name, own in self.methods.items():
            # Calibration and the runtime each have buffers of their own, so their calls are not one sequence.
            needless = self.consecutive and any(run.method == name for run in runs)
            # What a script calls its graphs on is no prompt, unless the user says so.
            needless |= decodes and own is first and not self._job.settings.sequence
            if name not in given and not needless:
                self._add_calibration(name, own)
        self._add_kept(runs)
        if later := _left_out(self._runs) if not given else 0:
            self.gaps.append(Gap(f"{counted(later, 'later call')} of the .pte went unjudged", "Raise --max-samples."))
        if decodes:
            self._add_decoded(first, given.pop(first.recording.method, None), continuation)
        self._add_round({name: (samples, samples.count()) for name, samples in given.items()})
        self._add_examples(made_up_round=not decodes and self.consecutive and self._leaves_writes_unread())
        return self

    def _given(self) -> dict[str, Samples]:
        paths = {name: for_method(self._job.subject.inputs, name, list(self.methods)) for name in self.methods}
        for name in (name for name in paths if paths[name]):
            self.methods[name].as_fed = False
        reading = self._job.recipe.reading
        return {name: Samples(self._signatures[name], path, reading=reading) for name, path in paths.items() if path}

    def _kept(self, folder: Path, name: str = "") -> Iterator[_Kept]:
        """The calls that fit. In a sequence, none counts after one that does not."""
        unfit, broken = defaultdict[str, int](int), set[int]()
        for file in _files(folder):
            leaves, load, method, apart = torch.load(file, weights_only=True)
            self.apart = self.apart if apart is None else apart
            if (sample := self.methods[method or name].fitted(leaves)) is None or (name and load in broken):
                unfit[method or name] += 1
                broken.update([load] if self.consecutive else [])
            else:
                yield _Kept(file, method or name, load, digest(sample))
        for method, count in unfit.items():
            self.methods[method].notes.append(
                f"Left out {counted(count, 'call')} of the script that {method} cannot be given."
            )

    def _add_calibration(self, name: str, own: MethodCalls) -> None:
        self._add_kept(kept := list(self._kept(own.calibrated_in, name)))
        if later := _left_out(own.calibrated_in):
            own.notes.append(
                f"Left out the script's {counted(later, 'later call')} of its graph; --max-samples keeps more."
            )
        if kept and own.recording.scale_groups:
            own.notes.append("Samples that also calibrated the quantizer flatter it. Give other data with --inputs.")

    def _add_kept(self, kept: Sequence[_Kept]) -> None:
        loads = {each.load: number for number, each in enumerate(kept)}
        known = {(name, digest(each)) for name, own in self.methods.items() if not self.consecutive for each in own}
        last = None
        for each in sorted(kept, key=lambda each: loads[each.load]) if self.consecutive else kept:
            if self.consecutive:
                self.methods[each.method].turns.append(Turn(self._position, each.load != last))
                self._position, last = self._position + 1, each.load
            elif (each.method, each.digest) in known:
                continue
            known.add((each.method, each.digest))
            self.methods[each.method].add(each.file)

    def _add_round(self, calls: Mapping[str, tuple[Iterable[Sample], int]], made_up: bool = False) -> None:
        """So many calls of each method, on a program that is loaded anew."""
        turns = order.in_turn({name: count for name, (_, count) in calls.items()}, self._position)
        for name, (samples, count) in calls.items():
            self.methods[name].add(samples, count, made_up)
            self.methods[name].turns += turns[name] if self.consecutive else ()
            self._position += count

    def _add_decoded(self, own: MethodCalls, given: Samples | None, continuation: Continuation) -> None:
        if given or not (own.count and self._job.settings.sequence):
            self._add_round({own.recording.method: (given, given.count()) if given else ([own.example], 1)})
        start = max(number for number, turn in enumerate(own.turns) if turn.fresh or not number)
        own.add(decoded := continuation(list(itertools.islice(own, start, None))), len(decoded))
        own.turns += (Turn(self._position + step, False) for step in range(len(decoded)))
        self._position += len(decoded)

    def _add_examples(self, made_up_round: bool) -> None:
        """An example is often noise, so beside other samples it says nothing about quantization."""
        for name, own in self.methods.items():
            wanted = own.as_fed and not self.consecutive and digest(own.example) not in map(digest, own)
            if wanted or not own.count:
                self._add_round({name: ([own.example], 1)}, made_up=bool(own.count))
        if made_up_round:
            stateful = {name: own for name, own in self.methods.items() if own.recording.keys}
            count = order.calls_needed(len(stateful))
            calls = {n: order.padded(own.recording.exported, [next(iter(own))], count) for n, own in stateful.items()}
            self._add_round({name: (each, len(each)) for name, each in calls.items()}, made_up=True)

    def _leaves_writes_unread(self) -> bool:
        """Whether some reader of a buffer is never called after a writer, or no load lasts for enough calls."""
        calls = sorted((turn.position, turn.fresh, name) for name, own in self.methods.items() for turn in own.turns)
        pairs, since, longest = set[tuple[str, str]](), Counter[str](), 0
        for _, fresh, name in calls:
            since = Counter() if fresh else since
            pairs |= {(earlier, name) for earlier in since}
            since[name] += 1
            longest = max(longest, since.total())
        writers = [name for name, own in self.methods.items() if own.recording.exported.state]
        readers = [name for name, own in self.methods.items() if _reads_state(own.recording)]
        needed = set(itertools.product(writers, readers))
        return bool(needed) and (longest < order.FEWEST_CALLS or not pairs >= needed)


def _reads_state(recording: Recording) -> bool:
    graph = recording.exported
    needed = {node.name for node in graph.ancestors(ref.name for ref in refs(graph.outputs))}
    return any(name in needed and recording.buffer_key(path) for name, path in graph.stored)


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.pt"))


def _left_out(folder: Path) -> int:
    return int((folder / LEFT_OUT).read_text()) if (folder / LEFT_OUT).exists() else 0


def _fitted(value: Any, spec: TensorSpec) -> torch.Tensor | None:
    if not isinstance(value, torch.Tensor) or value.dtype != spec.dtype:
        return None
    # Scripts calibrate in larger batches than they deploy.
    first = value[: spec.shape[0]] if value.dim() and spec.shape else value
    return first if spec.admits(tuple(first.shape)) else None
