"""What each call of a sequence gave: its outputs, its buffers and a language model's token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opdrift.core.report import NodeId, Stage, Step, TokenChange
from opdrift.core.words import place
from opdrift.engine.diagnose import blame
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.fault_impact import WithErrors
from opdrift.engine.diagnose.replay import Replay
from opdrift.engine.diagnose.simulation import Simulation
from opdrift.engine.diagnose.stages.layers import Layers
from opdrift.engine.diagnose.stages.scales import most_harmful
from opdrift.engine.diagnose.state import Carried
from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import OBSERVER, Graph, Sample
from opdrift.engine.load.decoding import last_logits


@dataclass(frozen=True)
class _Change:
    step: int
    sample: Sample
    tokens: tuple[int, int]
    """PyTorch's and the target's."""
    lead: float
    stage: Stage
    by_faults: bool
    """Whether the reference, given only the errors of the backend's faults, takes the target's token too."""


class Steps:
    def __init__(self, case: Case, replay: Replay, twin: Carried) -> None:
        """The replay is that of the `backend` stage."""
        self._case, self._replay = case, replay
        self.rows: list[Step] = []
        self.layers = Layers(case.recording)
        self._twin = twin
        self._faulty, self._twin_token = False, -1
        self._change: _Change | None = None

    def add(
        self,
        index: int,
        sample: Sample,
        pytorch: list[Any],
        outputs: Mapping[Stage, list[Any]],
        buffers: Sequence[tuple[str, Any, Any]],
        layers: dict[str, float],
    ) -> None:
        """`buffers` has each one's name, and its value after this call in PyTorch and on the target."""
        final = list(outputs.values())[-1]
        sqnr, name = min(((metrics.sqnr(right, own), name) for name, right, own in buffers), default=(None, None))
        tokens = (_token(pytorch), _token(final)) if self._case.settings.decode else None
        self.rows.append(Step(index, metrics.worst_sqnr(pytorch, final), name, sqnr, tokens, layers))
        if tokens and tokens[0] != tokens[1] and self._change is None:
            stage = next(stage for stage, given in outputs.items() if _token(given) != tokens[0])
            by_faults = self._faulty and self._twin_token == tokens[1]
            self._change = _Change(index, sample, tokens, _lead(pytorch, tokens), stage, by_faults)

    def follow(self, sample: Sample, reference: Values, seen: Values) -> None:
        """Run a twin of the reference graph that shares the backend's faults, and none of its rounding."""
        if not self._case.settings.decode or self._change:
            return
        judge, errors = self._replay.judge, {}
        for segment in (outcome.segment for outcome in self._replay.outcomes if outcome.mismatch):
            if all(name in seen for name in (segment.end, *segment.inputs)) and seen[segment.end].is_floating_point():
                expected = judge.expected(segment, {name: seen[name] for name in segment.inputs})
                errors[segment.end] = seen[segment.end] - expected.to(seen[segment.end].dtype)
        self._faulty |= bool(errors)
        twin = WithErrors(judge.graph, errors)
        values = twin.run(self._twin.given(sample), wanted=()) if self._faulty else reference
        self._twin.keep(values)
        self._twin_token = _token(twin.outputs(values))

    def token_change(self, faults: Sequence[Fault]) -> TokenChange | None:
        if (change := self._change) is None:
            return None
        behind = [fault for fault in faults if fault.stage == "backend"] if change.by_faults else []
        ids = [name for fault in behind for name in fault.ids]
        if change.stage == "backend" and ids:
            whose = "these findings" if behind[1:] else self._named(ids[0])
            why = f"With the local error of {whose} and no other, the reference takes that token too."
        elif change.stage == "quantize" and self._case.recording.prepared and self._case.recording.scale_groups:
            ids, why = self._harmful_scale(change, self._case.recording.prepared)
        else:
            ids, why = [], f"It changes at the {change.stage} stage, and no one operator was shown to be behind it."
        right, wrong = change.tokens
        summary = (
            f"The first token differs at step {change.step}: {wrong} in place of {right}, "
            f"which leads it by {change.lead:.3g} in PyTorch. {why}"
        )
        nodes = tuple(NodeId(self._case.recording.method, name) for name in ids)
        return TokenChange(change.step, change.stage, nodes, summary)

    def _harmful_scale(self, change: _Change, graph: Graph) -> tuple[list[str], str]:
        groups = self._case.recording.scale_groups
        members = {n.args[1]: n for n in reversed(graph.calls) if n.target == OBSERVER and groups[n.args[1]]}

        def lead(active: Sequence[int]) -> float:
            self._case.progress("quantize", "looking for the scale behind the first wrong token")
            run = Simulation(graph, {index: group for index in active if (group := groups[index])})
            return _lead(run.outputs(run.run(change.sample, wanted=())), change.tokens)

        if not members:
            return [], "Quantization changes it."
        group = most_harmful(sorted(members), lead)
        ids = list(blame.to_blame(self._case.recording, blame.nearest_origin(graph, members[group].name))[:1])
        if not ids or (left := lead([group])) > 0:
            return [], "Quantization changes it, and no one scale was found that does so alone."
        return ids, f"Quantizing nothing but the scale of {self._named(ids[0])} turns that lead into {left:.3g}."

    def _named(self, name: str) -> str:
        site = self._case.recording.sites[name]
        return f"{site.op} ({', '.join(filter(None, (site.module, place(site.source))))})"


def _token(outputs: Sequence[Any]) -> int:
    return int(last_logits(outputs).argmax())


def _lead(outputs: Sequence[Any], tokens: tuple[int, int]) -> float:
    logits = last_logits(outputs)
    return float(logits[tokens[0]] - logits[tokens[1]])
