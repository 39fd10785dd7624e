"""A language model's predictions on the target against the float model's: on the samples, or on the user's text."""

import math
from bisect import bisect
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from opdrift.bundle.divergence import Divergence
from opdrift.core.errors import BadInput, one_line
from opdrift.core.report import Gap, Harm, Measure
from opdrift.core.thresholds import NEVER_ROUNDING_DB
from opdrift.core.words import counted
from opdrift.engine.diagnose.case import Case
from opdrift.engine.diagnose.language import float_graph, harm
from opdrift.engine.diagnose.language.float_graph import FloatGraph, NoFloatGraph, Run
from opdrift.engine.execute.executor import SessionRequest
from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Sample
from opdrift.engine.graph.quantization import grid_of, is_quantized
from opdrift.engine.load.language import LanguageModel

_VOUCHING = 32
"""On so many calls of the first run, the twin must give the outputs of the user's model."""
_FEW, _WEIGHED = 256, 512
"""These two count predictions."""
_NO_FLOATS = Gap(
    "the model comes quantized, so no divergence from its float version could be measured",
    "Give the float model: under `opdrift run`, a script may quantize it in any way.",
)


class Predictions:
    def __init__(self, case: Case, model: LanguageModel) -> None:
        """The case is as it takes a call from fresh state."""
        self._case, self._model, self._divergence = case, model, Divergence()
        self._first: list[tuple[Sample, torch.Tensor]] = []
        self._run_starts: list[int] = []
        self.notes: list[str] = []
        self.gaps: list[Gap] = []
        self._on_text = False

    def add(self, index: int, sample: Sample, fresh: bool, pytorch: Any, target: Any) -> None:
        """One call's logits."""
        self._run_starts += [index] if fresh or not self._run_starts else []
        if len(self._run_starts) == 1 and index < (_VOUCHING if self._case.text else 1):
            self._first.append((sample, pytorch))
        if index not in self._case.stand_ins:
            following = self._model.rows(sample, pytorch)[1] if not self._model.graph.state else None
            self._count(self._divergence, index, sample, pytorch, target, following)

    def _count(self, tally: Divergence, index: int, sample: Sample, pytorch: Any, target: Any, following: Any) -> None:
        # Where the model itself predicts nothing, there is nothing to diverge from.
        real = self._model.rows(sample, pytorch)[0] & pytorch.reshape(-1, pytorch.shape[-1]).amax(1).isfinite()
        target = target if target.shape == pytorch.shape else torch.full_like(pytorch, torch.nan)
        own, right = (each.reshape(len(real), -1)[real].float().numpy() for each in (target, pytorch))
        tally.add(index, own, right, following[real].numpy() if following is not None and self._is_causal else None)

    @cached_property
    def _is_causal(self) -> bool:
        """Perplexity means nothing for a model that sees the token which it predicts, as BERT does."""
        if self._model.graph.state:
            return True
        (sample, _), place, run = self._first[0], self._model.tokens, Interpreter(self._model.graph)
        tokens = sample[place].clone()
        tokens[..., 1:] = (tokens[..., 1:] == 0).to(tokens.dtype)
        both = (sample, (*sample[:place], tokens, *sample[place + 1 :]))
        one, other = (run.outputs(run.run(each, wanted=()))[0] for each in both)
        return one.dim() <= tokens.dim() or metrics.sqnr(one[..., 0, :], other[..., 0, :]) >= NEVER_ROUNDING_DB

    @cached_property
    def _twin(self) -> FloatGraph | str:
        """Or else why there is none."""
        try:
            return float_graph.checked(self._model, self._case.original, self._first)
        except NoFloatGraph as reason:
            return str(reason)

    def measures(self, samples: int) -> tuple[Measure, ...]:
        """On the text if there is one, and otherwise on the first samples."""
        case = self._case
        if is_quantized(case.recording.exported) and not case.original:
            self.gaps += [_NO_FLOATS] if case.text or (case.settings.goal and case.settings.goal.max_kl) else []
            return ()
        if self._case.text and (found := self._of_text()):
            return found
        found = self._divergence.measures(samples)
        if found and not self._case.text and (count := found[0].count) < _FEW and self._is_quantized:
            self.notes.append(
                f"The KL divergence rests on {counted(count, 'prediction')} alone: those of the example "
                "or the samples. For a figure that you can rely on, give --text and --tokenizer."
            )
        return found

    @property
    def _is_quantized(self) -> bool:
        return is_quantized(self._case.recording.reference)

    @cached_property
    def _windows(self) -> list[list[int]]:
        assert self._case.text is not None
        return self._model.windows(self._case.text, self._case.text.measured)

    def _of_text(self) -> tuple[Measure, ...]:
        case, tally, recording = self._case, Divergence(), self._case.recording
        stateless = not recording.exported.state or case.executor.carries_state(recording)
        if isinstance(twin := self._twin, str) or not (case.executor.resizes and stateless):
            why = twin if isinstance(twin, str) else f"the {case.executor.name} takes only the samples"
            self.gaps.append(Gap(f"the text was not measured, since {why}", "Give its tokens with --inputs."))
            return ()
        with closing(case.executor.open(SessionRequest(recording))) as session:
            for number, window in enumerate(windows := self._windows):
                case.progress("runtime", f"measuring the text, window {number + 1} of {len(windows)}")
                try:
                    right = torch.cat(list(twin.logits(self._model.calls(window))))
                except (RuntimeError, IndexError) as error:
                    reason = f"The model cannot take {len(window)} tokens of the text ({one_line(error)})."
                    raise BadInput(f"{reason} Export it with a longer context, or use --inputs.") from None
                end, following = 0, torch.tensor([*window[1:], -1])[-len(right) :]
                for step, call in enumerate(self._model.calls(window, len(right) == len(window))):
                    case.progress("runtime", f"measuring the text, window {number + 1} of {len(windows)}")
                    if (outputs := session.shipped(number, call, fresh=not step)) is None:
                        self.gaps.append(Gap("the text was not measured, since no .pte can be run"))
                        return ()
                    own = outputs[0].reshape(-1, outputs[0].shape[-1])
                    end = min(end + call[self._model.tokens].numel(), len(right))
                    rows = slice(max(end - len(own), 0), end)
                    self._count(tally, number, call, right[rows], own, following[rows])
        self._on_text, self._divergence = True, tally
        # The windows are no samples of the bundle, so none is named as the worst.
        return tuple(replace(each, worst_sample=None, worst=None) for each in tally.measures())

    @property
    def can_be_weighed(self) -> bool:
        """Whether only weights, the KV cache and the inputs of layers are quantized, the last two token by token."""
        graph = self._case.recording.reference
        return self._is_quantized and not any(grid_of(node) for node in graph.calls if node.name in graph.varying)

    def harm(self) -> tuple[Harm, float] | None:
        """With the target's divergence on the same tokens. None, with a note, if the parts cannot be told apart."""
        case = self._case
        try:
            if case.settings.recipe.weights:
                raise NoFloatGraph("the recipe's weights have taken the place of the model's")
            if isinstance(twin := self._twin, str):
                raise NoFloatGraph(twin)
            runs, kl = self._some_runs()
            on_run = partial(case.progress, "quantize", "weighing the layers")
            return harm.analysed(twin, case.recording.reference, runs, on_run), kl
        except NoFloatGraph as reason:
            self.notes.append(f"The divergence was not divided among the layers, since {reason}.")
            return None

    def _some_runs(self) -> tuple[list[Run], float]:
        """From the worst on the target to the best, at even steps. A text may begin with a part that is easy."""
        by_run: dict[int, list[int]] = {}
        for number in (measured := self._divergence.by_sample()):
            by_run.setdefault(number if self._on_text else bisect(self._run_starts, number), []).append(number)
        kl = {tuple(own): np.concatenate([measured[number] for number in own]) for own in by_run.values()}
        ranked, share = sorted(kl, key=lambda own: -kl[own].mean()), _WEIGHED / sum(map(len, kl.values()))
        places = np.linspace(0, len(ranked) - 1, min(math.ceil(share * len(ranked)), len(ranked))).round()
        chosen, runs = [ranked[int(place)] for place in places], list[Run]()
        if self._on_text:
            runs += (list(self._model.calls(self._windows[number])) for (number,) in chosen)
        else:
            samples = {n: each for n, each in enumerate(self._case.samples) if any(n in own for own in chosen)}
            runs += ([samples[number] for number in own] for own in chosen)
        return runs, float(np.concatenate([kl[own] for own in chosen]).mean())
