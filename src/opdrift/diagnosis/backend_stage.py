"""The `backend` stage: the last ATen graph against what the lowered model computes."""

from opdrift.diagnosis import blame, metrics
from opdrift.diagnosis.case import Case, Fault
from opdrift.diagnosis.focus import FocusedJudge
from opdrift.diagnosis.replay import Replay
from opdrift.diagnosis.trace import Trace
from opdrift.graph.interpreter import Values
from opdrift.graph.quantization import grid_after
from opdrift.inputs.samples import Sample
from opdrift.report import Deviation


class BackendStage:
    def __init__(self, case: Case) -> None:
        self._recording = case.recording
        self.replay = Replay(FocusedJudge(case, case.recording.reference, case.backend.arithmetic))
        self.cumulative: dict[str, Deviation] = {}
        """Each value's distance from a run of the reference graph alone, on the worst sample."""

    def add(self, index: int, sample: Sample, reference: Values, trace: Trace) -> None:
        observed = trace.observed
        self.replay.add(index, sample, observed)
        for name, actual in observed.items():
            if reference.get(name) is not None and reference[name].shape == actual.shape and not actual.is_complex():
                grid = grid_after(self._recording.reference, name)
                pure, drifted = (grid.snap(side) if grid else side for side in (reference[name], actual))
                deviation = metrics.distance(pure, drifted, grid)
                self.cumulative[name] = min(self.cumulative.get(name, deviation), deviation, key=lambda d: d.sqnr_db)

    def faults(self) -> list[Fault]:
        return blame.faults_of(self.replay, "backend", self._recording)
