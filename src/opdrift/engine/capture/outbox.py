"""Writes a script's lowerings into the folder from which they are diagnosed, or says there why it cannot."""

import functools
import pickle
import pkgutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch._library.custom_ops import CustomOpDef

from opdrift.core import capture_folder, targets
from opdrift.core.capture_folder import Description
from opdrift.core.errors import NO_ROOM, BadInput, one_line
from opdrift.core.isolation import Died, isolated
from opdrift.core.recipe import Recipe
from opdrift.engine.capture.calls import ScriptSamples
from opdrift.engine.capture.original import EagerModel
from opdrift.engine.graph.ir import Graph
from opdrift.engine.graph.quantization import precision_of
from opdrift.engine.load import archive
from opdrift.engine.load.samples import Signature
from opdrift.engine.record.data import Recording
from opdrift.engine.record.programs import AtenProgram, AtenPrograms
from opdrift.engine.record.recorder import Lowering

_CHANGED = "the script changed the weights in place after lowering. Call `to_executorch` before that, or change a copy."

_BUILT_IN = {"aten", "prims", "higher_order"}


class Outbox:
    def __init__(self, root: Path, programs: AtenPrograms) -> None:
        self._root, self._programs = root, programs
        self._count = 0
        self.written: dict[Lowering, capture_folder.Captured] = {}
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

    def write(self, lowering: Lowering, recordings: Sequence[Recording]) -> None:
        self.written[lowering] = captured = self._next()
        try:
            if self._when_lowered[lowering] != _checksums(lowering):
                raise BadInput(_CHANGED)
            for program in lowering.programs.values():
                archive.require_within_limits("the model", program.source)
            signatures = [Signature.of(program.source) for program in lowering.programs.values()]
            content = list(map(self._still_valid, recordings)), signatures
            torch.save(content, captured.recordings, pickle_protocol=pickle.HIGHEST_PROTOCOL)
            captured.finish(description(recordings, {m: p.root for m, p in lowering.programs.items()}))
        except BadInput as refusal:
            captured.refuse(str(refusal))
        except Exception as error:
            captured.recordings.unlink(missing_ok=True)
            full = isinstance(error, OSError) and error.errno in NO_ROOM
            way = "Check that TMPDIR has room." if full else "Give the model to `opdrift check` instead."
            captured.refuse(f"its recording could not be written ({one_line(error)}). {way}")

    def compare_originals(self, sequence: bool, seconds: float) -> None:
        for lowering, captured in self.written.items():
            for position, (method, program) in enumerate(lowering.programs.items()):
                if (original := self.originals.get(program.root)) and captured.refusal is None:
                    folders = capture_folder.calls(self._root, program.root), captured.runs(position)
                    example = Signature.of(program.source).example
                    samples = ScriptSamples(lowering.recordings[method], example, *folders, sequence)
                    # In a fork, since a call may change the module, and the user's code may go on using it.
                    with suppress(Died):
                        result = isolated(
                            functools.partial(original.compared, self._programs.by_number[program.root], samples),
                            seconds,
                        )
                        captured.export_result(position).write_bytes(pickle.dumps(result))

    def _next(self) -> capture_folder.Captured:
        self._count += 1
        (captured := capture_folder.Captured(self._root, self._count)).folder.mkdir()
        return captured

    def _still_valid(self, recording: Recording) -> Recording:
        then = self._when_converted.get(recording.exported)
        if then is None or recording.exported is recording.reference or then == _checksum(recording.exported):
            return recording
        notes = (*recording.notes, "The script changed the float weights after quantizing, so they were not used.")
        return replace(recording, exported=recording.reference, prepared=None, scale_groups=(), notes=notes)


def _has_partitions(lowering: Lowering) -> bool:
    return any(recording.partitions for recording in lowering.recordings.values())


def _checksums(lowering: Lowering) -> list[str]:
    return [_checksum(program.graph) for program in lowering.programs.values()]


def _checksum(graph: Graph) -> str:
    tensors = (value for value in graph.constants.values() if type(value) is torch.Tensor)
    return repr([tensor.sum().item() for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1])


def description(recordings: Sequence[Recording], models: dict[str, str]) -> Description:
    precision = precision_of(recordings[0].reference)
    recipes: dict[str, Recipe] = {}
    sizes: Counter[str] = Counter()
    for partition in (partition for recording in recordings for partition in recording.partitions):
        sizes[partition.backend_id] += len(partition.graph.calls)
        if partition.backend_id not in recipes:
            target = targets.for_delegate(partition.backend_id)
            guess = Recipe(target.name, precision)
            usable = target.obstacle(running=False) is None
            known = pkgutil.resolve_name(target.backend).recognized(partition, guess) if usable else guess
            recipes[partition.backend_id] = known or replace(guess, target=targets.OTHER.name)
    main = recipes[sizes.most_common(1)[0][0]] if sizes else Recipe(targets.OTHER.name, precision)
    modules = _defining({target.partition(".")[0] for target in operators_of(recordings)} - _BUILT_IN)
    return Description(
        main, recipes, models, tuple(sys.path), tuple(modules), tuple(sorted(torch.ops.loaded_libraries))
    )


def operators_of(recordings: Iterable[Recording]) -> set[str]:
    """The operators that diagnosis may have to run."""
    graphs: list[Graph | None] = []
    for recording in recordings:
        graphs += [recording.exported, recording.prepared, recording.reference, recording.lowered]
        graphs += [p.graph for p in recording.partitions if targets.for_delegate(p.backend_id) is targets.OTHER]
    return {
        node.target
        for graph in filter(None, graphs)
        for node in graph.calls
        if "." in node.target and ":" not in node.target
    }


def _defining(namespaces: set[str]) -> Iterator[str]:
    """The modules that hold a library or a definition of operators in these namespaces."""
    attributes: dict[type, str] = {torch.library.Library: "ns", CustomOpDef: "_namespace"}
    for name, module in list(sys.modules.items()) if namespaces else ():
        values = list(getattr(module, "__dict__", {}).values())
        if name != "__main__" and any(
            type(v) in attributes and getattr(v, attributes[type(v)]) in namespaces for v in values
        ):
            yield name
