"""Writes a script's lowerings into the folder from which they are diagnosed, or says there why it cannot."""

import functools
import os
import pickle
import pkgutil
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from opdrift.core import targets
from opdrift.core.capture_folder import Captured, Description, Unfinished
from opdrift.core.errors import NO_ROOM, BadInput, one_line
from opdrift.core.isolation import Died, isolated
from opdrift.core.job import Job
from opdrift.core.recipe import Recipe, ScriptLowering
from opdrift.core.report import Gap
from opdrift.engine.capture import eager_model
from opdrift.engine.capture.calls import ScriptCalls
from opdrift.engine.capture.changes import sample_of
from opdrift.engine.capture.eager_model import Caller, EagerModel
from opdrift.engine.capture.history import Chains, ordinals
from opdrift.engine.diagnose.stages.export import ExportResult
from opdrift.engine.graph.ir import Graph
from opdrift.engine.graph.quantization import precision_of
from opdrift.engine.load import archive
from opdrift.engine.load.samples import Signature
from opdrift.engine.record import custom_operators
from opdrift.engine.record.data import Recording
from opdrift.engine.record.programs import AtenProgram, AtenPrograms
from opdrift.engine.record.recorder import Lowering
from opdrift.engine.startup import release_memory

_CHANGED = "the script changed the weights in place after lowering. Call `to_executorch` before that, or change a copy."
_LARGE_PROGRAM = 100_000_000
"""Bytes of a .pte. For a smaller one, freeing memory before its model runs is not worth the time."""
_NO_FLOATS = Gap(
    "the script changed the float weights after quantizing, so the program was not compared with the float model",
    "Have it call `to_executorch` before that, or change a copy of the model.",
)


@dataclass
class LoweringInfo:
    """What the script's calls say of a lowering."""

    chains: Chains
    backends: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """The compile specs of its partitioners, by ExecuTorch's name for the backend."""
    is_decoder: bool = False
    applied: tuple[int, Recipe] | None = None
    """One of the user's recipes, and its place among them."""
    unapplied: str = ""
    """Why the user's recipe, which is for this lowering, could not be applied."""


class LoweringWriter:
    def __init__(self, root: Path, programs: AtenPrograms) -> None:
        self._root, self._programs = root, programs
        self._count = 0
        self.written: dict[Lowering, Captured] = {}
        self.kernels = custom_operators.Kernels()
        self.unfinished = Captured(root, 0)
        self.originals: dict[str, EagerModel] = {}
        """By the number of the model's first program."""
        # Graphs share their weights with the script, which may load others into them.
        self._when_converted: dict[Graph, str] = {}
        self._when_lowered: dict[Lowering, list[str]] = {}

    def converting(self, program: AtenProgram | None) -> None:
        if program and (exported := program.history.exported) and exported not in self._when_converted:
            self._when_converted[exported] = _checksum(exported)

    def lowered(self, lowering: Lowering, continued: Sequence[Lowering]) -> None:
        earlier = [self._when_lowered[each] for each in continued if _has_partitions(each)]
        self._when_lowered[lowering] = earlier[0] if earlier else _checksums(lowering)

    def refuse(self, reason: str) -> None:
        self._next().refuse(reason)

    def begin(self, call: Unfinished, lowering: Lowering, making: LoweringInfo) -> None:
        """Leave enough to look for the operator at fault, should the call take the process with it."""
        self.withdraw()
        self.unfinished.folder.mkdir()
        self.unfinished.leave_unfinished(call)
        self._describe(self.unfinished, lowering, making)

    def withdraw(self) -> None:
        shutil.rmtree(self.unfinished.folder, ignore_errors=True)
        for lowering in [each for each, place in self.written.items() if place == self.unfinished]:
            del self.written[lowering]

    def write(
        self, lowering: Lowering, recordings: Sequence[Recording], making: LoweringInfo, place: Captured | None = None
    ) -> None:
        self.written[lowering] = captured = place or self._next()
        try:
            if lowering in self._when_lowered and self._when_lowered[lowering] != _checksums(lowering):
                raise BadInput(_CHANGED)
            for program in lowering.programs.values():
                archive.require_within_limits("the model", program.source)
            signatures = [Signature.of(program.source) for program in lowering.programs.values()]
            with captured.compiled.open("wb") as stream:
                pickle.dump([each.compiled for each in recordings], stream, pickle.HIGHEST_PROTOCOL)
            keyed = self._keyed(lowering, recordings)
            content = [self._still_valid(each).with_compiled(None) for each in keyed], signatures
            torch.save(content, captured.recordings, pickle_protocol=pickle.HIGHEST_PROTOCOL)
            self._describe(captured, lowering, making)
        except BadInput as refusal:
            captured.refuse(str(refusal))
        except Exception as error:
            captured.recordings.unlink(missing_ok=True)
            full = isinstance(error, OSError) and error.errno in NO_ROOM
            way = "Check that TMPDIR has room." if full else "Give the model to `opdrift check` instead."
            captured.refuse(f"its recording could not be written ({one_line(error)}). {way}")

    def compare_originals(self, job: Job, decode: int | None) -> None:
        """Leave each method's `export` stage in the folder."""
        for lowering, captured in self.written.items():
            roots = [program.root for program in lowering.programs.values()]
            if captured.refusal is not None or self.originals.keys().isdisjoint(roots):
                continue
            own, recordings = job.for_lowering(captured, decode), self._keyed(lowering, lowering.recordings.values())
            signatures = [Signature.of(program.source) for program in lowering.programs.values()]
            callers = [
                Caller(self.originals.get(root), self._programs.by_number[root], recording)
                for root, recording in zip(roots, recordings, strict=True)
            ]
            calls = ScriptCalls(own, captured, recordings, signatures)
            if len(recordings[0].pte or b"") > _LARGE_PROGRAM:
                release_memory()
            try:
                compare = functools.partial(_silently, eager_model.compared, own, captured, callers, calls)
                results = isolated(compare, job.workspace.experiment_seconds)
            except Died as death:
                gap = Gap(
                    f"the model itself could not be run ({death})", "Check that it runs in PyTorch, or raise --timeout."
                )
                results = [ExportResult(recording.sites, gaps=(gap,)) for recording in recordings]
            for position, result in enumerate(results):
                captured.export_result(position).write_bytes(pickle.dumps(result))

    def _keyed(self, lowering: Lowering, recordings: Iterable[Recording]) -> list[Recording]:
        """Methods share a buffer if it is one tensor in PyTorch, or if the lowering was asked to share by name."""
        recordings, names = list(recordings), dict[object, str]()
        found: list[list[tuple[str, str]]] = []
        for recording in recordings:
            source = self._programs.by_number[lowering.programs[recording.method].root].source
            tensors, pairs = {**source.constants, **source.state_dict}, []
            for path in (path for _, path in recording.exported.stored if type(tensors.get(path)) is torch.Tensor):
                marks = [tensors[path].data_ptr() or object(), *([path] if recording.shares_buffers else [])]
                key = next((names[mark] for mark in marks if mark in names), f"{recording.method}/{path}")
                names |= dict.fromkeys(marks, key)
                pairs.append((path, key))
            found.append(
                [
                    *pairs,
                    *(
                        (p, f"{recording.method}/{p}")
                        for p in recording.exported.paths.values()
                        if p not in dict(pairs)
                    ),
                ]
            )
        pairs_of = zip(recordings, found, strict=True)
        written = {key for each, pairs in pairs_of for path, key in pairs if path in each.exported.paths.values()}
        return [
            replace(recording, keys=tuple(pair for pair in pairs if pair[1] in written))
            for recording, pairs in zip(recordings, found, strict=True)
        ]

    def _describe(self, captured: Captured, lowering: Lowering, making: LoweringInfo) -> None:
        recordings = list(lowering.recordings.values())
        self.kernels.write(custom_operators.used_by(recordings), captured.operators)
        captured.calls.write_bytes(pickle.dumps(dict(making.chains)))
        models = {method: program.root for method, program in lowering.programs.items()}
        own, recipes = _recipes(recordings, making.backends)
        applied, given = making.applied or (None, own)
        # Only a recipe that knows the script's own precision can have changed it.
        usual, precision = (given.lowering.precision, given.precision) if given.lowering else (own.precision,) * 2
        each = {method: ordinals({method: chain}) for method, chain in making.chains.items() if len(making.chains) > 1}
        prepares = {method: own["prepare"] for method, own in each.items() if "prepare" in own}
        place = ScriptLowering(ordinals(making.chains), usual, prepares)
        recipe = replace(given, target=own.target, options=own.options, precision=precision, lowering=place)
        calls = tuple(sorted({call.number for chain in making.chains.values() for call in chain}))
        captured.finish(Description(recipe, recipes, models, making.is_decoder, calls, applied, making.unapplied))

    def _next(self) -> Captured:
        self._count += 1
        (captured := Captured(self._root, self._count)).folder.mkdir()
        return captured

    def _still_valid(self, recording: Recording) -> Recording:
        then = self._when_converted.get(recording.exported)
        if then is None or recording.exported is recording.reference or then == _checksum(recording.exported):
            return recording
        return replace(recording, exported=recording.reference, prepared=None, scale_groups=(), gaps=(_NO_FLOATS,))


def _silently(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a fork. What the model prints there would pass for the script's own output."""
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return function(*arguments)


def _has_partitions(lowering: Lowering) -> bool:
    return any(recording.partitions for recording in lowering.recordings.values())


def _checksums(lowering: Lowering) -> list[str]:
    return [_checksum(program.graph) for program in lowering.programs.values()]


def _checksum(graph: Graph) -> str:
    tensors = (value for value in graph.constants.values() if type(value) is torch.Tensor)
    floats = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1)
    # The sum sees any one value change, and the sample sees values move.
    return repr([(tensor.sum().item(), sample_of(tensor).tolist()) for tensor in floats])


def _recipes(
    recordings: Sequence[Recording], backends: Mapping[str, Mapping[str, bytes]]
) -> tuple[Recipe, dict[str, Recipe]]:
    """That of the backend with the most operators, and those of all."""
    precision = precision_of(recordings[0].reference)
    specs, sizes = dict(backends), Counter(dict.fromkeys(backends, 0))
    for partition in (partition for recording in recordings for partition in recording.partitions):
        sizes[partition.backend_id] += len(partition.graph.calls)
        specs.setdefault(partition.backend_id, dict(partition.compile_specs))
    recipes: dict[str, Recipe] = {}
    for delegate, own in specs.items():
        target = targets.for_delegate(delegate)
        guess = Recipe(target.name, precision)
        usable = target.obstacle(running=False) is None
        known = pkgutil.resolve_name(target.backend).recognized(own, guess) if usable else guess
        recipes[delegate] = known or replace(guess, target=targets.OTHER.name)
    if sizes:
        return recipes[sizes.most_common(1)[0][0]], recipes
    own_kernels = targets.for_kernels(node.target for each in recordings for node in each.lowered.calls)
    return Recipe(own_kernels.name, precision), recipes
