"""Writes a script's lowerings into the folder from which they are diagnosed, or says there why it cannot."""

import functools
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from opdrift.capturing import describing, folder
from opdrift.capturing.calls import ScriptSamples
from opdrift.capturing.original import Original
from opdrift.errors import BadInput, one_line
from opdrift.graph.ir import Graph
from opdrift.inputs import extent
from opdrift.inputs.samples import Signature
from opdrift.recording.data import Recording
from opdrift.recording.programs import Program, Programs
from opdrift.recording.recorder import Lowering
from opdrift.worker.isolation import Died, isolated

_CHANGED = "the script changed the weights in place after lowering. Call `to_executorch` before that, or change a copy."


class Outbox:
    def __init__(self, root: Path, programs: Programs) -> None:
        self._root, self._programs = root, programs
        self._count = 0
        self.written: dict[Lowering, folder.Captured] = {}
        self.originals: dict[str, Original] = {}
        """By the number of the model's first program."""
        # Graphs share their weights with the script, which may load others into them.
        self._when_converted: dict[Graph, str] = {}
        self._when_lowered: dict[Lowering, list[str]] = {}

    def converting(self, program: Program | None) -> None:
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
                extent.require_within_limits("the model", program.source)
            signatures = [Signature.of(program.source) for program in lowering.programs.values()]
            content = list(map(self._still_valid, recordings)), signatures
            torch.save(content, captured.recordings, pickle_protocol=pickle.HIGHEST_PROTOCOL)
            captured.finish(describing.manifest(recordings, {m: p.root for m, p in lowering.programs.items()}))
        except BadInput as refusal:
            captured.refuse(str(refusal))
        except Exception as error:
            captured.recordings.unlink(missing_ok=True)
            captured.refuse(f"its recording could not be written ({one_line(error)}). Check that TMPDIR has room.")

    def compare_originals(self, sequence: bool) -> None:
        for lowering, captured in self.written.items():
            for position, (method, program) in enumerate(lowering.programs.items()):
                if (original := self.originals.get(program.root)) and captured.refusal is None:
                    folders = folder.calls(self._root, program.root), captured.runs(position)
                    example = Signature.of(program.source).example
                    samples = ScriptSamples(lowering.recordings[method], example, *folders, sequence)
                    # In a fork, since a call may change the module, and the user's code may go on using it.
                    with suppress(Died):
                        result = isolated(
                            functools.partial(original.compared, self._programs.by_number[program.root], samples)
                        )
                        captured.export_result(position).write_bytes(pickle.dumps(result))

    def _next(self) -> folder.Captured:
        self._count += 1
        (captured := folder.Captured(self._root, self._count)).folder.mkdir()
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
