"""The float model's outputs for a large set of samples, computed once for a check, its search and a sweep's targets."""

import fcntl
import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opdrift.core.isolation import pickled
from opdrift.core.job import Job
from opdrift.core.thresholds import ALL_WATCHED
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Graph, digest
from opdrift.engine.load.language import LanguageModel

_MOST_BYTES = 1_000_000_000


class UnlikeTheModel(Exception):
    """On a sample that the `export` stage left out, the exported graph does not give what the model gave."""


@dataclass(frozen=True)
class FloatOutputs:
    folder: Path
    of_module: bool
    """Whether the eager module gave them, and not its exported graph."""

    @staticmethod
    def of(job: Job, graph: Graph, count: int, of_module: bool) -> "FloatOutputs | None":
        """None for few samples, and for outputs that are too large to keep, as a language model's logits are."""
        size = count * sum(spec.nbytes for spec in graph.output_specs if spec)
        if not (job.workspace.shared and watches_some(job.settings.verify, graph, count)) or size > _MOST_BYTES:
            return None
        if job.settings.consecutive(bool(graph.state)) or LanguageModel.of(graph):
            return None
        subject, weights = job.subject, digest(tuple(graph.constants.values()))
        key = repr((subject.model, subject.method, subject.inputs, job.recipe.reading, weights, of_module))
        (folder := job.workspace.shared / hashlib.sha256(key.encode()).hexdigest()).mkdir(parents=True, exist_ok=True)
        return FloatOutputs(folder, of_module)

    def get(self, index: int, compute: Callable[[], list[Any]]) -> list[Any]:
        """A process that asks while another computes waits for that."""
        with (self.folder / str(index)).open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            with suppress(EOFError, pickle.UnpicklingError):  # a process may have been killed as it wrote
                return list(pickle.load(file))
            file.truncate(0)
            file.write(pickled(outputs := compute()))
            return outputs


def watches_some(verify: bool, graph: Graph, count: int) -> bool:
    """Whether most samples can be judged by their outputs alone. Random numbers and written inputs rule that out."""
    return count > ALL_WATCHED and not (verify or graph.written or operators.random_ids(graph))
