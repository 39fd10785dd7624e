"""Whether exposing the intermediate tensors changed the result, and whether the delegate that ships is the worse."""

from typing import Any, Literal

import torch

from opdrift.core.report import MAX_SQNR
from opdrift.core.thresholds import PREDICTS_DB, SHIPPED_DB
from opdrift.engine.diagnose import blame, metrics
from opdrift.engine.diagnose.case import Case, Fault, Mismatch
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Ref
from opdrift.engine.graph.quantization import grid_after, grid_of, is_quantized

_OTHER_BUILD = "First make sure that the plain outputs come from this very build and sample: they carry no mark of it."


class Watching:
    def __init__(self, case: Case) -> None:
        self._case = case
        self.sqnr_db: float | None = None
        """Of a plain run's results against the watched run's; None until one was compared."""
        self._partition: int | None = None
        self._faults: list[Fault] = []

    def saw(self, sqnr_db: float, partition: int | None = None) -> None:
        if self.sqnr_db is None or sqnr_db < self.sqnr_db:
            self.sqnr_db, self._partition = sqnr_db, partition

    def compare(self, index: int, reference: list[Any], watched: list[Any], plain: list[Any]) -> None:
        """Operators are compared in the watched run, which says nothing for a plain run that is clearly worse."""
        graph = self._case.recording.reference
        if self.state != "changed":
            return
        random = operators.random_outputs(graph)
        for number, (output, right, seen, shipped) in enumerate(
            zip(graph.outputs, reference, watched, plain, strict=False)
        ):
            if number in random or not (isinstance(output, Ref) and metrics.as_tensor(seen).is_floating_point()):
                continue
            good, poor = metrics.sqnr(right, seen), metrics.sqnr(right, shipped)
            if poor + PREDICTS_DB > good or metrics.sqnr(seen, shipped) >= SHIPPED_DB[self._bits()]:
                continue
            seen, shipped, grid = metrics.as_tensor(seen), metrics.as_tensor(shipped), grid_after(graph, output.name)
            deviation = metrics.distance(seen, shipped, grid)
            if grid and deviation.error is not None and deviation.error <= self._case.executor.arithmetic.default_steps:
                continue
            which = "A delegate" if self._partition is None else f"The delegate of partition {self._partition}"
            summary = f"{which} is wrong as it ships, and better with its inner tensors exposed."
            evidence = (
                f"Against the graph that the backend was given, output {number} keeps {poor:.1f} dB, and "
                f"{'is exact' if good >= MAX_SQNR else f'{good:.1f} dB'} when watched.",
                "Watching hides this fault, so no operator can be named. It may lie in a fusion or in reused memory.",
                *([_OTHER_BUILD] if self._case.executor.device and not self._case.executor.remote else []),
            )
            self._faults.append(
                Fault("backend", (), summary, deviation, index, Mismatch(seen, shipped), None, evidence)
            )
            self._faults = blame.distinct(self._faults)

    def _bits(self) -> int:
        graph = self._case.recording.reference
        if is_quantized(graph):
            grids = (grid_of(node) for node in graph.calls if node.name in graph.varying)
            return min((grid.bits for grid in grids if grid), default=8)
        dtypes = {node.spec.dtype for node in graph.calls if node.spec} | {self._case.executor.arithmetic.floats}
        return 8 if torch.bfloat16 in dtypes else 16 if torch.float16 in dtypes else 32

    def faults(self) -> list[Fault]:
        return self._faults

    @property
    def state(self) -> Literal["unchanged", "changed", "not-checked"]:
        if self.sqnr_db is None:
            return "not-checked"
        return "unchanged" if self.sqnr_db == MAX_SQNR else "changed"

    @property
    def notes(self) -> tuple[str, ...]:
        if self.state != "changed":
            return ()
        return (f"Exposing the intermediate tensors changed the result: a plain run agrees to {self.sqnr_db:.1f} dB.",)
